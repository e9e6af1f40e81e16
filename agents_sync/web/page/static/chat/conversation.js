// One conversation: what the server says of it, and what the visitor asks of it. It draws nothing.
//
// One loop keeps it in line with the server: follow the run if there is one, read what is stored,
// then wait for a change. Each command ends that loop and starts another with its own request.

import { Refusal, newId, pause, persist, requestJson, runEvents, urlOf } from "./http.js";
import { otherTabs } from "./tabs.js";
import { LiveTurn, newTurn, turnsOf, withPending } from "./turns.js";

const NO_THREAD = { state: "new", pending: [] };
const JOIN = { route: "events" };
const RECOVER = { route: "recover", body: {} };
const FIRST_FRAMES = ["queued", "started", "resumed", "recovered"].map((how) => `agent.run_${how}`);
const SUCCESSES = ["agent.completed", "agent.suspended"];

const WAITING_POLL_MS = 2000;
const IDLE_POLL_MS = 15_000;
const MAX_AUTOMATIC_RECOVERIES = 5;
// Opening an old conversation must not set its tools going again.
const AUTOMATIC_RECOVERY_SECONDS = 3600;

/**
 * Its events are "change", for any field below; "stored", when the server's record of it may have
 * changed; "accepted", when the server has a message; and "returned", with a message that the
 * server did not keep as the `detail`.
 */
export class Conversation extends EventTarget {
  /** "loading", "working", "waiting" (for answers to `status.pending`) or "idle". */
  phase = "loading";
  status = NO_THREAD;
  /** The latest frame that this page has had. Once a run has ended, it says how. */
  lastEvent = null;
  /** The `Refusal` of the latest request, if it was refused. */
  refusal = null;
  /** The error that keeps the server out of reach, while the page tries again. */
  trouble = null;
  /** Whether the turn waits for a worker. */
  queued = false;
  /** Whether the visitor has pressed Stop, and the run has yet to end. */
  stopping = false;
  /** Whether the server did not keep the latest message, which leaves no turn to go on with. */
  wasReturned = false;
  /** When the run last showed a sign of life. */
  heardAt = Date.now();

  #stored = [];
  #live = null; // { index, turn }: the LiveTurn, and its place among the turns
  // A message that the server may not keep: { index, message, requestId, replaced }
  #sent = null;
  #givenUpId; // the request that Stop gave up, though it may have arrived
  #unaccepted = false; // whether a POST is on its way
  #recoveriesLeft = MAX_AUTOMATIC_RECOVERIES;
  #isLeft = false;
  #beganHere;
  #tabChanges; // `otherTabs.changes` at the latest read of the status
  #loop = new AbortController();

  /** With no `id`, it is a new conversation, which the server hears of at the first message. */
  constructor(id) {
    super();
    this.id = id ?? newId();
    this.#beganHere = !id;
    if (id) this.#restart();
    else this.phase = "idle";
  }

  /** Whether this page made its id, and the server is not known to have it. */
  get isNew() {
    return this.#beganHere && this.status === NO_THREAD;
  }

