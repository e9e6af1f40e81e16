// One visitor's use of the chat: which conversation is open, and the views of it.

import { Composer } from "./composer.js";
import { button, iconButton } from "./controls.js";
import { Dialog } from "./dialog.js";
import { html, nothing } from "./lit.js";
import { TabMemory } from "./memory.js";
import { Notices } from "./notices.js";
import { Pending } from "./pending.js";
import { Scroller } from "./scroller.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

/** @import { AgentChat } from "../agent-chat.js" */
/** @import { Conversation } from "../client/conversation.js" */
/** @import { Client } from "../client/index.js" */
/** @import { Message, Visitor } from "../client/types" */
/** @import { App } from "./app.js" */

// Runs that go on while another conversation is open. A browser has six connections to a host.
const MAX_BACKGROUND_RUNS = 2;

export class Visit {
  /** The open conversation's id, or null in a new chat. @type {string | null} */
  address = null;
  /** Whether a reply came while the bubble was closed. */
  hasUnread = false;

  /** @type {Conversation[]} */
  #background = [];
  /** The latest stored reply when the chat was last drawn. @type {string | null | undefined} */
  #lastReply;

  /** @param {App} app @param {Client} client @param {Visitor} visitor */
  constructor(app, client, visitor) {
    this.app = app;
    this.words = app.words;
    this.settings = app.settings;
    this.client = client;
    this.visitorId = visitor.id;
    this.memory = client.memory = new TabMemory(app.host.src, visitor.id);

    this.scroller = new Scroller(this);
    this.dialog = new Dialog(this);
    this.composer = new Composer(this);
    this.transcript = new Transcript(this);
    this.pending = new Pending(this);
    this.notices = new Notices(this);
    // An element that names its conversation offers no other.
    this.isFixed = app.host.hasAttribute("thread");
    this.sidebar = app.settings.manageThreads && !this.isFixed ? new Sidebar(this) : null;

    const carriedOn =
      app.host.mode === "page" ? null : (this.memory.get("thread") ?? visitor.latest);
    this.address = Visit.namedThread(app.host) ?? (carriedOn || null);
    this.conversation = this.#create(this.address);
  }

  /**
   * The conversation that the element names or, on a page of its own, the URL.
   * @param {AgentChat} host
   */
  static namedThread(host) {
    let id = host.mode === "page" ? location.hash.slice(1) : "";
    try {
      id = decodeURIComponent(id);
    } catch {} // It has a "%" that escapes nothing.
    id = host.getAttribute("thread") ?? id;
    // In a request's path, "." or ".." would lead out of the chat's routes.
    return ["", ".", ".."].includes(id) ? null : id;
  }

  /** Whether the open conversation is asking the server for news. */
  get isWatched() {
    return !this.conversation.isNew && this.conversation.phase !== "denied";
  }

  // Moving between conversations

  /**
   * Open a conversation, or with null a new chat.
   * @param {string | null} id
   */
  go(id) {
    if (this.app.host.mode === "page" && id !== this.address)
      history.pushState(null, "", hashOf(id));
    this.#open(id);
  }

  followAddress() {
    const id = Visit.namedThread(this.app.host);
    if (this.app.host.mode === "page" && id !== this.address) this.#open(id);
  }

  /** @param {string | null} id */
  #open(id) {
    const all = [...this.#background, this.conversation];
    this.conversation = all.find((each) => each.id === id) ?? this.#create(id);
    const others = all.filter((each) => each !== this.conversation);
    this.#background = others.filter(isBusy).slice(-MAX_BACKGROUND_RUNS);
    for (const each of others) if (!this.#background.includes(each)) each.close();
    this.address = id;
    this.memory.set("thread", id ?? "");
    this.#lastReply = undefined;
    this.sidebar?.hide();
    this.composer.problem = "";
    this.commanded();
  }

  /**
   * The listeners stay while it is in the background, where its message may still come back.
   * @param {string | null} id
   */
  #create(id) {
    const made = this.client.open(id);
    let listed = "";
    made.addEventListener("change", () => {
      const { state, title, updated_at: time } = made.status;
      const previous = listed;
      listed = JSON.stringify([state, title, time, made.phase === "denied", made.refusal?.code]);
      if (listed !== previous) this.#statusChanged(made);
      if (made === this.conversation) this.app.update();
      else if (!isBusy(made)) made.close();
      if (made !== this.conversation && !isBusy(made))
        this.#background = this.#background.filter((each) => each !== made);
    });
    made.addEventListener("returned", (event) => this.#returned(made, detailOf(event)));
    made.addEventListener("kept", (event) =>
      this.composer.retract(made === this.conversation ? this.address : made.id, detailOf(event)),
    );
    made.addEventListener("event", (event) => {
      const detail = { ...detailOf(event), thread_id: made.id };
      this.app.host.dispatchEvent(new CustomEvent("agent-event", { detail, bubbles: true }));
    });
    return made;
  }

  /** @param {Conversation} conversation */
  #statusChanged(conversation) {
    const { refusal } = conversation;
    if (refusal?.isDenial || refusal?.code === "cross_site") this.app.identify();
    else this.sidebar?.refresh();
    if (conversation === this.conversation && !this.address && !conversation.isNew) {
      this.#setAddress(conversation.id); // A message that came back was stored after all.
    }
  }

