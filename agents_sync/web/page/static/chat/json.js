// JSON that keeps every digit. An approval must show the very number that the tool will get.

/** Like JSON.parse, but an integer that a Number cannot hold keeps its text. */
export function parse(text) {
  return JSON.parse(text, (_key, value, context) => {
    const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
    return isRounded && context ? JSON.rawJSON(context.source) : value;
  });
}

/** Whether a value is an object or an array. */
export const isNested = (value) =>
  typeof value === "object" && value !== null && !JSON.isRawJSON?.(value);

/** The object or array that `text` spells, or else undefined. */
export function parseNested(text) {
  if (!/^\s*[[{]/.test(text)) return undefined;
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}