  get turns() {
    if (!this.#live) return this.#stored;
    return [...this.#stored.slice(0, this.#live.index), this.#live.turn.turn];
  }

  get attempt() {
    return this.#live?.turn.attempt ?? 1;
  }

  // Commands

  /** Send `{ text, files }`. With `index`, it replaces that turn and all that follow. */
  send(message, index) {
    const body = { input: message.text, request_id: newId(), keep_turns: index };
    if (message.files.length) body.attachments = message.files.map(attachmentOf);
    this.#sent = {
      index: index ?? this.#stored.length,
      message,
      requestId: body.request_id,
      replaced: this.#stored[index],
    };
    this.#command({ route: "turns", body });
  }

  answer(answer) {
    this.#command({ route: "answers", body: { answers: [answer] } });
  }

  recover() {
    this.#command(RECOVER);
  }

  /** Stop the run, or drop the turn that waits for answers. */
  stop() {
    this.stopping = true;
    this.#recoveriesLeft = 0;
    this.#changed();
    // A request that is on its way is cancelled when it is accepted, or given up if it is stuck.
    if (!this.#unaccepted) this.#cancel();
    else if (this.trouble) this.#giveUp();
  }

  /** Read it again, after a change that was made elsewhere on this page. */
  refresh() {
    if (this.phase !== "working") this.#restart();
  }

  /** Close it once its run has ended. The server cancels a run that nobody is watching. */
  leave() {
    this.#isLeft = true;
    if (this.phase !== "working") this.close();
  }

  /** Undo `leave`, while its run goes on. */
  enter() {
    this.#isLeft = false;
  }

  close() {
    this.#loop.abort();
    if (this.#unaccepted) this.#returnMessage();
  }

  #command(request) {
    this.stopping = this.wasReturned = false;
    this.#recoveriesLeft = MAX_AUTOMATIC_RECOVERIES;
    this.#restart(request);
  }

  async #cancel() {
    const { signal } = this.#loop;
    try {
      await persist(() => this.#json("cancel", signal, {}), { signal });
      this.refresh();
    } catch (error) {
      if (signal.aborted) return;
      this.stopping = false;
      this.#refused(error);
    }
  }

  #giveUp() {
    this.#givenUpId = this.#sent?.requestId;
    this.#returnMessage();
    this.#settle();
    this.#restart();
  }

  // The loop

  async #restart(request) {
    this.#loop.abort();
    this.#loop = new AbortController();
    const { signal } = this.#loop;
    this.#unaccepted = false;
    this.refusal = null;
    try {
      for (;;) request = await this.#step(request, signal);
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }

  /** One round of the loop. Gives the request that the next round should begin with, if any. */
  async #step(request, signal) {
    const refuse = (error) => this.#refused(error);
    if (request) await this.#follow(request, signal).catch(refuse);
    let next;
    try {
      await this.#load(signal);
      next = await this.#nextRequest(request, signal);
    } catch (error) {
      refuse(error);
    }
    if (next) return next;
    this.#settle();
    if (this.#isLeft) this.close();
    await this.#waitForChange(signal);
  }

  async #follow(request, signal) {
    this.#beginLive(request);
    Object.assign(this, { phase: "working", lastEvent: null, heardAt: Date.now() });
    this.queued = request === JOIN && this.status.state === "queued";
    this.#unaccepted = request !== JOIN;
    this.#changed();
    const onAccepted = () => this.#accepted(request);
    for await (const event of runEvents(this.id, request, {
      ...this.#retrying(signal),
      onAccepted,
    })) {
      // The history that was read before the run began may lack its message.
      if (event.type === "agent.run_started" && request === JOIN && !this.#hasRead(event)) {
        await this.#load(signal);
        this.#beginLive(request);
      }
      if (FIRST_FRAMES.includes(event.type)) {
        this.queued = event.type === "agent.run_queued";
        if (request !== JOIN) this.#began();
      }
      if (SUCCESSES.includes(event.type)) this.#sent = null;
      this.#live.turn.apply(event);
      Object.assign(this, { lastEvent: event, heardAt: Date.now() });
      this.#changed();
    }
  }

