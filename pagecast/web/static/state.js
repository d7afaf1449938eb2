// State and constants that the modules share.

export const SITE_NAME = "(site)";
export const HOUR_S = 3600;
export const DAY_S = 86400;

/**
 * The page's mutable state.
 * @property {?Object} status - The last response of `api/status`.
 * @property {string} timeZone - The site's IANA zone, in which all times are shown.
 * @property {number} stepS - The bucket length, in seconds.
 * @property {?string} rangeName - The selected time range of the traffic chart, such as "7d".
 */
export const state = { status: null, timeZone: "UTC", stepS: HOUR_S, rangeName: null };

/** Return whether a bucket is one day long. */
export function isDailyStep() {
  return state.stepS === DAY_S;
}