  /**
   * Give the open conversation its id as its address, or null to make it the new chat again.
   * @param {string | null} id
   */
  #setAddress(id) {
    if (this.app.host.mode === "page") history.replaceState(null, "", hashOf(id));
    this.composer.move(this.address, id);
    this.memory.set("thread", id ?? "");
    this.address = id;
  }

  /** @param {Conversation} from @param {Message} message */
  #returned(from, message) {
    this.composer.restore(from === this.conversation ? this.address : from.id, message);
    if (!from.isNew) return;
    // The list does not have it, so the visitor could not find its draft again.
    if (from !== this.conversation) this.composer.move(from.id, null);
    else if (this.address) this.#setAddress(null);
  }

  /** @param {string} id */
  deleted(id) {
    this.composer.clear(id);
    if (id === this.address) {
      this.#setAddress(null);
      this.#open(null);
    }
    this.#background.find((each) => each.id === id)?.close();
    this.#background = this.#background.filter((each) => each.id !== id);
  }

  // Commands

  /** @param {Message} message */
  send({ text, files }) {
    if (!this.address) this.#setAddress(this.conversation.id);
    this.conversation.send(text, files);
    this.commanded();
  }

  /** @param {string} text */
  async sendWhenLoaded(text) {
    while (this.conversation.phase === "loading") {
      await new Promise((done) =>
        this.conversation.addEventListener("change", done, { once: true }),
      );
    }
    this.send({ text, files: [] });
  }

  stop() {
    this.conversation.stop();
    this.commanded();
  }

  /** Show the effect of a command at once, and get ready for the next message. */
  commanded() {
    this.app.draw();
    this.scroller.follow();
    this.app.focus();
  }

  /** Do what Esc does, and say whether there was anything to do. */
  escape() {
    if (this.sidebar?.isShown) this.sidebar.toggle();
    else if (this.conversation.phase === "working") this.stop();
    else return false;
    return true;
  }

  wake() {
    this.client.wake();
    this.sidebar?.refresh();
  }

  close() {
    for (const each of [this.conversation, ...this.#background]) each.close();
    for (const view of [this.scroller, this.notices, this.sidebar]) view?.close();
    if (this.app.host.mode === "page") document.title = this.settings.title;
  }

  // Drawing

  view() {
    const { app, conversation, sidebar, words } = this;
    const person = conversation.status.taken_over_by;
    const newChat = () => this.go(null);
    const header = app.header(
      sidebar && iconButton("menu", words.get("conversations"), () => sidebar.toggle(), "menu"),
      !this.isFixed ? iconButton("compose", words.get("new_chat"), newChat, "new-chat") : nothing,
      person ? words.get("person_here", { name: person }) : undefined,
    );
    const offer = !this.isFixed && button("primary", words.get("new_chat"), newChat);
    const body =
      conversation.phase === "denied"
        ? app.barrier("lock", words.denial(conversation.refusal), offer)
        : html`${this.scroller.view(this.#messages())}${this.composer.view()}`;
    // The list follows the box in the tab order, so that no transcript lies between them.
    return html`
      <div class="main ${sidebar ? "has-list" : ""}" role=${app.mainRole}
        ?inert=${sidebar?.isShown} @dragover=${this.composer.attachments} @dragleave=${this.composer.attachments}
        @drop=${this.composer.attachments}>${header}${body}</div>
      ${sidebar?.view()}${this.dialog.view()}`;
  }

  #messages() {
    const { phase, turns, waiting } = this.conversation;
    const isEmpty = phase === "idle" && !turns.length && !waiting.length;
    const suggestion = (/** @type {string} */ text) =>
      button("", html`<bdi>${text}</bdi>`, () => this.send({ text, files: [] }));
    const welcome = () => html`<div id="welcome">
      <div class="greeting" role="heading" aria-level=${this.level}><bdi>${this.words.get("greeting")}</bdi></div>
      <div id="suggestions">${this.settings.suggestions.map(suggestion)}</div>
    </div>`;
    return html`${isEmpty ? welcome() : nothing}${this.transcript.view()}${this.pending.view()}
      ${this.notices.view()}${this.transcript.waitingView()}`;
  }

  /** The level of the headings under the chat's title. */
  get level() {
    return this.app.host.mode === "page" ? 2 : 3;
  }

  /** Do what needs the new DOM. */
  drawn() {
    const { app, conversation } = this;
    for (const view of [this.scroller, this.composer]) view.drawn();
    if (app.host.mode === "page") {
      const title = [conversation.status.title, this.settings.title].filter(Boolean).join(" – ");
      if (document.title !== title) document.title = title;
    }
    this.hasUnread &&= !app.host.isOpen;
    if (!["idle", "waiting"].includes(conversation.phase) || !conversation.isSettled) return;
    // A screen reader gets each reply once it is whole, and not token by token.
    const replies = conversation.turns.at(-1)?.parts.filter((part) => part.kind === "text");
    const reply = replies?.at(-1)?.id ?? null;
    if (reply && reply !== this.#lastReply && this.#lastReply !== undefined) {
      app.announce(this.transcript.latestReply);
      this.hasUnread = !app.host.isOpen;
    }
    this.#lastReply = reply;
  }
}

/** @type {(conversation: Conversation) => boolean} */
const isBusy = ({ isSettled, phase }) => !isSettled && !["loading", "denied"].includes(phase);

/** @type {(id: string | null) => string} */
const hashOf = (id) => `#${encodeURIComponent(id ?? "")}`;

/** @type {(event: Event) => any} */
const detailOf = (event) => /** @type {CustomEvent} */ (event).detail;
