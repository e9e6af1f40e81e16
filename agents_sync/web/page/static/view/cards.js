// The nodes that a site's renderers make.
//
// Each is a child of <agent-chat>, and is shown through a slot. So the site's own CSS styles it,
// and its scripts can find it.

import { html } from "./lit.js";

/** @import { Renderer } from "../agent-chat.js" */

export class Cards {
  #host;
  #renderers;
  /**
   * By slot.
   * @type {Map<string, { data: string, render: Renderer, holder: HTMLElement | null }>}
   */
  #made = new Map();

  /** @param {HTMLElement} host @param {Map<string, Renderer>} renderers */
  constructor(host, renderers) {
    this.#host = host;
    this.#renderers = renderers;
    // A copy of the page, such as htmx keeps for the Back button, has the cards of its time.
    for (const stale of host.querySelectorAll(":scope > [slot^=card-]")) stale.remove();
  }

  /**
   * The card for `data`, or null if no renderer makes one. A renderer that throws makes none.
   * @param {string} name The renderer's.
   * @param {string} place Where the card is.
   * @param {object} data
   */
  view(name, place, data) {
    const render = this.#renderers.get(name);
    if (!render) return null;
    const [slot, text] = [`card-${place}`, JSON.stringify(data)];
    let card = this.#made.get(slot);
    if (card?.data !== text || card.render !== render) {
      card?.holder?.remove();
      this.#made.set(slot, (card = { data: text, render, holder: make(name, render, text, slot) }));
    }
    if (card.holder && card.holder.parentNode !== this.#host) this.#host.append(card.holder);
    return card.holder && html`<div class="own"><slot name=${slot}></slot></div>`;
  }

  /** Remove the cards whose turns are no longer drawn. */
  sweep() {
    for (const [slot, { holder }] of this.#made) {
      if (!holder || holder.assignedSlot) continue;
      holder.remove();
      this.#made.delete(slot);
    }
  }
}

/**
 * The renderer gets a copy of the data, which it may change.
 * @param {string} name
 * @param {Renderer} render
 * @param {string} data
 * @param {string} slot
 */
function make(name, render, data, slot) {
  try {
    const node = render(JSON.parse(data));
    if (node === null || node === undefined) return null;
    if (!(node instanceof Node) && typeof node !== "string") {
      throw new TypeError("A renderer returns a DOM node, a string or null, and cannot be async.");
    }
    const holder = Object.assign(document.createElement("div"), { slot });
    holder.append(node);
    return holder;
  } catch (error) {
    console.error(`<agent-chat> could not draw ${name}.`, error);
    return null;
  }
}
