// The message box, with Send and Stop. Each conversation has its own draft, and the new chat's id
// is null. A draft's text outlasts a reload, and its files do not.

import { Attachments } from "./attachments.js";
import { fit, icon, once, submitOnEnter, submitted } from "./controls.js";
import { html, live, nothing } from "./lit.js";

/** @import { Message } from "../client/types" */
/** @import { Visit } from "./visit.js" */

export class Composer {
  /** The words above the box. */
  problem = "";

  #visit;
  /** @type {Map<string | null, Message>} */
  #drafts = new Map();
  /** The text for which the box was last given its height. */
  #fitted = "";

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
    this.attachments = new Attachments(visit);
  }

  /** The draft that is in the box. */
  get draft() {
    return this.#draftOf(this.#visit.address);
  }

  /**
   * Put a message ahead of what has been typed.
   * @param {string | null} id
   * @param {Message} message
   */
  restore(id, { text, files }) {
    const draft = this.#draftOf(id);
    draft.files = [...files, ...draft.files];
    this.#setText(id, [text, draft.text].filter(Boolean).join("\n\n"));
  }

  /**
   * Undo `restore`, unless the visitor has changed the message since.
   * @param {string | null} id
   * @param {Message} message
   */
  retract(id, { text, files }) {
    const padded = `\n\n${this.#draftOf(id).text}\n\n`;
    if (text && !padded.includes(`\n\n${text}\n\n`)) return;
    for (const file of files) this.detach(file);
    const rest = text ? padded.replace(`\n\n${text}\n\n`, "\n\n") : padded;
    this.#setText(id, rest.slice(2, -2));
  }

  /** @param {string | null} from @param {string | null} to */
  move(from, to) {
    this.restore(to, this.#draftOf(from));
    this.clear(from);
  }

  /** @param {string | null} id */
  clear(id) {
    this.#draftOf(id).files = [];
    this.#setText(id, "");
  }

  /** @param {string} problem */
  complain(problem) {
    this.problem = problem;
    this.#visit.app.update();
  }

  /**
   * Take a file out of whichever draft has it.
   * @param {Message["files"][0]} file
   */
  detach(file) {
    for (const draft of this.#drafts.values())
      draft.files = draft.files.filter((each) => each !== file);
  }

  /** @param {string | null} id */
  #draftOf(id) {
    const draft = this.#drafts.get(id) ?? {
      text: this.#visit.memory.get(`draft:${id ?? ""}`) ?? "",
      files: [],
    };
    this.#drafts.set(id, draft);
    return draft;
  }

  /** @param {string | null} id @param {string} text */
  #setText(id, text) {
    this.#draftOf(id).text = text;
    this.#visit.memory.set(`draft:${id ?? ""}`, text || null);
    this.#visit.app.update();
  }

  get #canSend() {
    const { text, files } = this.draft;
    const isReady =
      this.#visit.conversation.phase !== "loading" && this.attachments.areReady(files);
    return isReady && Boolean(text.trim() || files.length);
  }

  #submit() {
    const visit = this.#visit;
    if (!this.#canSend) return;
    const message = { text: this.draft.text.trim(), files: this.draft.files };
    if (new Blob([message.text]).size > visit.settings.maxBody) {
      return this.complain(
        visit.words.get("too_long", { size: visit.words.size(visit.settings.maxBody) }),
      );
    }
    this.problem = "";
    this.clear(visit.address);
    visit.send(message);
  }

  view() {
    const visit = this.#visit;
    const { conversation, words } = visit;
    const { phase, status } = conversation;
    const hasText = Boolean(this.draft.text.trim());
    const typed = (/** @type {{ target: HTMLTextAreaElement }} */ { target }) => {
      this.problem = "";
      this.#setText(visit.address, target.value);
      visit.app.draw();
    };
    const declines =
      phase === "waiting" && hasText && status.pending.every((item) => item.may_answer ?? true);
    const person = status.taken_over_by;
    // Send takes the place of Stop, where the second click of a double click would land.
    const singleClick = (/** @type {MouseEvent} */ event) =>
      event.detail > 1 && event.preventDefault();
    const stop = html`<button id="stop" type="button" class=${hasText ? "" : "primary"} aria-label=${words.get("stop")}
      title="${words.get("stop")} (Esc)" @click=${once(() => visit.stop())}>${icon("stop")}</button>`;
    const send = html`<button id="send" class="primary" aria-label=${words.get("send")} title=${words.get("send")}
      ?disabled=${!this.#canSend} @click=${singleClick}>${icon("up")}</button>`;
    return html`<form id="composer" @submit=${submitted(() => this.#submit())}>
      ${visit.scroller.latestButton()}
      <p id="composer-problem" role="alert" dir="auto">${this.problem || nothing}</p>
      <p id="composer-hint" role="status">${declines ? words.get("sending_declines") : nothing}</p>
      <div class="box">
        ${this.attachments.view()}
        <textarea id="message" rows="1" dir=${hasText ? "auto" : nothing} autocomplete="off" aria-label=${words.get("message")}
          placeholder=${person ? words.get("write_to", { name: person }) : words.get("write")}
          .value=${live(this.draft.text)} @input=${typed} @keydown=${submitOnEnter} @paste=${this.attachments}></textarea>
        ${phase === "working" ? stop : nothing}${phase !== "working" || this.#canSend ? send : nothing}
      </div>
    </form>`;
  }

  drawn() {
    if (this.#fitted === this.draft.text || !this.#visit.app.host.isOpen) return;
    this.#fitted = this.draft.text;
    fit(this.#visit.app.find("#message"));
  }
}
