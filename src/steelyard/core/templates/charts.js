for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  const house = {
    font: { family: getComputedStyle(chart).fontFamily, size: 13, color: "#1f2937" },
    margin: { l: 60, r: 20, t: 40, b: 50 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  Plotly.newPlot(chart, data, { ...house, ...layout }, {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtonsToRemove: ["select2d", "lasso2d"],
    toImageButtonOptions: { format: "svg" },
  });
}
