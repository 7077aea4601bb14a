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

/** The one figure for float16: the saved one, whose two sides were timed together. A machine's speed drifts. */
function speedupOverFloat32({ float16_speedup: speedup, reference_samples_per_second: usual }) {
  const against = labelled(", at", amountText(usual));
  return labelled("over float32:", ratioText(speedup) && `${ratioText(speedup)} (timed alongside${against})`);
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
        Speedup: (metrics) => [labelled("over CPU:", ratioText(metrics.cpu_speedup)), speedupOverFloat32(metrics)],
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
