// JSON data as labelled fields and lists: a tool's arguments and result, or a typed answer.

import { isNested } from "../client/json.js";
import { html } from "./lit.js";

/** @import { Words } from "./words.js" */

const MAX_DEPTH = 20; // Anything deeper is shown as JSON.

/** @param {Words} words @param {unknown} value @returns {unknown} */
export function valueView(words, value, depth = 0) {
  if (!isNested(value) || depth > MAX_DEPTH) {
    return html`<span class="value" dir="auto">${textOf(words, value)}</span>`;
  }
  const inner = (/** @type {unknown} */ item) => valueView(words, item, depth + 1);
  const entries = Object.entries(value);
  if (!entries.length) return inner(null);
  if (Array.isArray(value)) {
    return html`<ul class="values">${value.map((item) => html`<li>${inner(item)}</li>`)}</ul>`;
  }
  const fields = entries.map(
    ([key, item]) => html`<dt>${words.label("field", key)}</dt><dd>${inner(item)}</dd>`,
  );
  return html`<dl class="values">${fields}</dl>`;
}

/** @param {Words} words @param {unknown} value */
function textOf(words, value) {
  if (typeof value === "string") return value;
  if (typeof value === "boolean") return words.get(value ? "yes" : "no");
  return value === null ? words.get("none") : JSON.stringify(value);
}
