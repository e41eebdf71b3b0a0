// Line plots in SVG. The pointer or the arrow keys select an x, whose values the legend shows.

const PLOT = { width: 420, height: 150, left: 42, right: 14, top: 6, bottom: 20 };
const MARKER_LABEL_HEIGHT = 12;
const SERIES_STYLE_COUNT = 6;
const MAX_DOT_COUNT = 30;
const TIME_INTERVALS = [1, 5, 15, 60, 300, 900, 1800, 3600, 10800, 21600, 43200, 86400];

function createShape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Returns the least of 1, 2 or 5 times a power of 10 that is at least `minimum`.
function roundUpInterval(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= minimum * (1 - EPSILON));
}

function listTicks(low, high, interval) {
  const [first, last] = [
    Math.ceil(low / interval - EPSILON),
    Math.floor(high / interval + EPSILON),
  ];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * interval);
}

function getExtent(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  if (high - low > EPSILON * Math.max(1, Math.abs(high))) return [low, high];
  return [low >= 0 ? Math.max(low - 1, 0) : low - 1, high + 1];
}

function formatTime(seconds, start, end) {
  return new Date(1000 * seconds).toISOString().replace("T", " ").slice(start, end);
}

function formatPlotValue(plot, y, notation = "standard") {
  const style = plot.y_format === "percent" ? "percent" : "decimal";
  const value = Math.abs(y) < EPSILON ? 0 : y;
  return value.toLocaleString("en", { style, notation, maximumSignificantDigits: 3 });
}

function listXTicks(plot, low, high) {
  const minimum = Math.max((high - low) / 5, 1);
  if (plot.x_name !== "time")
    return listTicks(low, high, roundUpInterval(minimum)).map((x) => [x, formatCount(x + 0)]);
  const day = TIME_INTERVALS.at(-1);
  const interval =
    TIME_INTERVALS.find((seconds) => seconds >= minimum) ?? day * roundUpInterval(minimum / day);
  const slice = interval >= day ? [5, 10] : [high - low > day ? 5 : 11, interval < 60 ? 19 : 16];
  return listTicks(low, high, interval).map((x) => [x, formatTime(x, ...slice)]);
}

function drawAxes(svg, plot, points) {
  const { width, height, left, right, bottom } = PLOT;
  const top = PLOT.top + MARKER_LABEL_HEIGHT * Math.min(plot.markers.length, 3);
  const [xLow, xHigh] = getExtent([...points.map(([x]) => x), ...plot.markers.map(({ x }) => x)]);
  let [yLow, yHigh] = getExtent([...points.map(([, y]) => y), ...(plot.y_range ?? [])]);
  const interval = roundUpInterval((yHigh - yLow) / 5);
  yLow = interval * Math.floor(yLow / interval + EPSILON);
  yHigh = interval * Math.ceil(yHigh / interval - EPSILON);
  const scaleX = (x) => left + ((x - xLow) / (xHigh - xLow)) * (width - left - right);
  const scaleY = (y) => top + ((yHigh - y) / (yHigh - yLow)) * (height - top - bottom);
  for (const value of listTicks(yLow, yHigh, interval)) {
    const [y, label] = [scaleY(value), formatPlotValue(plot, value, "compact")];
    svg.append(
      createShape("path", { class: "grid", d: `M${left} ${y}H${width - right}` }),
      createShape("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label),
    );
  }
  for (const [x, label] of listXTicks(plot, xLow, xHigh))
    svg.append(
      createShape("text", { x: scaleX(x), y: height - 4, "text-anchor": "middle" }, label),
    );
  plot.markers.forEach(({ x: value, label }, index) => {
    const [x, y] = [scaleX(value), MARKER_LABEL_HEIGHT * (index % 3)];
    const [offset, anchor] = x > width / 2 ? [-4, "end"] : [4, "start"];
    svg.append(
      createShape("path", { class: "marker", d: `M${x} ${y + 2}V${height - bottom}` }),
      createShape(
        "text",
        { class: "marker", x: x + offset, y: y + 11, "text-anchor": anchor },
        label,
      ),
    );
  });
  return { scaleX, scaleY };
}

function renderPlot(plot) {
  const readout = createElement("span", "readout muted");
  const title = createElement("h2", "", plot.title, readout);
  const description = createElement("p", "muted", plot.description);
  const points = plot.series.flatMap((series) => series.points);
  if (!points.length) return createElement("figure", "card", title, "No data.", description);

  const svg = createShape("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, tabindex: 0 });
  Object.assign(svg, { role: "img", ariaLabel: `${plot.title} by ${plot.x_name}` });
  const { scaleX, scaleY } = drawAxes(svg, plot, points);
  const keys = plot.series.map((series, index) => {
    const className = `series-${index % SERIES_STYLE_COUNT}`;
    const coordinates = series.points.map(([x, y]) => [scaleX(x), scaleY(y)]);
    svg.append(createShape("polyline", { class: className, points: coordinates.join(" ") }));
    if (coordinates.length <= MAX_DOT_COUNT)
      for (const [cx, cy] of coordinates)
        svg.append(createShape("circle", { class: className, cx, cy, r: 2 }));
    return createElement("span", `key ${className}`, series.name, createElement("output"));
  });

  const xValues = [...new Set(points.map(([x]) => x))].sort((a, b) => a - b);
  const valuesBySeries = plot.series.map((series) => new Map(series.points));
  const cursor = svg.appendChild(createShape("path", { class: "cursor" }));
  let selectedIndex;
  const selectPoint = (index) => {
    selectedIndex = Math.max(0, Math.min(index, xValues.length - 1));
    const x = xValues[selectedIndex];
    cursor.setAttribute("d", `M${scaleX(x)} ${PLOT.top}V${PLOT.height - PLOT.bottom}`);
    readout.textContent =
      plot.x_name === "time" ? `${formatTime(x, 0, 19)} UTC` : `${plot.x_name} ${formatCount(x)}`;
    valuesBySeries.forEach((values, index) => {
      keys[index].lastChild.value = values.has(x) ? formatPlotValue(plot, values.get(x)) : "";
    });
  };
  svg.onpointermove = (event) => {
    const x = (event.offsetX * PLOT.width) / svg.clientWidth;
    const distances = xValues.map((value) => Math.abs(scaleX(value) - x));
    selectPoint(distances.indexOf(getExtent(distances)[0]));
  };
  svg.onkeydown = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!offset) return;
    event.preventDefault();
    selectPoint(selectedIndex + offset);
  };
  selectPoint(Infinity);
  return createElement("figure", "card", title, svg, createElement("p", "keys", keys), description);
}
