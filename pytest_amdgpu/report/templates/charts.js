// Line and bar charts as SVG. Their geometry is in attributes, because the page's policy forbids inline styles.

const CHART_WIDTH = 340;
// Beyond this, the distance between two values could overflow.
const LARGEST_DRAWABLE = 1e300;

const isDrawable = (value) => Number.isFinite(value) && Math.abs(value) < LARGEST_DRAWABLE;
const svgText = (x, y, anchor, text) => svgElement("text", { x, y, "text-anchor": anchor }, text);
const rule = (x1, y1, x2, y2) => svgElement("line", { class: "rule", x1, y1, x2, y2 });

/** A scale from round number to round number that covers the values, laid out between two coordinates. */
function linearScale(values, start, end, smallestStep = 0) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  // The second term keeps the labels of a nearly flat line distinct.
  const roughStep = Math.max((high - low) / 4, Math.abs(high) / 100, smallestStep);
  const magnitude = roughStep > 1 / LARGEST_DRAWABLE ? 10 ** Math.floor(Math.log10(roughStep)) : 1;
  const step = magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= roughStep) ?? 10);
  const first = Math.floor(low / step);
  const intervals = Math.max(1, Math.ceil(high / step) - first);
  return {
    ticks: Array.from({ length: intervals + 1 }, (_, index) => (first + index) * step),
    place: (value) => Number((start + ((value / step - first) / intervals) * (end - start)).toFixed(1)),
  };
}

function horizontalAxis(scale, top, bottom, label) {
  const ticks = scale.ticks.flatMap((tick) => {
    const x = scale.place(tick);
    return [rule(x, top, x, bottom), svgText(x, bottom + 14, "middle", numberText(tick))];
  });
  return svgElement("g", { class: "x-axis" }, ticks, svgText(CHART_WIDTH / 2, bottom + 30, "middle", label));
}

function verticalAxis(scale, left, right, label) {
  const ticks = scale.ticks.flatMap((tick) => {
    const y = scale.place(tick);
    return [rule(left, y, right, y), svgText(left - 5, y + 4, "end", numberText(tick))];
  });
  return svgElement("g", { class: "y-axis" }, ticks, svgText(0, 12, "start", label));
}

const drawing = (height, description, ...content) =>
  svgElement("svg", { viewBox: `0 0 ${CHART_WIDTH} ${height}`, role: "img", "aria-label": description }, ...content);

const figure = (title, ...content) =>
  element("figure", { class: "chart" }, element("figcaption", { class: "code" }, title), ...content);

const isDrawablePoint = (point) => Boolean(point?.every(isDrawable));

/** A missing value breaks the line. A point with no neighbour would be invisible, so it gets a dot. */
function seriesLine(points, style, xScale, yScale) {
  const moves = [];
  const dots = [];
  points.forEach((point, index) => {
    if (!isDrawablePoint(point)) return;
    const [cx, cy] = [xScale.place(point[0]), yScale.place(point[1])];
    const continues = isDrawablePoint(points[index - 1]);
    moves.push(`${continues ? "L" : "M"}${cx},${cy}`);
    if (!continues && !isDrawablePoint(points[index + 1])) dots.push(svgElement("circle", { cx, cy, r: 2.5 }));
  });
  return svgElement("g", { class: `series ${style}` }, svgElement("path", { d: moves.join(" ") }), dots);
}

function legendItem({ name, style, points, summary }) {
  const sample = points.some(isDrawablePoint) && svgElement("path", { d: "M0,4 H32" });
  const key = svgElement("svg", { class: `series ${style}`, viewBox: "0 0 32 8", "aria-hidden": "true" }, sample);
  return element("li", {}, key, element("span", {}, element("b", {}, name), `: ${summary}`));
}

/** Each series is { name, style, points: [[step, value]], summary }. The summaries are the text alternative. */
function lineChart({ title, xLabel = "step", yLabel, series }) {
  const [left, right, top, bottom] = [52, CHART_WIDTH - 16, 26, 150];
  const legend = element("ul", { class: "key" }, series.map(legendItem));
  const points = series.flatMap((one) => one.points);
  const values = points.filter(isDrawablePoint).map(([, value]) => value);
  if (!values.length) return figure(title, legend);

  const xScale = linearScale(points.map(([step]) => step).filter(isDrawable), left, right, 1);
  const yScale = linearScale(values, bottom, top);
  const description = `${yLabel} by ${xLabel}. ${series.map(({ name, summary }) => `${name}: ${summary}`).join(". ")}`;
  const axes = [horizontalAxis(xScale, top, bottom, xLabel), verticalAxis(yScale, left, right, yLabel)];
  const lines = series.map((one) => seriesLine(one.points, one.style, xScale, yScale));
  return figure(title, drawing(bottom + 36, description, axes, lines), legend);
}

/** Each bar is { label, value, spread: [low, high] }. One with no value keeps its label and gets no bar. */
function barChart({ title, xLabel, bars }) {
  const [left, right, rowHeight] = [8, CHART_WIDTH - 30, 34];
  const hasLength = (value) => isDrawable(value) && value >= 0;
  const spreadOf = ({ spread }) => (asList(spread).length === 2 && spread.every(hasLength) ? spread : []);
  if (!bars.some(({ value }) => hasLength(value))) return null;

  const lengths = bars.flatMap((bar) => [bar.value, ...spreadOf(bar)]).filter(hasLength);
  const scale = linearScale([0, ...lengths], left, right);
  const caption = ({ label, value }) => `${label}: ${amountText(value) || "no value"}`;
  const rows = bars.map((bar, index) => {
    const y = index * rowHeight + 18;
    const [low, high] = spreadOf(bar).map(scale.place);
    return svgElement(
      "g",
      { class: "measure" },
      svgText(left + 3, y - 4, "start", caption(bar)),
      hasLength(bar.value) && svgElement("rect", { x: left, y, width: scale.place(bar.value) - left, height: 12 }),
      low && svgElement("path", { d: `M${low},${y + 2} v8 m0,-4 H${high} m0,-4 v8` }),
    );
  });
  const bottom = bars.length * rowHeight + 4;
  const description = `${xLabel}. ${bars.map(caption).join(". ")}`;
  return figure(title, drawing(bottom + 36, description, horizontalAxis(scale, 0, bottom, xLabel), rows));
}
