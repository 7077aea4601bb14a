// The export suite.

function cpuNodeTexts(nodes) {
  return isRecord(nodes) && Object.keys(nodes).length === 0 ? "none" : entryTexts(nodes, amountText);
}

function exportView(suiteCells) {
  return cellTable(suiteCells, {
    columns: {
      "Output error": (metrics) => amountText(metrics.output_error),
      "ONNX provider": (metrics) => asText(metrics.provider),
      "ONNX nodes on the CPU": (metrics) => cpuNodeTexts(metrics.cpu_nodes),
    },
  });
}
