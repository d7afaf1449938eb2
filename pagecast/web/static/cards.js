// The contents of the cards. Each exported builder returns an array of elements, whose falsy entries are skipped.

import { buildQueryUrl, createElement, createPageLink } from "./dom.js";
import {
  MISSING_VALUE,
  capitalizeText,
  formatBucketTime,
  formatCount,
  formatDeviation,
  formatDuration,
  formatNumber,
  formatStep,
  parseTime,
} from "./format.js";
import { SITE_NAME, isDailyStep, state } from "./state.js";

const MAX_LISTED_REASONS = 4;

/** Return a paragraph with `text`, for a card that has no data. */
function createEmptyMessage(text) {
  return createElement("p", { className: "empty" }, text);
}

/** Return a footnote with `text`. */
function createNote(text) {
  return createElement("small", {}, text);
}

/** Return a span with `text`, colored by the CSS class `severity`, such as "good" or "surge", if that is truthy. */
function createHighlight(severity, text) {
  return createElement("span", { className: severity ? `highlight ${severity}` : "" }, text);
}

/** Return a table with the column `headings`. Each of `rows` is an array of strings or elements. */
function createTable(headings, rows) {
  const headingCells = headings.map((text) => createElement("th", { scope: "col" }, text));
  const bodyRows = rows.map((cells) => createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell))));
  const head = createElement("thead", {}, createElement("tr", {}, ...headingCells));
  return createElement("table", {}, head, createElement("tbody", {}, ...bodyRows));
}

/** Return an entry of a description list: `term`, and the elements or strings of its `description`. */
function createDescription(term, ...description) {
  return createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, ...description));
}

/** Return the sum of an array of numbers. */
function sumValues(values) {
  return values.reduce((sum, value) => sum + value, 0);
}

/** Return a table of the `pages` from `api/pages` with their last bucket, or `emptyText` if there are none. */
export function buildPagesCard(pages, emptyText) {
  if (!pages.length) return [createEmptyMessage(emptyText)];
  const rows = pages.map(({ page, views, expected, impulse }) => [
    createPageLink(page),
    formatNumber(views),
    formatNumber(expected),
    createHighlight(impulse, formatDeviation(views, expected)),
  ]);
  return [createTable(["Page", "Views", "Expected", "Off by"], rows)];
}

/** Return an incident's summary without its prefix "Kind on page", for use where both are already shown. */
export function stripSummaryPrefix({ kind, page, summary }) {
  const prefix = `${capitalizeText(kind)} on ${page} `;
  return summary.startsWith(prefix) ? capitalizeText(summary.slice(prefix.length)) : summary;
}

/** Return the kind, start and duration of a resolved incident, as a sentence. */
function describeResolvedIncident({ kind, since, until }) {
  const durationS = Math.max(parseTime(until) - parseTime(since), state.stepS);
  return `${capitalizeText(kind)} from ${formatBucketTime(parseTime(since))}, for ${formatDuration(durationS)}.`;
}

/** Return the list item of an `incident`: a status tag, a link to its page or section, and a description. */
function createIncidentItem(incident) {
  const { status, kind, page, group } = incident;
  const isFiring = status === "firing";
  const tagText = isFiring ? capitalizeText(kind) : "Resolved";
  const tag = createElement("span", { className: `tag ${isFiring ? kind : ""}` }, tagText);
  const isSection = group && page !== SITE_NAME;
  const link = isSection
    ? createElement("a", { href: buildQueryUrl({ search: page.slice(0, -1) }) }, page)
    : createPageLink(page);
  const description = isFiring ? stripSummaryPrefix(incident) : describeResolvedIncident(incident);
  return createElement("li", {}, tag, link, createElement("p", {}, description));
}

/** Return a list of the first `maxCount` incidents of an `api/incidents` response, and of all that are firing. */
export function buildIncidentsCard({ items, total }, maxCount) {
  if (!items.length) return [createEmptyMessage("None so far. A surge, a drop or a silence will show here.")];
  const listed = items.filter((incident, index) => index < maxCount || incident.status === "firing");
  return [
    createElement("ul", { className: "incidents" }, ...listed.map(createIncidentItem)),
    total > listed.length && createNote(`${formatNumber(total - listed.length)} more are in the API.`),
  ];
}

/** Return a table of the start, duration and size of the `impulses` from `api/explain`. */
export function buildImpulsesCard(impulses) {
  if (!impulses.length) return [createEmptyMessage("None so far.")];
  const rows = impulses.map(({ time, kind, buckets, views, expected }) => [
    formatBucketTime(parseTime(time)),
    formatDuration(buckets * state.stepS),
    createHighlight(kind, formatDeviation(views, expected)),
  ]);
  const note = createNote("The forecast sets these aside, unless they last.");
  return [createTable(["From", "Lasted", "Off by"], rows), note];
}

