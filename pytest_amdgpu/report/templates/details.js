// The panel that tells all there is about one cell.

const PLACEMENTS = {
  device: "On the device: no CPU fallback was seen.",
  fallback: "Falls back to the CPU.",
  unknown: "Whether it ran on the device or the CPU is unknown.",
};
const PREDICTED_PLACEMENTS = { fallback: "Predicted to fall back to the CPU." };

const LONGEST_UNFOLDED_LIST = 8;

const part = (title, content) => content && element("section", {}, element("h3", {}, title), content);
const list = (items) => (items.length ? element("ul", {}, ...items.map((item) => element("li", {}, item))) : null);
const names = (ops) => (ops.length ? element("p", { class: "code" }, ops.join(", ")) : null);
const preformatted = (text, kind) => text && element("pre", { class: kind, tabindex: 0 }, text);

function pairs(entries) {
  const items = entries.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  return items.length ? element("dl", { class: "pairs" }, items) : null;
}

function casesByFamily(cell) {
  const tally = ([status, count]) =>
    statusTally([cell.predicted && status === "pass" ? "no_known_blocker" : status, count]);
  const rows = Object.entries(cell.families);
  if (rows.length !== 1 && Object.keys(cell.cases).length) rows.push(["all", cell.cases]);
  return pairs(rows.map(([family, counts]) => [family, Object.entries(counts).map(tally)]));
}

function problemItem({ status, label, count, cause, origin, known_fault, trigger }) {
  const whose = origin === "pytorch" ? ", by PyTorch's own fault" : known_fault ? ", by a false alarm of this tool" : "";
  const summary = ` ${data.looks[status].label} in ${counted(count, "case")}${trigger ? ` (${trigger})` : ""}${whose}`;
  return [statusMark(status), " ", element("b", {}, label), summary, element("div", { class: "code" }, cause)];
}

const knownFaultItem = ({ summary, link }) => [withCode(summary), link && [" ", element("a", { href: link }, "Upstream report")]];

function scalarText(value) {
  if (typeof value === "number") return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
  return value === null ? "no value" : String(value);
}

const isNested = (value) => isRecord(value) || asList(value).some((item) => isRecord(item) || Array.isArray(item));

/** A metric's name gives the unit of every number under it. */
function unitTextOf(name) {
  if (/(^|_)bytes$|^growth_per_step$/.test(name)) return bytesText;
  return /(^|_)seconds$/.test(name) ? secondsText : undefined;
}

function metricList(entries, numberInUnit) {
  const items = entries.flatMap(([name, value]) => {
    const layout = isNested(value) ? { class: "nested" } : {};
    const content = metricContent(value, unitTextOf(name) ?? numberInUnit);
    return [element("dt", layout, name), element("dd", layout, content || "none")];
  });
  return items.length ? element("dl", { class: "pairs" }, items) : null;
}

function metricContent(value, numberInUnit = scalarText) {
  const itemText = (item) => (typeof item === "number" ? numberInUnit(item) : scalarText(item));
  if (isRecord(value)) return metricList(Object.entries(value), numberInUnit);
  if (!Array.isArray(value)) return withCode(itemText(value));
  if (isNested(value)) return metricList(value.map((item, index) => [index + 1, item]), numberInUnit);
  const text = value.map(itemText).join(", ");
  if (value.length <= LONGEST_UNFOLDED_LIST) return text;
  return element("details", {}, element("summary", {}, counted(value.length, "value")), text);
}

function copyable(label, text) {
  const block = preformatted(text, "script");
  const copy = element("button", { type: "button", class: "copy", "aria-live": "polite" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(block);
      copy.textContent = "Selected: press Ctrl+C";
    }
  });
  return element("div", {}, element("p", { class: "spread" }, element("span", { class: "muted" }, label), copy), block);
}

function secondFault({ label, detail, script }) {
  const example = [preformatted(detail, "detail"), script && copyable("A script that shows it", script)];
  return (detail || script) && part(`Another fault in this cell${label ? ` (${label})` : ""}`, example);
}

const notLoaded = () =>
  element("p", {}, "The details did not load. Reload the page, and keep the folder runs/ beside index.html.");

function cellDetails(cell, column) {
  return [
    element("p", { class: "muted" }, [cell.suite, cell.category, cell.dtype, cell.phase].filter(Boolean).join(" · ")),
    element("p", {}, cellMark(cell), " ", element("b", {}, statusInWords(cell)), ". ", data.looks[cell.status].meaning),
    cell.exceptions && !cell.culprit && element("p", { class: "exceptions" }, cell.exceptions),
    cell.broken && element("p", { class: "exceptions broken" }, "broken: some or all of its ordinary calls fail"),
    cell.suite === "ops" && element("p", {}, "The op as a whole: ", supportWords(column, cell.name)),
    findingsOfCell(cell, column),
    element("p", {}, (cell.predicted ? PREDICTED_PLACEMENTS : PLACEMENTS)[cell.placement]),
    cell.flaky && element("p", {}, "Flaky: the outcome changed when it was run again."),
    part("Known issues of PyTorch itself", list(cell.known_faults.map(knownFaultItem))),
    part("Cases", casesByFamily(cell)),
    part("Problems", list(cell.problems.map(problemItem))),
    part("Detail", preformatted(cell.detail, "detail")),
    part("Known cause and fix", cell.hint && element("p", { class: "hint" }, withCode(cell.hint))),
    part("Notes", list(cell.notes.map(withCode))),
    part("Ops that fall back to the CPU", names(cell.fallback_ops)),
    part("ATen ops", names(cell.aten_ops)),
    part("Metrics", metricContent(cell.metrics)),
    part("Reproduce", cell.script && copyable(cell.script_path, cell.script)),
    cell.problems.map(secondFault),
  ];
}

const closeDetails = () => changeState({ cell: "", run: "" });

let openButton = null;

function markOpen(button) {
  openButton?.removeAttribute("aria-current");
  openButton = button;
  openButton?.setAttribute("aria-current", "true");
}

function hidePanel() {
  if (byId("details").contains(document.activeElement)) openButton?.focus();
  markOpen(null);
  byId("details").hidden = true;
}

/** `findButton` gives the button that stands for the cell, if the filters have left it on the page. */
function showPanel(title, content, findButton) {
  const panel = byId("details");
  const close = element("button", { type: "button", id: "close" }, "Close");
  close.addEventListener("click", closeDetails);
  const heading = element("h2", { class: "code" }, title);
  panel.replaceChildren(element("div", { class: "title spread" }, heading, close), element("div", {}, content));
  panel.hidden = false;
  panel.scrollTop = 0;
  panel.focus({ preventScroll: true });
  panel.scrollIntoView({ block: "nearest" });

  const button = findButton();
  markOpen(button);
  button?.closest("details")?.setAttribute("open", "");
  (button ?? byId("results")).scrollIntoView({ block: "nearest" });
}
