// A modal question, which stays open and says why if the server does not carry it out.

import { button, submitted } from "./controls.js";
import { html, nothing } from "./lit.js";

/** @import { Visit } from "./visit.js" */
/**
 * @typedef {object} Question
 * @property {string} title
 * @property {unknown} content
 * @property {string} confirm The text of the main button.
 * @property {boolean} [isDangerous]
 * @property {(fields: Record<string, string>) => Promise<void>} action
 */

export class Dialog {
  #visit;
  /** @type {(Question & { problem?: string, isBusy?: boolean }) | null} */
  #question = null;

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
  }

  get #element() {
    return /** @type {HTMLDialogElement | null} */ (this.#visit.app.find("dialog"));
  }

  /** @param {Question} question */
  ask(question) {
    this.#question = question;
    this.#visit.app.draw();
    this.#element?.showModal();
    this.#element?.querySelector("input")?.select();
  }

  view() {
    const { app, words } = this.#visit;
    const question = this.#question;
    if (!question) return nothing;
    const submit = submitted(async (fields) => {
      question.isBusy = true;
      app.draw();
      try {
        await question.action(fields);
        this.#element?.close();
      } catch (error) {
        Object.assign(question, { problem: words.problem(error), isBusy: false });
        app.draw();
      }
    });
    const closed = () => {
      this.#question = null;
      app.draw();
    };
    return html`<dialog aria-label=${question.title} @close=${closed}>
      <form @submit=${submit}>
        <h2>${question.title}</h2>
        ${question.content}
        <p class="problem" role="alert">${question.problem ?? nothing}</p>
        <div class="buttons">
          ${button("", words.get("cancel"), () => this.#element?.close())}
          <button class=${question.isDangerous ? "danger" : "primary"} ?disabled=${question.isBusy}>${question.confirm}</button>
        </div>
      </form>
    </dialog>`;
  }
}
