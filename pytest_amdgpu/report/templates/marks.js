// How a status is drawn.

function statusInWords(cell) {
  const words = [data.looks[cell.status].label];
  if (cell.exceptions) words.push(data.runs_through.includes(cell.status) ? "with exceptions" : "in some cases");
  if (cell.culprit) words.push(cell.culprit === "tool" ? "by a false alarm of this tool" : "by PyTorch's own fault");
  if (cell.placement === "fallback") words.push("with CPU fallback");
  return words.join(" ");
}

function statusMark(status, ...traits) {
  const classes = ["mark", status, ...traits].filter(Boolean).join(" ");
  return element("span", { class: classes, "aria-hidden": "true" }, data.looks[status].symbol);
}

const cellMark = (cell) =>
  statusMark(
    cell.status,
    cell.exceptions && "partial",
    cell.culprit && "excused",
    cell.placement === "fallback" && "fallback",
  );

const statusTally = ([status, count]) =>
  element("span", { class: "tally" }, statusMark(status), ` ${thousands(count)} ${data.looks[status].label}`);

// A project's own test has the dtype "any" and the phase "test", which tell a reader nothing.
const variantOf = ({ dtype, phase }) => [dtype !== "any" && dtype, phase !== "test" && phase].filter(Boolean).join(" ");
const cellTitle = (cell) => `${cell.name} · ${cell.dtype} · ${cell.phase}`;

/** An op's support over all its dtypes and phases, as it was decided when the page was made. */
function supportWords(column, name) {
  const { level, sentence } = column.supports.get(name) ?? { level: "absent" };
  const words = element("b", { class: `level level-${level}` }, data.levels[level] ?? "not tested");
  return element("span", { class: "support" }, words, sentence && [". ", withCode(sentence)]);
}
