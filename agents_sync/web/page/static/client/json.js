// JSON that keeps every digit. An approval must show the very number that the tool will get.

/** TypeScript does not know `JSON.rawJSON` yet. @type {any} */
const json = JSON;

/**
 * Like JSON.parse, but an integer that a Number cannot hold keeps its text.
 * @type {(text: string) => any}
 */
export const parse = (text) => json.parse(text, exactly);

/** @type {(key: string, value: unknown, context?: { source: string }) => unknown} */
function exactly(_key, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && context ? json.rawJSON(context.source) : value;
}

/**
 * Whether a value is an object or an array.
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
export const isNested = (value) =>
  typeof value === "object" && value !== null && !json.isRawJSON?.(value);

/**
 * The object or array that `text` spells, or else undefined.
 * @type {(text: string) => Record<string, unknown> | undefined}
 */
export function parseNested(text) {
  if (!/^\s*[[{]/.test(text)) return undefined;
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}
