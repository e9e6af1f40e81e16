// A conversation's turns. The latest are drawn first, and earlier ones as the reader nears them.

import { byId, setChildren } from "./dom.js";
import { TurnView } from "./turn.js";

const TURNS_AT_ONCE = 20;

export class Transcript {
  #list = byId("turns");
  #earlier = byId("earlier");
  #resend;
  #conversation;
  #views; // by the turn's index
  #first; // the index of the earliest turn that is drawn

  /** `resend(message, index)` replaces the turns from that index on, and says whether it did. */
  constructor(scroller, resend) {
    this.#resend = resend;
    const showEarlier = () => {
      this.#first = Math.max(this.#first - TURNS_AT_ONCE, 0);
      scroller.keepPlace(() => this.update(this.#conversation));
    };
    const options = { root: byId("scroller"), rootMargin: "600px" };
    const onNear = (entries) => entries.at(-1).isIntersecting && showEarlier();
    new IntersectionObserver(onNear, options).observe(this.#earlier);
    this.#earlier.onclick = showEarlier;
  }

  update(conversation) {
    const { turns } = conversation;
    if (conversation !== this.#conversation || turns.length <= this.#first || !this.#views.size) {
      this.#conversation = conversation;
      this.#views = new Map();
      this.#first = Math.max(turns.length - TURNS_AT_ONCE, 0);
    }
    const views = new Map();
    for (let index = this.#first; index < turns.length; index++) {
      const resend = (message) => this.#resend(message, index);
      const view = this.#views.get(index) ?? new TurnView(conversation.id, resend);
      view.update(turns[index]);
      views.set(index, view);
    }
    this.#views = views;
    setChildren(
      this.#list,
      [...views.values()].map((view) => view.element),
    );
    this.#earlier.hidden = this.#first === 0;
  }

  /** The latest reply's text as it is shown, without its Markdown. */
  get latestAnswer() {
    const texts = this.#list.lastElementChild?.querySelectorAll(".text") ?? [];
    return [...texts].at(-1)?.innerText ?? "";
  }
}
