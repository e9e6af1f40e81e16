// A conversation's turns, with what the visitor can do to them: copy, edit, regenerate and rate.

import {
  button,
  copyButton,
  fit,
  icon,
  iconButton,
  onEscape,
  submitOnEnter,
  submitted,
} from "./controls.js";
import { filesView } from "./files.js";
import { guard, html, nothing, repeat } from "./lit.js";
import { partView } from "./parts.js";

/** @import { Part, Rating, TextPart, Turn, UserPart } from "../client/types" */
/** @import { Visit } from "./visit.js" */

export class Transcript {
  #visit;
  /**
   * The message that has a form open: to edit it, or to comment on it.
   * @type {string | undefined}
   */
  #formOn;
  /** Changes whenever a turn that has not changed must be drawn again. */
  #revision = 0;

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
  }

  invalidate() {
    this.#revision++;
  }

  /** The latest reply's text as it is shown, without its Markdown. */
  get latestReply() {
    const texts = this.#visit.app.find(".turn:last-child")?.querySelectorAll(".text") ?? [];
    return /** @type {HTMLElement | undefined} */ ([...texts].at(-1))?.innerText ?? "";
  }

  view() {
    const { conversation, settings } = this.#visit;
    const { turns, status } = conversation;
    const locked = turns.findLastIndex((turn) => turn.isLocked);
    let wasPerson = false;
    const turnView = (/** @type {Turn} */ turn, /** @type {number} */ index) => {
      const isLast = index === turns.length - 1;
      const followsPerson = wasPerson;
      const lastText = turn.parts.findLast(isText);
      if (lastText) wasPerson = Boolean(lastText.by);
      const canEdit = settings.manageThreads && index > locked;
      return guard([turn, isLast, canEdit, followsPerson, this.#revision], () =>
        this.#turn(turn, { isLast, canEdit, followsPerson }),
      );
    };
    // Classes switch these buttons, so that no earlier turn is touched when a run begins or ends.
    const canRewind =
      conversation.phase === "idle" && conversation.isSettled && !status.taken_over_by;
    const isWriting = ["working", "waiting"].includes(conversation.phase);
    return html`<div id="turns" class="${canRewind ? "can-rewind" : ""} ${isWriting ? "is-writing" : ""}">
      ${repeat(turns, (turn) => `${conversation.id} ${turn.number}`, turnView)}
    </div>`;
  }

  /** The visitor's messages that the agent has yet to read, each with what will become of it. */
  waitingView() {
    const { conversation, words } = this.#visit;
    const isHeldUp = conversation.phase === "waiting";
    return conversation.waiting.map(({ request_id: id, text, delivery }) => {
      const isOnItsWay = delivery === "sending" || delivery === "stored";
      const waitsAs = isHeldUp
        ? "queued_for_decision"
        : delivery === "steered"
          ? delivery
          : "queued";
      const note = words.get(isOnItsWay ? "sending" : waitsAs);
      const withdraw = button("link", words.get("withdraw"), () => conversation.withdraw(id));
      return html`<div class="message unread">
        <div class="bubble" dir="auto">${text}</div>
        <small role="status">${icon("clock")}<span>${note}</span>${isOnItsWay ? nothing : withdraw}</small>
      </div>`;
    });
  }

  /**
   * @param {Turn} turn
   * @param {{ isLast: boolean, canEdit: boolean, followsPerson: boolean }} place
   */
  #turn(turn, { isLast, canEdit, followsPerson }) {
    /** Each of the visitor's messages, and each run of parts by one speaker. @type {Part[][]} */
    const groups = [];
    for (const part of turn.parts) {
      const group = groups.at(-1);
      if (group && part.kind !== "user" && speakerOf(group[0]) === speakerOf(part))
        group.push(part);
      else groups.push([part]);
    }
    const views = groups.map((parts, index) => {
      const [first] = parts;
      if (first.kind === "user") return this.#message(turn, first, canEdit && !index);
      // Name the assistant when it speaks unasked, or after a person has.
      const isNamed = !index || followsPerson;
      return this.#reply(turn, parts, isNamed, isLast && index === groups.length - 1);
    });
    const ending = turn.ending && !isLast && this.#visit.words.ending(turn.ending);
    return html`<div class="turn">${views}${ending ? html`<p class="ending">${ending}</p>` : nothing}</div>`;
  }

  /** @param {Turn} turn @param {UserPart} part @param {boolean} canEdit */
  #message(turn, part, canEdit) {
    const visit = this.#visit;
    const { app, words } = visit;
    if (part.id && this.#formOn === part.id) return this.#editor(turn, part);
    const edit = iconButton(
      "edit",
      words.get("edit_message"),
      () => this.#openForm(part.id),
      "rewinds",
    );
    return html`<div class="message" data-id=${part.id ?? nothing}>
      <div class="spoken" role="heading" aria-level=${visit.level}>${words.get("you_said")}</div>
      ${filesView(visit, part.files)}
      ${part.text ? html`<div class="bubble" dir="auto" title=${part.time ? words.time(part.time) : nothing}>${part.text}</div>` : nothing}
      <div class="actions">${copyButton(app, words.get("copy_message"), () => part.text)}${canEdit ? edit : nothing}</div>
    </div>`;
  }

  /** @param {Turn} turn @param {UserPart} part */
  #editor({ number }, { id, text, files }) {
    const visit = this.#visit;
    const { conversation, words } = visit;
    const cancel = () => this.#closeForm(`[data-id="${CSS.escape(id ?? "")}"] .rewinds`);
    const send = submitted(({ text: typed }) => {
      const edited = typed.replaceAll("\r\n", "\n").trim();
      if (!(edited || files.length) || !conversation.isSettled) return;
      conversation.edit(number, edited, files);
      this.#closeForm();
      visit.commanded();
    });
    const undoesNothing = conversation.turns.some(
      (each) => each.number >= number && each.isConfirmed,
    );
    return html`<form class="editor" @submit=${send} @keydown=${onEscape(cancel)}>
      <textarea name="text" rows="1" dir="auto" aria-label=${words.get("edited_message")} .value=${text}
        @keydown=${submitOnEnter} @input=${(/** @type {Event} */ event) => fit(event.target)}></textarea>
      <small>${words.get("edit_replaces")} ${undoesNothing ? html`<b>${words.get("not_undone")}</b>` : nothing}</small>
      <div class="buttons">${button("", words.get("cancel"), cancel)}<button class="primary rewinds">${words.get("send_again")}</button></div>
    </form>`;
  }

  /**
   * @param {Turn} turn
   * @param {Part[]} parts
   * @param {boolean} isNamed
   * @param {boolean} isLatest
   */
  #reply(turn, parts, isNamed, isLatest) {
    const visit = this.#visit;
    const { app, conversation, settings, words } = visit;
    const texts = parts.filter(isText);
    const [person, answer] = [texts[0]?.by, texts.at(-1)];
    const time = texts[0]?.time;
    const name = person ?? settings.title;
    const heading =
      person || isNamed
        ? html`<div class="speaker" role="heading" aria-level=${visit.level}>
            <span class="avatar ${person ? "person" : ""}" aria-hidden="true">${person ? [...person][0].toUpperCase() : icon("spark")}</span>
            <b dir="auto">${name}</b>${time ? html`<small>${words.time(time)}</small>` : nothing}
          </div>`
        : html`<div class="spoken" role="heading" aria-level=${visit.level}>${words.get("said", { name })}</div>`;
    const regenerate = () => {
      conversation.regenerate();
      visit.commanded();
    };
    const canRegenerate = isLatest && settings.manageThreads && !person;
    const actions = html`<div class="actions">
      ${answer ? copyButton(app, words.get("copy_answer"), () => texts.map(({ text }) => text).join("\n\n")) : nothing}
      ${answer?.id && settings.feedback ? this.#thumbs(answer) : nothing}
      ${canRegenerate ? iconButton("redo", words.get("regenerate"), regenerate, "rewinds") : nothing}
    </div>`;
    const place = (/** @type {Part} */ part) =>
      `${conversation.id}-${turn.number}-${turn.parts.indexOf(part)}`;
    return html`<div class="reply" data-id=${answer?.id ?? nothing}>
      ${heading}<div class="parts">${parts.map((part) => partView(visit, part, place(part)))}</div>
      ${actions}${answer?.id && this.#formOn === answer.id ? this.#commentForm(answer) : nothing}
    </div>`;
  }

  /** @param {TextPart} answer */
  #thumbs(answer) {
    const thumb = (/** @type {1 | -1} */ rating, /** @type {"good" | "bad"} */ name) => {
      const isSet = answer.rating === rating;
      const rate = async () => {
        if (!(await this.#rate(answer, isSet ? null : rating))) return;
        if (rating < 0 && !isSet) this.#openForm(answer.id);
        else if (this.#formOn === answer.id) this.#closeForm();
      };
      return iconButton("thumb", this.#visit.words.get(`${name}_answer`), rate, name, isSet);
    };
    return [thumb(1, "good"), thumb(-1, "bad")];
  }

  /** @param {TextPart} answer */
  #commentForm(answer) {
    const { app, words } = this.#visit;
    const close = () => this.#closeForm(`[data-id="${CSS.escape(answer.id ?? "")}"] .bad`);
    const send = submitted(async ({ comment }) => {
      if (comment.trim() && !(await this.#rate(answer, -1, comment.trim()))) return;
      app.announce(words.get("thanks"));
      close();
    });
    return html`<form class="editor comment" @submit=${send} @keydown=${onEscape(close)}>
      <label>${words.get("comment")}<textarea name="comment" rows="2" dir="auto" maxlength="2000" @keydown=${submitOnEnter}></textarea></label>
      <div class="buttons">${button("", words.get("skip"), close)}<button class="primary">${words.get("send_comment")}</button></div>
    </form>`;
  }

  /**
   * Says whether the server took it.
   * @param {TextPart} answer
   * @param {Rating} rating
   * @param {string} [comment]
   */
  async #rate({ id = "" }, rating, comment) {
    const { conversation, composer, words } = this.#visit;
    try {
      await conversation.rate(id, rating, comment);
      return true;
    } catch (error) {
      composer.complain(words.problem(error));
      return false;
    }
  }

  /** @param {string | undefined} id */
  #openForm(id) {
    const { app } = this.#visit;
    this.#formOn = id;
    this.invalidate();
    app.draw();
    const field = /** @type {HTMLTextAreaElement | null} */ (app.find(".editor textarea"));
    fit(field);
    field?.focus();
    field?.setSelectionRange(field.value.length, field.value.length);
    field?.form?.scrollIntoView({ block: "nearest" });
  }

  /** @param {string} [opener] Selects the control that gets the focus back. */
  #closeForm(opener) {
    const { app } = this.#visit;
    this.#formOn = undefined;
    this.invalidate();
    app.draw();
    if (opener) app.find(opener)?.focus();
  }
}

/** @param {Part} part @returns {part is TextPart} */
const isText = (part) => part.kind === "text";

/** @type {(part: Part) => string | null} */
const speakerOf = (part) => (part.kind === "user" ? null : (isText(part) && part.by) || "");
