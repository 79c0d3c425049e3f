// Draws the `charts` and the marks of the `runs` that the page has defined.
const mark = (x, color, dash) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color, dash, width: 1 } });
const shapes = runs.flatMap(({ colour, best, restarts }) => [
  ...restarts.map((step) => mark(step, colour, "dot")),
  ...(best === null ? [] : [mark(best, colour, "dash")]),
]);

// An exponential moving average, corrected so that its first points aren't pulled towards zero.
function smoothed(values, weight) {
  let sum = 0, total = 0;
  return values.map((value) => {
    sum = weight * sum + value;
    total = weight * total + 1;
    return sum / total;
  });
}

function traces([number, { x, y, low, high }, isValidation], smoothing) {
  const color = runs[number].colour;
  if (isValidation) {
    const marker = { symbol: "diamond", size: 9, line: { color: "#ffffff", width: 1 } };
    return [{ x, y, marker, mode: "lines+markers", line: { color, width: 1, dash: "dot" }, hovertemplate: "validation %{y:.5~g}<extra></extra>" }];
  }
  const faint = { x, mode: "lines", line: { color: color + "44", width: 0.8 }, hoverinfo: "skip" };
  const band = low ? [{ ...faint, y: low }, { ...faint, y: high, fill: "tonexty", fillcolor: color + "33" }] : [];
  const raw = smoothing && !low ? [{ ...faint, y }] : [];
  const mode = x.length < 30 ? "lines+markers" : "lines";
  return [...band, ...raw, { x, y: smoothed(y, smoothing), mode, line: { color, width: 1.5 }, hovertemplate: "%{y:.5~g}<extra></extra>" }];
}

function draw(element, curves) {
  const isLoss = element.id === "loss";
  const smoothing = isLoss ? Number(document.getElementById("smoothing").value) : 0;
  const type = isLoss && document.getElementById("log-scale").checked ? "log" : "linear";
  const axis = { gridcolor: "#88888822", zeroline: false, automargin: true };
  const rangemode = element.dataset.fromZero ? "tozero" : "normal";
  const layout = {
    xaxis: { ...axis, tickformat: ",~f" }, yaxis: { ...axis, tickformat: ",.5~g", rangemode, type },
    shapes, showlegend: false, hovermode: "x", font: { color: "#808080", size: 11 }, uirevision: type,
    margin: { l: 44, r: 8, t: 8, b: 24 }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
  };
  Plotly.react(element, curves.flatMap((curve) => traces(curve, smoothing)), layout, { displayModeBar: false, responsive: true });
}

document.querySelectorAll(".chart").forEach((element, number) => {
  draw(element, charts[number]);
  if (element.id === "loss") {
    document.querySelectorAll("input").forEach((input) => input.addEventListener("input", () => draw(element, charts[number])));
  }
});
