// Unsent text, for each conversation. It lasts as long as the tab, so that the next person at a
// shared computer does not find it.

const keyOf = (threadId) => `agents_sync.draft:${location.pathname}#${threadId ?? ""}`;

// A browser may forbid storage, or have it full. The text is then only in the message box.

export function loadDraft(threadId) {
  try {
    return sessionStorage.getItem(keyOf(threadId)) ?? "";
  } catch {
    return "";
  }
}

export function saveDraft(threadId, text) {
  try {
    if (text) sessionStorage.setItem(keyOf(threadId), text);
    else sessionStorage.removeItem(keyOf(threadId));
  } catch {}
}
