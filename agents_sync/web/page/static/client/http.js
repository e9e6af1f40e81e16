// Requests to the routes, and streams that outlast a dropped connection.

import { parse } from "./json.js";

/** @import { Json } from "./types" */
/** @typedef {{ signal: AbortSignal, onTrouble: (error: Error | null) => void }} Retrying */

const OUTCOMES = ["agent.completed", "agent.failed", "agent.suspended", "agent.cancelled"];
const REPLY_MS = 20_000;
const SLOWEST_UPLOAD_BYTES_PER_MS = 10;
const LONGEST_PAUSE_MS = 5000;

/** The server answered, and said no. `code` is the `error` of its reply, if it gave one. */
export class Refusal extends Error {
  /** @param {number} status @param {Json | null} [body] @param {string | null} [retryAfter] */
  constructor(status, body, retryAfter) {
    super(typeof body?.message === "string" ? body.message : "");
    this.status = status;
    /** @type {string | undefined} */
    this.code = body?.error;
    /** How long the server asks to be left alone. */
    this.waitMs = Number(retryAfter) * 1000 || 0;
  }

  /** Whether to send the request again. A 429 that is not the routes' own is a rate limit. */
  get isTemporary() {
    if (this.code === "refused") return false;
    return this.code === "too_many_runs" || [502, 503, 504].includes(this.status);
  }

  /** Whether it is about who the visitor is. */
  get isDenial() {
    return [401, 403].includes(this.status) && !["cross_site", "locked"].includes(this.code ?? "");
  }
}

/** A random id. crypto.randomUUID exists only on HTTPS. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** The routes under one prefix. */
export class Http {
  /** Sent with every request. @type {Record<string, string>} */
  headers = {};
  /** Seconds between the heartbeats of a quiet stream. */
  heartbeat = 5;
  #prefix;
  #alarm = new EventTarget();

  /** @param {string} prefix */
  constructor(prefix) {
    this.#prefix = prefix.replace(/\/?$/, "/");
  }

  /** @param {string} path @param {Json} [query] Empty values are left out. */
  url(path, query = {}) {
    const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
    return this.#prefix + path + (search.size ? `?${search}` : "");
  }

  /**
   * Make one request, which is a POST if it has a `body`. It throws if it is refused.
   * @param {string} url
   * @param {{ body?: Json, lastId?: string, signal?: AbortSignal }} [options]
   */
  async request(url, { body, lastId, signal } = {}) {
    const headers = { ...this.headers };
    if (lastId) headers["Last-Event-ID"] = lastId;
    if (body) headers["Content-Type"] = "application/json";
    const json = JSON.stringify(body);
    const watchdog = new Watchdog(signal);
    watchdog.reset(REPLY_MS + (json?.length ?? 0) / SLOWEST_UPLOAD_BYTES_PER_MS);
    try {
      const response = await fetch(url, {
        method: body ? "POST" : "GET",
        headers,
        body: json,
        cache: "no-store",
        redirect: "manual",
        signal: watchdog.signal,
      });
      if (response.ok) return new Reply(response, watchdog);
      // The routes never redirect, so this is the application's middleware asking for a sign-in.
      if (response.type === "opaqueredirect") throw new Refusal(401);
      const refusal = await response.json().catch(() => null);
      throw new Refusal(response.status, refusal, response.headers.get("Retry-After"));
    } catch (error) {
      watchdog.close();
      throw error;
    }
  }

  /** @param {string} url @param {{ body?: Json, signal?: AbortSignal }} [options] */
  async json(url, options) {
    return (await this.request(url, options)).json();
  }

  /**
   * Call `attempt` until it succeeds or is refused for good. `onTrouble` gets the error while the
   * server is out of reach, and null once an attempt has succeeded.
   * @template T
   * @param {() => Promise<T>} attempt
   * @param {Retrying} options
   */
  async persist(attempt, { signal, onTrouble }) {
    for (let failures = 0; ; failures++) {
      try {
        const result = await attempt();
        signal.throwIfAborted();
        onTrouble(null);
        return result;
      } catch (error) {
        signal.throwIfAborted();
        if (error instanceof Refusal && !error.isTemporary) throw error;
        onTrouble(/** @type {Error} */ (error));
        const asked = error instanceof Refusal ? error.waitMs : 0;
        await this.pause(Math.max(asked, Math.min(250 * 2 ** failures, LONGEST_PAUSE_MS)), signal);
      }
    }
  }

