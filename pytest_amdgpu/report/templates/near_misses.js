// "Did you mean": the names that a word which finds nothing is a slip or two away from.

const MOST_SUGGESTIONS = 3;

/** How many letters must be added, dropped, changed or swapped with their neighbour. */
function editDistance(a, b) {
  const rows = [Array.from({ length: b.length + 1 }, (_, index) => index)];
  for (let i = 1; i <= a.length; i++) {
    const row = (rows[i] = [i]);
    for (let j = 1; j <= b.length; j++) {
      row[j] = Math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + (a[i - 1] !== b[j - 1]));
      if (i > 1 && j > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1])
        row[j] = Math.min(row[j], rows[i - 2][j - 2] + 1);
    }
  }
  return rows[a.length][b.length];
}

let vocabulary = null;

function nearestWords(word) {
  vocabulary ??= new Set([
    ...cells.flatMap((cell) => [withoutNamespace(cell.name), withoutOverload(withoutNamespace(cell.name))]),
    ...cells.flatMap((cell) => [cell.dtype, cell.phase]),
  ]);
  const given = squashed(opInfoName(word.replace(/^aten::/, "")));
  const allowed = Math.max(1, Math.floor(given.length / 4));
  const spellings = [...[...vocabulary].map((name) => [squashed(name), name]), ...MODULE_OPS];
  const near = spellings
    .filter(([spelling]) => Math.abs(spelling.length - given.length) <= allowed)
    .map(([spelling, name]) => ({ name, distance: editDistance(given, spelling) }))
    .filter(({ distance }) => distance <= allowed)
    .sort((a, b) => a.distance - b.distance);
  return new Set(near.map(({ name }) => name));
}

/** Whole queries, each of which finds something. */
function nearMisses(query) {
  if (search(query).length || queryWords(query).length > MOST_WORDS_OF_A_NAME) return [];
  const words = queryWords(query);
  const slip = words.find((word) => !isQualifier(word) && !search(word).length);
  if (!slip) return [];
  return [...nearestWords(slip)]
    .map((name) => words.map((word) => (word === slip ? name : word)).join(" "))
    .filter((corrected) => search(corrected).length)
    .slice(0, MOST_SUGGESTIONS);
}
