// The top of the page: the status badge, the notice banner and the headline.
// A `severity` is a CSS class that sets a color: "good", "warn", "bad", "neutral" or an incident's kind.

import { stripSummaryPrefix } from "./cards.js";
import { createElement, getElement, updateChildren, updateText } from "./dom.js";
import { formatBucketTime, formatCount, formatDuration, formatNumber, formatStep, parseTime } from "./format.js";
import { SITE_NAME, isDailyStep, state } from "./state.js";

/** @typedef {{title: string, subtitle: string, severity?: string}} Headline */

const STATE_LABELS = { live: "Live", stale: "Stale", ended: "Ended", reading: "Reading", simulated: "Simulated" };
const STATE_SEVERITIES = { live: "good", simulated: "good", stale: "bad" };
const INCIDENT_TITLES = {
  surge: "Surge on",
  drop: "Drop on",
  silence: "No traffic on",
  capacity: "Capacity will be passed on",
};
const STALE_SUBTITLE = "The figures below are the last that were measured.";
// A series with fewer measured buckets is reported as still learning.
const MIN_DAILY_OBSERVATIONS = 7;
const MIN_SUBDAILY_OBSERVATIONS = 12;

/**
 * Show a headline, and copy its title to the browser tab.
 * @param {Headline} headline
 */
export function showHeadline({ title, subtitle, severity }) {
  const heading = getElement("title");
  updateText(heading, title);
  if (severity) heading.className = severity;
  else heading.removeAttribute("class");
  getElement("subtitle").textContent = subtitle;
  document.title = `${title} · pagecast`;
}

/** Replace a "normal" headline with "Traffic is unknown", for when current data cannot be fetched. */
export function retractNormalHeadline() {
  if (getElement("title").className !== "good") return;
  showHeadline({ title: "Traffic is unknown", subtitle: STALE_SUBTITLE, severity: "neutral" });
}

/** Show `text` in the notice banner, or hide the banner if `text` is empty. */
function showNotice(text, severity = "") {
  const notice = getElement("notice");
  notice.hidden = !text;
  notice.className = severity;
  updateText(notice, text);
}

/** Show `label` in the status badge, followed by `timeText` unless that is empty. */
function showStatusBadge(label, severity = "", timeText = "") {
  const badge = getElement("pulse");
  badge.className = `badge ${severity}`;
  updateChildren(badge, [createElement("span", {}, label), timeText && createElement("time", {}, ` · ${timeText}`)]);
}

/** Update the status badge and the notice from the last status. `hasData` is whether a view with data is displayed. */
export function showHealth(hasData) {
  const { status } = state;
  // At a daily step, show the last closed day rather than the midnight after it.
  const endText = status.closed_before ? formatBucketTime(parseTime(status.closed_before) - Number(isDailyStep())) : "";
  showStatusBadge(STATE_LABELS[status.state] ?? "Starting", STATE_SEVERITIES[status.state], endText);
  if (status.state === "stale") {
    const text =
      `This data is stale. The last bucket closed ${formatDuration(status.age_s)} ago, at ${endText}. ` +
      "The input has stopped, or pagecast is catching up.";
    showNotice(text, "bad");
  } else if (status.state === "starting" && hasData) {
    showNotice("The model is starting, or moving to another worker. What you see may be stale.", "warn");
  } else if (status.broker_answers === false) {
    showNotice("The Kafka broker does not answer, so this data may be stale.", "bad");
  } else if (status.failing_hooks.length) {
    showNotice(`Alerts are not getting through to: ${status.failing_hooks.join(", ")}.`, "bad");
  } else if (status.state === "ended" && status.closed_before) {
    showNotice(`This is not live. The input ended at ${endText}, and the forecast starts there.`);
  } else {
    showNotice("");
  }
}

/** Show that the server is unreachable. `lastResponseMs` is the Unix time of its last response, or null. */
export function showDisconnected(lastResponseMs) {
  const ageText = lastResponseMs
    ? `, and this data has been stale for ${formatDuration((Date.now() - lastResponseMs) / 1000)}`
    : "";
  showStatusBadge("No connection", "bad");
  showNotice(`pagecast does not answer${ageText}. Trying again.`, "bad");
  retractNormalHeadline();
}

/** Return the headline for one or more `firingIncidents`. A drop or a silence takes priority. */
function buildIncidentHeadline(firingIncidents) {
  const incident = firingIncidents.find(({ kind }) => kind === "drop" || kind === "silence") ?? firingIncidents[0];
  const severity = incident.kind;
  if (firingIncidents.length > 1) {
    const count = Math.max(state.status.open_incidents, firingIncidents.length);
    return { title: formatCount(count, "open incident"), subtitle: incident.summary, severity };
  }
  const target = incident.page === SITE_NAME ? "the whole site" : incident.page;
  return { title: `${INCIDENT_TITLES[incident.kind]} ${target}`, subtitle: stripSummaryPrefix(incident), severity };
}

/**
 * Return the headline that says whether a series' traffic is normal.
 * @param {Object[]} firingIncidents - The open incidents that affect the series.
 * @param {import("./views.js").Traffic} traffic
 * @param {string} subject - The first words of the title, such as "Traffic".
 * @returns {Headline}
 */
export function buildTrafficHeadline(firingIncidents, traffic, subject) {
  if (firingIncidents.length) return buildIncidentHeadline(firingIncidents);
  const { status } = state;
  if (["stale", "starting"].includes(status.state) || status.broker_answers === false) {
    return { title: `${subject} is unknown`, subtitle: STALE_SUBTITLE, severity: "neutral" };
  }
  const isLive = ["live", "simulated"].includes(status.state);
  const titleStart = `${subject} ${isLive ? "is" : "was"}`;
  const bucket = traffic.past.at(-1);
  if (bucket?.views == null) {
    const subtitle = "No views are known for the last bucket.";
    return { title: `${titleStart} not measured`, subtitle, severity: "warn" };
  }
  const viewsText = `${formatNumber(bucket.views)} views in the ${formatStep()} from ${formatBucketTime(bucket.timeS)}`;
  const minObservations = isDailyStep() ? MIN_DAILY_OBSERVATIONS : MIN_SUBDAILY_OBSERVATIONS;
  if (bucket.expected == null || traffic.observationCount < minObservations) {
    const subtitle = `${viewsText}. Forecasts are rough until a whole ${isDailyStep() ? "week" : "day"} has been seen.`;
    return { title: "Learning what is normal", subtitle, severity: "neutral" };
  }
  const subtitle = `${viewsText}, where ${formatNumber(bucket.lower)} to ${formatNumber(bucket.upper)} were expected.`;
  if (bucket.impulse) {
    const title = `${titleStart} ${bucket.impulse === "surge" ? "above" : "below"} normal`;
    return { title, subtitle: `${subtitle} No incident is open.`, severity: bucket.impulse };
  }
  if (isLive) return { title: `${subject} is normal`, subtitle, severity: "good" };
  return { title: `${subject} was normal when last seen`, subtitle, severity: "neutral" };
}
