// Findings, as lists of cards. A card is filled when it is opened, so that hundreds of them cost little.

const ORIGINS = {
  device: "The device or its backend.",
  pytorch: "PyTorch's own GPU code, so a healthy card shows it too.",
};
const SEVERITY_MEANINGS = {
  critical: "Silently wrong on everyday input",
  high: "A crash or a hang",
  medium: "An error, a leak, or something that a model needs",
  low: "An edge case",
  gap: "The backend says that it lacks this",
};

const wordsIn = (text) => text.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [];

/** For what no cell is named after, such as "channels-last", a finding's id or a model that meets it. */
function findingMentions(finding, words) {
  finding.words ??= new Set(wordsIn([finding.id, finding.title, finding.severity, ...finding.models].join(" ")));
  return words.length > 0 && words.every((word) => finding.words.has(word));
}

const withCode = (text) => text.split("`").map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
const adviceLine = (advice) =>
  advice && element("p", { class: "advice" }, element("b", {}, "What to do: "), withCode(advice));

function findingBody(finding, cellsLink) {
  const { example, link } = finding;
  const upstream = link && [" ", element("a", { href: link }, "Upstream report")];
  return [
    adviceLine(finding.advice),
    pairs([...finding.facts, ["Origin", [ORIGINS[finding.origin], upstream]]]),
    element("p", {}, cellsLink),
    example.detail && [element("h4", {}, `Example: ${example.cell}`), preformatted(example.detail, "detail")],
    example.script && copyable("A script that shows it", example.script),
    copyable("For a bug report, in the folder of this run's matrix.json", finding.issue_command),
    copyable("To measure it again, add this to the run's command", finding.rerun_option),
  ];
}

/** `load` gives the whole of a finding, and `place` is what a link to its cells must say too. */
function findingCard(finding, { load = (whole) => whole, place = {} } = {}) {
  const { id, title, severity, models } = finding;
  const count = counted(finding.cells.length, "cell");
  const reach = [count, models.length > 0 && counted(models.length, "model")].filter(Boolean).join(" · ");
  const summary = element(
    "summary",
    {},
    element("span", { class: `severity ${severity}`, title: SEVERITY_MEANINGS[severity] }, severity),
    element("span", { class: "finding-title" }, title),
    element("span", { class: "reach muted" }, reach),
  );
  const card = element("details", { class: "finding" }, summary);
  async function fillIn() {
    const href = `#${new URLSearchParams({ finding: id, ...place })}`;
    const link = element("a", { class: "shortcut", href }, `Show its ${count}`);
    const content = await Promise.resolve(load(finding)).then((whole) => findingBody(whole, link), notLoaded);
    card.append(element("div", { class: "finding-body" }, content));
  }
  card.addEventListener("toggle", fillIn, { once: true });
  return card;
}

function findingGroup(heading, findings, unfolded, source) {
  const cards = (some) => some.map((finding) => findingCard(finding, source));
  // A button that hides one finding would take as much room as the finding.
  const rest = findings.length > unfolded + 1 ? findings.slice(unfolded) : [];
  const more = rest.length > 0 && element("button", { type: "button" }, `Show ${thousands(rest.length)} more`);
  if (more)
    more.addEventListener("click", () => {
      const added = cards(rest);
      more.replaceWith(...added);
      added[0].firstChild.focus();
    });
  const title = element("h3", {}, heading, element("span", { class: "muted" }, ` ${thousands(findings.length)}`));
  const first = findings.slice(0, findings.length - rest.length);
  return element("section", { class: "finding-group" }, title, cards(first), more);
}

/** The first group is what the reader came for, so it shows twice as many as the others. */
const findingGroups = (findings, unfolded, source) =>
  [...groupBy(findings, (finding) => finding.group)].map(([heading, group], index) =>
    findingGroup(heading, group, index ? unfolded : 2 * unfolded, source),
  );

function findingsOfCell(cell, findings, place) {
  const own = findings.filter((finding) => finding.cells.includes(cell.id));
  const items = own.map((finding) => [findingCard(finding, { place }), adviceLine(finding.advice)]);
  return part("Findings", items.length > 0 && items);
}
