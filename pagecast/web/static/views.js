// The views. A `load...` function fetches a view's data and returns a function that draws it, so that the caller can
// discard a response that has been superseded.

import { fetchApi } from "./api.js";
import * as cards from "./cards.js";
import { destroyCharts, drawComponentChart, drawTrafficChart } from "./charts.js";
import { buildQueryUrl, createElement, getElement, updateChildren } from "./dom.js";
import { CLOCK_FORMAT, addSteps, formatCount, formatDuration, formatStep, parseTime } from "./format.js";
import { buildTrafficHeadline, showHeadline } from "./header.js";
import { DAY_S, HOUR_S, SITE_NAME, isDailyStep, state } from "./state.js";

/**
 * @typedef {Object} Bucket
 * @property {number} timeS - The start, in Unix seconds.
 * @property {?number} [views] - Null if not measured, and absent in a forecast.
 * @property {?number} expected - The median forecast.
 * @property {?number} lower
 * @property {?number} upper
 * @property {?string} [impulse] - "surge" or "drop".
 */

/**
 * @typedef {Object} Traffic
 * @property {string} page
 * @property {Bucket[]} past - Oldest first.
 * @property {Bucket[]} future
 * @property {number[]} means - The mean forecast of each bucket in `future`.
 * @property {number} observationCount - The number of buckets in which the page was ever measured.
 */

const PAGES_PER_LIST = 50;
const MAX_LISTED_INCIDENTS = 4;
const MAX_HORIZON = 10000;
const MIN_RANGE_BUCKETS = 12;
const MIN_DRAWN_FORECAST_BUCKETS = 6;
// The default range covers this many horizons, up to this many buckets.
const DEFAULT_RANGE_HORIZONS = 3;
const MAX_DEFAULT_RANGE_BUCKETS = 288;
// The limits of the history that the server keeps.
const MAX_HISTORY_BUCKETS = 2016;
const MAX_HISTORY_S = 14 * DAY_S;
const MAX_DAILY_HISTORY_S = 400 * DAY_S;
const RANGES_S = {
  "1h": HOUR_S,
  "6h": 6 * HOUR_S,
  "1d": DAY_S,
  "3d": 3 * DAY_S,
  "7d": 7 * DAY_S,
  "14d": 14 * DAY_S,
  "30d": 30 * DAY_S,
  "90d": 90 * DAY_S,
  "1y": 365 * DAY_S,
};
const COMPONENTS = [
  { name: "level", heading: "Level, in views", timeFormat: { month: "short" } },
  { name: "day", heading: "Time of day", timeFormat: CLOCK_FORMAT },
  { name: "week", heading: "Day of the week", timeFormat: { weekday: "short" } },
  { name: "year", heading: "Time of year", timeFormat: { month: "short" } },
];

/** Remove all cards and their charts, and hide the traffic section. */
export function clearView() {
  getElement("cards").replaceChildren();
  getElement("traffic").hidden = true;
  destroyCharts({ includeAttached: false });
}

/** Return the card with `id`, appending an empty one if there is none. A new card spans both columns if `isWide`. */
function getOrCreateCard(id, isWide) {
  const className = isWide ? "card wide" : "card";
  return getElement(id) ?? getElement("cards").appendChild(createElement("section", { id, className }));
}

/** Create or update the card with `id`, so that it has `heading` and the elements in `contents`. */
function showCard(id, heading, contents, { isWide = false } = {}) {
  updateChildren(getOrCreateCard(id, isWide), [createElement("h2", {}, heading), ...contents]);
}

/** Create or update the pipeline card from the last status. `options` are those of `showCard`. */
export function showPipelineCard(options) {
  showCard("pipeline", "Pipeline", cards.buildPipelineCard(state.status), options);
}

/** Return the names of the chart's time ranges that suit the step and the server's history, shortest first. */
function listRangeNames() {
  const minS = MIN_RANGE_BUCKETS * state.stepS;
  const maxS = isDailyStep() ? MAX_DAILY_HISTORY_S : Math.min(MAX_HISTORY_BUCKETS * state.stepS, MAX_HISTORY_S);
  return Object.keys(RANGES_S).filter((name) => RANGES_S[name] >= minS && RANGES_S[name] <= maxS);
}

