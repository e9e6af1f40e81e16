// The message box, with Send and Stop. Its text is kept until the server has it.

import { draftOf } from "../chat/drafts.js";
import { settings } from "../settings.js";
import { Attachments } from "./attachments.js";
import { byId, fit, hasTouchScreen, submitOnEnter } from "./dom.js";
import { size } from "./words.js";

export class Composer {
  #field = byId("message");
  #attachments = new Attachments((problem) => this.#changed(problem));
  #threadId = null; // null in a new chat
  #phase = "loading";

  /** `send(message)` says whether it took the message. */
  constructor({ send, stop }) {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#submit(send);
    };
    // Send and Stop take each other's place, where the second click of a double click would land.
    byId("stop").onclick = (event) => event.detail > 1 || stop();
    byId("send").onclick = (event) => event.detail < 2;
    byId("composer").onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing && this.#phase === "working") stop();
    };
    this.#field.oninput = () => this.#changed("");
    submitOnEnter(this.#field);
  }

  /** Show another conversation's draft. */
  open(threadId) {
    this.#show(threadId);
    this.#changed("");
    this.focus();
  }

  /** Move a draft to another conversation. If it is in the box, it stays there. */
  move(fromId, toId) {
    draftOf(toId).prepend(draftOf(fromId));
    draftOf(fromId).clear();
    if ([fromId, toId].includes(this.#threadId)) this.#show(toId);
  }

  /** Take back a message that the server did not keep, ahead of whatever was typed since. */
  restore(threadId, { text, files }) {
    draftOf(threadId).prepend({ text, files });
    if (threadId === this.#threadId) this.#show(threadId);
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

  #show(threadId) {
    const { text, files } = draftOf(threadId);
    this.#threadId = threadId;
    this.#field.value = text;
    this.#attachments.set(files, threadId);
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
    draftOf(this.#threadId).set({ text: "", files: [], sending: text });
    this.#show(this.#threadId);
    if (!send({ text, files })) this.restore(this.#threadId, { text, files });
  }

  /** `problem` replaces the words above the box. If it is undefined, they stay. */
  #changed(problem) {
    const isEmpty = !this.#field.value.trim() && !this.#attachments.files.length;
    byId("send").disabled = isEmpty || this.#phase !== "idle" || !this.#attachments.areRead;
    if (problem !== undefined) byId("composer-problem").textContent = problem;
    draftOf(this.#threadId).set({ text: this.#field.value, files: this.#attachments.files });
    fit(this.#field);
  }
}
