// The list of conversations, with search, rename and delete. Where there is no room, it is a drawer.

import { Refusal } from "../client/index.js";
import { button, icon, iconButton, onEscape, once } from "./controls.js";
import { html, live, nothing, repeat } from "./lit.js";

/** @import { ListedThread } from "../client/types" */
/** @import { Visit } from "./visit.js" */

const MAX_TITLE_LENGTH = 200; // The routes' own limit.
const TYPING_MS = 200;
const WATCH_MS = 4000;
const CHANGING_STATES = ["suspended", "running", "queued"];

export class Sidebar {
  /** Whether the drawer is open. */
  isShown = false;

  #visit;
  /** @type {ListedThread[] | null} */
  #threads = null;
  /** The cursor of the next page, if there is one. @type {string | null} */
  #next = null;
  #pages = 1;
  #search = "";
  #problem = "";
  /** The row that Tab stops at. The arrow keys reach the others. @type {string | undefined} */
  #activeId;
  #refreshes = 0;
  #timer = 0;
  #watcher;

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
    // Someone else can end a wait, and only the open conversation would notice.
    this.#watcher = setInterval(() => {
      const mayChange = this.#threads?.some(({ state }) => CHANGING_STATES.includes(state));
      if (mayChange && !document.hidden) this.refresh();
    }, WATCH_MS);
    this.refresh();
  }

  close() {
    clearInterval(this.#watcher);
    clearTimeout(this.#timer);
  }

  toggle() {
    const { app } = this.#visit;
    this.isShown = !this.isShown;
    this.refresh();
    app.draw();
    app.find(this.isShown ? "#sidebar .new-chat" : ".menu")?.focus();
  }

  hide() {
    this.isShown = false;
  }

  /** Read again as many pages as are shown. Calls that come together make one read. */
  refresh(delay = 0) {
    clearTimeout(this.#timer);
    if (this.isShown || this.#visit.app.host.mode === "page") {
      this.#timer = setTimeout(() => this.#read(), delay);
    }
  }

  async #read() {
    const { app, client, words } = this.#visit;
    const refresh = ++this.#refreshes;
    const threads = [];
    let next = null;
    try {
      // The server leaves out what `authorize` refuses, so a page may be empty and not the last.
      for (let page = 0; !page || (next && (page < this.#pages || !threads.length)); page++) {
        const reply = await client.threads({ search: this.#search.trim(), before: next });
        threads.push(...reply.threads);
        next = reply.next;
      }
      if (refresh !== this.#refreshes) return;
      [this.#threads, this.#next, this.#problem] = [threads, next, ""];
    } catch (error) {
      if (refresh === this.#refreshes) this.#problem = words.problem(error);
      if (error instanceof Refusal && error.isDenial) app.identify();
    }
    app.update();
  }

  view() {
    const visit = this.#visit;
    const { words } = visit;
    const threads = this.#threads ?? [];
    const has = (/** @type {unknown} */ id) => threads.some((each) => each.thread_id === id);
    const activeId = [this.#activeId, visit.address].find(has) ?? threads[0]?.thread_id;
    const groups = [...Map.groupBy(threads, (each) => words.period(each.updated_at))];
    const group = (/** @type {[string, ListedThread[]]} */ [period, rows]) => html`
      <div class="period" role="heading" aria-level=${visit.level}>${period}</div>
      <ul>${repeat(
        rows,
        (row) => row.thread_id,
        (row) => this.#row(row, row.thread_id === activeId),
      )}</ul>`;
    const empty =
      this.#threads?.length === 0 &&
      words.get(this.#search.trim() ? "no_matches" : "no_conversations");
    const note = this.#problem || empty;
    const more = () => {
      this.#pages++;
      this.refresh();
    };
    const searched = (/** @type {string} */ text) => {
      [this.#search, this.#pages] = [text, 1];
      this.refresh(TYPING_MS);
    };
    const clear = () => {
      searched("");
      visit.app.draw();
    };
    // The scrim takes the whole of a tap, so that nothing beneath it is pressed.
    return html`
      ${this.isShown ? html`<div class="scrim" @click=${() => this.toggle()}></div>` : nothing}
      <div id="sidebar" class=${this.isShown ? "shown" : ""} role=${this.isShown ? "dialog" : "navigation"}
        aria-label=${words.get("conversations")}>
        <div class="top">
          ${button("new-chat", html`${icon("compose")}${words.get("new_chat")}`, () => visit.go(null))}
          ${this.isShown ? iconButton("close", words.get("close_list"), () => this.toggle()) : nothing}
        </div>
        <label class="search">${icon("search")}<input type="search" autocomplete="off" maxlength="200"
          aria-label=${words.get("search")} placeholder=${words.get("search")} .value=${live(this.#search)}
          @input=${(/** @type {{ target: HTMLInputElement }} */ { target }) => searched(target.value)}
          @keydown=${(/** @type {KeyboardEvent} */ event) => this.#search && onEscape(clear)(event)} /></label>
        <div id="threads" @keydown=${(/** @type {KeyboardEvent} */ event) => this.#move(event)}>
          ${repeat(groups, ([period]) => period, group)}
          ${this.#next ? button("quiet", words.get("show_more"), more) : nothing}
          <p role="status">${note || nothing}</p>
        </div>
      </div>`;
  }

  /** @param {ListedThread} thread @param {boolean} isActive */
  #row(thread, isActive) {
    const visit = this.#visit;
    const { words } = visit;
    const { thread_id: id, state } = thread;
    const title = thread.title || words.get("untitled");
    const tabIndex = isActive ? 0 : -1;
    const open = (/** @type {MouseEvent} */ event) => {
      // Only a page of its own has an address for each conversation, to open in another tab.
      if (visit.app.host.mode === "page" && (event.ctrlKey || event.metaKey || event.shiftKey))
        return;
      event.preventDefault();
      visit.go(id);
    };
    const action = (
      /** @type {"edit" | "trash"} */ name,
      /** @type {string} */ label,
      /** @type {() => void} */ act,
    ) =>
      html`<button type="button" class="quiet" tabindex=${tabIndex} title=${label} aria-label=${label} @click=${once(act)}>${icon(name)}</button>`;
    const focused = () => {
      this.#activeId = id;
      visit.app.update();
    };
    return html`<li @focusin=${focused}>
      <a href="#${encodeURIComponent(id)}" title=${title} tabindex=${tabIndex} aria-current=${id === visit.address ? "page" : nothing}
        @click=${open}><span dir="auto">${title}</span>${state === "suspended" ? html`<small>${words.get("tool_waiting")}</small>` : nothing}</a>
      ${action("edit", words.get("rename_named", { title }), () => this.#rename(id, title))}
      ${action("trash", words.get("delete_named", { title }), () => this.#delete(thread, title))}
    </li>`;
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    const links = [.../** @type {Element} */ (event.currentTarget).querySelectorAll("a")];
    const index = links.findIndex((link) => link.parentElement?.matches(":focus-within"));
    const next = { ArrowDown: index + 1, ArrowUp: index - 1, Home: 0, End: links.length - 1 }[
      event.key
    ];
    if (next === undefined) return;
    event.preventDefault();
    links[next]?.focus();
  }

  /** @param {string} id @param {string} title */
  #rename(id, title) {
    const { client, dialog, words } = this.#visit;
    dialog.ask({
      title: words.get("rename_question"),
      content: html`<input name="title" dir="auto" required pattern=".*\\S.*" maxlength=${MAX_TITLE_LENGTH}
        autocomplete="off" aria-label=${words.get("conversation_title")} .value=${title} />`,
      confirm: words.get("save"),
      action: async (fields) => {
        await client.rename(id, fields.title);
        this.#visit.wake();
      },
    });
  }

  /** @param {ListedThread} thread @param {string} title */
  #delete({ thread_id: id, state }, title) {
    const { client, dialog, words } = this.#visit;
    const warning =
      state === "suspended" ? html`<p><b>${words.get("delete_withdraws")}</b></p>` : nothing;
    dialog.ask({
      title: words.get("delete_question"),
      content: html`<p>${words.get("delete_warning", { title })}</p>${warning}`,
      confirm: words.get("delete"),
      isDangerous: true,
      action: async () => {
        await client.delete(id);
        this.#visit.deleted(id);
        this.refresh();
      },
    });
  }
}
