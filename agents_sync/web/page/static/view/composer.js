// The message box, with Send and Stop. Its text is kept until the server has it.

import { loadDraft, saveDraft } from "../chat/drafts.js";
import { settings } from "../settings.js";
import { Attachments } from "./attachments.js";
import { byId, fit, hasTouchScreen, submitOnEnter } from "./dom.js";
import { size } from "./words.js";

export class Composer {
  #field = byId("message");
  #attachments = new Attachments((problem) => this.#changed(problem));
  #threadId = null; // null in a new chat
  #phase = "loading";
  #inFlight = ""; // text that was sent, and that the server has yet to accept
  #unsentFiles = new Map(); // those of the other conversations, by their ids

  /** `send(message)` says whether it took the message. */
  constructor({ send, stop }) {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#submit(send);
    };
    // Stop takes the place of Send, where the second click of a double click would find it.
    byId("stop").onclick = (event) => event.detail > 1 || stop();
    byId("composer").onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing && this.#phase === "working") stop();
    };
    this.#field.oninput = () => this.#changed("");
    submitOnEnter(this.#field);
  }

  /** Put the present draft aside, and show that of another conversation. */
  open(threadId) {
    this.#unsentFiles.set(this.#threadId, this.#attachments.files);
    this.#threadId = threadId;
    this.#inFlight = "";
    this.#field.value = loadDraft(threadId);
    this.#attachments.set(this.#unsentFiles.get(threadId) ?? [], threadId);
    this.#changed("");
    this.focus();
  }

  /** The new chat has been given its id. */
  moveTo(threadId) {
    saveDraft(this.#threadId, "");
    this.#threadId = threadId;
    this.#changed();
  }

  accepted() {
    this.#inFlight = "";
    this.#changed();
  }

  /** Take back a message that the server did not keep, ahead of whatever was typed since. */
  restore({ text, files }) {
    this.#inFlight = "";
    this.#field.value = joined(text, this.#field.value);
    this.#attachments.set([...files, ...this.#attachments.files], this.#threadId);
  }

  /** On a phone, focus would bring up a keyboard that covers the answer. */
  focus() {
    if (!hasTouchScreen()) this.#field.focus();
  }

  update({ phase }) {
    if (phase === this.#phase) return;
    this.#phase = phase;
    const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
    byId("stop").hidden = phase !== "working";
    byId("send").hidden = phase === "working";
    this.#field.placeholder = phase === "waiting" ? "Waiting for an answer" : "Write a message";
    this.#changed("");
    if (hadFocus) this.focus();
  }

  #submit(send) {
    if (this.#phase === "waiting") {
      return this.#changed("The request above has to be answered or cancelled first.");
    }
    if (byId("send").disabled) return;
    const { files } = this.#attachments;
    // The routes take no blank message, so files that come alone go with their names.
    const text = this.#field.value.trim() || files.map((file) => file.name).join(", ");
    if (new Blob([text]).size > settings.maxBody) {
      return this.#changed(`This message is too long. The limit is ${size(settings.maxBody)}.`);
    }
    this.#inFlight = text;
    this.#field.value = "";
    this.#attachments.set([]);
    if (!send({ text, files })) this.restore({ text, files });
  }

  /** `problem` replaces the words above the box. If it is undefined, they stay. */
  #changed(problem) {
    const isEmpty = !this.#field.value.trim() && !this.#attachments.files.length;
    byId("send").disabled = isEmpty || this.#phase !== "idle" || !this.#attachments.areRead;
    if (problem !== undefined) byId("composer-problem").textContent = problem;
    saveDraft(this.#threadId, joined(this.#inFlight, this.#field.value));
    fit(this.#field);
  }
}

const joined = (...texts) => texts.filter(Boolean).join("\n\n");
