// A model's Markdown, as a template. marked only reads the text, and no HTML is made from it, so
// the text can run no script and load nothing. Raw HTML stays text, and an image becomes a link.
//
// Most answers are prose that was not meant as Markdown. So wherever the syntax would swallow a
// character that prose uses, such as in "3~5 days", "2*3*4" or "C:\*.txt", the text stays as it is.

import { Marked, Tokenizer } from "../vendor/marked.js";
import { copyButton } from "./controls.js";
import { guard, html, nothing, unsafeHTML } from "./lit.js";

/** @import { MarkedToken, Token, Tokens } from "../vendor/marked.js" */
/** @import { Source } from "../client/types" */
/** @import { App } from "./app.js" */

const MAX_HIGHLIGHTED_LENGTH = 20_000; // A block is coloured again at each of its tokens.
const MAX_DEPTH = 40;
// A star after one of these multiplies. Chinese and Japanese have no spaces, so they are left out.
const OPERAND = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N}\p{Sc}%)\]*_]/u;
// So does a star before one of these, as in "*args and x*y".
const FACTOR = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N}]/u;
// Two stars make part of a word bold if they enclose only letters, or touch Chinese or Japanese.
const BOLD_PART =
  /^\*{2,}(\p{L}+\*+$|[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}])|[\p{sc=Han}\p{scx=Hira}\p{sc=Kana}]\*{2,}$/u;
// Within a word, it begins at a letter. A single Latin one is an exponent, as in "x**y**z".
const INNER_BOLD = /^\*\*(?![a-zA-Z]\*)\p{L}/u;
// As in "COUNT(*)", "src/*/tests", "*.txt" and "**/*.py".
const WILDCARD = /^\*([)/.,]|\*\/\*)/;

