// A conversation as turns, made from its stored history and from a run's events.
//
// A turn is { text, files, parts }: the visitor's message, and the parts of the reply. A part is
//   { kind: "text", text, stopped, writing, typed, data }
//   { kind: "thinking", text }
//   { kind: "tool", id, name, state, arguments, result, files }
// A tool's state is "running", "waiting", "done", "failed", "declined" or "unfinished".

const TOOL_STATES = {
  succeeded: "done",
  errored: "failed",
  denied: "declined",
  rejected: "declined",
  needs_approval: "waiting",
  asked: "waiting",
};

export const newTurn = (text = "", files = []) => ({ text, files, parts: [] });

/** The turns of a `history` reply. Each "user" message begins one. */
export function turnsOf(messages) {
  const turns = [];
  for (const message of messages) {
    if (message.role === "user") turns.push(newTurn(message.text, message.files));
    else if (message.role === "tool") addResult(turns.at(-1).parts, message);
    else addReply(turns.at(-1).parts, message);
  }
  return turns;
}

function addReply(parts, { thinking, text, stopped, tool_calls: calls = [] }) {
  if (thinking) parts.push({ kind: "thinking", text: thinking });
  if (text) parts.push({ kind: "text", text, stopped });
  for (const call of calls)
    parts.push({ ...newCall(call, "unfinished"), arguments: call.arguments });
}

function addResult(parts, { call_id: id, is_error: isError, rejected, unfinished, result, files }) {
  const call = parts.find((part) => part.id === id && part.state === "unfinished");
  const state = rejected ? "declined" : isError ? "failed" : "done";
  if (call && !unfinished) Object.assign(call, { state, result, files });
}

const newCall = ({ call_id: id, tool_name: name }, state) => ({ kind: "tool", id, name, state });

/** The turn, with the calls that `pending` items hold up shown as waiting. */
export function withPending(turn, pending) {
  const waits = (part) =>
    part.state === "unfinished" && pending.some((item) => item.call_id === part.id);
  const parts = turn.parts.map((part) => (waits(part) ? { ...part, state: "waiting" } : part));
  return { ...turn, parts };
}

/**
 * The turn that a run is writing: the parts that were stored, then what the events add.
 *
 * A page that joins a run is sent its events from the start, and some of those are in the history
 * already. So a call or a text that matches a stored part takes that part over.
 */
export class LiveTurn {
  /** The try that the latest model call is on, from 1. */
  attempt = 1;

  #parts;
  #unmatched; // stored parts that no event has accounted for yet
  #modelCalls = new Map(); // by task: the parts of its latest attempt
  #toolCalls = new Map(); // by call id
  #typed; // the text that `partial_output` frames are about

  constructor(stored, { isReplay }) {
    this.stored = stored;
    // A run that continues a stopped answer writes it afresh.
    this.#parts = stored.parts.filter((part) => !part.stopped).map((part) => ({ ...part }));
    this.#unmatched = new Set(this.#parts.filter((part) => isReplay || isOpen(part)));
  }

  get turn() {
    const parts = this.#parts.filter((part) => part.kind === "tool" || part.text || part.data);
    return { ...this.stored, parts };
  }

  apply(event) {
    const call = this.#modelCalls.get(event.task_id);
    switch (event.type.replace("agent.", "")) {
      case "model_call_started":
        return this.#startModelCall(event, call);
      case "token":
        if (call?.text.writing) call.text.text += event.text;
        return;
      case "thinking_delta":
        if (call?.text.writing) call.thinking.text += event.text;
        return;
      case "partial_output":
        if (this.#typed) this.#typed.data = event.output;
        return;
      case "model_call_completed":
        return call && this.#endModelCall(call);
      case "live_gap": // Text with a hole in it would mislead. The history will have all of it.
        for (const { text } of this.#modelCalls.values()) text.writing = false;
        return;
      case "tool_call_started":
        this.#toolCalls.delete(event.call_id); // some providers use an id again in each reply
        call?.tools.push(this.#toolCall(event));
        return;
      case "tool_call_ready":
        return Object.assign(this.#toolCall(event), {
          state: "running",
          ...(event.arguments && { arguments: event.arguments }),
        });
      case "tool_call_finished":
        return Object.assign(this.#toolCall(event), { result: event.result });
      case "tool_executed":
        return Object.assign(this.#toolCall(event), { state: TOOL_STATES[event.outcome] });
    }
  }

  #startModelCall(event, earlier) {
    if (earlier) this.#remove(earlier.thinking, earlier.text, ...earlier.tools);
    const thinking = { kind: "thinking", text: "" };
    const text = { kind: "text", text: "", writing: true, typed: event.typed };
    this.#modelCalls.set(event.task_id, { thinking, text, tools: [] });
    this.#parts.push(thinking, text);
    if (event.typed) this.#typed = text;
    this.attempt = event.attempt;
  }

  #endModelCall({ thinking, text }) {
    text.writing = false;
    this.attempt = 1;
    for (const part of [thinking, text]) {
      const isSame = (stored) =>
        stored.kind === part.kind && stored.text.trim() === part.text.trim();
      if (this.#match(isSame)) this.#remove(part);
    }
  }

  #toolCall(event) {
    let part = this.#toolCalls.get(event.call_id) ?? this.#match(({ id }) => id === event.call_id);
    if (!part) this.#parts.push((part = newCall(event, "running")));
    this.#toolCalls.set(event.call_id, part);
    return part;
  }

  #match(isSame) {
    const part = [...this.#unmatched].find(isSame);
    this.#unmatched.delete(part);
    return part;
  }

  #remove(...parts) {
    this.#parts = this.#parts.filter((part) => !parts.includes(part));
  }
}

const isOpen = (part) => part.state === "waiting" || part.state === "unfinished";
