// Finding cells from whatever name the reader has: OpInfo's, torch's, a layer's, ATen's inside a warning, or an
// error's text.

const [DTYPE_WORDS, PHASE_WORDS, MODULE_OPS] = ["dtypes", "phases", "modules"].map(
  (table) => new Map(Object.entries(data.spellings[table])),
);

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

const withoutNamespace = (name) => name.replace(/^nn\.(functional\.)?/, "");
/** The same for nn.AvgPool2d, "avg pool 2d" and nn.functional.avg_pool2d. */
const squashed = (name) => withoutNamespace(name).toLowerCase().replaceAll(/[_\s]/g, "");
const squashedNameOf = (cell) => (cell.squashedName ??= squashed(cell.name));
const functionOfLayer = (name) => MODULE_OPS.get(squashed(name).replace(/[123]d$/, ""));

function cellsNamed(text) {
  const name = opInfoName(text);
  const [plain, loose, layer] = [name.toLowerCase(), squashed(name), functionOfLayer(name)];
  const readings = [
    (cell) => cell.name.toLowerCase().includes(plain) || (layer && cell.name.includes(layer)),
    (cell) => loose && squashedNameOf(cell).includes(loose),
    (cell) => cell.suite === plain || cell.category === plain,
    (cell) => atenNamesOf(cell).some((aten) => aten.includes(plain)),
  ];
  const reading = readings.find((candidate) => cells.some(candidate));
  return reading ? cells.filter(reading) : [];
}

/** As one name ("layer norm"), as parts of one ("gpt memory"), or as a list of names ("conv2d relu"). */
function cellsForWords(words) {
  const asPhrase = cellsNamed(words.join(" "));
  if (asPhrase.length || words.length < 2) return asPhrase;
  const each = words.map((word) => new Set(cellsNamed(word)));
  if (each.some((found) => !found.size)) return [];
  const inAll = cells.filter((cell) => each.every((found) => found.has(cell)));
  return inAll.length ? inAll : cells.filter((cell) => each.some((found) => found.has(cell)));
}

const queryWords = (query) => query.replaceAll(/\(.*?(\)|$)/g, " ").match(/[^\s,]+/g) ?? [];
const meaningIn = (table, word) => table.get(word.toLowerCase().replace(/^torch\./, ""));
const isQualifier = (word) => Boolean(meaningIn(DTYPE_WORDS, word) ?? meaningIn(PHASE_WORDS, word));

function qualifierTest(words) {
  const meanings = (table) => words.flatMap((word) => meaningIn(table, word) ?? []);
  const [dtypes, phases] = [meanings(DTYPE_WORDS), meanings(PHASE_WORDS)];
  return (cell) => (!dtypes.length || dtypes.includes(cell.dtype)) && (!phases.length || phases.includes(cell.phase));
}

const wordsIn = (text) => text.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [];

/** Without what differs from call to call: numbers, the N that stands for them, and the exception's type. */
const tellingWords = (text) => [...new Set(wordsIn(text).filter((word) => !/^(\d.*|n|\w+error)$/.test(word)))];
const LEAST_LIKENESS = 0.75;
const MOST_WORDS_OF_A_NAME = 4;
let messages = null;

/** The query may be a part of an error, or a whole traceback that holds it. The closest errors answer. */
function cellsSaying(query) {
  messages ??= data.messages.map(([text, positions]) => ({ words: tellingWords(text), positions }));
  const asked = new Set(tellingWords(query));
  const scored = messages.map(({ words, positions }) => {
    const shared = words.filter((word) => asked.has(word)).length;
    const isPart = shared > 0 && shared === asked.size;
    const isWithin = shared > 1 && shared >= LEAST_LIKENESS * words.length;
    return { positions, score: isPart || isWithin ? shared : 0 };
  });
  const best = scored.reduce((most, { score }) => Math.max(most, score), 1);
  const found = new Set(scored.filter(({ score }) => score === best).flatMap(({ positions }) => positions));
  return cells.filter(({ index }) => found.has(index));
}

function search(query) {
  const named = cellsByName(query);
  // An op that was not tested in one dtype must not be answered by errors that mention the two.
  const isAnOp = () => cellsByName(queryWords(query).filter((word) => !isQualifier(word)).join(" ")).length > 0;
  return named.length || isAnOp() ? named : cellsSaying(query);
}

/** Takes a backend's or a card's name out of a query, as in "directml lerp". `columns` are those that it names. */
function withoutEnvironment(query) {
  const aliases = ({ backend, name, arch, targets }) => [backend, name, arch, targets.map((one) => [one.name, one.card])];
  const namesOf = (column) => (column.words ??= wordsIn(aliases(column).join(" ")));
  const names = (column, word) => wordsIn(word).length > 0 && wordsIn(word).every((one) => namesOf(column).includes(one));
  const isAnOp = (word) => isQualifier(word) || cells.some((cell) => squashedNameOf(cell) === squashed(word));
  const [named, rest] = partition(
    query.split(/\s+/).filter(Boolean),
    (word) => data.columns.some((column) => names(column, word)) && !isAnOp(word),
  );
  const columns = data.columns.filter((column) => named.every((word) => names(column, word)));
  const q = rest.filter((word) => word !== "on").join(" ");
  // An error's text may name a backend too.
  const isMeant = named.length > 0 && columns.length > 0 && rest.length <= MOST_WORDS_OF_A_NAME;
  return isMeant && (!q || cellsByName(q).length) ? { q, columns } : { q: query };
}

function cellsByName(query) {
  if (cellsById.has(query.trim())) return [cellsById.get(query.trim())];
  const [qualifiers, words] = partition(queryWords(query), isQualifier);
  const qualifies = qualifierTest(qualifiers);
  const atenNames = atenNamesIn(query);
  if (atenNames.length) {
    const found = [...new Set([...new Set(atenNames)].flatMap(cellsUsing))];
    const isPastedMessage = words.length > atenNames.length;
    return isPastedMessage ? found : found.filter(qualifies);
  }
  if (words.length) return cellsForWords(words).filter(qualifies);
  // half and gradient are ops too.
  const name = opInfoName(query);
  return cells.filter((cell) => qualifies(cell) || cell.name === name);
}

/** Tells the op that a query names from those that only contain its name, so that it can come first. */
function exactNameTest(query) {
  const words = queryWords(query).filter((word) => !isQualifier(word));
  const name = withoutOverload(atenNamesIn(query)[0] ?? "").slice("aten::".length) || opInfoName(words.join(" "));
  const sought = squashed(functionOfLayer(name) ?? name);
  return (candidate) => squashed(candidate) === sought;
}