// A rule that returns false leaves the text to marked's own rule. With undefined, there is no match.
const marked = new Marked({
  breaks: true,
  tokenizer: {
    html: () => undefined,
    def: () => undefined,
    lheading: () => undefined,
    heading: (source) => (/^ *#+ +[^\s#]/.test(source) ? false : undefined),
    blockquote: (source) => (/^ *> *([\d=<$€£.-]\S|\d|= |\s*$)/.test(source) ? undefined : false),
    del: (source) => (source.startsWith("~~") ? false : undefined),
    emStrong(source, whole, before) {
      const isInWord = OPERAND.test(whole.at(-source.length - 1) ?? "");
      const mayOpen = !isInWord || INNER_BOLD.test(source);
      if (!mayOpen || source.startsWith("__") || WILDCARD.test(source)) return undefined;
      const token = Tokenizer.prototype.emStrong.call(this, source, whole, before);
      if (!token || BOLD_PART.test(token.raw)) return token;
      return isInWord || FACTOR.test(source[token.raw.length] ?? "") ? undefined : token;
    },
    tag(source) {
      const [raw] = source.match(/^<br\s*\/?>/i) ?? []; // A table's cell has no other line break.
      return raw ? /** @type {any} */ ({ type: "br", raw }) : undefined;
    },
  },
});

/**
 * It is large, so it is loaded at the first block of code.
 * @type {typeof import("../vendor/highlight.js").default | undefined}
 */
let highlighter;

/**
 * The address if a link may lead there, or else null.
 * @param {string | null} address
 */
export function safeUrl(address) {
  const url = address && URL.canParse(address, location.href) && new URL(address, location.href);
  return url && ["http:", "https:", "mailto:", "tel:"].includes(url.protocol) ? url.href : null;
}

/** @type {(url: string, content: unknown, title?: string) => unknown} */
export const outsideLink = (url, content, title = url) =>
  html`<a href=${url} title=${title} target="_blank" rel="noopener noreferrer">${content}</a>`;

export class Markdown {
  #app;
  #level;
  #sources;

  /**
   * @param {App} app
   * @param {number} level That of its headings, for screen readers.
   * @param {Source[]} sources
   */
  constructor(app, level, sources = []) {
    this.#app = app;
    this.#level = level;
    this.#sources = sources;
  }

  /**
   * Only the blocks that have changed are drawn again.
   * @param {string} text
   */
  view(text) {
    let tokens;
    try {
      tokens = marked.lexer(text);
    } catch {
      // The parser's stack overflows on thousands of nested quotes or lists.
      return html`<div class="markdown">${plain(text)}</div>`;
    }
    const blocks = tokens.map((token) =>
      guard([token.raw, highlighter, this.#sources.length], () => this.#token(token, 0)),
    );
    return html`<div class="markdown">${blocks}</div>`;
  }

  /**
   * @param {string} text
   * @param {string} info The language, and whatever follows it.
   */
  code(text, info) {
    const [language] = info.split(/\s/);
    if (language && !highlighter) this.#loadHighlighter();
    const canColour = text.length <= MAX_HIGHLIGHTED_LENGTH && highlighter?.getLanguage(language);
    // highlight.js escapes the code, and adds only spans.
    const content = canColour ? unsafeHTML(highlighter?.highlight(text, { language }).value) : text;
    const copy = copyButton(this.#app, this.#app.words.get("copy_code"), () => text);
    // prettier-ignore
    return html`<div class="code" dir="ltr"><div class="bar"><span>${info}</span>${copy}</div><pre class="wide" tabindex="0"><code>${content}</code></pre></div>`;
  }

  /**
   * Each "[2]" that names a source is set apart, and links to it.
   * @param {string} text
   */
  #withCitations(text) {
    return text.split(/(\[\d+\])/).map((piece) => {
      const source = this.#sources.find(({ number }) => piece === `[${number}]`);
      if (!source) return piece;
      const url = safeUrl(source.url);
      return html`<cite title=${source.title}>${url ? outsideLink(url, piece, source.title) : piece}</cite>`;
    });
  }

  async #loadHighlighter() {
    try {
      highlighter = (await import("../vendor/highlight.js")).default;
      this.#app.redraw();
    } catch {} // The code stays plain.
  }

  /** @param {Token} given @param {number} depth @returns {unknown} */
  #token(given, depth, isInTable = false) {
    const token = /** @type {MarkedToken} */ (given);
    if (depth > MAX_DEPTH) return token.raw;
    const all = (/** @type {Token[]} */ tokens) =>
      tokens.map((each) => this.#token(each, depth + 1, isInTable || token.type === "table"));
    const inner = "tokens" in token && token.tokens ? all(token.tokens) : token.raw;
    // prettier-ignore
    switch (token.type) {
      case "space": return nothing;
      case "text": return token.tokens ? inner : this.#withCitations(token.raw);
      case "paragraph": return html`<p dir="auto">${inner}</p>`;
      case "heading": return html`<div class="heading h${token.depth}" role="heading" aria-level=${this.#level} dir="auto">${inner}</div>`;
      case "blockquote": return html`<blockquote dir="auto">${inner}</blockquote>`;
      case "strong": return html`<strong>${inner}</strong>`;
      case "em": return html`<em>${inner}</em>`;
      case "del": return html`<del>${inner}</del>`;
      case "codespan": return html`<code dir="ltr">${token.text}</code>`;
      case "br": return token.raw.startsWith("<") && !isInTable ? token.raw : html`${token.raw.startsWith("\\") ? "\\" : ""}<br />`;
      case "hr": return html`<hr />`;
      case "checkbox": return token.checked ? "☑ " : "☐ ";
      case "code": return this.code(token.text, token.lang ?? "");
      case "list": return list(token, all, depth);
      case "table": return this.#table(token, all);
      case "link": return link(token, inner);
      case "image": return link(token, `${this.#app.words.get("image")}${token.text && `: ${token.text}`}`);
      default: return token.raw;
    }
  }

  /** @param {Tokens.Table} table @param {(tokens: Token[]) => unknown} all */
  #table({ raw, header, rows }, all) {
    // Markdown drops the cells of a row that is longer than the header.
    const cellsIn = (/** @type {string} */ line) =>
      line
        .trim()
        .replace(/^\||\|$/g, "")
        .split(/(?<!\\)\|/).length;
    if (raw.split("\n").some((line) => cellsIn(line) > header.length)) return plain(raw.trimEnd());
    const asText = (/** @type {HTMLElement} */ pressed) =>
      [...(pressed.parentElement?.querySelector("table")?.rows ?? [])]
        .map((row) =>
          [...row.cells].map((cell) => cell.innerText.replaceAll(/\s+/g, " ")).join("\t"),
        )
        .join("\n");
    const heading = (/** @type {Tokens.TableCell} */ { align, tokens }) =>
      html`<th class=${align ?? ""}>${all(tokens)}</th>`;
    const cell = (/** @type {Tokens.TableCell} */ { align, tokens }) =>
      html`<td class=${align ?? ""}>${all(tokens)}</td>`;
    return html`<div class="table">
      <div class="wide" tabindex="0"><table dir="auto">
        <thead><tr>${header.map(heading)}</tr></thead>
        <tbody>${rows.map((row) => html`<tr>${row.map(cell)}</tr>`)}</tbody>
      </table></div>
      ${copyButton(this.#app, this.#app.words.get("copy_table"), asText)}
    </div>`;
  }
}

const plain = (/** @type {string} */ text) => html`<p class="value" dir="auto">${text}</p>`;

/** @param {Tokens.Link | Tokens.Image} token @param {unknown} content */
function link({ href, title, raw, text, type }, content) {
  const url = safeUrl(href);
  // "items[0](2)" is not a link, and one with no text could not be seen.
  const isAddress = /^([a-z]+:|[/#])|\.[a-z]{2}/i.test(href) && (text || type === "image");
  return url && isAddress ? outsideLink(url, content, title ? `${title} (${url})` : url) : raw;
}

/**
 * Each item shows the marker that was written. A browser would count for itself, and would cut off
 * a long number.
 * @param {Tokens.List} token
 * @param {(tokens: Token[]) => unknown} all
 * @param {number} depth
 */
function list({ items, ordered }, all, depth) {
  const rows = items.map((item) => {
    const [marker] = item.raw.trim().split(/\s/, 1);
    // A plus sign means something, and so may a lone minus.
    const isBullet = /[*-]/.test(marker) && item.text && (items.length > 1 || depth > 0);
    // prettier-ignore
    return html`<li><span class="marker">${isBullet ? "•" : marker} </span><div>${all(item.tokens)}</div></li>`;
  });
  return ordered ? html`<ol dir="auto">${rows}</ol>` : html`<ul dir="auto">${rows}</ul>`;
}
