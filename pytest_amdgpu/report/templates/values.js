// Reading and wording metrics. They are free-form, so any may be missing, null or of an unexpected type.

const NOT_MEASURABLE = "not measurable";
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const isRecord = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const asRecord = (value) => (isRecord(value) ? value : {});
const asList = (value) => (Array.isArray(value) ? value : []);
const asText = (value) => (typeof value === "string" ? value : "");

function numberText(number) {
  const size = Math.abs(number);
  if (size === 0) return "0";
  if (size === Infinity) return thousands(number);
  if (size < 1e-3 || size >= 1e7) return number.toExponential(2).replace(/\.?0*e\+?/, "e");
  return size >= 1000 ? thousands(Math.round(number)) : String(Number(number.toPrecision(3)));
}

function byteUnit(bytes) {
  const power = Math.max(0, BYTE_UNITS.findLastIndex((_, index) => Math.abs(bytes) >= 1024 ** index));
  return { name: BYTE_UNITS[power], bytes: 1024 ** power };
}

/** Makes a wording for numbers safe for any metric. Null gets words of its own, so that it never reads as zero. */
const wording =
  (format, whenNull = "no value") =>
  (value) => {
    if (value === null) return whenNull;
    return Number.isFinite(value) ? format(value) : asText(value);
  };

const amountText = wording(numberText);
const ratioText = wording((ratio) => `${numberText(ratio)}×`);
const shareText = wording((share) => `${numberText(share * 100)}%`);
const secondsText = wording((seconds) =>
  seconds < 1 ? `${numberText(seconds * 1000)} ms` : `${numberText(seconds)} s`,
);
const bytesText = wording((bytes) => {
  const unit = byteUnit(bytes);
  return `${numberText(bytes / unit.bytes)} ${unit.name}`;
}, NOT_MEASURABLE);

/** "name: value" for each entry of a metric that is a record. */
const entryTexts = (record, text) => Object.entries(asRecord(record)).map(([name, value]) => `${name}: ${text(value)}`);
const labelled = (label, text) => text && `${label} ${text}`;
