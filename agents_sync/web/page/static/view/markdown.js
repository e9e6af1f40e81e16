// A model's Markdown, as elements. Its text can run no script and load nothing: raw HTML stays
// text, an image becomes a link, and the sanitiser lets only the tags below through.

import DOMPurify from "../vendor/dompurify.js";
import highlighter from "../vendor/highlight.js";
import { Marked } from "../vendor/marked.js";
import { copyButton, element, setChildren } from "./dom.js";

const MAX_HIGHLIGHTED_LENGTH = 20_000; // a block is coloured again at each of its tokens

const ALLOWED = {
  ALLOWED_TAGS: `a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong
    table tbody td th thead tr ul`.split(/\s+/),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const marked = new Marked({
  breaks: true,
  tokenizer: {
    html() {},
    tag(source) {
      const [raw] = source.match(/^<br\s*\/?>/i) ?? []; // a table's cell has no other line break
      return raw && { type: "br", raw };
    },
  },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image(token) {
      const text = token.text ? `Image: ${token.text}` : "Image";
      return this.link({ ...token, text, tokens: [{ type: "text", raw: text, text }] });
    },
  },
});

/** Text that grows. Only the blocks that have changed are drawn again. */
export class Markdown {
  element = element("div.markdown");
  #text;
  #blocks = [];

  update(text) {
    if (text === this.#text) return;
    this.#text = text;
    try {
      this.#format(text);
    } catch {
      // The parser's stack overflows on thousands of nested quotes or lists.
      this.element.replaceChildren(element("p.value", {}, text));
    }
  }

  #format(text) {
    const tokens = marked.lexer(text);
    const definitions = JSON.stringify(tokens.links); // a later one changes an earlier block
    this.#blocks = tokens.map((token, index) => {
      const source = definitions + token.raw;
      const drawn = this.#blocks[index];
      return drawn?.source === source ? drawn : { source, nodes: draw(token) };
    });
    setChildren(
      this.element,
      this.#blocks.flatMap((block) => block.nodes),
    );
  }
}

function draw(token) {
  if (token.type === "space") return [];
  const block = DOMPurify.sanitize(marked.parser([token]), ALLOWED);
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  // Each message has a heading of level 2, for screen readers.
  for (const heading of block.querySelectorAll("h1, h2, h3, h4, h5, h6")) heading.ariaLevel = 3;
  for (const child of block.children) child.dir = "auto";
  for (const table of block.querySelectorAll("table")) frameTable(table);
  for (const code of block.querySelectorAll("pre > code")) frameCode(code);
  return [...block.children];
}

function frameTable(table) {
  const textOf = (cell) => cell.innerText.replaceAll(/\s+/g, " ");
  const asText = () =>
    [...table.rows].map((row) => [...row.cells].map(textOf).join("\t")).join("\n");
  const frame = element("div.table");
  table.replaceWith(frame);
  frame.append(element("div.wide", { tabIndex: 0 }, table), copyButton("Copy table", asText));
}

function frameCode(code) {
  const text = code.textContent.replace(/\n$/, "");
  const language = code.className.match(/^language-(\S+)/)?.[1] ?? "";
  const canColour = highlighter.getLanguage(language) && text.length <= MAX_HIGHLIGHTED_LENGTH;
  const content = canColour
    ? DOMPurify.sanitize(highlighter.highlight(text, { language }).value, ALLOWED)
    : text;
  const bar = element(
    "div.bar",
    {},
    element("span", {}, language),
    copyButton("Copy code", () => text),
  );
  const pre = element("pre.wide", { tabIndex: 0 }, element("code", {}, content));
  code.parentElement.replaceWith(element("div.code", {}, bar, pre));
}
