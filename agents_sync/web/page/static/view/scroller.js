// Keeps the newest text in view until the reader scrolls away, and fetches earlier turns as they near the top.

import { button, icon } from "./controls.js";
import { html, nothing } from "./lit.js";

/** @import { Visit } from "./visit.js" */

const NEAR_PIXELS = 8;
const FAR_PIXELS = 80;
const TOP_PIXELS = 600;

export class Scroller {
  #visit;
  /** @type {HTMLElement | null} */
  #box = null;
  #observer = new ResizeObserver(() => this.#resized());
  #follows = true;
  #isFar = false;
  #isFetching = false;
  #lastTop = 0;

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
  }

  close() {
    this.#observer.disconnect();
  }

  /** @param {unknown} content */
  view(content) {
    const { conversation, words } = this.#visit;
    // What the reader opens must stay under their pointer.
    const clicked = (/** @type {{ target: Element }} */ { target }) => {
      if (target.closest("summary")) this.#follows = false;
    };
    const earlier = button("earlier", words.get("show_earlier"), () => this.#fetchEarlier());
    return html`<div id="scroller" role="group" aria-label=${words.get("messages")} tabindex="0"
      @scroll=${() => this.#scrolled()} @click=${clicked}>
      <div id="content">${conversation.hasEarlier ? earlier : nothing}${content}</div>
    </div>`;
  }

  latestButton() {
    if (!this.#isFar) return nothing;
    const toLatest = () => {
      this.follow();
      this.#box?.focus();
    };
    return html`<button id="latest" type="button" aria-label=${this.#visit.words.get("to_latest")} @click=${toLatest}>${icon("down")}</button>`;
  }

  drawn() {
    const box = this.#visit.app.find("#scroller");
    if (box === this.#box) return;
    this.#box = box;
    this.#observer.disconnect();
    for (const each of box ? [box, ...box.children] : []) this.#observer.observe(each);
  }

  follow() {
    this.#follows = true;
    this.#resized();
  }

  /** Add earlier turns, and leave what is being read where it is. */
  async #fetchEarlier() {
    const { app, composer, conversation, words } = this.#visit;
    const box = this.#box;
    if (!box || this.#isFetching || !conversation.hasEarlier) return;
    this.#isFetching = true;
    try {
      await conversation.loadEarlier();
      const below = box.scrollHeight - box.scrollTop;
      app.draw();
      if (conversation === this.#visit.conversation) this.#scrollTo(box.scrollHeight - below);
    } catch (error) {
      composer.complain(words.problem(error));
    }
    this.#isFetching = false;
  }

  get #distance() {
    const box = this.#box;
    return box ? box.scrollHeight - box.scrollTop - box.clientHeight : 0;
  }

  #scrolled() {
    const top = this.#box?.scrollTop ?? 0;
    // Content that shrinks also moves the view up, but leaves it at the very end.
    if (top < this.#lastTop && this.#distance > 1) this.#follows = false;
    else if (this.#distance < NEAR_PIXELS) this.#follows = true;
    if (top < TOP_PIXELS && !this.#follows) this.#fetchEarlier();
    this.#lastTop = top;
    this.#moved();
  }

  #resized() {
    if (this.#follows) this.#scrollTo(this.#box?.scrollHeight ?? 0);
    this.#moved();
  }

  /** @param {number} top */
  #scrollTo(top) {
    if (!this.#box) return;
    this.#box.scrollTop = top;
    this.#lastTop = this.#box.scrollTop;
  }

  #moved() {
    this.#box?.classList.toggle("follows", this.#follows);
    const isFar = !this.#follows && this.#distance >= FAR_PIXELS;
    if (isFar !== this.#isFar) this.#visit.app.update();
    this.#isFar = isFar;
  }
}
