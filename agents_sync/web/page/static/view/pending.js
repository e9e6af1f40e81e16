// The approvals and questions that a conversation waits for.

import { parse } from "../client/json.js";
import { button, icon, submitted } from "./controls.js";
import { html, nothing, repeat } from "./lit.js";
import { valueView } from "./values.js";

/** @import { Json, PendingItem } from "../client/types" */
/** @import { Visit } from "./visit.js" */

// A card takes no answer for this long after it appears. A click or a key that comes sooner was
// meant for the card that was there before, and would approve something unseen.
const READING_MS = 800;

export class Pending {
  #visit;
  #shown = "[]";
  #isEnabled = false;
  #timer = 0;
  /** The item whose arguments are being edited. @type {string | null} */
  #editing = null;

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
  }

  view() {
    const { conversation, words } = this.#visit;
    const { pending } = conversation.status;
    const isWaiting = conversation.phase === "waiting";
    this.#notice(isWaiting ? pending : []);
    const isMine = pending.every((item) => item.may_answer ?? true);
    const withdraw = button("link", words.get(isMine ? "skip_request" : "stop_waiting"), () =>
      this.#visit.stop(),
    );
    // Cards are only hidden while one item is answered, so that the others keep what was typed.
    return html`<fieldset id="pending" ?hidden=${!isWaiting} ?disabled=${!this.#isEnabled}>
      ${repeat(
        pending,
        (item) => JSON.stringify(item),
        (item) => this.#card(item),
      )}${isWaiting ? withdraw : nothing}
    </fieldset>`;
  }

  /** @param {PendingItem[]} items */
  #notice(items) {
    const { app } = this.#visit;
    const key = JSON.stringify(items);
    if (key === this.#shown) return;
    this.#shown = key;
    this.#isEnabled = false;
    for (const item of items) app.announce(this.#title(item));
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#isEnabled = true;
      app.update();
    }, READING_MS);
  }

  /** @param {PendingItem} item */
  #title({ kind, question, tool_name: tool, may_answer: isMine = true }) {
    const { words } = this.#visit;
    if (kind === "question") return typeof question === "string" ? question : words.get("question");
    return words.get(isMine ? "needs_approval" : "awaits_approval", {
      name: words.label("tool", tool),
    });
  }

  /** @param {PendingItem} item */
  #card(item) {
    const { words, level } = this.#visit;
    const isMine = item.may_answer ?? true;
    const isQuestion = item.kind === "question";
    const detail = isQuestion ? item.question : item.arguments;
    const hasDetail = isQuestion
      ? typeof detail !== "string"
      : Object.keys(item.arguments).length > 0;
    const isEdited = this.#editing === item.id;
    const note = (/** @type {"alert" | "clock"} */ name, /** @type {string} */ text) =>
      html`<p class="elsewhere">${icon(name)}${text}</p>`;
    let controls;
    if (!isMine) controls = note("clock", words.get("someone_else"));
    else if (isQuestion) controls = this.#replyForm(item);
    else controls = isEdited ? this.#editForm(item) : this.#approvalButtons(item);
    return html`<div class="card ${isMine ? "mine" : ""}">
      <div class="heading" role="heading" aria-level=${level}><bdi>${this.#title(item)}</bdi></div>
      ${hasDetail && !isEdited ? valueView(words, detail) : nothing}
      ${item.may_have_run ? note("alert", words.get("may_have_run")) : nothing}${controls}
    </div>`;
  }

  /** @param {PendingItem} item @param {Json} fields */
  #answer({ id }, fields) {
    this.#editing = null;
    this.#visit.conversation.answer({ id, ...fields });
    this.#visit.commanded();
  }

  /** @param {PendingItem} item */
  #replyForm(item) {
    const { words } = this.#visit;
    const label = words.get("your_reply");
    const reply = submitted(
      ({ value }) => value.trim() && this.#answer(item, { kind: "reply", value: value.trim() }),
    );
    return html`<form class="buttons" @submit=${reply}>
      <input name="value" dir="auto" autocomplete="off" aria-label=${label} placeholder=${label} />
      <button class="primary">${words.get("reply")}</button>
    </form>`;
  }

  /** @param {PendingItem} item */
  #approvalButtons(item) {
    const { settings, words } = this.#visit;
    const canEdit = settings.allowEdits && Object.keys(item.arguments).length > 0;
    return html`<div class="buttons">
      ${button("primary", words.get("approve"), () => this.#answer(item, { kind: "approve" }))}
      ${button("", words.get("reject"), () => this.#answer(item, { kind: "reject" }))}
      ${canEdit ? button("", words.get("edit"), () => this.#edit(item.id)) : nothing}
    </div>`;
  }

  /** @param {string | null} id */
  #edit(id) {
    const { app } = this.#visit;
    this.#editing = id;
    app.draw();
    app.find(".arguments")?.scrollIntoView({ block: "nearest" });
    app.find(".arguments textarea")?.focus();
  }

  /**
   * A field for each argument. A string is edited as it is, and any other value as JSON.
   * @param {PendingItem} item
   */
  #editForm(item) {
    const { app, words } = this.#visit;
    const given = Object.entries(item.arguments);
    const textOf = (/** @type {unknown} */ value) =>
      typeof value === "string" ? value : JSON.stringify(value);
    const read = (/** @type {HTMLTextAreaElement} */ field, /** @type {unknown} */ value) => {
      // A textarea turns each CRLF into LF, so a value that looks the same is left as it was.
      if (field.value === textOf(value).replace(/\r\n?/g, "\n")) return value;
      return typeof value === "string" ? field.value : parse(field.value);
    };
    const rows = given.map(([name, value]) => {
      const text = textOf(value);
      const validate = (/** @type {{ target: HTMLTextAreaElement }} */ { target }) => {
        try {
          read(target, value);
          target.setCustomValidity("");
        } catch {
          target.setCustomValidity(words.get("same_form", { example: text }));
        }
      };
      const lines = Math.min(text.split("\n").length, 8);
      return html`<label>${words.label("field", name)}<textarea dir="auto" rows=${lines} .value=${text} @input=${validate}></textarea></label>`;
    });
    const approve = submitted(() => {
      const fields = app.find(".arguments")?.querySelectorAll("textarea") ?? [];
      const edited = given.map(([name, value], index) => [name, read(fields[index], value)]);
      this.#answer(item, { kind: "edit", arguments: Object.fromEntries(edited) });
    });
    return html`<form class="arguments" @submit=${approve}>
      ${rows}<div class="buttons"><button class="primary">${words.get("approve_changed")}</button>${button("", words.get("back"), () => this.#edit(null))}</div>
    </form>`;
  }
}
