// A conversation as turns, made from its stored history and from a run's events.

/** @import { EventPart, Json, Part, PendingItem, TextPart } from "./types" */
/** @import { ThinkingPart, ToolPart, Turn } from "./types" */

/** @type {Record<string, ToolPart["state"]>} */
const TOOL_STATES = {
  succeeded: "done",
  errored: "failed",
  denied: "declined",
  rejected: "declined",
  needs_approval: "waiting",
  asked: "waiting",
};

/** @type {(number: number, ...parts: Part[]) => Turn} */
export const newTurn = (number, ...parts) => ({ number, parts, ids: [] });

/**
 * The turns of a `history` reply. A call that a `pending` item holds up is shown as waiting.
 * @param {Json} history
 * @param {PendingItem[]} pending
 */
export function turnsOf({ messages, events = [], locked_turns, confirmed_turns }, pending) {
  /** @type {Json[]} */
  const unplaced = [...events];
  /** @type {Map<number, Json[]>} */
  const byTurn = Map.groupBy(messages, (/** @type {Json} */ message) => message.turn);
  return [...byTurn].map(([number, messages]) => {
    const turn = newTurn(number);
    const addEventsBefore = (/** @type {number} */ time) => {
      while (unplaced[0]?.turn <= number && unplaced[0].time < time) {
        const [event] = unplaced.splice(0, 1);
        if (event.turn === number) turn.parts.push(newEvent(event));
      }
    };
    for (const message of messages) {
      if (turn.parts.length) addEventsBefore(message.time);
      addMessage(turn, message, pending);
    }
    addEventsBefore(Infinity);
    turn.isLocked = locked_turns?.includes(number);
    turn.isConfirmed = confirmed_turns?.includes(number);
    return turn;
  });
}

/** @param {Turn} turn @param {Json} message @param {PendingItem[]} pending */
function addMessage(turn, message, pending) {
  const { id, time, role, text, thinking, by, rating, sources, ending, files = [] } = message;
  const { parts } = turn;
  turn.ids.push(id);
  if (turn.ending) parts.push({ kind: "ending", ending: turn.ending });
  turn.ending = undefined;
  if (ending) {
    const { error_type, error_kind, message: words } = message;
    turn.ending = { kind: ending, error_type, error_kind, message: words };
  }
  if (role === "user") return parts.push({ kind: "user", id, time, text, files });
  if (role === "tool") return addResult(parts, message);
  if (thinking) parts.push({ kind: "thinking", text: thinking });
  if (text) parts.push({ kind: "text", id, time, text, by, rating, sources });
  for (const call of message.tool_calls ?? []) {
    const waits = pending.some((item) => item.call_id === call.call_id);
    parts.push({ ...newCall(call, waits ? "waiting" : "unfinished"), arguments: call.arguments });
  }
}

/** @param {Part[]} parts @param {Json} message */
function addResult(parts, { call_id: id, is_error, rejected, unfinished, result, files }) {
  const call = parts.filter(isOpenCall).find((part) => part.id === id);
  const state = unfinished ? "unfinished" : rejected ? "declined" : is_error ? "failed" : "done";
  if (call) Object.assign(call, { state, result, files, hasResult: true });
}

/** @type {(call: Json, state: ToolPart["state"]) => ToolPart} */
const newCall = (call, state) => ({ kind: "tool", id: call.call_id, name: call.tool_name, state });

/** @type {(event: Json) => EventPart} */
const newEvent = ({ type, payload }) => ({ kind: "event", type, payload });

/** @param {Part} part @returns {part is ToolPart} */
const isOpenCall = (part) => part.kind === "tool" && !part.hasResult;

/**
 * The turn without the text that it ends with, which a run is about to write again.
 * @param {Turn} turn
 */
export function withoutAnswer(turn) {
  const last = turn.parts.findLastIndex(
    (part) => !(part.kind === "thinking" || (part.kind === "text" && !part.by)),
  );
  return { ...turn, parts: turn.parts.slice(0, last + 1), ending: undefined };
}

/** @typedef {{ thinking: ThinkingPart, text: TextPart, tools: ToolPart[], isDone?: boolean }} ModelCall */

/**
 * The turn that a run is writing: the parts that were stored, then what the events add.
 *
 * A client that joins a run is sent its events from the start, and some of those are in the history
 * already. So a part that matches a stored one takes that one over.
 */
export class LiveTurn {
  /** The try that the latest model call is on, from 1. */
  attempt = 1;
  /** Whether the provider is searching the web. */
  isSearching = false;

  #stored;
  #parts;
  /** Stored parts that no event has accounted for yet. */
  #unmatched;
  /** The latest attempt of each model call, by task. @type {Map<string, ModelCall>} */
  #modelCalls = new Map();
  /** By call id. @type {Map<string, ToolPart>} */
  #toolCalls = new Map();
  /** The latest progress event of each type. @type {Map<string, EventPart>} */
  #progress = new Map();

