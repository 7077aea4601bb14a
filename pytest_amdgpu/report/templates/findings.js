// Findings, as lists of cards. A card is filled when it is opened, so that hundreds of them cost little.

const ORIGINS = {
  device: "The device or its backend.",
  pytorch: "PyTorch's own GPU code, so a healthy card shows it too.",
  tool: "An older release of pytest-amdgpu, which raised this alarm on a correct GPU too.",
};
const MODELS_NAMED = 4;

/** For what no cell is named after, such as "channels-last", a finding's id or a model that meets it. */
function findingMentions(finding, words) {
  const { id, title, severity, models, real_models: real } = finding;
  finding.words ??= new Set(wordsIn([id, title, severity, ...models, ...real].join(" ")));
  return words.length > 0 && words.every((word) => finding.words.has(word));
}

/** Advice says whether it was tried, and on what. */
function adviceLine(advice, evidence) {
  return advice && element("p", { class: "advice" }, element("b", {}, "What to do: "), withCode(advice), evidence);
}

function findingAdvice({ advice, is_advice_verified: isVerified, origin, run }) {
  const tried = isVerified ? evidenceTag(`verified on the device: ${run.label}`, run.column.trusted) : "";
  const untried = origin !== "tool" && element("span", { class: "untried" }, "suggested, not verified");
  return adviceLine(advice, [" ", tried || untried]);
}

/** A real model's recorded call was seen to fail. One of ours may only use the kernel, and never set the fault off. */
function modelLines({ real_models: real, models }, most) {
  const line = (label, names) =>
    names.length > 0 && element("p", { class: "models" }, element("b", {}, label), firstFew(names, most));
  return [line("Real models whose recorded calls fail: ", real), line("Built-in models that may meet it: ", models)];
}

function findingBody(finding, whole) {
  const { example, link } = whole;
  const upstream = link && [" ", element("a", { href: link }, "Upstream report")];
  const facts = whole.facts.map(([label, text]) => [label, withCode(text)]);
  const cellsLink = { finding: finding.id, ...placeOf(finding.run.column) };
  return [
    findingAdvice(finding),
    modelLines(finding, Infinity),
    pairs([...facts, ["Origin", [ORIGINS[finding.origin], upstream]]]),
    element("p", {}, shortcut(cellsLink, `Show its ${counted(finding.cells.length, "cell")}`)),
    example.detail && [element("h4", {}, `Example: ${example.cell}`), preformatted(example.detail, "detail")],
    example.script && copyable("A script that shows it", example.script),
    copyable("For a bug report, in the folder of this run's matrix.json", whole.issue_command),
    copyable("To measure it again, add this to the run's command", whole.rerun_option),
  ];
}

function findingCard(finding) {
  const { title, severity, origin } = finding;
  const whose = { pytorch: "PyTorch's own", tool: "our false alarm" }[origin];
  const summary = element(
    "summary",
    {},
    element("span", { class: `severity ${severity}`, title: data.severities[severity] }, severity),
    element("span", { class: "finding-title" }, withCode(title)),
    element("span", { class: "reach muted" }, whose && `${whose} · `, counted(finding.cells.length, "cell")),
  );
  const card = element("details", { class: "finding" }, summary);
  async function fillIn() {
    const content = await loadFinding(finding).then((whole) => findingBody(finding, whole), notLoaded);
    card.append(element("div", { class: "finding-body" }, content));
  }
  card.addEventListener("toggle", fillIn, { once: true });
  return card;
}

/** A card whose advice and models show while it is closed. */
const advisedCard = (finding) => [
  findingCard(finding),
  element("div", { class: "finding-brief" }, findingAdvice(finding), modelLines(finding, MODELS_NAMED)),
];

function findingGroup(heading, findings, unfolded) {
  // A button that hides one finding would take as much room as the finding.
  const rest = findings.length > unfolded + 1 ? findings.slice(unfolded) : [];
  const label = `Show ${thousands(rest.length)}${unfolded ? " more" : ""}`;
  const more = rest.length > 0 && element("button", { type: "button" }, label);
  if (more)
    more.addEventListener("click", () => {
      const added = rest.map(findingCard);
      more.replaceWith(...added);
      added[0].firstChild.focus();
    });
  const title = element("h3", {}, heading, element("span", { class: "muted" }, ` ${thousands(findings.length)}`));
  const first = findings.slice(0, findings.length - rest.length);
  return element("section", { class: "finding-group" }, title, first.map(findingCard), more);
}

/** `ownHeading` replaces the heading of the device's own. */
const findingGroups = (findings, unfolded, ownHeading) =>
  [...groupBy(findings, (finding) => finding.group)].map(([heading, group]) => {
    const isOwn = group[0].origin === "device" && group[0].severity !== "gap";
    return findingGroup((isOwn && ownHeading) || heading, group, unfolded);
  });

function findingsOfCell({ index, run }, column) {
  const own = column.findings.filter((finding) => finding.run === run && finding.cells.includes(cells[index]));
  return part("Findings", own.length > 0 && own.map(advisedCard));
}
