// The parts of a reply, as turns.js describes them. Each view has an `element` and an `update`.

import { isNested, parseNested } from "../chat/json.js";
import { element, icon, setChildren, whenChanged } from "./dom.js";
import { drawFiles } from "./files.js";
import { Markdown } from "./markdown.js";
import { drawValue } from "./values.js";
import { TOOL_STATES, label } from "./words.js";

const HANDOFF = "transfer_to_";
const TOOL_ICONS = { running: "spinner", waiting: "clock", done: "check", failed: "alert" };

/** The class of the view that shows `part`. */
export function viewOf(part) {
  if (part.kind === "text") return Text;
  if (part.kind === "thinking") return Thinking;
  return part.name.startsWith(HANDOFF) && part.state === "done" ? Handoff : Tool;
}

/** Markdown, or the fields of a typed answer. */
class Text {
  element = element("div.text");
  #markdown = new Markdown();
  #fields = element("div.typed");
  #drawFields = whenChanged((data) => this.#fields.replaceChildren(drawValue(data)));

  update({ text, writing, typed, data }) {
    const fields = writing ? data : unboxed(parseNested(text));
    if (fields === undefined) {
      const isHalfJson = writing && (typed || /^\s*\{\s*"/.test(text));
      this.#markdown.update(isHalfJson ? "" : text);
      setChildren(this.element, [this.#markdown.element]);
    } else {
      this.#drawFields(fields);
      setChildren(this.element, [this.#fields]);
    }
  }
}

/** A model writes an answer whose type is not an object as {"value": ...}. */
function unboxed(data) {
  return isNested(data) && Object.keys(data).join() === "value" ? data.value : data;
}

class Thinking {
  #markdown = new Markdown();
  element = element(
    "details.thinking",
    {},
    element("summary", {}, "Reasoning"),
    this.#markdown.element,
  );

  update({ text }) {
    this.#markdown.update(text);
  }
}

class Handoff {
  element = element("p.handoff");

  update({ name }) {
    this.element.textContent = `Handed over to ${label(name.slice(HANDOFF.length))}`;
  }
}

/** One line, which opens if the server reveals the call's arguments or result. */
class Tool {
  element = element("div.tool");
  #summary = element("summary.line");
  #details = element("details");

  constructor(threadId) {
    this.update = whenChanged((call) => this.#draw(call, threadId));
  }

  #draw({ name, state, arguments: given, result, files }, threadId) {
    const line = [
      icon(TOOL_ICONS[state] ?? "close"),
      element("span.name", {}, label(name)),
      element("span.state", {}, TOOL_STATES[state]),
    ];
    const sections = [
      given && Object.keys(given).length && section("Input", given),
      result !== undefined && section("Result", parseNested(result) ?? result),
      drawFiles(files, threadId),
    ].filter(Boolean);
    this.element.dataset.state = state;
    if (!sections.length) return this.element.replaceChildren(element("div.line", {}, ...line));
    this.#summary.replaceChildren(...line);
    setChildren(this.#details, [this.#summary, ...sections]);
    setChildren(this.element, [this.#details]);
  }
}

const section = (title, value) =>
  element("div.section", { tabIndex: 0 }, element("small", {}, title), drawValue(value));
