// The chat inside an <agent-chat>. It finds out who the visitor is, and draws the frame.
//
// All that belongs to a visitor is in a `Visit`, which is dropped whole when they sign out. Views
// are functions of their state, and lit-html changes only what differs from the last drawing.

import { Client, Refusal } from "../client/index.js";
import { Cards } from "./cards.js";
import { icon, iconButton } from "./controls.js";
import { html, nothing, render } from "./lit.js";
import { Visit } from "./visit.js";
import { Words } from "./words.js";

/** @import { AgentChat, Renderer } from "../agent-chat.js" */
/** @import { Settings } from "../client/types" */
/**
 * @typedef {object} Parts What the element hands over.
 * @property {AgentChat} host
 * @property {HTMLElement} root
 * @property {HTMLElement} launcher
 * @property {Settings} settings
 * @property {Map<string, Renderer>} renderers
 */

const IDENTIFY_MS = 5000;
const ANNOUNCEMENT_MS = 10_000;

const fetchFile = (/** @type {string} */ path) => fetch(new URL(`../${path}`, import.meta.url));

// Constructed sheets need nothing of a page's Content-Security-Policy but `connect-src`.
const sheets = Promise.all(
  ["base", "layout", "messages", "markdown"].map(async (name) =>
    new CSSStyleSheet().replace(await (await fetchFile(`styles/${name}.css`)).text()),
  ),
);

/** @param {Parts} parts */
export async function start(parts) {
  const { host, settings } = parts;
  const [shipped, styles] = await Promise.all([
    fetchFile(`words/${settings.language}.json`).then((reply) => reply.json()),
    sheets,
    settings.script && runScript(settings.script, host),
  ]);
  const shadow = /** @type {ShadowRoot} */ (host.shadowRoot);
  shadow.adoptedStyleSheets = [shadow.adoptedStyleSheets[0], ...styles];
  const texts = { ...shipped, ...settings.words };
  return new App(parts, new Words(texts, host.language, parts.root.matches(":dir(rtl)")));
}

/**
 * The site's script may fail, and the chat still works.
 * @param {string} path
 * @param {AgentChat} host
 */
async function runScript(path, host) {
  try {
    (await import(new URL(path, document.baseURI).href)).default?.(host);
  } catch (error) {
    console.error(`<agent-chat> could not run ${path}.`, error);
  }
}

export class App {
  /** @type {Visit | null} */
  visit = null;
  /** Holds the chat. A click anywhere in it leaves the focus there, so that Esc works. */
  window = Object.assign(document.createElement("div"), { className: "window", tabIndex: -1 });

  #launcher;
  #client;
  /** Why there is no visit. @type {unknown} */
  #problem = null;
  /** @type {{ text: string }[]} */
  #announcements = [];
  #frame = 0;
  /** @type {Promise<void> | null} */
  #identifying = null;
  #wantsFocus;
  #life = new AbortController();

  /** @param {Parts} parts @param {Words} words */
  constructor({ host, root, launcher, settings, renderers }, words) {
    this.host = host;
    this.settings = settings;
    this.words = words;
    this.cards = new Cards(host, renderers);
    this.#launcher = launcher;
    this.#client = new Client(host.src, settings);
    this.#wantsFocus = host.mode === "page";
    root.append(this.window);
    this.window.part = "window";
    if (host.mode === "page") {
      document.documentElement.lang ||= words.language;
    } else {
      this.window.role = host.mode === "bubble" ? "dialog" : "region";
      this.window.ariaLabel = settings.title;
    }
    this.#listen();
    this.draw();
    this.identify();
  }

  #listen() {
    const { signal } = this.#life;
    const check = () => {
      if (this.visit) this.visit.client.isPaused = document.hidden;
      if (document.hidden) return;
      this.identify();
      this.visit?.wake();
    };
    for (const type of ["focus", "online", "pageshow"]) addEventListener(type, check, { signal });
    document.addEventListener("visibilitychange", check, { signal });
    // The Back button can bring this page back as it is now, to someone else.
    addEventListener("pagehide", () => this.#endVisit(), { signal });
    addEventListener("hashchange", () => this.visit?.followAddress(), { signal });
    // A stored conversation's own polls notice a change of visitor.
    const timer = setInterval(() => {
      if (!document.hidden && this.host.isOpen && !this.visit?.isWatched) this.identify();
    }, IDENTIFY_MS);
    signal.onabort = () => clearInterval(timer);

    this.window.onkeydown = (event) => this.#keyPressed(event);
    // The page's shortcuts see only <agent-chat> as the target, and would not know of a field.
    this.window.onkeyup = this.window.onkeypress = (event) => event.stopPropagation();
  }

