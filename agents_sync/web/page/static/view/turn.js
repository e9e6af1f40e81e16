// One turn: the visitor's message, which they can edit, and the reply.

import { settings } from "../settings.js";
import {
  button,
  copyButton,
  element,
  fit,
  iconButton,
  setChildren,
  submitOnEnter,
  whenChanged,
} from "./dom.js";
import { drawFiles } from "./files.js";
import { viewOf } from "./parts.js";

export class TurnView {
  #message = element("div.message");
  #parts = element("div.parts");
  #reply = element(
    "div.reply",
    {},
    element("h2.spoken", {}, `${settings.title} said`),
    this.#parts,
  );
  element = element(
    "div.turn",
    {},
    element("h2.spoken", {}, "You said"),
    this.#message,
    this.#reply,
  );

  #turn;
  #views = [];
  #threadId;
  #resend;
  #stopped = element("span.stopped", {}, "Stopped");
  #copy = copyButton("Copy answer", () => this.#answer());

  /** `resend(message)` replaces this turn, and all that follow, with a new one. */
  constructor(threadId, resend) {
    this.#threadId = threadId;
    this.#resend = resend;
    const again = iconButton("redo", "Regenerate", () => resend(this.#turn));
    again.classList.add("regenerate", "rewinds");
    this.#reply.append(element("div.actions", {}, this.#copy, again, this.#stopped));
    // After one frame the browser knows its height, and may skip it while it is out of view.
    requestAnimationFrame(() => setTimeout(() => this.element.classList.add("measured")));
  }

  update(turn) {
    if (turn === this.#turn) return;
    // A file's data is too long to compare at each token, and its name and size will do.
    const files = turn.files.map((file) => file.digest ?? [file.name, file.size]);
    this.#turn = turn;
    this.#drawChangedMessage(turn.text, files);
    this.#views = turn.parts.map((part, index) => {
      const View = viewOf(part);
      const view =
        this.#views[index] instanceof View ? this.#views[index] : new View(this.#threadId);
      view.update(part);
      return view;
    });
    setChildren(
      this.#parts,
      this.#views.map((view) => view.element),
    );
    this.#reply.hidden = !turn.parts.length;
    this.#copy.hidden = !this.#answer();
    this.#stopped.hidden = !turn.parts.at(-1)?.stopped;
  }

  #answer() {
    return this.#turn.parts
      .filter((part) => part.kind === "text")
      .map((part) => part.text)
      .join("\n\n");
  }

  #drawChangedMessage = whenChanged(() => this.#drawMessage());

  #drawMessage() {
    const { text, files } = this.#turn;
    const edit = iconButton("edit", "Edit message", () => this.#edit());
    edit.classList.add("rewinds");
    const actions = element(
      "div.actions",
      {},
      copyButton("Copy message", () => text),
      edit,
    );
    const bubble = element("div.bubble", { dir: "auto" }, text);
    this.#message.replaceChildren(drawFiles(files, this.#threadId) ?? "", bubble, actions);
    this.#message.hidden = !text;
  }

  #edit() {
    const { text, files } = this.#turn;
    const field = element("textarea", {
      value: text,
      rows: 1,
      dir: "auto",
      ariaLabel: "Edited message",
    });
    const cancel = () => {
      this.#drawMessage();
      this.#message.querySelector(".rewinds").focus();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      if (!field.value.trim() || !this.#resend({ text: field.value.trim(), files })) return;
      this.#drawMessage();
    };
    const onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.preventDefault();
      cancel();
    };
    const buttons = element(
      "div.buttons",
      {},
      element("small", {}, "Replaces all that follows."),
      button("", "Cancel", cancel),
      element("button.primary.rewinds", {}, "Send again"),
    );
    this.#message.replaceChildren(element("form.editor", { onsubmit, onkeydown }, field, buttons));
    submitOnEnter(field);
    field.oninput = () => fit(field);
    fit(field);
    field.focus();
    field.setSelectionRange(text.length, text.length);
  }
}