  #hasRead(event) {
    return this.status.state === "running" && this.status.run_id === event.run_id;
  }

  #beginLive(request) {
    const isNew = request.route === "turns";
    const index = isNew ? this.#sent.index : Math.max(this.#stored.length - 1, 0);
    const { text, files } = this.#sent?.message ?? {};
    const stored = isNew ? newTurn(text, files) : (this.#stored[index] ?? newTurn());
    this.#live = { index, turn: new LiveTurn(stored, { isReplay: request === JOIN }) };
  }

  #accepted(request) {
    this.#unaccepted = false;
    if (request.route === "turns") this.dispatchEvent(new Event("accepted"));
    if (this.stopping) this.#cancel();
  }

  #began() {
    this.dispatchEvent(new Event("stored"));
    otherTabs.tell();
  }

  #refused(error) {
    if (!(error instanceof Refusal)) throw error;
    // Another tab or person acted first. The next read shows what they did, so it needs no notice.
    const isStale = error.status === 409 || error.code === "not_found";
    if (!isStale || this.#sent) this.refusal = error;
    this.#unaccepted = false;
    this.trouble = null;
    this.#returnMessage();
    this.#changed();
  }

  async #load(signal) {
    const status = await persist(() => this.#readStatus(signal), this.#retrying(signal));
    const history = await persist(() => this.#json("history", signal), this.#retrying(signal));
    const turns = turnsOf(history.messages);
    if (turns.length) turns.push(withPending(turns.pop(), status.pending));
    // A turn that has not changed stays the same object, so that it need not be drawn again.
    const isSame = (turn, index) => JSON.stringify(turn) === JSON.stringify(this.#stored[index]);
    this.#stored = turns.map((turn, index) => (isSame(turn, index) ? this.#stored[index] : turn));
    this.status = status;
  }

  async #nextRequest(previous, signal) {
    const { state, run_id: runId, request_id: requestId } = this.status;
    const wasGivenUp = requestId && requestId === this.#givenUpId;
    if (this.#sent && !this.#isKept(this.#sent)) this.#returnMessage();
    this.#sent = this.#givenUpId = null;
    if (state === "running" || state === "queued") {
      if (wasGivenUp) this.stop();
      if (previous === JOIN) await pause(1000, signal); // never spin, whatever the server says
      return JOIN;
    }
    if (this.#wasCutOff() && this.#recoveriesLeft-- > 0) return RECOVER;
    if (state === "failed" && this.lastEvent?.run_id !== runId) {
      // Only the run's last frame says why it failed.
      const options = this.#retrying(signal);
      for await (const event of runEvents(this.id, JOIN, options)) this.lastEvent = event;
    }
  }

  /** Whether the run was cancelled lately, but not by a person: the network or the server left. */
  #wasCutOff() {
    const { cancel_reason: reason, updated_at: time } = this.status;
    const isRecent = Date.now() / 1000 - time < AUTOMATIC_RECOVERY_SECONDS;
    return ["abandoned", "shutdown"].includes(reason) && isRecent;
  }

  /** Whether a new turn has taken the message's place in the history, and was not blocked. */
  #isKept({ index, replaced }) {
    return this.status.state !== "blocked" && this.#stored[index]?.text !== replaced?.text;
  }

  #returnMessage() {
    if (!this.#sent) return;
    const { index, message, replaced } = this.#sent;
    const stored = this.#stored[index];
    this.#sent = null;
    if (stored?.text !== message.text) {
      this.wasReturned = true;
      this.dispatchEvent(new CustomEvent("returned", { detail: message }));
    } else if (stored === replaced && stored.parts.length) {
      this.wasReturned = true; // A regeneration has left the old answer in its place.
    }
  }

  #settle() {
    this.#live = null;
    this.stopping = this.queued = false;
    this.phase = this.status.state === "suspended" ? "waiting" : "idle";
    this.#changed();
    this.dispatchEvent(new Event("stored"));
  }

  async #waitForChange(signal) {
    let known = JSON.stringify(this.status);
    const wakers = [
      [document, "visibilitychange"],
      [window, "online"],
      [otherTabs, "change"],
    ];
    for (;;) {
      // Another tab may have spoken during the last read, when no pause was there to be woken.
      if (document.hidden || this.#tabChanges === otherTabs.changes) {
        await pause(this.phase === "waiting" ? WAITING_POLL_MS : IDLE_POLL_MS, signal, wakers);
      }
      if (document.hidden) continue;
      const reply = await this.#readStatus(signal).catch((error) => error);
      signal.throwIfAborted();
      if (reply.needsSignIn) {
        known = null; // so that signing in counts as a change
        this.#refused(reply);
      }
      if (!(reply instanceof Error) && JSON.stringify(reply) !== known) break;
    }
    this.refusal = null;
    this.wasReturned = false;
  }

  // Requests

  #json(route, signal, body) {
    return requestJson(urlOf(this.id, route), { body, signal });
  }

  #readStatus(signal) {
    this.#tabChanges = otherTabs.changes;
    return this.#json("status", signal).catch((error) => {
      if (error.code === "not_found") return NO_THREAD;
      throw error;
    });
  }

  #retrying(signal) {
    const onTrouble = (error) => {
      this.trouble = error;
      if (error && this.stopping && this.#unaccepted) this.#giveUp();
      this.#changed();
    };
    return { signal, onTrouble };
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

const attachmentOf = ({ digest, name, media_type, data }) =>
  digest ? { digest } : { name, media_type, data };
