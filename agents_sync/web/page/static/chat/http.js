// Requests to the routes, and streams that outlast a dropped connection.

import { settings } from "../settings.js";
import { parse } from "./json.js";

const OUTCOMES = ["agent.completed", "agent.failed", "agent.suspended", "agent.cancelled"];
const TEMPORARY_STATUSES = [429, 502, 503, 504];
const SILENCE_MS = 20_000; // four of the server's default heartbeats
const SLOWEST_UPLOAD_BYTES_PER_MS = 10;
const LONGEST_PAUSE_MS = 5000;

/** The server answered, and said no. `code` is the `error` of its reply, if it gave one. */
export class Refusal extends Error {
  constructor(status, { error, message } = {}) {
    super(message);
    this.status = status;
    this.code = error;
    this.needsSignIn =
      status === 401 || (status === 403 && !["cross_site", "refused"].includes(error));
    // The application's own words for the visitor. Asking again at once would not change them.
    this.isWorded = ["refused", "limit_reached"].includes(error);
    this.isTemporary = TEMPORARY_STATUSES.includes(status) && !this.isWorded;
  }
}

/** A random id. crypto.randomUUID exists only on HTTPS. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const urlOf = (threadId, route) =>
  `${settings.routes}${encodeURIComponent(threadId)}/${route}`;

/** One request: a POST if it has a `body`. Gives the reply's JSON, or throws. */
export async function requestJson(url, { body, signal } = {}) {
  const watchdog = new Watchdog(signal);
  try {
    const response = await send(url, { body }, watchdog);
    let text = "";
    for await (const piece of pieces(response, watchdog)) text += piece;
    return parse(text);
  } finally {
    watchdog.close();
  }
}

/**
 * Call `attempt` until it succeeds or is refused for good. `onTrouble` gets the error while the
 * server is out of reach, and null once an attempt has succeeded.
 */
export async function persist(attempt, { signal, onTrouble = () => {} }) {
  for (let failures = 0; ; failures++) {
    try {
      const result = await attempt();
      signal.throwIfAborted();
      onTrouble(null);
      return result;
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof Refusal && !error.isTemporary) throw error;
      onTrouble(error);
      await pause(Math.min(250 * 2 ** failures, LONGEST_PAUSE_MS), signal, [[window, "online"]]);
    }
  }
}

/**
 * Yield a run's events up to its outcome, however often the connection drops.
 *
 * A POST is repeated only until the server has accepted it, which `onAccepted` is told. A repeat
 * is harmless: a turn has a request_id, and answers or a recovery are taken only once.
 */
export async function* runEvents(threadId, { route, body }, { signal, onAccepted, onTrouble }) {
  let lastId;
  let watchdog;
  const connect = () => {
    watchdog?.close();
    watchdog = new Watchdog(signal);
    return send(urlOf(threadId, route), { body, lastId }, watchdog);
  };
  try {
    for (;;) {
      const response = await persist(connect, { signal, onTrouble });
      if (body) onAccepted();
      if (response.status === 204) return;
      [route, body] = ["events", undefined];
      for await (const { id, event } of frames(response, watchdog)) {
        signal.throwIfAborted();
        if (event.type === "agent.disconnected") break;
        lastId = id ?? lastId;
        yield event;
        if (OUTCOMES.includes(event.type)) return;
      }
      await pause(250, signal);
    }
  } finally {
    watchdog?.close();
  }
}

/** Wait for `ms`, or less if one of the `[target, event type]` pairs fires. */
export async function pause(ms, signal, wakers = []) {
  signal.throwIfAborted();
  const done = new AbortController();
  let timer;
  await new Promise((resolve) => {
    timer = setTimeout(resolve, ms);
    for (const [target, type] of [...wakers, [signal, "abort"]]) {
      target.addEventListener(type, resolve, { signal: done.signal });
    }
  });
  clearTimeout(timer);
  done.abort();
  signal.throwIfAborted();
}

/** Aborts a request that has gone silent. A dead network may give no error for minutes. */
class Watchdog {
  #controller = new AbortController();
  #timer;
  signal = this.#controller.signal;

  constructor(outer) {
    outer?.addEventListener("abort", () => this.close(), { signal: this.signal });
  }

  reset(extraMs = 0) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.close(), SILENCE_MS + extraMs);
  }

  close() {
    clearTimeout(this.#timer);
    this.#controller.abort();
  }
}

async function send(url, { body, lastId }, watchdog) {
  const headers = {};
  if (lastId) headers["Last-Event-ID"] = lastId;
  if (body) headers["Content-Type"] = "application/json";
  if (body && settings.csrfToken) headers["X-CSRFToken"] = settings.csrfToken;
  const json = JSON.stringify(body);
  watchdog.reset((json?.length ?? 0) / SLOWEST_UPLOAD_BYTES_PER_MS);
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    headers,
    body: json,
    redirect: "manual",
    signal: watchdog.signal,
  });
  if (response.ok) return response;
  // The routes never redirect, so this is the application's middleware asking for a sign-in.
  if (response.type === "opaqueredirect") throw new Refusal(401);
  throw new Refusal(response.status, await response.json().catch(() => ({})));
}

async function* pieces(response, watchdog) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (;;) {
    watchdog.reset();
    const { done, value } = await reader.read();
    if (done) return;
    yield value;
  }
}

/** The frames of a stream. They end when the connection does, whether it closes or breaks. */
async function* frames(response, watchdog) {
  const source = pieces(response, watchdog);
  let rest = "";
  for (;;) {
    const { done, value } = await source.next().catch(() => ({ done: true }));
    if (done) return;
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const data = block.match(/^data: (.*)$/m);
      if (data) yield { id: block.match(/^id: (.*)$/m)?.[1], event: parse(data[1]) };
    }
  }
}
