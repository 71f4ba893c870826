// The chart of memory against the limit: stacked areas, by use or by model.

import { byId, element, formatBytes } from "./dom.js";

const MOST_POINTS = 600; // ten minutes
const LEAST_SECONDS = 60;
const HEIGHT = 280;
const NUM_COLOURS = 8; // --series-N in the style sheet

const points = []; // {time, limit, resident, use, model}; the last two map names to bytes
let plot = null;
let plotted = ""; // the series and colours that `plot` was made for

const sum = (values) => values.reduce((total, value) => total + value, 0);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const seriesColour = (index) => colour(`series-${index % NUM_COLOURS}`);

export function addPoint(scrape) {
  const shared = scrape.total("ebbtide:memory_shared_bytes");
  const requests = scrape.total("ebbtide:memory_shared_bytes", { use: "requests" });
  const uses = { Runtime: shared - requests, Requests: requests, ...scrape.memoryOf() };
  const ofModel = (name) => sum(Object.values(scrape.memoryOf({ model_name: name })));
  points.push({
    time: scrape.time,
    limit: scrape.total("ebbtide:memory_limit_bytes"),
    resident: scrape.isOnGpu ? null : scrape.total("ebbtide:memory_resident_bytes"),
    use: new Map(Object.entries(uses)),
    model: new Map([["Shared", shared], ...scrape.models.map((name) => [name, ofModel(name)])]),
  });
  if (points.length > MOST_POINTS) points.shift();
}

export function drawChart() {
  const width = byId("chart").clientWidth;
  if (!points.length || !width) return;
  const grouping = byId("grouping").value;
  const names = [...new Set(points.flatMap((point) => [...point[grouping].keys()]))];
  const wanted = JSON.stringify([names, colour("text")]);
  if (wanted !== plotted) {
    plot?.destroy();
    plot = new uPlot(optionsFor(names, width), [], byId("chart"));
    plotted = wanted;
  }
  // Each area reaches from zero to its top, and the tallest is painted first.
  const tops = names.map((_, index) =>
    points.map((point) => sum(names.slice(0, index + 1).map((name) => point[grouping].get(name) ?? 0))),
  );
  const column = (field) => points.map((point) => point[field]);
  plot.setSize({ width, height: HEIGHT });
  plot.setData([column("time"), ...tops.reverse(), column("resident"), column("limit")]);
  showLegend(names, points.at(-1), grouping);
}

function optionsFor(names, width) {
  const line = { points: { show: false } };
  const areas = names.map((_, index) => ({ ...line, width: 0, fill: seriesColour(index) }));
  const axis = { stroke: colour("faint"), grid: { stroke: colour("line") }, ticks: { show: false } };
  const clock = (time) => new Date(time * 1000).toLocaleTimeString();
  return {
    width,
    height: HEIGHT,
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - LEAST_SECONDS), last] },
      y: { range: ({ data }) => [0, 1.05 * highest(data)] },
    },
    axes: [
      { ...axis, space: 110, values: (_, times) => times.map(clock) },
      {
        ...axis,
        size: 76,
        incrs: Array.from({ length: 24 }, (_, power) => 2 ** (20 + power)),
        values: (_, sizes) => sizes.map(formatBytes),
      },
    ],
    series: [
      {},
      ...areas.reverse(),
      { ...line, width: 2, stroke: colour("text") },
      { ...line, width: 2, stroke: colour("danger"), dash: [8, 5] },
    ],
  };
}

function highest(data) {
  const series = data.slice(1, byId("zoom").checked ? -1 : undefined);
  return Math.max(1, ...series.map((values) => Math.max(...values)));
}

function showLegend(names, point, grouping) {
  const entry = (name, bytes, background, className = "") => {
    const swatch = element("i", { className });
    swatch.style.background = background;
    return element("li", {}, swatch, element("span", {}, name), element("b", {}, formatBytes(bytes)));
  };
  const isOnGpu = point.resident === null;
  byId("resident-hint").hidden = isOnGpu;
  byId("memory-title").textContent = isOnGpu ? "GPU memory" : "Memory";
  byId("legend").replaceChildren(
    entry("Limit", point.limit, colour("danger"), "line"),
    ...(isOnGpu ? [] : [entry("Resident", point.resident, colour("text"), "line")]),
    ...names.map((name, index) => entry(name, point[grouping].get(name) ?? 0, seriesColour(index))),
  );
}

byId("grouping").onchange = drawChart;
byId("zoom").onchange = drawChart;
addEventListener("resize", drawChart);
