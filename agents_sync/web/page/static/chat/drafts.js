// What has yet to be sent, for each conversation. The new chat's id is null.
//
// Text lasts as long as the tab, so that the next person at a shared computer does not find it.
// Files last until a reload.

const drafts = new Map();

export function draftOf(threadId) {
  if (!drafts.has(threadId)) drafts.set(threadId, new Draft(threadId));
  return drafts.get(threadId);
}

class Draft {
  text = "";
  files = [];
  /** Text that was sent, and that the server has yet to accept. A reload gives it back. */
  sending = "";
  #key;

  // A browser may forbid storage, or have it full. The text then lasts until a reload.

  constructor(threadId) {
    this.#key = `agents_sync.draft:${location.pathname}#${threadId ?? ""}`;
    try {
      this.text = sessionStorage.getItem(this.#key) ?? "";
    } catch {}
  }

  set(fields) {
    Object.assign(this, fields);
    const text = joined(this.sending, this.text);
    try {
      if (text) sessionStorage.setItem(this.#key, text);
      else sessionStorage.removeItem(this.#key);
    } catch {}
  }

  /** Put a message, or another draft, ahead of what is here. */
  prepend({ text, files, sending = "" }) {
    this.set({ text: joined(text, this.text), files: [...files, ...this.files], sending });
  }

  clear() {
    this.set({ text: "", files: [], sending: "" });
  }
}

const joined = (...texts) => texts.filter(Boolean).join("\n\n");
