// Finding cells from whatever name the reader has: OpInfo's, torch's, or ATen's inside a warning.

const atenNamesOf = (cell) =>
  (cell.atenNames ??= [...cell.aten_ops, ...cell.fallback_ops].map((name) => name.toLowerCase()));
const withoutOverload = (name) => name.split(".")[0];

function atenNamesIn(query) {
  const text = query.toLowerCase().replaceAll(/\baten\.(?=\w)/g, "aten::");
  return (text.match(/aten::\w*(?:\.\w+)?/g) ?? []).map((name) => name.replace(/\.default$/, ""));
}

function opInfoName(query) {
  return query
    .trim()
    .replace(/\(.*$/, "")
    .replace(/^torch\./i, "")
    .replace(/^Tensor\./, "")
    .replace(/^F\./, "nn.functional.");
}

/** The closest reading that finds anything: the very overload, then the op, then a name still being typed. */
function cellsUsing(atenName) {
  const op = withoutOverload(atenName);
  const isOverload = (name) => name.startsWith(op) && (name[op.length] ?? ".") === ".";
  const readings = [
    (cell) => atenName !== op && atenNamesOf(cell).includes(atenName),
    // A cell that failed early may have recorded no ATen op, so its own name counts too.
    (cell) => isOverload(`aten::${cell.name}`) || atenNamesOf(cell).some(isOverload),
    (cell) => atenNamesOf(cell).some((name) => name.startsWith(atenName)),
  ];
  const reading = readings.find((candidate) => cells.some(candidate));
  return reading ? cells.filter(reading) : [];
}

function search(query) {
  const atenNames = atenNamesIn(query);
  if (atenNames.length) return [...new Set([...new Set(atenNames)].flatMap(cellsUsing))];
  const name = opInfoName(query).toLowerCase();
  const named = cells.filter((cell) => cell.name.toLowerCase().includes(name));
  return named.length ? named : cells.filter((cell) => atenNamesOf(cell).some((aten) => aten.includes(name)));
}
