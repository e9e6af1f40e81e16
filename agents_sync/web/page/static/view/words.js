// The chat's texts in the visitor's language, and numbers and times in its form.

import { Refusal } from "../client/http.js";

/** @import { Ending } from "../client/types" */
/** @typedef {keyof typeof import("../words/en.json")} Name */

const DAY_MS = 86_400_000;
/**
 * What the routes say, in English, when the application gives these refusals no `message`.
 * @type {Record<string, string>}
 */
const DEFAULT_MESSAGES = {
  limit_reached: "A usage limit has been reached. Try again later.",
  blocked: "This message was blocked.",
};

export class Words {
  #texts;

  /**
   * @param {Record<string, string>} texts
   * @param {string} language
   * @param {boolean} isRightToLeft
   */
  constructor(texts, language, isRightToLeft) {
    // A mark keeps the full stop of an untranslated sentence at its end.
    const marked = (/** @type {string} */ text) =>
      isRightToLeft && /[a-z][.?…]$/i.test(text) ? `${text}\u200e` : text;
    this.#texts = new Map(Object.entries(texts).map(([name, text]) => [name, marked(text)]));
    try {
      [this.language] = Intl.getCanonicalLocales(language.replaceAll("_", "-"));
    } catch {
      this.language = "en"; // The page's `lang` is not a language.
    }
  }

  /**
   * A text, with its {placeholders} filled in.
   * @param {Name} name
   * @param {Record<string, unknown>} [values]
   */
  get(name, values = {}) {
    const text = this.#texts.get(name) ?? name;
    return text.replace(/\{(\w+)\}/g, (whole, key) => String(values[key] ?? whole));
  }

  /**
   * The application's label for a tool or a field, or else "find_order" as "Find order".
   * @param {"tool" | "field"} kind
   * @param {string} name
   */
  label(kind, name) {
    const spaced = name.replace(/([a-z])([A-Z])(?=[a-z])/g, (_, a, b) => `${a} ${b.toLowerCase()}`);
    const plain = spaced
      .replaceAll("_", " ")
      .trim()
      .replace(/^./, (first) => first.toUpperCase());
    return this.#texts.get(`${kind}.${name}`) ?? (plain || name);
  }

  /**
   * Why a request did not succeed.
   * @param {unknown} error
   */
  problem(error) {
    if (!(error instanceof Refusal)) return this.get("unreachable");
    const { code, status, message } = error;
    if (code === "refused") return message;
    if (code && code in DEFAULT_MESSAGES && message !== DEFAULT_MESSAGES[code]) return message;
    if (code === "blocked") return this.get("failed_GuardrailError");
    if (code === "bad_request" && this.isEnglish) return message;
    return this.#first(`refused_${code}`, `refused_${status}`);
  }

  /**
   * Why a conversation cannot be read, though the server knows the visitor.
   * @param {Refusal | null} refusal
   */
  denial(refusal) {
    return refusal?.code === "refused" ? refusal.message : this.get("not_yours");
  }

  /** @param {Ending} ending */
  ending({ kind, message, error_kind, error_type }) {
    if (kind !== "failed") return this.get(kind);
    return message ?? this.#first(`failed_${error_kind}`, `failed_${error_type}`);
  }

  get isEnglish() {
    return this.language.startsWith("en");
  }

  /** @param {number} bytes */
  size(bytes) {
    const power = bytes < 1024 ? 0 : bytes < 1024 ** 2 ? 1 : 2;
    const unit = ["byte", "kilobyte", "megabyte"][power];
    return this.#amount(bytes / 1024 ** power, unit, power === 2 ? 1 : 0, power ? "short" : "long");
  }

  /** @param {number} seconds */
  duration(seconds) {
    const rest = this.#amount(seconds % 60, "second");
    return seconds < 60 ? rest : `${this.#amount(Math.floor(seconds / 60), "minute")} ${rest}`;
  }

  /**
   * The time of day, and the date too unless it is today.
   * @param {number} unixTime
   */
  time(unixTime) {
    const dateStyle = daysAgo(unixTime) ? "medium" : undefined;
    return new Date(unixTime * 1000).toLocaleString(this.language, {
      dateStyle,
      timeStyle: "short",
    });
  }

  /** @param {number} unixTime */
  period(unixTime) {
    const days = daysAgo(unixTime);
    return this.get(
      days < 1 ? "today" : days < 2 ? "yesterday" : days < 8 ? "this_week" : "earlier",
    );
  }

  /** @param {string[]} names */
  #first(...names) {
    return names.map((name) => this.#texts.get(name)).find(Boolean) ?? this.get("failed");
  }

  /** @param {number} value @param {string} unit @param {"short" | "long"} unitDisplay */
  #amount(value, unit, maximumFractionDigits = 0, unitDisplay = "short") {
    return value.toLocaleString(this.language, {
      style: "unit",
      unit,
      unitDisplay,
      maximumFractionDigits,
    });
  }
}

/** @param {number} unixTime */
function daysAgo(unixTime) {
  const midnight = (/** @type {Date} */ date) => date.setHours(0, 0, 0, 0);
  return Math.round((midnight(new Date()) - midnight(new Date(unixTime * 1000))) / DAY_MS);
}
