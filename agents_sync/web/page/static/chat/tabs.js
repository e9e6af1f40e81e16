// Tells this page's other tabs that a conversation has changed, so that they look at once.

import { settings } from "../settings.js";

class OtherTabs extends EventTarget {
  #channel = new BroadcastChannel(new URL(settings.routes, location).pathname);

  constructor() {
    super();
    this.#channel.onmessage = () => this.dispatchEvent(new Event("change"));
  }

  tell() {
    this.#channel.postMessage(null);
  }
}

export const otherTabs = new OtherTabs();
