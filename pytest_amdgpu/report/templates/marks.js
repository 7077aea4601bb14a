// How a status is drawn, and the buttons that open a cell.

function statusInWords(cell) {
  const words = [data.looks[cell.status].label];
  if (cell.exceptions) words.push(cell.status === "pass" ? "with exceptions" : "in some cases");
  if (cell.only_pytorch) words.push("by PyTorch's own fault");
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
    cell.only_pytorch && "pytorch",
    cell.placement === "fallback" && "fallback",
  );

const statusTally = ([status, count]) =>
  element("span", { class: "tally" }, statusMark(status), ` ${thousands(count)} ${data.looks[status].label}`);

// A project's own test has the dtype "any" and the phase "test", which tell a reader nothing.
const variantOf = ({ dtype, phase }) => [dtype !== "any" && dtype, phase !== "test" && phase].filter(Boolean).join(" ");
const cellTitle = (cell) => `${cell.name} · ${cell.dtype} · ${cell.phase}`;

function cellButton(cell, ...content) {
  const title = `${cell.name} ${cell.dtype} ${cell.phase}: ${statusInWords(cell)}`;
  return element("button", { type: "button", "data-cell": cell.id, title, "aria-label": title }, ...content);
}
