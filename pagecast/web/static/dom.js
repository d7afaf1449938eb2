// DOM construction. Page names are untrusted, so no module parses a string as HTML.

import { SITE_NAME } from "./state.js";

/** Return the element with `id`, or null. */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Return a new element.
 * @param {string} tag
 * @param {Object} [properties] - DOM properties to assign, such as `className`.
 * @param {...(Node|string|null|false)} children - Strings become text nodes. Null and false are skipped.
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

/** Return the relative URL of this page with the query `parameters`. */
export function buildQueryUrl(parameters) {
  return `?${new URLSearchParams(parameters)}`;
}

/** Return a link to the view of the page named `page`, or to the overview for the site. */
export function createPageLink(page) {
  return createElement("a", { href: page === SITE_NAME ? "./" : buildQueryUrl({ page }), title: page }, page);
}

/**
 * Replace the children of `parent` with the truthy `children`, unless they are equal, so that selected text survives
 * an update. Focus moves to the new link or button with the same text.
 */
export function updateChildren(parent, children) {
  const newChildren = children.filter(Boolean);
  const isUnchanged =
    newChildren.length === parent.children.length &&
    newChildren.every((child, index) => child.isEqualNode(parent.children[index]));
  if (isUnchanged) return;
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  parent.replaceChildren(...newChildren);
  if (!focused) return;
  const controls = [...parent.querySelectorAll("a, button")];
  controls.find((control) => control.textContent === focused.textContent)?.focus({ preventScroll: true });
}

/** Set the text of `element` only if it differs, so that a selection survives and a screen reader is not notified. */
export function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