/** Return a table that compares `model` with the seasonal naive baseline, from the `scores` of `api/accuracy`. */
export function buildAccuracyCard(scores, model) {
  const modelScores = scores.filter((score) => score.method === model);
  if (!modelScores.length) {
    const text =
      "Trial forecasts are scored as they come due. " +
      "The first scores need a few days of traffic, or a few weeks at a daily step.";
    return [createEmptyMessage(text)];
  }
  const rows = modelScores.map(({ horizon, smape, coverage }) => {
    const baseline = scores.find((score) => score.horizon === horizon && score.method === "seasonal naive");
    const leadTime = formatDuration(Number(horizon.split("-").at(-1)) * state.stepS);
    return [
      horizon.includes("-") ? `Up to ${leadTime}` : leadTime,
      createHighlight(smape < baseline.smape && "good", `${formatNumber(smape)}%`),
      `${formatNumber(baseline.smape)}%`,
      `${formatNumber(coverage)}%`,
    ];
  });
  const trialCount = sumValues(modelScores.map((score) => score.values));
  const note =
    `Errors are sMAPE, over ${formatCount(trialCount, "trial")}. ` +
    `The naive forecast repeats the last ${isDailyStep() ? "week" : "day"}. The band should hold 80%.`;
  return [createTable(["Ahead", "Error", "Seasonal naive", "Band held"], rows), createNote(note)];
}

/** Return the lag in `status`: in records on Kafka, as the watermark's age on other live input, else a dash. */
function formatLag(status) {
  if (status.lag != null) return formatCount(status.lag, "record");
  if (status.age_s == null || !["live", "stale"].includes(status.state)) return MISSING_VALUE;
  return formatDuration(Math.max(Date.now() / 1000 - parseTime(status.watermark ?? status.closed_before), 0));
}

/** Return a footnote that starts with `label` and lists the first few of `countsByReason`, or false if it is empty. */
function createReasonsNote(label, countsByReason) {
  const entries = Object.entries(countsByReason).slice(0, MAX_LISTED_REASONS);
  const texts = entries.map(([reason, count]) => `${reason} (${formatNumber(count)})`);
  return texts.length > 0 && createNote(`${label}: ${texts.join("; ")}.`);
}

/** Return the watermark, lag, record counts and hook failures in `status`, a response of `api/status`. */
export function buildPipelineCard(status) {
  const hookFailureCount = sumValues(Object.values(status.hook_failures));
  const statistics = {
    Watermark: status.watermark ? formatBucketTime(parseTime(status.watermark)) : MISSING_VALUE,
    Lag: formatLag(status),
    Pages: formatNumber(status.pages),
    Counted: formatNumber(status.counted_records),
    Filtered: formatNumber(status.filtered_records),
    Rejected: createHighlight(status.rejected_records && "warn", formatNumber(status.rejected_records)),
    "Late views": createHighlight(status.late_views && "warn", formatNumber(status.late_views)),
    "Hook failures": createHighlight(status.failing_hooks.length && "bad", formatNumber(hookFailureCount)),
  };
  if (status.lost_records) statistics["Lost unread"] = createHighlight("bad", formatNumber(status.lost_records));
  const entries = Object.entries(statistics).map(([name, value]) => createDescription(name, value));
  return [
    createElement("dl", { className: "statistics" }, ...entries),
    createReasonsNote("Filtered", status.filtered_by_reason),
    createReasonsNote("Rejected", status.rejected_by_reason),
  ];
}

/** Return a tile with a `label`, a large `value`, and the elements or strings of a `caption`. */
function createTile(label, value, ...caption) {
  return createDescription(label, createElement("b", {}, value), createElement("small", {}, ...caption));
}

/** Return the parts of a caption that compares the views of `bucket`, which may be undefined, with its forecast. */
function buildDeviationCaption(bucket) {
  if (bucket?.views == null) return ["Not measured"];
  if (bucket.expected == null) return ["Nothing was expected yet"];
  const deviation = createHighlight(bucket.impulse, formatDeviation(bucket.views, bucket.expected));
  return [deviation, ` against ${formatNumber(bucket.expected)} expected`];
}

/**
 * Return the three tiles above the chart: the last bucket, the forecast total and the forecast peak.
 * @param {import("./views.js").Traffic} traffic
 */
export function buildSummaryTiles({ past, future, means }) {
  const lastBucket = past.at(-1);
  const peak = future[means.indexOf(Math.max(...means))];
  const peakCaption = `${formatBucketTime(peak.timeS)}, up to ${formatNumber(peak.upper)}`;
  const horizonText = formatDuration(future.length * state.stepS);
  return [
    createTile(`Last ${formatStep()}`, formatNumber(lastBucket?.views), ...buildDeviationCaption(lastBucket)),
    createTile(`Next ${horizonText}`, formatNumber(sumValues(means)), "views expected in all"),
    createTile("Coming peak", formatNumber(peak.expected), peakCaption),
  ];
}
