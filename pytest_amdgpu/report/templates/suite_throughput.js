// The throughput suite. Workloads differ by orders of magnitude, so each gets a chart with a scale of its own.

function workloadChart([name, workloadCells]) {
  const bars = workloadCells.map(({ dtype, phase, metrics }) => ({
    label: `${phase}, ${dtype}`,
    value: metrics.samples_per_second,
    spread: metrics.quartiles,
  }));
  bars.sort((a, b) => b.label.localeCompare(a.label, "en"));
  return barChart({ title: name, xLabel: "samples a second (median and quartiles)", bars });
}

function loaderChart(cell) {
  const bars = Object.entries(asRecord(cell.metrics.loaders)).map(([label, value]) => ({ label, value }));
  return barChart({ title: cell.name, xLabel: "samples a second", bars });
}

const variantText = (variant) => [ratioText(variant?.speedup), asText(variant?.verdict)].filter(Boolean).join(", ");

/** From the two rows that the reader sees. The saved ratio is against a float32 timing of its own, and may differ. */
function speedupOverFloat32({ suite, name, dtype, phase, metrics }) {
  if (dtype === "float32") return "";
  const usual = cellsById.get(`${suite}/${name}/float32/${phase}`)?.metrics ?? {};
  const speeds = [metrics.samples_per_second, usual.samples_per_second];
  if (!speeds.every((speed) => isDrawable(speed) && speed > 0)) return ratioText(metrics.float16_speedup);
  const [[low, high], [usualLow, usualHigh]] = [metrics, usual].map((one) => asList(one.quartiles).filter(isDrawable));
  return ratioText(speeds[0] / speeds[1]) + (low <= usualHigh && usualLow <= high ? ", within the noise" : "");
}

function throughputView(suiteCells) {
  const [loaders, workloads] = partition(suiteCells, (cell) => cell.name === "dataloader");
  return stacked(
    cellTable(workloads, {
      columns: {
        "Samples a second": (metrics) => [
          amountText(metrics.samples_per_second),
          labelled("quartiles", asList(metrics.quartiles).map(amountText).join("–")),
          labelled("batch of", amountText(metrics.batch_size)),
        ],
        Step: (metrics) => [
          secondsText(metrics.step_seconds),
          labelled("first:", secondsText(metrics.first_step_seconds)),
        ],
        Phases: (metrics) => entryTexts(metrics.phase_seconds, secondsText),
        Speedup: (metrics, cell) => [
          labelled("over CPU:", ratioText(metrics.cpu_speedup)),
          labelled("over float32:", speedupOverFloat32(cell)),
        ],
      },
      remarks: (metrics) => entryTexts(metrics.variants, variantText),
      charts: (shownCells) => [...groupBy(shownCells, (cell) => cell.name)].map(workloadChart),
    }),
    cellTable(loaders, {
      title: "Data loading",
      columns: { "Samples a second": (metrics) => entryTexts(metrics.loaders, amountText) },
      charts: (shownCells) => shownCells.map(loaderChart),
    }),
  );
}
