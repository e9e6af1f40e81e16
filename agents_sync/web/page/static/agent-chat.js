// <agent-chat src="/chat/" mode="page | panel | bubble" thread="optional id">
//
// This is all that a closed bubble loads, so it stays small. view/app.js is the chat itself.

/** @import { Settings } from "./client/types" */
/** @import { App } from "./view/app.js" */
/** @typedef {(data: any) => Node | string | null | undefined} Renderer */

const styles = new CSSStyleSheet();
styles.replaceSync(`
:host { display: block; height: 600px; }
:host([mode=page]) { height: 100dvh; }
:host([mode=bubble]) { display: contents; }
:host([hidden]), [hidden] { display: none !important; }
.root {
  all: initial; display: contents; color-scheme: inherit; visibility: inherit;
  --ac-accent: var(--chat-accent, var(--page-accent));
  --ac-on-accent: var(--chat-on-accent, var(--page-on-accent));
}
.launcher {
  position: fixed; z-index: 1030; inset: auto 20px 20px auto; display: grid; place-items: center;
  width: 56px; height: 56px; padding: 0; border: 0; border-radius: 50%; cursor: pointer;
  background: var(--ac-accent); color: var(--ac-on-accent);
  box-shadow: 0 1px 6px #0002, 0 4px 24px #0003; outline-offset: 3px;
}
.launcher:dir(rtl) { inset: auto auto 20px 20px; }
.launcher svg { width: 26px; fill: currentColor; }
.launcher[aria-expanded=true] path { d: path("m5 10 7 7 7-7-1.6-1.6-5.4 5.4-5.4-5.4z"); }
@media print { :host([mode=bubble]) { display: none; } }`);

const BUBBLE = "M6 3h12a4 4 0 0 1 4 4v7a4 4 0 0 1-4 4h-7l-5 4v-4a4 4 0 0 1-4-4V7a4 4 0 0 1 4-4z";
const RIGHT_TO_LEFT = /^(ar|arc|ckb|dv|fa|he|ps|sd|ug|ur|yi)\b/i;

export class AgentChat extends HTMLElement {
  static observedAttributes = ["src", "mode", "thread", "lang"];

  /** By "tool:NAME" or "event:TYPE". @type {Map<string, Renderer>} */
  #renderers = new Map();
  #root = document.createElement("div");
  #launcher = document.createElement("button");
  /** @type {Promise<Settings> | undefined} */
  #settings;
  /** @type {Promise<App> | undefined} */
  #app;

  constructor() {
    super();
    const shadow = this.attachShadow({ mode: "open" });
    shadow.adoptedStyleSheets = [styles];
    shadow.append(Object.assign(this.#root, { className: "root" }));
    const [svg, path] = ["svg", "path"].map((tag) =>
      document.createElementNS("http://www.w3.org/2000/svg", tag),
    );
    path.setAttribute("d", BUBBLE);
    svg.setAttribute("viewBox", "0 0 24 24");
    svg.append(path);
    Object.assign(this.#launcher, { className: "launcher", part: "launcher" }).append(svg);
    this.#launcher.onclick = () => (this.isOpen ? this.close() : this.open());
  }

  get mode() {
    return this.getAttribute("mode") ?? "panel";
  }

  get isOpen() {
    return this.mode !== "bubble" || this.#launcher.ariaExpanded === "true";
  }

  /** The address of the routes. */
  get src() {
    const src = this.getAttribute("src") ?? new URL("..", import.meta.url).href;
    return new URL(src.replace(/\/?$/, "/"), document.baseURI).href;
  }

  get language() {
    return this.closest("[lang]")?.getAttribute("lang") || navigator.language;
  }

  /**
   * Draw a tool's finished calls with `render`.
   * @param {string} name
   * @param {Renderer} render
   */
  renderTool(name, render) {
    this.#renderers.set(`tool:${name}`, render);
    this.#app?.then((app) => app.redraw());
  }

  /**
   * Draw one of your own events with `render`.
   * @param {string} type
   * @param {Renderer} render
   */
  renderEvent(type, render) {
    this.#renderers.set(`event:${type}`, render);
    this.#app?.then((app) => app.redraw());
  }

  /**
   * Send a message as the visitor, and open the bubble.
   * @param {string} text
   */
  async send(text) {
    await this.open();
    await (await this.#app)?.sendText(text);
  }

  async open() {
    this.#setOpen(true);
    (await this.#load()).toggled(true);
  }

  close() {
    this.#setOpen(false);
    this.#launcher.focus();
    this.#app?.then((app) => app.toggled(false));
  }

  connectedCallback() {
    if (!this.#settings) this.#start();
  }

  /** An element that is only moved, as by htmx, is connected again at once. */
  disconnectedCallback() {
    queueMicrotask(() => this.isConnected || this.#stop());
  }

  attributeChangedCallback(/** @type {unknown[]} */ ...[, before, after]) {
    if (!this.#settings || before === after) return;
    this.#stop();
    this.#start();
  }

  async #start() {
    const root = this.#root;
    if (RIGHT_TO_LEFT.test(this.language)) root.dir = "rtl";
    else root.removeAttribute("dir");
    const url = `${this.src}ui/settings.json?lang=${encodeURIComponent(this.language)}`;
    const settings = (this.#settings = fetch(url).then((reply) => {
      if (reply.ok) return reply.json();
      throw new Error(`<agent-chat> got ${reply.status} from ${url}. Do its routes have page=?`);
    }));
    this.#launcher.ariaExpanded = String(this.#remembered() === "true");
    if (this.isOpen) this.#load();
    const { title, theme } = await settings;
    if (settings !== this.#settings) return;
    for (const name in theme) root.style.setProperty(name, theme[name]);
    this.#launcher.ariaLabel = title;
    if (this.mode === "bubble") root.prepend(this.#launcher);
  }

  #stop() {
    this.#app?.then((app) => app.close());
    this.#app = this.#settings = undefined;
    this.#launcher.remove();
  }

  #load() {
    return (this.#app ??= (async () => {
      const settings = /** @type {Settings} */ (await this.#settings);
      const { start } = await import(`./${settings.version}/view/app.js`);
      const renderers = this.#renderers;
      return start({ host: this, root: this.#root, launcher: this.#launcher, settings, renderers });
    })().catch((error) => {
      this.#app = undefined; // The next click tries again.
      this.#setOpen(false);
      throw error;
    }));
  }

  /** @param {boolean} isOpen */
  #setOpen(isOpen) {
    this.#remembered((this.#launcher.ariaExpanded = String(isOpen)));
  }

  /**
   * A bubble stays open from page to page, unless it would cover them.
   * @param {string} [value]
   */
  #remembered(value) {
    try {
      if (value) sessionStorage[`agent-chat.open:${this.src}`] = value;
      return innerWidth > 480 && sessionStorage[`agent-chat.open:${this.src}`];
    } catch {} // The browser forbids storage.
  }
}

if (!customElements.get("agent-chat")) customElements.define("agent-chat", AgentChat);
