// The fp16 suite: loss against the CPU twin, errors in inference, and probes of single ops.

function lossSummary(losses) {
  if (!losses.length) return "not recorded";
  const [finite, broken] = partition([...losses.keys()], (step) => Number.isFinite(losses[step]));
  const course = finite.length && `${numberText(losses[finite[0]])} to ${numberText(losses[finite.at(-1)])}`;
  const gaps = broken.length && `not finite at ${counted(broken.length, "step")}, first at step ${broken[0]}`;
  return [course, gaps].filter(Boolean).join("; ");
}

function lossChart(cell) {
  const series = [
    ["device", "solid", asList(cell.metrics.loss)],
    ["CPU twin", "dashed", asList(cell.metrics.cpu_loss)],
  ].map(([name, style, losses]) => ({ name, style, points: [...losses.entries()], summary: lossSummary(losses) }));
  return series.some(({ points }) => points.length) && lineChart({ title: cellTitle(cell), yLabel: "loss", series });
}

function denormalTexts(flushes) {
  const where = (answer) => Object.keys(asRecord(flushes)).filter((path) => flushes[path] === answer).join(", ");
  return [
    labelled("flushed to zero in", where(true)),
    labelled("kept in", where(false)),
    labelled("unknown in", where(null)),
  ];
}

function fp16View(suiteCells) {
  const [training, others] = partition(suiteCells, (cell) => cell.phase === "training");
  const [inference, probes] = partition(others, (cell) => cell.phase === "inference");
  return stacked(
    cellTable(training, {
      title: "Training",
      columns: {
        "Last loss": (metrics) => amountText(asList(metrics.loss).at(-1)),
        "Last loss on the CPU": (metrics) => amountText(asList(metrics.cpu_loss).at(-1)),
        "Largest gradient error": (metrics) => amountText(metrics.max_gradient_error),
      },
      charts: (shownCells) => shownCells.map(lossChart),
    }),
    cellTable(inference, {
      title: "Inference",
      columns: {
        "Output error": (metrics) => amountText(metrics.output_error),
        "First wrong module": (metrics) => asText(metrics.first_wrong_module),
      },
    }),
    cellTable(probes, {
      title: "Op probes",
      columns: {
        Error: (metrics) => amountText(metrics.error),
        "Denormals (not a failure)": (metrics) => denormalTexts(metrics.flushes),
      },
    }),
  );
}
