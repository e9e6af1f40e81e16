// The parts of a reply: text and its sources, reasoning, tool calls and the application's events.

import { isNested, parseNested } from "../client/json.js";
import { icon } from "./controls.js";
import { filesView } from "./files.js";
import { html, nothing } from "./lit.js";
import { Markdown, outsideLink, safeUrl } from "./markdown.js";
import { valueView } from "./values.js";

/** @import { Part, TextPart, ToolPart } from "../client/types" */
/** @import { Visit } from "./visit.js" */

const HANDOFF = "transfer_to_";
const TOOL_ICONS = /** @type {const} */ ({
  running: "spinner",
  waiting: "clock",
  done: "check",
  failed: "alert",
  declined: "close",
  unfinished: "close",
});

/**
 * @param {Visit} visit
 * @param {Part} part
 * @param {string} place Names the part within the chat.
 */
export function partView(visit, part, place) {
  const markdown = new Markdown(
    visit.app,
    visit.level + 1,
    part.kind === "text" ? part.sources : [],
  );
  switch (part.kind) {
    case "text":
      return html`<div class=${part.by ? "text by-person" : "text"}>${textView(visit, markdown, part)}</div>${sourcesView(visit, part)}`;
    case "thinking":
      return html`<details class="thinking"><summary>${visit.words.get("reasoning")}</summary>${markdown.view(part.text)}</details>`;
    case "ending":
      return html`<p class="ending">${visit.words.ending(part.ending)}</p>`;
    case "event":
      return visit.app.cards.view(`event:${part.type}`, place, {
        type: part.type,
        payload: part.payload,
      });
    case "tool":
      return ownView(visit, part, place) ?? toolView(visit, part);
  }
}

/**
 * Markdown, or the fields of a typed answer.
 * @param {Visit} visit
 * @param {Markdown} markdown
 * @param {TextPart} part
 */
function textView({ settings, words }, markdown, { text, writing, draft, by }) {
  const data = writing ? draft : parseNested(text);
  const isHalfJson = writing && /^\s*(\{\s*"|\[\s*[{"])/.test(text);
  if (by || !settings.isTyped) {
    return data !== undefined || isHalfJson
      ? markdown.code(text.trim(), "json")
      : markdown.view(text);
  }
  if (data === undefined) return writing && /^\s*[[{]/.test(text) ? nothing : markdown.view(text);
  // A model writes an answer whose type is not an object as {"value": ...}.
  const fields = isNested(data) && Object.keys(data).join() === "value" ? data.value : data;
  return html`<div class="typed">${valueView(words, fields)}</div>`;
}

/** @param {Visit} visit @param {TextPart} part */
function sourcesView({ words }, { sources }) {
  if (!sources?.length) return nothing;
  const items = sources
    .toSorted((a, b) => (a.number ?? 0) - (b.number ?? 0))
    .map(({ title, url: address, number }) => {
      const url = safeUrl(address);
      const host = url && new URL(url).host !== location.host ? new URL(url).host : "";
      const content = html`${number ? html`<b>${number}</b>` : nothing}<span dir="auto">${title || host}</span>${host && html`<small>${host.replace(/^www\./, "")}</small>`}`;
      return html`<li>${url ? outsideLink(url, content) : html`<span title=${title}>${content}</span>`}</li>`;
    });
  return html`<ul class="sources" aria-label=${words.get("sources")}>${items}</ul>`;
}

/**
 * The site's card for a call that has succeeded.
 * @param {Visit} visit
 * @param {ToolPart} call
 * @param {string} place
 */
function ownView({ app }, { name, state, hasResult, arguments: given, result }, place) {
  if (state !== "done" || !hasResult) return null;
  return app.cards.view(`tool:${name}`, place, { name, arguments: given, result });
}

/**
 * One line, which opens if the server reveals the call's arguments or result.
 * @param {Visit} visit
 * @param {ToolPart} call
 */
function toolView(visit, { name, state, arguments: given, result, files }) {
  const { words } = visit;
  if (name.startsWith(HANDOFF) && state === "done") {
    const target = words.label("field", name.slice(HANDOFF.length));
    return html`<p class="divider">${words.get("handed_over", { name: target })}</p>`;
  }
  // prettier-ignore
  const line = html`${icon(TOOL_ICONS[state])}<span class="name">${words.label("tool", name)}</span><span class="state">${words.get(`tool_${state}`)}</span>`;
  const section = (/** @type {"input" | "result"} */ title, /** @type {unknown} */ value) =>
    html`<div class="section" tabindex="0"><small>${words.get(title)}</small>${valueView(words, value)}</div>`;
  const sections = [
    given && Object.keys(given).length > 0 && section("input", given),
    result !== undefined && section("result", result),
    files?.length && filesView(visit, files),
  ].filter(Boolean);
  if (!sections.length) return html`<div class="tool"><div class="line">${line}</div></div>`;
  return html`<details class="tool"><summary class="line">${line}</summary>${sections}</details>`;
}