  /** @param {Turn} stored @param {boolean} isReplay */
  constructor(stored, isReplay = false) {
    this.#stored = stored.ending ? withoutAnswer(stored) : stored;
    this.#parts = this.#stored.parts.map((part) => ({ ...part }));
    this.#unmatched = new Set(this.#parts.filter((part) => isReplay || isOpenCall(part)));
  }

  /** @returns {Turn} */
  get turn() {
    const isEmpty = (/** @type {Part} */ part) =>
      (part.kind === "thinking" || part.kind === "text") && !part.text && !("draft" in part);
    return { ...this.#stored, parts: this.#parts.filter((part) => !isEmpty(part)) };
  }

  /**
   * Add a message of the history that the agent has read during the turn.
   * @param {Json} message
   */
  addSteer({ id, time, text, files = [] }) {
    if (this.#parts.some((part) => part.kind === "user" && part.id === id)) return;
    this.#parts.push({ kind: "user", id, time, text, files });
  }

  /** @param {Json} event */
  apply(event) {
    if ("payload" in event) return this.#addEvent(event);
    const call = this.#modelCalls.get(event.task_id);
    switch (event.type.replace("agent.", "")) {
      case "model_call_started":
        return this.#startModelCall(event);
      case "token":
        if (call?.text.writing) call.text.text += event.text;
        return;
      case "thinking_delta":
        if (call?.text.writing) call.thinking.text += event.text;
        return;
      case "partial_output":
        for (const { text } of this.#modelCalls.values()) {
          if (text.writing) text.draft = event.output;
        }
        return;
      case "model_call_completed":
        return call && this.#endModelCall(call);
      case "run_recovered": // The worker that was writing has died, and its text with it.
        for (const [task, { isDone }] of this.#modelCalls) if (!isDone) this.#drop(task);
        return;
      case "web_search_started":
      case "web_search_finished":
        this.isSearching = event.type.endsWith("started");
        return;
      case "live_gap": // Text with a hole in it would mislead. The history will have all of it.
        for (const { text } of this.#modelCalls.values()) text.writing = false;
        return;
      case "tool_call_started":
        this.#toolCalls.delete(event.call_id); // Some providers use an id again in each reply.
        call?.tools.push(this.#toolCall(event));
        return;
      case "tool_call_ready":
        return Object.assign(this.#toolCall(event), {
          state: "running",
          ...(event.arguments && { arguments: event.arguments }),
        });
      case "tool_call_finished":
        return Object.assign(this.#toolCall(event), {
          result: event.result,
          ...(!event.is_error && { state: "done", hasResult: true }),
        });
      case "tool_executed":
        return Object.assign(this.#toolCall(event), {
          state: TOOL_STATES[event.outcome] ?? "unfinished",
        });
    }
  }

  /** @param {Json} event */
  #addEvent(event) {
    const part = newEvent(event);
    if ("seq" in event) {
      const text = JSON.stringify(part);
      if (!this.#match((stored) => JSON.stringify(stored) === text)) this.#parts.push(part);
    } else if (this.#progress.has(part.type)) {
      Object.assign(this.#progress.get(part.type) ?? {}, part);
    } else {
      this.#progress.set(part.type, part);
      this.#parts.push(part);
    }
  }

  /** @param {Json} event */
  #startModelCall({ task_id: task, attempt }) {
    this.#drop(task);
    /** @type {ModelCall} */
    const call = {
      thinking: { kind: "thinking", text: "" },
      text: { kind: "text", text: "", writing: true },
      tools: [],
    };
    this.#modelCalls.set(task, call);
    this.#parts.push(call.thinking, call.text);
    this.attempt = attempt;
    this.isSearching = false;
  }

  /** @param {ModelCall} call */
  #endModelCall(call) {
    call.text.writing = false;
    call.isDone = true;
    this.attempt = 1;
    for (const part of [call.thinking, call.text]) {
      const isSame = (/** @type {Part} */ stored) =>
        stored.kind === part.kind && stored.text.trim() === part.text.trim();
      if (this.#match(isSame)) this.#remove(part);
    }
  }

  /**
   * Remove all that a model call wrote.
   * @param {string} task
   */
  #drop(task) {
    const call = this.#modelCalls.get(task);
    if (call) this.#remove(call.thinking, call.text, ...call.tools);
    for (const { id } of call?.tools ?? []) this.#toolCalls.delete(id);
    this.#modelCalls.delete(task);
  }

  /** @param {Json} event */
  #toolCall(event) {
    const isSame = (/** @type {Part} */ part) => part.kind === "tool" && part.id === event.call_id;
    let part = this.#toolCalls.get(event.call_id) ?? /** @type {ToolPart} */ (this.#match(isSame));
    if (!part) this.#parts.push((part = newCall(event, "running")));
    this.#toolCalls.set(event.call_id, part);
    return part;
  }

  /** @param {(stored: Part) => boolean} isSame */
  #match(isSame) {
    const part = [...this.#unmatched].find(isSame);
    if (part) this.#unmatched.delete(part);
    return part;
  }

  /** @param {Part[]} parts */
  #remove(...parts) {
    this.#parts = this.#parts.filter((part) => !parts.includes(part));
  }
}