/** Return the name of the shortest time range that covers a few horizons, or else of the longest. */
function chooseDefaultRange() {
  const minS = Math.min(DEFAULT_RANGE_HORIZONS * state.status.horizon, MAX_DEFAULT_RANGE_BUCKETS) * state.stepS;
  const names = listRangeNames();
  return names.find((name) => RANGES_S[name] >= minS) ?? names.at(-1);
}

/** Return the number of buckets in the selected time range. */
function getRangeBucketCount() {
  return Math.round(RANGES_S[state.rangeName] / state.stepS);
}

/**
 * Fetch the history of `page` over the selected time range, and its forecast.
 * @returns {Promise<Traffic>}
 */
async function fetchTraffic(page) {
  state.rangeName ??= chooseDefaultRange();
  const [history, forecast] = await Promise.all([
    fetchApi("history", { page, limit: getRangeBucketCount() }),
    fetchApi("forecast", { page, horizon: Math.min(state.status.horizon, MAX_HORIZON) }),
  ]);
  const future = forecast.median.map((expected, index) => ({
    timeS: addSteps(parseTime(forecast.start), index),
    expected,
    lower: forecast.lower[index],
    upper: forecast.upper[index],
  }));
  const past = history.items
    .map((bucket) => ({ ...bucket, timeS: parseTime(bucket.time) }))
    .filter((bucket) => bucket.timeS < future[0].timeS) // A bucket may close between the two responses.
    .reverse();
  return { page, past, future, means: forecast.mean, observationCount: history.age };
}

/** Return a button that selects the time range `name`, and then calls `onRangeChange`. */
function createRangeButton(name, onRangeChange) {
  const button = createElement("button", { type: "button", ariaPressed: String(name === state.rangeName) }, name);
  button.addEventListener("click", () => {
    state.rangeName = name;
    onRangeChange();
  });
  return button;
}

/**
 * Show the traffic section: the tiles, the range buttons, the chart and the download link.
 * @param {Traffic} traffic
 * @param {function(): void} onRangeChange - Called after the user selects a time range.
 */
function showTraffic(traffic, onRangeChange) {
  const { page, past, future } = traffic;
  getElement("traffic").hidden = false;
  updateChildren(getElement("tiles"), cards.buildSummaryTiles(traffic));
  updateChildren(getElement("spans"), listRangeNames().map((name) => createRangeButton(name, onRangeChange)));
  getElement("unit").textContent = `Views per ${formatStep()}. Times are in ${state.timeZone}.`;
  getElement("download").href = `api/download${buildQueryUrl({ page })}`;
  const chart = getElement("chart");
  chart.ariaLabel = `Views and forecast of ${page}. The same figures are in the CSV download.`;
  drawTrafficChart(chart, past, future.slice(0, Math.max(getRangeBucketCount(), MIN_DRAWN_FORECAST_BUCKETS)));
}

/** Fetch the site's overview, and return a function that draws it. `onRangeChange` is as for `showTraffic`. */
export async function loadOverview(onRangeChange) {
  const [traffic, incidents, outlierPages, scores] = await Promise.all([
    fetchTraffic(SITE_NAME),
    fetchApi("incidents", { limit: 20 }),
    fetchApi("pages", { sort: "surprise", limit: 6 }),
    fetchApi("accuracy"),
  ]);
  return () => {
    const { status } = state;
    const firingIncidents = incidents.items.filter((incident) => incident.status === "firing");
    showHeadline(buildTrafficHeadline(firingIncidents, traffic, "Traffic"));
    showTraffic(traffic, onRangeChange);
    showCard("incidents", "Incidents", cards.buildIncidentsCard(incidents, MAX_LISTED_INCIDENTS));
    showCard("odd", "Furthest from expected", [
      ...cards.buildPagesCard(outlierPages.items, "No page has a model yet."),
      createElement("a", { className: "more", href: "?search=" }, `All ${formatCount(status.pages, "page")}`),
    ]);
    showCard("accuracy", "How good the forecasts have been", cards.buildAccuracyCard(scores.items, status.model));
    showPipelineCard();
  };
}

/** Return whether `incident` is on `page` or its section, or is an open drop or silence of the whole site. */
function affectsPage(incident, page) {
  if (incident.page === SITE_NAME) return incident.status === "firing" && ["drop", "silence"].includes(incident.kind);
  return incident.group ? page.startsWith(incident.page.slice(0, -1)) : incident.page === page;
}

