// Draws each chart once it is unfolded, laid out for the width that it has. Sizes are in pixels.
const NARROW = 560, SMALLEST_TYPE = 9;
const MARGIN = { l: 60, r: 20, t: 40, b: 50 };
const family = getComputedStyle(document.body).fontFamily;
const ruler = document.createElement("canvas").getContext("2d");
const hasTouch = matchMedia("(any-pointer: coarse)").matches;

function measure(text, size = 12) {
  ruler.font = `${size}px ${family}`;
  const lines = String(text).replace(/&#?\w+;/g, "&").split("<br>");
  return Math.max(...lines.map((line) => ruler.measureText(line).width));
}

// Breaks a label into lines, and a word only if it must. An escaped character stays whole.
function wrap(text, room, size = 12) {
  const lines = [""];
  for (const word of String(text).match(/[^ .,/_-]+[ .,/_-]*|[ .,/_-]+/g) ?? []) {
    for (const part of measure(word.trim(), size) > room ? word.match(/&#?\w+;|[^]/gu) : [word]) {
      if (lines.at(-1) && measure((lines.at(-1) + part).trim(), size) > room) lines.push("");
      lines[lines.length - 1] += part;
    }
  }
  return lines.join("<br>");
}

const widest = (texts, size) => Math.max(0, ...texts.map((text) => measure(text, size)));
const depth = (texts) => Math.max(1, ...texts.map((text) => text.split("<br>").length));
const axesOf = (layout, key) => Object.keys(layout).filter((name) => name.startsWith(`${key}axis`));

// Gives the names along an axis, and spells out those of categories so that they can be changed.
function names({ data, layout }, key) {
  const axis = layout[`${key}axis`];
  const values = [...(axis.categoryarray ?? []), ...data.flatMap((trace) => trace[key] ?? [])];
  if (!axis.ticktext && values.some((value) => typeof value === "string")) {
    axis.tickvals = [...new Set(values)];
    axis.ticktext = axis.tickvals.map(String);
  }
  return axis.ticktext ?? [];
}

// A drawing has a width of its own. It is pressed together sideways, so its type stays readable.
function squeeze({ data, layout }, plot, width) {
  const { margin } = layout, full = layout.width - margin.l - margin.r;
  if (width < NARROW) {
    Object.assign(margin, { l: 2, r: 2 });
    layout.yaxis.showticklabels = false;
  }
  plot.width = Math.min(full, width - margin.l - margin.r);
  const scale = plot.width / full, smaller = (size) => Math.max(SMALLEST_TYPE, size * scale);
  for (const box of scale < 1 ? layout.annotations : []) {
    const room = Math.min(box.width * scale * 1.3, box.width, plot.width - 2);
    box.font.size = smaller(box.font.size * Math.min(1.6, 1 / scale));
    box.text = wrap(box.text, Math.max(room, 24), box.font.size);
    box.width = Math.max(room, measure(box.text, box.font.size));
    box.height = Math.max(box.height, depth([box.text]) * 1.3 * box.font.size);
  }
  for (const { line, marker, textfont } of data) {
    if (line) line.width = Math.max(1, line.width * scale);
    if (marker) [marker.size, textfont.size] = [marker.size, textfont.size].map(smaller);
    if (marker && scale < 0.7) marker.line.width = 0;
  }
}

// Long names take more lines, and their rows grow to hold them.
function fitRows(figure, plot, width) {
  const { layout } = figure, axis = layout.yaxis, rows = names(figure, "y");
  if (!rows.length) return;
  const size = Math.max(11, axis.tickfont?.size ?? 12);
  const isSquare = String(rows) === String(layout.xaxis.ticktext);
  const columns = isSquare ? rows.length * (axis.tickfont?.size ?? 12) + layout.margin.l + 90 : 0;
  if (width >= Math.max(NARROW, columns) && widest(rows, size) < 0.4 * width) return;
  // The columns of a square table have no room for names, so they take the rows' numbers.
  if (isSquare) {
    axis.ticktext = rows.map((name, index) => `${index + 1}. ${name}`);
    Object.assign(layout.xaxis, { ticktext: rows.map((_, index) => `${index + 1}`), tickangle: 0 });
    layout.xaxis.tickfont = { size };
    layout.margin.b = 30;
  }
  axis.ticktext = axis.ticktext.map((name) => wrap(name, 0.4 * width, size));
  axis.tickfont = { size };
  layout.margin.l = widest(axis.ticktext, size) + (axis.title ? 32 : 8);
  const needs = axis.ticktext.slice(1).map((name, at) => depth([name]) + depth([axis.ticktext[at]]));
  plot.height = Math.max(plot.height, rows.length * (Math.max(2, ...needs) / 2 * (size + 3) + 3));
}

// Panels that stand side by side go one under another, on one scale.
function stack({ data, layout }, plot) {
  const panels = axesOf(layout, "x"), each = 150, gap = 62;
  plot.height = panels.length * (each + gap) - gap;
  const first = { ...layout.yaxis };
  panels.forEach((name, index) => {
    const suffix = name.slice(5), top = 1 - index * (each + gap) / plot.height;
    const domain = [Math.max(0, top - each / plot.height), top];
    Object.assign(layout[name], { domain: [0, 1], anchor: `y${suffix}` });
    layout[`yaxis${suffix}`] = { ...structuredClone(first), domain, anchor: `x${suffix}` };
    if (suffix) layout[`yaxis${suffix}`].matches = "y";
  });
  for (const trace of data) trace.yaxis = trace.xaxis.replace("x", "y");
}

// Numbers that do not fit a heat map's cells are left to a tap. Tells whether any were.
function fitCells(figure, map, plot, width) {
  const { layout } = figure, axis = layout.xaxis;
  if (width < NARROW) {
    const title = { ...map.colorbar.title, side: "top" };
    Object.assign(map.colorbar, { orientation: "h", thickness: 10, y: 1, yanchor: "bottom", title });
    Object.assign(map.colorbar, { tickangle: 0, nticks: 5, tickfont: { size: 11 } });
    layout.margin.t = title.text ? 70 : 50;
  } else plot.width -= 70;
  const columns = names(figure, "x"), cell = plot.width / map.z[0].length;
  if (columns.every((name) => name.length < 4)) {
    // Counted off, they can be thinned. The last may be a word, and stays.
    const step = Math.ceil((widest(columns.slice(0, -1)) + 4) / cell), last = columns.length - 1;
    const clear = (measure(columns.at(-1) ?? "") + measure(columns.at(-2) ?? "")) / 2 + 2;
    const isKept = (_, at) => at === last || (at % step === 0 && (last - at) * cell >= clear);
    if (columns.length) {
      axis.tickvals = axis.tickvals.filter(isKept);
      Object.assign(axis, { ticktext: columns.filter(isKept), tickangle: 0 });
    }
  }
  const notes = layout.annotations ?? [];
  const isCrowded = notes.some((note) => measure(note.text, SMALLEST_TYPE) > cell)
    || (Boolean(map.texttemplate) && measure("-0.00", SMALLEST_TYPE) + 4 > cell);
  for (const note of notes) {
    const fitting = note.font.size * cell / measure(note.text, note.font.size);
    note.font.size = Math.max(SMALLEST_TYPE, Math.min(note.font.size, fitting));
  }
  if (isCrowded) [layout.annotations, map.texttemplate] = [[], ""];
  return isCrowded;
}

// Changes a figure to suit a width, and gives the size that the area within its axes should have.
function fit(figure, width) {
  const { data, layout } = figure, isNarrow = width < NARROW;
  const margin = layout.margin = { ...MARGIN, ...layout.margin };
  const plot = { height: (layout.height ?? 420) - margin.t - margin.b };
  const map = data.find((trace) => trace.type === "heatmap");
  layout.xaxis ??= {};
  layout.yaxis ??= {};
  margin.t = 28;
  if (layout.width) squeeze(figure, plot, width);
  else {
    if (isNarrow) Object.assign(margin, { l: 44, r: 14, t: 12 });
    if (isNarrow && !names(figure, "y").length) plot.height = Math.min(plot.height, width);
    fitRows(figure, plot, width);
    plot.width = width - margin.l - margin.r;
    if (map) plot.isCrowded = fitCells(figure, map, plot, width);
    if (isNarrow && layout.xaxis2) stack(figure, plot);
  }
  for (const [key, room] of [["x", plot.width], ["y", plot.height]]) {
    for (const axis of axesOf(layout, key).map((name) => layout[name])) {
      // Plotly takes a drag on an axis for a pan, which would keep a finger from scrolling.
      Object.assign(axis, { automargin: !layout.width, fixedrange: hasTouch });
      Object.assign(axis, { autotickangles: [0, 90], ticklabelstandoff: axis.ticklabelstandoff ?? 3 });
      if (axis.title) axis.title = { text: wrap(axis.title.text, room, 13), font: { size: 13 }, standoff: 8 };
    }
  }
  for (const trace of data) if (trace.name) trace.name = wrap(trace.name, plot.width - 50, 13);
  layout.legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom", maxheight: 2000 };
  layout.font = { family, size: isNarrow ? 12 : 13, color: "#1f2937" };
  layout.dragmode = hasTouch ? false : "zoom";
  layout.width = layout.width ? plot.width + margin.l + margin.r : width;
  layout.height = plot.height + margin.t + margin.b;
  return plot;
}

// Plotly's own menu can be wider than a phone, and takes no keys.
function addMenu(chart, buttons) {
  const menu = document.createElement("select");
  menu.ariaLabel = `What "${chart.ariaLabel}" shows`;
  const plain = (label) => new DOMParser().parseFromString(label, "text/html").body.textContent;
  menu.append(...buttons.map(({ label }) => new Option(plain(label))));
  menu.onchange = () => Plotly.update(chart, ...structuredClone(buttons[menu.selectedIndex].args));
  chart.before(menu);
  return menu;
}

async function draw(chart) {
  const width = chart.clientWidth;
  if (!width || width === chart.drawnAt || chart.closest("details:not([open])")) return;
  chart.drawnAt = width;
  const { data, layout: { updatemenus, ...layout } } = JSON.parse(chart.nextElementSibling.textContent);
  if (updatemenus) chart.menu ??= addMenu(chart, updatemenus[0].buttons);
  const plot = fit({ data, layout }, width);
  chart.parentElement.classList.toggle("crowded", Boolean(plot.isCrowded));
  await Plotly.newPlot(chart, data, layout, {
    displayModeBar: hasTouch || width < NARROW ? false : "hover",
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtonsToRemove: ["select2d", "lasso2d"],
    toImageButtonOptions: { format: "svg" },
  });
  // A legend and labels take their room from the axes, so the chart grows to give it back.
  const areas = [...chart.querySelectorAll(".nsewdrag")].map((area) => area.getBoundingClientRect());
  const lost = plot.height - Math.max(...areas.map((a) => a.bottom)) + Math.min(...areas.map((a) => a.top));
  if (lost > 2 && width === chart.drawnAt) await Plotly.relayout(chart, { height: layout.height + lost });
  if (chart.menu?.selectedIndex) await chart.menu.onchange();
  chart.dataset.drawn = width;
}

const charts = document.querySelectorAll(".chart"), drawAll = () => charts.forEach(draw);
// Drawing changes a chart's height, which must not happen while the observer reports.
const resizing = new ResizeObserver(() => setTimeout(drawAll));
for (const chart of charts) resizing.observe(chart);
document.addEventListener("toggle", drawAll, true);

function unfoldTarget() {
  const fold = document.getElementById(location.hash.slice(1));
  if (!fold?.matches("details.fold")) return;
  fold.open = true;
  fold.scrollIntoView(); // which the page was too short for while it was folded
}
addEventListener("hashchange", unfoldTarget);
// A second click on one link changes no address.
document.querySelector(".contents")?.addEventListener("click", ({ target }) => {
  if (target.hash && target.hash === location.hash) unfoldTarget();
});
addEventListener("beforeprint", () => {
  for (const fold of document.querySelectorAll("details.fold")) fold.open = true;
  drawAll();
});
unfoldTarget();
drawAll();
