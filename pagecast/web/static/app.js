// The entry point: routing, polling and the theme. Only the status is polled; a view is fetched when that changes.

import { fetchApi } from "./api.js";
import { destroyCharts } from "./charts.js";
import { getElement } from "./dom.js";
import { retractNormalHeadline, showDisconnected, showHealth } from "./header.js";
import { setUpSearch } from "./search.js";
import { SITE_NAME, state } from "./state.js";
import * as views from "./views.js";

const POLL_INTERVALS_MS = { simulated: 600, starting: 1000, "warming up": 1000, reading: 1000 };
const DEFAULT_POLL_INTERVAL_MS = 3000;
// The API's limits.
const MAX_OFFSET = 1e9;
const MAX_SEARCH_LENGTH = 500;
const prefersDarkTheme = matchMedia("(prefers-color-scheme: dark)");

/**
 * The displayed view.
 * @property {?string} id - Its query string, "waiting" or "unknown".
 * @property {boolean} hasData - Whether it was drawn from the model's data.
 * @property {?string} renderKey - The result of `getRenderKey` when it was fetched, or null if it is out of date.
 */
let currentView = { id: null, hasData: false, renderKey: null };
let lastResponseMs = null;
let latestRenderId = 0;

/** Return a string of the status fields whose change requires the view to be fetched again. */
function getRenderKey() {
  const { status } = state;
  return JSON.stringify([status.closed_before, status.state, status.open_incidents, status.broker_answers]);
}

/** Make `id` the current view, and clear the page if another was displayed. */
function switchView(id) {
  if (currentView.id === id) return;
  views.clearView();
  currentView = { id, hasData: false, renderKey: null };
}

/**
 * Fetch the view that a URL's `query` selects.
 * @param {URLSearchParams} query
 * @returns {Promise<?function(): void>} A function that draws it, or null if the API has no such page.
 */
async function loadView(query) {
  const page = query.get("page");
  try {
    if (page && page !== SITE_NAME) return await views.loadPageView(page, renderView);
    if (!query.has("search")) return await views.loadOverview(renderView);
    const offset = Math.min(Math.max(parseInt(query.get("offset")) || 0, 0), MAX_OFFSET);
    return await views.loadPageList(query.get("search").slice(0, MAX_SEARCH_LENGTH), offset);
  } catch (error) {
    if ([404, 422].includes(error.status)) return null;
    throw error;
  }
}

/** Fetch and draw the view for the current URL, unless a later call supersedes this one. */
async function renderView() {
  latestRenderId += 1;
  const renderId = latestRenderId;
  const renderKey = getRenderKey();
  if (!state.status.closed_before || state.status.state === "starting") {
    if (currentView.hasData) {
      currentView.renderKey = null;
    } else {
      switchView("waiting");
      views.showWaitingView();
    }
    retractNormalHeadline();
    return;
  }
  const query = new URLSearchParams(location.search);
  const drawView = await loadView(query);
  if (renderId !== latestRenderId) return;
  switchView(drawView ? location.search : "unknown");
  if (drawView) drawView();
  else views.showNotFoundView(query.get("page"));
  currentView.hasData = true;
  currentView.renderKey = renderKey;
}

/** Show that the server is unreachable, and make the next successful poll fetch the view again. */
function handleRequestFailure() {
  currentView.renderKey = null;
  showDisconnected(lastResponseMs);
}

/** Render the view if a status has been received, and show any failure on the page instead of throwing it. */
async function refreshView() {
  if (state.status) await renderView().catch(handleRequestFailure);
}

/** Fetch the status, update the page, and schedule the next poll. A hidden tab polls too, to keep its title current. */
async function pollStatus() {
  try {
    state.status = await fetchApi("status");
    state.timeZone = state.status.timezone ?? state.timeZone;
    state.stepS = state.status.step_s ?? state.stepS;
    if (currentView.renderKey !== getRenderKey()) await renderView();
    else if (getElement("pipeline")) views.showPipelineCard();
    lastResponseMs = Date.now();
    showHealth(currentView.hasData);
  } catch {
    handleRequestFailure();
  }
  setTimeout(pollStatus, POLL_INTERVALS_MS[state.status?.state] ?? DEFAULT_POLL_INTERVAL_MS);
}

/** Add `url` to the browser's history and show its view without a reload, with the focus on the headline. */
async function navigateTo(url) {
  history.pushState(null, "", url);
  await refreshView();
  scrollTo(0, 0);
  getElement("title").focus({ preventScroll: true });
}

/** Navigate without a reload if the click `event` is on a link to another view, and no modifier key is held. */
function handleLinkClick(event) {
  const link = event.target.closest("a");
  if (link?.pathname !== location.pathname || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigateTo(link.href);
}

/** Recreate the charts, whose colors are fixed at creation, after a change of theme. */
function redrawCharts() {
  destroyCharts({ includeAttached: true });
  refreshView();
}

/** Switch between the light and the dark theme, and store the choice in the browser. */
function toggleTheme() {
  const currentTheme = document.documentElement.dataset.theme ?? (prefersDarkTheme.matches ? "dark" : "light");
  const newTheme = currentTheme === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = newTheme;
  localStorage.theme = newTheme;
  redrawCharts();
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
prefersDarkTheme.addEventListener("change", redrawCharts);
getElement("theme").addEventListener("click", toggleTheme);
document.addEventListener("click", handleLinkClick);
addEventListener("popstate", refreshView);
setUpSearch(navigateTo);
pollStatus();