/** Create or update the card with a chart of each component in `explanation`, a response of `api/explain`. */
function showComponentsCard(explanation) {
  const components = COMPONENTS.filter(({ name }) => explanation[name]);
  const card = getOrCreateCard("parts", true);
  if (!card.children.length) {
    const panels = components.map(({ name, heading }) => {
      const chart = createElement("div", { id: `part-${name}`, className: "chart", role: "img", ariaLabel: heading });
      return createElement("div", {}, createElement("h3", {}, heading), chart);
    });
    const borrowedText = "The page is under two years old, so it borrows part of its year from pages like it.";
    card.append(
      createElement("h2", {}, "What the forecast is made of"),
      createElement("div", { className: "components" }, ...panels),
      createElement("small", { id: "borrowed" }, borrowedText),
    );
  }
  getElement("borrowed").hidden = !explanation.borrowed;
  for (const { name, timeFormat } of components) {
    drawComponentChart(getElement(`part-${name}`), explanation[name], name !== "level", timeFormat);
  }
}

/** Fetch the view of one `page`, and return a function that draws it. `onRangeChange` is as for `showTraffic`. */
export async function loadPageView(page, onRangeChange) {
  const [traffic, explanation, incidents] = await Promise.all([
    fetchTraffic(page),
    fetchApi("explain", { page }),
    fetchApi("incidents", { limit: 1000 }),
  ]);
  return () => {
    const items = incidents.items.filter((incident) => affectsPage(incident, page));
    const firingIncident = items.find((incident) => incident.status === "firing");
    const headline = buildTrafficHeadline(firingIncident ? [firingIncident] : [], traffic, "Its traffic");
    const subtitle = firingIncident?.summary ?? `${headline.title}. ${headline.subtitle}`;
    showHeadline({ title: page, subtitle, severity: headline.severity });
    showTraffic(traffic, onRangeChange);
    showComponentsCard(explanation);
    showCard("impulses", "Last impulses", cards.buildImpulsesCard(explanation.impulses));
    showCard("incidents", "Incidents", cards.buildIncidentsCard({ items, total: items.length }, MAX_LISTED_INCIDENTS));
  };
}

/** Return a link with `text` to the list of pages that match `search`, from `offset` on. */
function createPaginationLink(text, search, offset) {
  return createElement("a", { className: "more", href: buildQueryUrl({ search, offset }) }, text);
}

/** Fetch the pages whose names contain `search`, from `offset` on, and return a function that draws their list. */
export async function loadPageList(search, offset) {
  const matches = await fetchApi("pages", { search, limit: PAGES_PER_LIST, offset });
  return () => {
    showHeadline({
      title: search ? `Pages with “${search}”` : "All pages",
      subtitle: `${formatCount(matches.total, "page")}, the busiest first.`,
    });
    const contents = [
      ...cards.buildPagesCard(matches.items, "No page has that in its name."),
      offset > 0 && createPaginationLink("Previous", search, Math.max(offset - PAGES_PER_LIST, 0)),
      matches.next_offset != null && createPaginationLink("Next", search, matches.next_offset),
    ];
    showCard("listing", `In the last ${formatStep()}`, contents, { isWide: true });
  };
}

/** Show why there is no forecast yet, and the pipeline card. */
export function showWaitingView() {
  const { status } = state;
  const stepText = formatDuration(status.step_s ?? 0);
  let title = status.read_records ? "Warming up" : "Waiting for traffic";
  let subtitle = status.step_s
    ? `The first forecast comes when a bucket of ${stepText} has closed.`
    : "The input is being read, or the model restored.";
  if (status.state === "starting") {
    title = "Starting";
  } else if (status.state === "ended") {
    title = "Too little traffic";
    subtitle = `The input ended before a bucket of ${stepText} had closed. Try a shorter --step.`;
  }
  showHeadline({ title, subtitle, severity: "neutral" });
  showPipelineCard({ isWide: true });
}

/** Show that `page`, which may be null, has no model. */
export function showNotFoundView(page) {
  const subtitle = "There is no such page. It may have had no views yet, or be summed in (other).";
  showHeadline({ title: page ?? "Not found", subtitle });
}
