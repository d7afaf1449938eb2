// The uPlot charts. An update sets new data on the existing plot, so that the cursor and tooltip stay in position.

import { createElement } from "./dom.js";
import {
  CLOCK_FORMAT,
  formatBucketTime,
  formatCompactNumber,
  formatNumber,
  formatPercentChange,
  formatTime,
  parseTime,
} from "./format.js";
import { DAY_S, state } from "./state.js";

const IMPULSE_KINDS = ["surge", "drop"];
const FONT_FAMILY = "system-ui, sans-serif";
const FONT_SIZE_PX = 12;
const TOOLTIP_MARGIN_PX = 12;
const MIN_TOOLTIP_LEFT_PX = -40;
const plotsByContainer = new Map();
const resizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) plotsByContainer.get(target)?.setSize(getSize(target));
});

/** Return the inner width and height of `container`, in CSS pixels. */
function getSize(container) {
  return { width: container.clientWidth, height: container.clientHeight };
}

/** Return the color of the CSS variable `--{name}` in the current theme, in a form that a canvas accepts. */
function resolveColor(name) {
  const probe = document.body.appendChild(createElement("i"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

/** Destroy the charts whose containers have left the document, and the others too if `includeAttached`. */
export function destroyCharts({ includeAttached }) {
  for (const [container, plot] of plotsByContainer) {
    if (includeAttached || !container.isConnected) {
      plot.destroy();
      plotsByContainer.delete(container);
      resizeObserver.unobserve(container);
    }
  }
}

/** Show `tooltip` at the cursor of `plot`, with the text of `describePoint(index)`. Without a cursor, hide it. */
function updateTooltip(plot, tooltip, describePoint) {
  const { idx: index, left } = plot.cursor;
  tooltip.hidden = index == null || left < 0;
  if (tooltip.hidden) return;
  tooltip.textContent = describePoint(index);
  const isInRightHalf = left > plot.over.clientWidth / 2;
  const tooltipLeft = isInRightHalf ? left - tooltip.offsetWidth - TOOLTIP_MARGIN_PX : left + TOOLTIP_MARGIN_PX;
  tooltip.style.left = `${Math.max(tooltipLeft, MIN_TOOLTIP_LEFT_PX)}px`;
}

/**
 * Show `data` in the chart in `container`, which is created if it does not exist.
 * @param {HTMLElement} container
 * @param {Array<Array<?number>>} data - The times in Unix seconds, then the values of each series.
 * @param {function(): Object} createOptions - Returns the uPlot options. It is called only for a new chart.
 * @param {function(number): string} describePoint - Returns the tooltip for an index of `data`.
 */
function drawChart(container, data, createOptions, describePoint) {
  container.describePoint = describePoint;
  if (plotsByContainer.has(container)) {
    plotsByContainer.get(container).setData(data);
    return;
  }
  const tooltip = createElement("div", { className: "tooltip", hidden: true });
  const chartOptions = createOptions();
  const options = {
    ...getSize(container),
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false } },
    tzDate: (timeS) => uPlot.tzDate(new Date(1000 * timeS), state.timeZone),
    ...chartOptions,
    hooks: { ...chartOptions.hooks, setCursor: [(plot) => updateTooltip(plot, tooltip, container.describePoint)] },
  };
  const plot = new uPlot(options, data, container);
  plot.over.append(tooltip);
  plotsByContainer.set(container, plot);
  resizeObserver.observe(container);
}

/**
 * Return uPlot's options for the time axis and the value axis.
 * @param {function(number, number): string} formatTimeTick - Takes a tick's time and the tick interval, in seconds.
 * @param {function(number): string} formatValueTick
 * @param {Object} timeSpacing - The time axis's `space` or `splits` options.
 */
function createAxes(formatTimeTick, formatValueTick, timeSpacing) {
  const common = { stroke: resolveColor("muted"), font: `${FONT_SIZE_PX}px ${FONT_FAMILY}`, ticks: { show: false } };
  const timeAxis = {
    ...common,
    ...timeSpacing,
    grid: { show: false },
    size: 28,
    values: (_plot, ticks, _axis, _space, intervalS) => ticks.map((timeS) => formatTimeTick(timeS, intervalS)),
  };
  const valueAxis = {
    ...common,
    grid: { stroke: resolveColor("border"), width: 1 },
    size: 54,
    values: (_plot, ticks) => ticks.map(formatValueTick),
  };
  return [timeAxis, valueAxis];
}

/** Return the label of the tick at `timeS`: a year, month, date or time of day, to suit ticks `intervalS` apart. */
function formatTrafficTick(timeS, intervalS) {
  if (intervalS >= 28 * DAY_S) {
    const isJanuary = Number(formatTime(timeS, { month: "numeric" })) === 1;
    return formatTime(timeS, isJanuary ? { year: "numeric" } : { month: "short" });
  }
  const timeOfDay = formatTime(timeS, CLOCK_FORMAT);
  const isDateTick = intervalS >= DAY_S || timeOfDay === "00:00";
  return isDateTick ? formatTime(timeS, { day: "numeric", month: "short" }) : timeOfDay;
}

/** Shade the area of `plot` after `startS` with `fillColor`, and draw its edge and "Forecast" in `labelColor`. */
function shadeForecastArea(plot, startS, fillColor, labelColor) {
  const { ctx: context, bbox: bounds } = plot;
  const left = Math.max(plot.valToPos(startS, "x", true), bounds.left);
  context.save();
  context.fillStyle = fillColor;
  context.fillRect(left, bounds.top, bounds.left + bounds.width - left, bounds.height);
  context.fillStyle = labelColor;
  context.fillRect(left, bounds.top, 1, bounds.height);
  context.font = `${FONT_SIZE_PX * devicePixelRatio}px ${FONT_FAMILY}`;
  context.textAlign = "left";
  context.textBaseline = "top";
  context.fillText("Forecast", left + 7 * devicePixelRatio, bounds.top + 5 * devicePixelRatio);
  context.restore();
}

/** Return the indices of the values in a series of `plot` that have no neighbor, and so are on no line segment. */
function findIsolatedPoints(plot, seriesIndex) {
  const values = plot.data[seriesIndex];
  const indices = [...values.keys()];
  return indices.filter((index) => values[index] != null && values[index - 1] == null && values[index + 1] == null);
}

/** Return uPlot's options for the traffic chart in `container`. The series are in the order of `drawTrafficChart`. */
function createTrafficOptions(container) {
  const textColor = resolveColor("text");
  const labelColor = resolveColor("muted");
  const areaColor = resolveColor("forecast-area");
  const upperSeries = { points: { show: false }, width: 0, stroke: "transparent" };
  const lowerSeries = { ...upperSeries };
  const expectedSeries = { points: { show: false }, width: 1.5, stroke: resolveColor("accent") };
  const viewsSeries = {
    width: 1.5,
    stroke: textColor,
    points: { show: false, filter: findIsolatedPoints, size: 4, fill: textColor },
  };
  const impulseSeries = IMPULSE_KINDS.map(resolveColor).map((color) => ({
    paths: () => null,
    points: { show: true, size: 7, fill: color, stroke: color },
  }));
  return {
    padding: [8, 20, 0, 0],
    scales: { y: { range: (_plot, _min, max) => [0, Math.max(1.08 * max, 1)] } },
    axes: createAxes(formatTrafficTick, formatCompactNumber, { space: 80 }),
    series: [{}, upperSeries, lowerSeries, expectedSeries, viewsSeries, ...impulseSeries],
    bands: [{ series: [1, 2], fill: resolveColor("band") }],
    hooks: { drawAxes: [(plot) => shadeForecastArea(plot, container.forecastStartS, areaColor, labelColor)] },
  };
}

/** Return the tooltip of a bucket: its time, its views if it `isPast`, and any forecast. */
function describeBucket({ timeS, views, expected, lower, upper }, isPast) {
  const lines = [formatBucketTime(timeS)];
  if (isPast) lines.push(views == null ? "Not measured" : `${formatNumber(views)} views`);
  if (expected != null) {
    lines.push(`${formatNumber(expected)} expected (${formatNumber(lower)} to ${formatNumber(upper)})`);
  }
  return lines.join("\n");
}

/**
 * Draw the views, the forecast with its interval, and the impulses in `container`.
 * @param {HTMLElement} container
 * @param {import("./views.js").Bucket[]} past - The closed buckets, oldest first.
 * @param {import("./views.js").Bucket[]} future - The forecast buckets.
 */
export function drawTrafficChart(container, past, future) {
  const buckets = [...past, ...future];
  const fields = ["timeS", "upper", "lower", "expected", "views"];
  const data = [
    ...fields.map((field) => buckets.map((bucket) => bucket[field] ?? null)),
    ...IMPULSE_KINDS.map((kind) => buckets.map((bucket) => (bucket.impulse === kind ? bucket.views : null))),
  ];
  container.forecastStartS = past.at(-1)?.timeS ?? future[0].timeS;
  drawChart(
    container,
    data,
    () => createTrafficOptions(container),
    (index) => describeBucket(buckets[index], index < past.length),
  );
}

/** Return uPlot's options for the chart of a forecast component. `formatValue` labels the value axis. */
function createComponentOptions(isFactor, timeFormat, formatValue) {
  const maxLabelLength = timeFormat.weekday ? 2 : 9;
  const timeSpacing = timeFormat.weekday ? { splits: (plot) => plot.data[0], space: 1 } : { space: 48 };
  const factorScale = { range: (_plot, min, max) => [Math.min(min, 0.85) - 0.05, Math.max(max, 1.15) + 0.05] };
  const levelScale = { range: (_plot, _min, max) => [0, Math.max(1.25 * max, 1)] };
  return {
    padding: [8, 16, 0, 0],
    scales: { y: isFactor ? factorScale : levelScale },
    axes: createAxes((timeS) => formatTime(timeS, timeFormat).slice(0, maxLabelLength), formatValue, timeSpacing),
    series: [{}, { width: 2, stroke: resolveColor("accent"), points: { show: false } }],
  };
}

/**
 * Draw one component of a forecast in `container`.
 * @param {HTMLElement} container
 * @param {{time: string[], values: number[]}} curve - A curve from `api/explain`.
 * @param {boolean} isFactor - Whether the values are factors around 1, rather than views.
 * @param {Intl.DateTimeFormatOptions} timeFormat - The format of the time labels.
 */
export function drawComponentChart(container, curve, isFactor, timeFormat) {
  const timesS = curve.time.map(parseTime);
  const formatValue = isFactor ? formatPercentChange : formatCompactNumber;
  drawChart(
    container,
    [timesS, curve.values],
    () => createComponentOptions(isFactor, timeFormat, formatValue),
    (index) => `${formatTime(timesS[index], timeFormat)}: ${formatValue(curve.values[index])}`,
  );
}
