// Keeps the newest text in view, until the reader scrolls away from it.

import { byId } from "./dom.js";

const NEAR_PIXELS = 8;
const FAR_PIXELS = 80;

export class Scroller {
  #box = byId("scroller");
  #latest = byId("latest");
  #follows = true;
  #lastTop = 0;

  constructor() {
    this.#box.addEventListener("scroll", () => this.#scrolled(), { passive: true });
    // What the reader opens must stay under their pointer.
    this.#box.addEventListener("click", ({ target }) => {
      if (target.closest("summary")) this.#follows = false;
    });
    this.#latest.onclick = () => {
      this.follow();
      this.#box.focus();
    };
    const observer = new ResizeObserver(() => this.#resized());
    observer.observe(this.#box);
    observer.observe(byId("content"));
  }

  follow() {
    this.#follows = true;
    this.#resized();
  }

  /** Run `addAbove`, which adds to the top, and leave what is being read where it is. */
  keepPlace(addAbove) {
    const below = this.#box.scrollHeight - this.#box.scrollTop;
    addAbove();
    this.#scrollTo(this.#box.scrollHeight - below);
  }

  get #distance() {
    return this.#box.scrollHeight - this.#box.scrollTop - this.#box.clientHeight;
  }

  #scrolled() {
    const top = this.#box.scrollTop;
    // Content that shrinks also moves the view up, but leaves it at the very end.
    if (top < this.#lastTop && this.#distance > 1) this.#follows = false;
    else if (this.#distance < NEAR_PIXELS) this.#follows = true;
    this.#lastTop = top;
    this.#draw();
  }

  #resized() {
    if (this.#follows) this.#scrollTo(this.#box.scrollHeight);
    this.#draw();
  }

  #scrollTo(top) {
    this.#box.scrollTop = top;
    this.#lastTop = this.#box.scrollTop;
  }

  #draw() {
    this.#box.classList.toggle("follows", this.#follows);
    this.#latest.hidden = this.#follows || this.#distance < FAR_PIXELS;
  }
}
