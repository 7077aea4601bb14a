// The memory suite: growth from step to step, and the largest batch that fits.

const SHAPE_MODES = ["fixed shapes", "changing shapes"];
const GAUGE_STYLES = { device: "solid", "live tensors": "dashed", "host heap": "dotted", host: "dash-dotted" };

function growthSinceFirstSample(samples) {
  const first = samples.find(isDrawable);
  return samples.map((sample) => (isDrawable(sample) ? sample - first : null));
}

function growthSummary(growth, perStep) {
  const last = growth.findLast(Number.isFinite);
  if (last === undefined) return NOT_MEASURABLE;
  const rate = Number.isFinite(perStep) ? `${bytesText(perStep)} a step` : `rate ${NOT_MEASURABLE}`;
  return `${rate}, ${bytesText(last)} in all`;
}

function growthChart(cell, mode) {
  if (!isRecord(cell.metrics[mode])) return null;
  const { steps, bytes, growth_per_step: perStep } = cell.metrics[mode];
  const growths = Object.keys(GAUGE_STYLES).map((gauge) => growthSinceFirstSample(asList(bytes?.[gauge])));
  const unit = byteUnit(growths.flat().reduce((largest, growth) => Math.max(largest, Math.abs(growth)), 0));
  const series = Object.entries(GAUGE_STYLES).map(([name, style], gauge) => ({
    name,
    style,
    points: growths[gauge].map((growth, index) => [asList(steps)[index], growth === null ? null : growth / unit.bytes]),
    summary: growthSummary(growths[gauge], perStep?.[name]),
  }));
  const yLabel = `growth since the first sample (${unit.name})`;
  return lineChart({ title: `${cellTitle(cell)} · ${mode}`, yLabel, series });
}

function memoryView(suiteCells) {
  const [batchSearches, loops] = partition(suiteCells, (cell) => cell.name.endsWith(".max_batch"));
  return stacked(
    cellTable(loops, {
      title: "Growth",
      columns: {
        Peak: (metrics) => bytesText(metrics.peak_bytes),
        "Live tensors": (_, { figures }) => bytesText(figures.tensor_bytes),
        "Growth a step": (_, { figures }) => [
          bytesText(figures.growth_bytes),
          labelled("on the host:", bytesText(figures.host_growth_bytes)),
        ],
        "Freed by emptying the cache": (metrics) => bytesText(metrics.emptied_bytes),
      },
      charts: (shownCells) => shownCells.flatMap((cell) => SHAPE_MODES.map((mode) => growthChart(cell, mode))),
    }),
    cellTable(batchSearches, {
      title: "Largest batch",
      columns: {
        Samples: (metrics) => amountText(metrics.largest_batch),
        "Limited by": (metrics) => asText(metrics.limited_by),
      },
    }),
  );
}
