// Formatting of numbers, times and durations. Times are Unix seconds, and are shown in the site's zone.

import { DAY_S, HOUR_S, isDailyStep, state } from "./state.js";

export const MISSING_VALUE = "–";
export const CLOCK_FORMAT = { hour: "2-digit", minute: "2-digit" };
const DATE_FORMAT = { weekday: "short", day: "numeric", month: "short" };
const MAX_DISTANCE_WITHOUT_YEAR_S = 120 * DAY_S;
const formatterCache = new Map();

/** Return the Unix seconds of an RFC 3339 `text`. */
export function parseTime(text) {
  return Date.parse(text) / 1000;
}

/** Return `text` with its first letter in upper case. */
export function capitalizeText(text) {
  return text[0].toUpperCase() + text.slice(1);
}

/** Return `value` with thousands separators and, below 10, up to one decimal; or a dash if it is null. */
export function formatNumber(value) {
  if (value == null) return MISSING_VALUE;
  return value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) < 10 ? 1 : 0 });
}

/** Return `value` with three significant digits and a magnitude suffix, as in "12.3K". */
export function formatCompactNumber(value) {
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

/** Return `count` followed by `noun`, in the plural unless `count` is 1. */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Return a `ratio` as a signed percentage change: 1.2 gives "+20%". */
export function formatPercentChange(ratio) {
  const percent = Math.round(100 * (ratio - 1));
  const sign = ["−", "", "+"][Math.sign(percent) + 1];
  return `${sign}${Math.abs(percent)}%`;
}

/**
 * Return how `views` deviates from `expected`: as a difference if `expected` is below 1, as a multiple from 3 times
 * on, else as a percentage. If either is null, return a dash.
 */
export function formatDeviation(views, expected) {
  if (views == null || expected == null) return MISSING_VALUE;
  if (expected < 1) return `${views < expected ? "−" : "+"}${formatNumber(Math.abs(views - expected))}`;
  const ratio = views / expected;
  return ratio >= 3 ? `${formatNumber(ratio)}×` : formatPercentChange(ratio);
}

/** Return `timeS` in the site's zone, with the fields that the `Intl.DateTimeFormat` options in `format` select. */
export function formatTime(timeS, format) {
  const key = JSON.stringify([state.timeZone, format]);
  if (!formatterCache.has(key)) {
    formatterCache.set(key, new Intl.DateTimeFormat("en-GB", { timeZone: state.timeZone, ...format }));
  }
  return formatterCache.get(key).format(1000 * timeS).replaceAll(",", "");
}

/** Return the date of `timeS`, with the year if it is far from now, and the time of day unless the step is daily. */
export function formatBucketTime(timeS) {
  const yearFormat = Math.abs(Date.now() / 1000 - timeS) > MAX_DISTANCE_WITHOUT_YEAR_S ? { year: "numeric" } : {};
  return formatTime(timeS, { ...DATE_FORMAT, ...yearFormat, ...(isDailyStep() ? {} : CLOCK_FORMAT) });
}

/** Return `durationS` rounded to one unit, from seconds to years, as in "3 hours". */
export function formatDuration(durationS) {
  /** Return the duration as a whole number of the `unit` that is `unitS` seconds long. */
  const formatInUnit = (unitS, unit) => formatCount(Math.round(durationS / unitS), unit);
  if (durationS >= 730 * DAY_S) return formatInUnit(365 * DAY_S, "year");
  if (durationS >= 2 * DAY_S || (durationS === DAY_S && isDailyStep())) return formatInUnit(DAY_S, "day");
  if (durationS >= 2 * HOUR_S || durationS === HOUR_S) return formatInUnit(HOUR_S, "hour");
  return durationS >= 60 ? formatInUnit(60, "minute") : formatInUnit(1, "second");
}

/** Return the bucket length without a leading "1", as in "hour" or "5 minutes". */
export function formatStep() {
  return formatDuration(state.stepS).replace(/^1 /, "");
}

/**
 * Return the start of the bucket `stepCount` buckets after the one at `startS`. Buckets longer than an hour keep
 * their local time of day when the UTC offset changes.
 */
export function addSteps(startS, stepCount) {
  const timeS = startS + stepCount * state.stepS;
  return state.stepS > HOUR_S ? timeS + getUtcOffsetS(startS) - getUtcOffsetS(timeS) : timeS;
}

/** Return the UTC offset of the site's zone at `timeS`, in seconds. */
function getUtcOffsetS(timeS) {
  const text = formatTime(timeS, { timeZoneName: "longOffset" });
  const [, sign, hours = 0, minutes = 0] = text.match(/GMT(?:(.)(\d\d):(\d\d))?/);
  return (sign === "+" ? 1 : -1) * (HOUR_S * hours + 60 * minutes);
}