  /** @param {KeyboardEvent} event */
  #keyPressed(event) {
    const target = /** @type {Element} */ (event.target);
    const isEscape = event.key === "Escape" && !event.isComposing && !event.defaultPrevented;
    const isTyping = target.matches("input, textarea") && event.key.length === 1;
    if (isTyping && !event.ctrlKey && !event.metaKey) event.stopPropagation();
    if (!isEscape || target.closest("dialog")) return;
    if (this.visit?.escape()) event.stopPropagation();
    else if (this.host.mode === "bubble") this.host.close();
  }

  /** Ask the server who is there, and begin or end a visit if that has changed. */
  identify() {
    return (this.#identifying ??= this.#identify().finally(() => (this.#identifying = null)));
  }

  async #identify() {
    const client = this.#client;
    const threadId = this.visit?.conversation.id ?? Visit.namedThread(this.host) ?? undefined;
    try {
      // `authorize` may refuse this conversation, and yet know the visitor.
      const visitor = await client.identify(threadId).catch((error) => {
        if (threadId && error instanceof Refusal) return client.identify();
        throw error;
      });
      if (this.#life.signal.aborted) return;
      this.#problem = null;
      if (this.visit?.visitorId !== visitor.id) {
        this.#endVisit();
        this.visit = new Visit(this, client, visitor);
      }
    } catch (error) {
      this.#problem = error;
      if (error instanceof Refusal && error.isDenial) this.#endVisit();
    }
    this.draw();
  }

  #endVisit() {
    this.visit?.close();
    this.visit = null;
    this.#announcements = [];
    this.draw();
  }

  /** @param {string} text */
  async sendText(text) {
    await this.#identifying;
    await this.visit?.sendWhenLoaded(text);
  }

  /**
   * The bubble was opened or closed.
   * @param {boolean} isOpen
   */
  toggled(isOpen) {
    this.#wantsFocus = isOpen;
    this.draw();
    this.visit?.scroller.follow();
  }

  close() {
    this.#endVisit();
    this.#life.abort();
    this.window.remove();
  }

  /**
   * Have a screen reader say `text`.
   * @param {string} text
   */
  announce(text) {
    const line = { text };
    this.#announcements.push(line);
    this.update();
    setTimeout(() => {
      this.#announcements = this.#announcements.filter((each) => each !== line);
      this.update();
    }, ANNOUNCEMENT_MS);
  }

  /**
   * The element in the chat that matches `selector`.
   * @param {string} selector
   */
  find(selector) {
    return /** @type {HTMLElement | null} */ (this.window.querySelector(selector));
  }

  // Drawing

  /** A chat that is the whole page is its main landmark. */
  get mainRole() {
    return this.host.mode === "page" && !this.host.closest("main") ? "main" : nothing;
  }

  /** Draw before the next frame. A hidden tab has no frames, and needs no drawing. */
  update = () => {
    this.#frame ||= requestAnimationFrame(() => this.draw());
  };

  /** Draw even the turns that have not changed, as when there is a new renderer. */
  redraw() {
    this.visit?.transcript.invalidate();
    this.update();
  }

  /** Draw now, so that a button that has done its work cannot be clicked again. */
  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    if (this.#life.signal.aborted) return;
    const { host, visit } = this;
    const hadFocus = this.window.matches(":focus-within");
    const phase = visit?.conversation.phase ?? (this.#problem ? "denied" : "loading");
    if (host.dataset.phase !== phase) host.dataset.phase = phase;
    this.window.hidden = !host.isOpen;
    render(
      html`${visit ? visit.view() : this.#gate()}
        <div class="spoken" id="announcer" role="status">
          ${this.#announcements.map(({ text }) => html`<p>${text}</p>`)}
        </div>`,
      this.window,
    );
    this.cards.sweep();
    visit?.drawn();
    this.#launcher.classList.toggle("unread", Boolean(visit?.hasUnread));
    this.#launcher.ariaDescription = visit?.hasUnread ? this.words.get("unread") : null;
    // The control that had the focus may be gone.
    if ((this.#wantsFocus && visit) || (hadFocus && !this.window.matches(":focus-within"))) {
      this.#wantsFocus = false;
      this.focus();
    }
  }

  /** On a phone, focus in the box would bring up a keyboard that covers the answer. */
  focus() {
    const box = matchMedia("(pointer: coarse)").matches ? null : this.find("#message");
    (box ?? this.window).focus({ preventScroll: true });
  }

  /**
   * @param {unknown} [start]
   * @param {unknown} [end] Controls on either side.
   * @param {string} [note]
   */
  header(start, end, note) {
    const { host, settings, words } = this;
    const close = () => host.close();
    const links = (host.mode === "page" ? settings.links : []).map(
      ([text, url]) => html`<a class="button quiet" href=${url}>${text}</a>`,
    );
    return html`<div class="header">
      ${start}<span class="avatar">${icon("spark")}</span>
      <div class="name">
        <div class="title" role="heading" aria-level=${host.mode === "page" ? 1 : 2}><bdi>${settings.title}</bdi></div>
        ${note ? html`<small id="presence">${note}</small>` : nothing}
      </div>
      <div id="links">${links}</div>
      ${end}${host.mode === "bubble" ? iconButton("close", words.get("close"), close) : nothing}
    </div>`;
  }

  /** What stands in for the chat until the server knows the visitor. */
  #gate() {
    const problem = this.#problem;
    const isDenied = problem instanceof Refusal && problem.isDenial;
    return html`<div class="main" role=${this.mainRole}>
      ${this.header()}
      ${problem ? this.barrier(isDenied ? "lock" : "alert", this.words.problem(problem), isDenied && this.signInLink()) : nothing}
    </div>`;
  }

  /** @param {Parameters<typeof icon>[0]} name @param {string} text @param {unknown} action */
  barrier(name, text, action) {
    return html`<div class="barrier">${icon(name)}<p role="alert" dir="auto">${text}</p>${action || nothing}</div>`;
  }

  signInLink() {
    if (!this.settings.signInUrl) return nothing;
    const url = new URL(this.settings.signInUrl, document.baseURI);
    const path = location.pathname + location.search + location.hash;
    url.searchParams.set("next", url.origin === location.origin ? path : location.href);
    return html`<a class="button primary" href=${url.href}>${this.words.get("sign_in")}</a>`;
  }
}
