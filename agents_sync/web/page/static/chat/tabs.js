// Tells this page's other tabs that a conversation has changed, so that they look at once.

import { settings } from "../settings.js";

class OtherTabs extends EventTarget {
  /** How many changes this tab has been told of. */
  changes = 0;
  #channel = new BroadcastChannel(new URL(settings.routes, location).pathname);

  constructor() {
    super();
    this.#channel.onmessage = () => {
      this.changes++;
      this.dispatchEvent(new Event("change"));
    };
  }

  tell() {
    this.#channel.postMessage(null);
  }
}

export const otherTabs = new OtherTabs();
