// What a tab keeps across a reload: drafts, unsent messages and the open conversation.
//
// All of it belongs to one visitor. It cannot be read until the server has said who is there, and
// it is erased if that is someone else.

export class TabMemory {
  #prefix;
  /** Stands in where the browser forbids storage, or has it full. @type {Map<string, unknown>} */
  #spare = new Map();

  /** @param {string} src @param {string} visitor */
  constructor(src, visitor) {
    const chat = `agent-chat:${src} `;
    this.#prefix = `${chat}${visitor} `;
    try {
      for (const key of Object.keys(sessionStorage)) {
        if (key.startsWith(chat) && !key.startsWith(this.#prefix)) sessionStorage.removeItem(key);
      }
    } catch {}
  }

  /** @param {string} name */
  get(name) {
    try {
      return this.#spare.get(name) ?? JSON.parse(sessionStorage[this.#prefix + name] ?? "null");
    } catch {
      return null;
    }
  }

  /** @param {string} name @param {unknown} value */
  set(name, value) {
    this.#spare.delete(name);
    try {
      sessionStorage.removeItem(this.#prefix + name);
      if (value !== null) sessionStorage.setItem(this.#prefix + name, JSON.stringify(value));
    } catch {
      this.#spare.set(name, value);
    }
  }
}
