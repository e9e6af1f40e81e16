// The lines under the last turn: what is going on, or how the turn ended and what to do next.

import { Refusal } from "../client/index.js";
import { button, icon } from "./controls.js";
import { html, nothing } from "./lit.js";

/** @import { Visit } from "./visit.js" */
/** @import { Name } from "./words.js" */

const SLOW_SECONDS = 10;
const VERY_SLOW_SECONDS = 45;

export class Notices {
  #visit;
  #timer;
  /** What a screen reader has been told, and is still true. @type {string[]} */
  #announced = [];

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
    // A wait grows longer with no event.
    this.#timer = setInterval(
      () => visit.conversation.phase === "working" && visit.app.update(),
      1000,
    );
  }

  close() {
    clearInterval(this.#timer);
  }

  view() {
    const visit = this.#visit;
    const { conversation, words } = visit;
    const { ending, refusal, trouble, phase } = conversation;
    const seconds = Math.floor((Date.now() - conversation.heardAt) / 1000);
    const isSlow = phase === "working" && !trouble && seconds >= SLOW_SECONDS;
    const doing = this.#doing(seconds);
    const progress = doing && words.get(doing, { number: conversation.attempt });
    const [problem, end] = [refusal && words.problem(refusal), ending && words.ending(ending)];
    this.#announce([(isSlow || trouble) && progress, problem, end]);

    const retry = () => {
      conversation.retry();
      visit.commanded();
    };
    const notice = (
      /** @type {string} */ text,
      /** @type {boolean} */ isError,
      /** @type {unknown} */ action,
    ) =>
      html`<div class="notice ${isError ? "error" : ""}">${isError ? icon("alert") : nothing}<p><bdi>${text}</bdi></p>${action || nothing}</div>`;
    const isError = ending?.kind === "failed" || ending?.kind === "interrupted";
    // prettier-ignore
    return html`
      ${progress ? html`<p id="progress"><span class="pulse"></span><span>${progress}</span><time>${isSlow ? words.duration(seconds) : ""}</time></p>` : nothing}
      ${end ? notice(end, isError, ending?.canRetry && button("", words.get("try_again"), retry)) : nothing}
      ${problem ? notice(problem, true, null) : nothing}`;
  }

  /**
   * What is going on after `seconds` with no news. A long silence may be the model's, a tool's or a
   * dead worker's, and the chat cannot tell which.
   * @param {number} seconds
   * @returns {Name | null}
   */
  #doing(seconds) {
    const { phase, trouble, isQueued, isSearching, attempt, turns } = this.#visit.conversation;
    if (trouble instanceof Refusal && trouble.code === "too_many_runs") return "server_busy";
    if (trouble) return navigator.onLine ? "reconnecting" : "offline";
    if (phase === "loading") return "loading";
    if (phase !== "working") return null;
    const parts = turns.at(-1)?.parts ?? [];
    if (isQueued) return "in_queue";
    if (seconds >= VERY_SLOW_SECONDS) return "very_slow";
    if (isSearching) return "searching";
    if (seconds >= SLOW_SECONDS) return "slow";
    if (parts.some((part) => part.kind === "tool" && part.state === "running")) return "working";
    if (parts.some((part) => part.kind === "text" && part.writing)) return "writing";
    return attempt > 1 ? "retrying" : "thinking";
  }

  /** @param {unknown[]} shown */
  #announce(shown) {
    const texts = shown.filter((text) => typeof text === "string");
    for (const text of texts) if (!this.#announced.includes(text)) this.#visit.app.announce(text);
    this.#announced = texts;
  }
}
