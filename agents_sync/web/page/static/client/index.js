// The client of the routes, served as `ui/client.js`. It uses no DOM, so it also runs in Node.

import { Conversation } from "./conversation.js";
import { Http, Refusal, newId } from "./http.js";

/** @import { Attachment, Json, ListedThread, Memory, Settings, Visitor } from "./types" */
/** @typedef {{ headers?: Record<string, string>, memory?: Memory }} Options */

export { Refusal };

/**
 * A client of the routes at `prefix`. It rejects with a `Refusal` if `authorize` refuses.
 * @param {string} prefix
 * @param {Options} [options]
 */
export async function connect(prefix, options = {}) {
  const http = Object.assign(new Http(prefix), { headers: options.headers ?? {} });
  const client = new Client(prefix, await http.json(http.url("ui/settings.json")), options);
  await client.identify();
  return client;
}

export class Client {
  /** While it is true, idle conversations do not ask the server for news. */
  isPaused = false;

  /** @param {string} prefix @param {Settings} settings @param {Options} [options] */
  constructor(prefix, settings, { headers, memory = new Map() } = {}) {
    this.http = Object.assign(new Http(prefix), {
      headers: { ...headers },
      heartbeat: settings.heartbeat,
    });
    this.settings = settings;
    this.memory = memory;
  }

  /**
   * Ask who the visitor is, and renew the CSRF token, which signing in changes.
   * @returns {Promise<Visitor>}
   */
  async identify(threadId = newId()) {
    const { csrf_token: token, ...visitor } = await this.http.json(this.url(threadId, "visitor"));
    if (token) this.http.headers["X-CSRFToken"] = token;
    return visitor;
  }

  /**
   * Follow a conversation until it is closed. With no id, begin one.
   * @param {string | null} [id]
   */
  open(id) {
    return new Conversation(this, id);
  }

  /** End every wait, as when the network is back. */
  wake() {
    this.http.wake();
  }

  /**
   * A page of the visitor's conversations. Pass its `next` as `before` for the following one.
   * @param {{ search?: string, before?: string | null }} [query]
   * @returns {Promise<{ threads: ListedThread[], next: string | null }>}
   */
  threads(query) {
    return this.http.json(this.http.url("", query));
  }

  /** @param {string} id @param {string} title */
  rename(id, title) {
    return this.http.json(this.url(id, "rename"), { body: { title } });
  }

  /** @param {string} id */
  delete(id) {
    return this.http.json(this.url(id, "delete"), { body: {} });
  }

  /**
   * Rejects if the agent could not be given the file.
   * @param {string} id
   * @param {Attachment} file
   */
  check(id, { name, media_type, data }) {
    const body = { attachments: [{ name, media_type, data }] };
    return this.http.json(this.url(id, "check"), { body });
  }

  /**
   * The address of a conversation's route.
   * @param {string} id
   * @param {string} route
   * @param {Json} [query]
   */
  url(id, route, query) {
    return this.http.url(`${encodeURIComponent(id)}/${route}`, query);
  }
}
