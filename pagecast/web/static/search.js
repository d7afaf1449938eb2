// The search box: an ARIA combobox that suggests pages.

import { fetchApi } from "./api.js";
import { buildQueryUrl, createElement, createPageLink, getElement } from "./dom.js";

const MAX_SUGGESTIONS = 8;
const NO_SELECTION = -1;
const input = getElement("search");
const suggestionList = getElement("suggestions");
let selectedIndex = NO_SELECTION;

/** Return the suggestions' link elements, in order. */
function listOptions() {
  return [...suggestionList.querySelectorAll("a")];
}

/** Show the suggestions if `isExpanded`, else hide them. */
function setExpanded(isExpanded) {
  suggestionList.hidden = !isExpanded;
  input.ariaExpanded = String(isExpanded);
}

/** Select the suggestion at `index`, or none for `NO_SELECTION`. */
function selectOption(index) {
  selectedIndex = index;
  const options = listOptions();
  for (const [optionIndex, option] of options.entries()) option.ariaSelected = String(optionIndex === index);
  input.setAttribute("aria-activedescendant", options[index]?.id ?? "");
}

/** Clear the search box and hide the suggestions. */
function resetSearch() {
  setExpanded(false);
  input.value = "";
}

/** Fetch and show the pages that match the search box. The response is dropped if the text has changed meanwhile. */
async function updateSuggestions() {
  const search = input.value.trim();
  const matches = search ? await fetchApi("pages", { search, limit: MAX_SUGGESTIONS }).catch(() => null) : null;
  if (search !== input.value.trim()) return;
  const options = (matches?.items ?? []).map(({ page }, index) =>
    Object.assign(createPageLink(page), { id: `option-${index}`, role: "option", tabIndex: -1 }),
  );
  if (options.length) suggestionList.replaceChildren(...options);
  else suggestionList.replaceChildren(createElement("p", { className: "empty" }, "No page has that in its name."));
  selectOption(NO_SELECTION);
  setExpanded(Boolean(matches));
}

/** Handle a key `event` in the search box: Escape hides the suggestions, and the arrow keys cycle through them. */
function handleInputKey(event) {
  if (event.key === "Escape") setExpanded(false);
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const optionCount = listOptions().length;
  if (!direction || suggestionList.hidden || !optionCount) return;
  event.preventDefault();
  const startIndex = direction < 0 ? Math.max(selectedIndex, 0) : selectedIndex;
  selectOption((startIndex + direction + optionCount) % optionCount);
}

/** Focus the search box if the key `event` is a "/" typed outside it. */
function handleShortcutKey(event) {
  if (event.key !== "/" || document.activeElement === input || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  input.focus();
}

/**
 * Attach the search box's event listeners.
 * @param {function(string): void} navigateTo - Called on submit with the URL of the selected page, or of all matches.
 */
export function setUpSearch(navigateTo) {
  input.addEventListener("input", updateSuggestions);
  input.addEventListener("keydown", handleInputKey);
  input.addEventListener("blur", () => setExpanded(false));
  suggestionList.addEventListener("mousedown", (event) => event.preventDefault()); // A blur would cancel the click.
  suggestionList.addEventListener("click", resetSearch);
  document.addEventListener("keydown", handleShortcutKey);
  getElement("finder").addEventListener("submit", (event) => {
    event.preventDefault();
    const option = suggestionList.hidden ? null : listOptions()[selectedIndex];
    const url = option ? option.href : buildQueryUrl({ search: input.value.trim() });
    resetSearch();
    navigateTo(url);
  });
}
