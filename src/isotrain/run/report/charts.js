// Draws the `charts` and the marks of the `runs` that the page has defined.
const mark = (x, color, dash) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color, dash, width: 1 } });
const shapes = runs.flatMap(({ colour, best, restarts }) => [
  ...restarts.map((step) => mark(step, colour, "dot")),
  ...(best === null ? [] : [mark(best, colour, "dash")]),
]);

function traces([number, { x, y, low, high }]) {
  const color = runs[number].colour;
  const edge = { x, mode: "lines", line: { color: color + "44", width: 0.5 }, hoverinfo: "skip" };
  const band = low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: color + "33" }] : [];
  const mode = x.length < 30 ? "lines+markers" : "lines";
  return [...band, { x, y, mode, line: { color, width: 1.5 }, hovertemplate: "%{y:.5~g}<extra></extra>" }];
}

document.querySelectorAll(".chart").forEach((element, number) => {
  const axis = { gridcolor: "#88888822", zeroline: false, automargin: true };
  const rangemode = element.dataset.fromZero ? "tozero" : "normal";
  const layout = {
    xaxis: { ...axis, tickformat: ",~f" }, yaxis: { ...axis, tickformat: ",.5~g", rangemode },
    shapes, showlegend: false, hovermode: "x", font: { color: "#808080", size: 11 },
    margin: { l: 44, r: 8, t: 8, b: 24 }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
  };
  Plotly.newPlot(element, charts[number].flatMap(traces), layout, { displayModeBar: false, responsive: true });
});
