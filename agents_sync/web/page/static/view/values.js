// JSON data as labelled fields and lists: a tool's arguments and result, or a typed answer.

import { isNested } from "../chat/json.js";
import { element } from "./dom.js";
import { label } from "./words.js";

const MAX_DEPTH = 20; // anything deeper is shown as JSON
const CONSTANTS = new Map([
  [null, "None"],
  [true, "Yes"],
  [false, "No"],
]);

export function drawValue(value, depth = 0) {
  if (!isNested(value) || depth > MAX_DEPTH) {
    return element("span.value", { dir: "auto" }, textOf(value));
  }
  const inner = (item) => drawValue(item, depth + 1);
  const entries = Object.entries(value);
  if (!entries.length) return drawValue(null);
  if (Array.isArray(value)) {
    return element("ul.values", {}, ...value.map((item) => element("li", {}, inner(item))));
  }
  const fields = entries.flatMap(([key, item]) => [
    element("dt", {}, label(key)),
    element("dd", {}, inner(item)),
  ]);
  return element("dl.values", {}, ...fields);
}

const textOf = (value) =>
  typeof value === "string" ? value : (CONSTANTS.get(value) ?? JSON.stringify(value));