  /**
   * Yield a run's events up to its outcome, however often the connection drops.
   * @param {string} url The `events` route.
   * @param {Retrying} options
   * @param {Reply} [reply] The stream of the POST that began the run.
   */
  async *events(url, options, reply) {
    const { signal, onTrouble } = options;
    /** @type {string | undefined} */
    let lastId;
    for (; ; reply = undefined) {
      reply ??= await this.persist(() => this.request(url, { lastId, signal }), options);
      if (!reply.isStream) return reply.close();
      try {
        for await (const { id, event } of reply.frames(this.heartbeat, signal)) {
          signal.throwIfAborted();
          if (event.type === "agent.disconnected") break;
          lastId = id ?? lastId;
          yield event;
          if (OUTCOMES.includes(event.type)) return;
        }
      } catch (error) {
        signal.throwIfAborted();
        onTrouble(/** @type {Error} */ (error));
      }
      await this.pause(250, signal);
    }
  }

  /**
   * Wait for `ms`, or until `wake` is called.
   * @param {number} ms
   * @param {AbortSignal} signal
   */
  async pause(ms, signal) {
    signal.throwIfAborted();
    const done = new AbortController();
    let timer;
    await new Promise((resolve) => {
      timer = setTimeout(resolve, ms);
      signal.addEventListener("abort", resolve, { signal: done.signal });
      this.#alarm.addEventListener("wake", resolve, { signal: done.signal });
    });
    clearTimeout(timer);
    done.abort();
    signal.throwIfAborted();
  }

  wake() {
    this.#alarm.dispatchEvent(new Event("wake"));
  }
}

/** A response that was not a refusal. Read it once, or close it. */
export class Reply {
  #response;
  #watchdog;

  /** @param {Response} response @param {Watchdog} watchdog */
  constructor(response, watchdog) {
    this.#response = response;
    this.#watchdog = watchdog;
    this.isStream = response.status === 200 && /event-stream/.test(this.#type);
  }

  get #type() {
    return this.#response.headers.get("Content-Type") ?? "";
  }

  /** Its JSON, or null if it has no body. */
  async json() {
    let text = "";
    for await (const piece of this.#pieces(REPLY_MS)) text += piece;
    return text ? parse(text) : null;
  }

  /**
   * The frames of a stream. It throws if the connection breaks, or misses a heartbeat.
   * @param {number} heartbeat
   * @param {AbortSignal} signal
   * @returns {AsyncGenerator<{ id?: string, event: Json }>}
   */
  async *frames(heartbeat, signal) {
    this.#watchdog.closeOn(signal);
    let rest = "";
    for await (const piece of this.#pieces(Math.max(heartbeat * 1500 + 2000, 5000))) {
      const blocks = (rest + piece).split("\n\n");
      rest = blocks.pop() ?? "";
      for (const lines of blocks.map((block) => block.split("\n"))) {
        const [id, data] = ["id: ", "data: "].map((field) =>
          lines.find((line) => line.startsWith(field))?.slice(field.length),
        );
        if (data) yield { id, event: parse(data) };
      }
    }
  }

  close() {
    this.#watchdog.close();
  }

  /** @param {number} silenceMs */
  async *#pieces(silenceMs) {
    const reader = this.#response.body?.pipeThrough(new TextDecoderStream()).getReader();
    try {
      while (reader) {
        this.#watchdog.reset(silenceMs);
        const { done, value } = await reader.read();
        if (done) return;
        yield value;
      }
    } finally {
      this.close();
    }
  }
}

/** Aborts a request that has gone silent. A dead network may give no error for minutes. */
class Watchdog {
  #controller = new AbortController();
  #timer = 0;
  signal = this.#controller.signal;

  /** @param {AbortSignal} [outer] */
  constructor(outer) {
    if (outer) this.closeOn(outer);
  }

  /** @param {AbortSignal} outer */
  closeOn(outer) {
    if (outer.aborted) this.close();
    outer.addEventListener("abort", () => this.close(), { signal: this.signal });
  }

  /** @param {number} ms */
  reset(ms) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.close(), ms);
  }

  close() {
    clearTimeout(this.#timer);
    this.#controller.abort();
  }
}
