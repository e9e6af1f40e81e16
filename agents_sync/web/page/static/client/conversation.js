// One conversation: what the server says of it, and what the visitor asks of it. It draws nothing.
//
// Two loops do the work. The sender posts the visitor's commands, one at a time and in order. The
// reader follows the run if there is one, reads what is new in the history, and then polls the
// status. When a command begins a run, the sender starts the reader again with that run's stream.

import { Refusal, newId } from "./http.js";
import { LiveTurn, newTurn, turnsOf, withoutAnswer } from "./turns.js";

/** @import { Reply } from "./http.js" */
/** @import { Client } from "./index.js" */
/** @import { Attachment, Ending, Json, Message, Rating, Status, Turn } from "./types" */
/** @import { WaitingMessage } from "./types" */

/**
 * A POST, from when the visitor asks for it until its effect is known.
 * @typedef {object} Command
 * @property {string} route
 * @property {Json} body
 * @property {Message} [message] What goes back in the box if the server does not keep it.
 * @property {boolean} [isDrawn] Whether the live turn already shows it.
 * @property {boolean} [isLate] Whether it has had to wait for the network, or for a reload.
 * @property {boolean} [isKept] Whether the server has stored its message, once that is known.
 * @property {Set<string | undefined>} [knownIds] The stored messages when it was posted.
 * @property {Doubt} [doubt] Its message, as of when it was posted.
 * @property {AbortController} [posting]
 */

/**
 * A message that the server may or may not have kept, if a reply is lost. The history will tell.
 * @typedef {object} Doubt
 * @property {string} id Its request id.
 * @property {string} text
 * @property {number} turn The first turn that could have it.
 * @property {number} copies How many messages had the same text before, from that turn on.
 * @property {boolean} [isReturned] Whether it has been given back to the visitor.
 * @property {boolean} [isAccepted] Whether it arrived, so that only a guardrail can turn it away.
 */

/** @type {Status} */
const NO_THREAD = { state: "new", pending: [], inbox: [] };
const SUCCESSES = ["agent.completed", "agent.suspended"];
// Trying again would only be refused again.
const FINAL_FAILURES = ["GuardrailError", "content_filter", "context_overflow"];

const TURNS_AT_ONCE = 20;
const POLL_MS = 1500;
const SLOW_POLL_MS = 5000;
const MAX_AUTOMATIC_RECOVERIES = 5;
// Opening an old conversation must not set its tools going again.
const AUTOMATIC_RECOVERY_SECONDS = 3600;

/**
 * It dispatches "change" when any field may have changed, "event" with each frame of a run as the
 * `detail`, and "returned" with a message that the server did not keep. Stop returns a message that
 * has had no reply, and "kept" follows if the server turns out to have it.
 */
export class Conversation extends EventTarget {
  status = NO_THREAD;
  /** Whether `loadEarlier` has more turns to give. */
  hasEarlier = false;
  /** Why the latest request was refused, if it was. @type {Refusal | null} */
  refusal = null;
  /** What keeps the server out of reach, while the client tries again. @type {Error | null} */
  trouble = null;
  /** Whether the turn waits for a worker. */
  isQueued = false;
  /** When the run last showed a sign of life. */
  heardAt = Date.now();

  #client;
  #beganHere;
  #isLoaded;
  #isDenied = false;
  /** @type {Turn[]} */
  #stored = [];
  /**
   * The turn that a run is writing. It hides the stored turns from its number on.
   * @type {LiveTurn | null}
   */
  #live = null;
  /** The last frame of the latest run that was read. @type {Json | null} */
  #outcome = null;
  /** Commands that the server has yet to accept. The first is being posted. @type {Command[]} */
  #queue = [];
  /** Accepted messages, which a guardrail may still turn away. @type {Command[]} */
  #sent = [];
  /** The command whose run ended last. @type {Command | undefined} */
  #latest;
  /**
   * The turn that the visitor stopped, until the server's record says so.
   * @type {{ turn: number, isSent: boolean } | null}
   */
  #stop = null;
  #recoveriesLeft = MAX_AUTOMATIC_RECOVERIES;
  /**
   * The files of messages in the inbox, by request id, in case one is withdrawn.
   * @type {Map<string, Attachment[]>}
   */
  #waitingFiles = new Map();
  /** @type {Doubt[]} */
  #doubts = [];
  #isSending = false;
  #isFollowing = false;
  #reader = new AbortController();
  #life = new AbortController();

  /** @param {Client} client @param {string | null} [id] */
  constructor(client, id) {
    super();
    this.#client = client;
    this.id = id ?? newId();
    this.#beganHere = this.#isLoaded = !id;
    if (!id) return;
    this.#stop = this.#remembered?.stop ?? null;
    this.#doubts = this.#remembered?.doubts ?? [];
    this.#restart();
  }

  /** @returns {"loading" | "denied" | "working" | "waiting" | "idle"} */
  get phase() {
    if (this.#isDenied) return "denied";
    if (!this.#isLoaded) return "loading";
    if (this.#stop) return "idle";
    if (this.#live) return "working";
    return this.status.state === "suspended" ? "waiting" : "idle";
  }

  /** Whether no run is being followed, and no command is on its way. */
  get isSettled() {
    return this.#isLoaded && !this.#live && !this.#queue.length && !this.#sent.length;
  }

  /** Whether this client made its id, and the server is not known to have it. */
  get isNew() {
    return this.#beganHere && this.status === NO_THREAD;
  }

  get turns() {
    const live = this.#live?.turn;
    return live
      ? [...this.#stored.filter(({ number }) => number < live.number), live]
      : this.#stored;
  }

  /**
   * The visitor's messages that are in no turn yet.
   * @returns {WaitingMessage[]}
   */
  get waiting() {
    const unlisted = [...this.#sent, ...this.#queue].filter(
      ({ message, isDrawn, body }) => message && !isDrawn && !this.#hasTaken(body.request_id),
    );
    const delivery = /** @type {const} */ ("sending");
    const own = unlisted.map(({ body, message }) => ({
      request_id: body.request_id,
      text: body.input || message?.files.map((file) => file.name).join(", "),
      delivery,
    }));
    return [...this.status.inbox, ...own];
  }

  /** The try that the latest model call is on, from 1. */
  get attempt() {
    return this.#live?.attempt ?? 1;
  }

  /** Whether the provider is searching the web. */
  get isSearching() {
    return this.#live?.isSearching ?? false;
  }

  /**
   * How the latest turn ended, unless it ended well or is still going.
   * @returns {Ending | null}
   */
  get ending() {
    if (this.phase !== "idle") return null;
    const { state, cancel_reason: reason, run_id: runId, taken_over_by: person } = this.status;
    const turn = this.turns.at(-1);
    // With no stored message, there is no turn to go on with.
    const hasTurn = Boolean(turn) && this.#latest?.isKept !== false;
    const canRetry = hasTurn && this.isSettled && !person;
    if (this.#stop) return turn ? { kind: "stopped", canRetry } : null;
    const last = turn?.parts.at(-1);
    if ((last?.kind === "text" && last.by) || (this.refusal && !hasTurn)) return null;
    if (state === "interrupted") return { kind: "interrupted", canRetry };
    if (state === "cancelled" && !person) {
      return { kind: reason === "requested" ? "stopped" : "interrupted", canRetry };
    }
    const outcome = this.#outcome;
    if (outcome?.type === "agent.failed" && (outcome.run_id === runId || this.#latest)) {
      const { error_type, error_kind, message } = outcome;
      const isCutOff = turn?.ending?.kind === "cut_off" && error_type === "OutputError";
      const isFinal = [error_type, error_kind].some((each) => FINAL_FAILURES.includes(each));
      if (isCutOff) return { kind: "cut_off" };
      return { kind: "failed", error_type, error_kind, message, canRetry: canRetry && !isFinal };
    }
    return turn?.ending ?? null;
  }

  // Commands

  /**
   * Send a message. During an answer it steers the turn or waits for it, as the routes decide.
   * @param {string} text
   * @param {Attachment[]} [files]
   */
  send(text, files = []) {
    const ifBusy = this.#stop ? "queue" : this.#client.settings.ifBusy;
    const command = messageCommand({ text, files }, { if_busy: ifBusy });
    const { state, taken_over_by: person, inbox, turn = 0 } = this.status;
    const isFree = this.isSettled && state !== "suspended" && !person && !inbox.length;
    const number = Math.max(turn, this.#stored.at(-1)?.number ?? 0) + 1;
    this.#give(command, isFree ? newTurn(number, { kind: "user", text, files }) : undefined);
  }

  /**
   * Replace a turn, and all that follow it, with a new message.
   * @param {number} number
   * @param {string} text
   * @param {Attachment[]} [files]
   */
  edit(number, text, files = []) {
    const fields = { keep_turns: number - 1, last_seen: this.#lastSeen };
    this.#give(
      messageCommand({ text, files }, fields),
      newTurn(number, { kind: "user", text, files }),
    );
  }

  /** Ask for the latest answer again. Its tools do not run again. */
  regenerate() {
    const body = { request_id: newId(), last_seen: this.#lastSeen };
    this.#give({ route: "regenerate", body }, withoutAnswer(this.#currentTurn));
  }

  /** Go on with a turn that failed or was stopped. */
  retry() {
    if (this.#latest?.route === "regenerate") this.regenerate();
    else this.#give({ route: "recover", body: {} }, this.#currentTurn);
  }

  /**
   * Answer a pending item, as in `{ id, kind: "approve" }`.
   * @param {Json} answer
   */
  answer(answer) {
    this.#give({ route: "answers", body: { answers: [answer] } }, this.#currentTurn);
  }

  /** Stop the run, or drop the turn that waits for answers. Waiting messages are returned. */
  stop() {
    if (this.#stop) return;
    this.#stop = { turn: this.#live?.turn.number ?? this.#currentTurn.number, isSent: false };
    for (const command of this.#queue.splice(1).reverse()) this.#giveBack(command);
    // A POST that is on its way may still begin a run, so the cancellation follows it.
    if (this.trouble) this.#queue[0]?.posting?.abort();
    this.#enqueue({ route: "cancel", body: {} });
  }

  /**
   * Take back one of the `waiting` messages.
   * @param {string} requestId
   */
  withdraw(requestId) {
    this.#enqueue({ route: "withdraw", body: { request_id: requestId } });
  }

  /**
   * Rate an answer. It rejects if that fails.
   * @param {string} id
   * @param {Rating} rating
   * @param {string} [comment]
   */
  async rate(id, rating, comment) {
    const body = { message_id: id, rating, comment };
    await this.#client.http.json(this.#url("rate"), { body });
    this.#stored = this.#stored.map((turn) => {
      const rated = (/** @type {Turn["parts"][0]} */ part) =>
        part.kind === "text" && part.id === id ? { ...part, rating } : part;
      return turn.ids.includes(id) ? { ...turn, parts: turn.parts.map(rated) } : turn;
    });
    this.#changed();
  }

  /** Fetch the page of turns before the first. It rejects if that fails. */
  async loadEarlier() {
    const [first] = this.#stored;
    const query = { limit: TURNS_AT_ONCE, before: first.number };
    const history = await this.#client.http.json(this.#url("history", query));
    if (this.#stored[0]?.number !== first.number) return;
    this.#stored = [...turnsOf(history, []), ...this.#stored];
    this.hasEarlier = Boolean(history.next);
    this.#changed();
  }

  /** Stop talking to the server, which soon cancels a run that nobody is watching. */
  close() {
    this.#life.abort();
    this.#reader.abort();
    this.#queue[0]?.posting?.abort();
  }

  // The sender

  /**
   * Queue a command of the visitor's. `turn` is drawn at once, as the run that it will begin.
   * @param {Command} command
   * @param {Turn} [turn]
   */
  #give(command, turn) {
    this.refusal = null;
    this.#recoveriesLeft = MAX_AUTOMATIC_RECOVERIES;
    this.#enqueue(command, turn);
  }

  /** @param {Command} command @param {Turn} [turn] */
  #enqueue(command, turn) {
    if (turn) {
      this.#reader.abort();
      this.#isFollowing = false;
      this.#stop = null;
      this.#beginLive(turn);
      command.isDrawn = true;
    }
    this.#queue.push(command);
    this.#remember();
    this.#changed();
    if (!this.#isSending) this.#sendAll();
  }

  async #sendAll() {
    this.#isSending = true;
    for (let command; (command = this.#queue[0]);) {
      const reply = await this.#post(command).catch((/** @type {Error} */ error) => error);
      if (this.#life.signal.aborted) return;
      this.#queue.shift();
      if (reply instanceof Error) this.#notPosted(command, reply);
      else this.#posted(command, reply);
      this.#remember();
      this.#changed();
    }
    this.#isSending = false;
  }

  /**
   * Post until the server replies. A repeat is harmless: a new turn has a request_id, and the other
   * commands take effect only once.
   * @param {Command} command
   * @returns {Promise<{ stream?: Reply, status?: Status }>}
   */
  #post(command) {
    const { http } = this.#client;
    const { signal } = (command.posting = new AbortController());
    command.knownIds = new Set(this.#stored.flatMap((turn) => turn.ids));
    const isCancel = command.route === "cancel";
    this.#expectNoReply(command);
    const attempt = async () => {
      // A cancellation that comes late must not stop a later turn.
      if (isCancel && command.isLate) {
        const status = await this.#readStatus(signal);
        if ((status.turn ?? 0) > (this.#stop?.turn ?? 0)) return { status };
      }
      const reply = await http.request(this.#url(command.route), { body: command.body, signal });
      return reply.isStream ? { stream: reply } : { status: await reply.json() };
    };
    const onTrouble = (/** @type {Error | null} */ error) => {
      command.isLate = true;
      this.#setTrouble(error);
      if (error && this.#isStopping && !isCancel) command.posting?.abort();
    };
    return http.persist(attempt, { signal, onTrouble });
  }

  /**
   * Note the messages that a command gives to the server or takes from it, in case no reply comes.
   * @param {Command} command
   */
  #expectNoReply(command) {
    const { route, body, message, isDrawn } = command;
    const turns = isDrawn ? this.#stored : this.turns;
    const turn = turns.at(-1)?.number ?? 0;
    /** @type {(id: string, text: string) => Doubt} */
    const doubt = (id, text) => ({ id, text, turn, copies: copiesOf(text, turns, turn) });
    if (message) command.doubt = doubt(body.request_id, message.text);
    for (const { request_id: id, text } of this.status.inbox) {
      const isTaken = route === "cancel" || (route === "withdraw" && id === body.request_id);
      if (isTaken && !this.#doubts.some((each) => each.id === id && !each.isAccepted))
        this.#doubts.push(doubt(id, text));
    }
    this.#remember();
  }

  /** @param {Command} command @param {{ stream?: Reply, status?: Status }} reply */
  #posted(command, { stream, status }) {
    if (command.route === "cancel" && this.#stop) this.#stop.isSent = true;
    for (const { request_id: id, text } of status?.withdrawn?.toReversed() ?? []) {
      const isReturned = this.#doubts.some((each) => each.id === id && each.isReturned);
      if (!isReturned) this.#emit("returned", { text, files: this.#waitingFiles.get(id) ?? [] });
      this.#doubts = this.#doubts.filter((each) => each.id !== id);
    }
    if (stream) {
      if (!this.#isStopping) this.#stop = null;
      if (command.message) this.#sent.push(command);
      return this.#restart(command, stream);
    }
    command.isKept = true;
    if (command.message) this.#waitingFiles.set(command.body.request_id, command.message.files);
    if (this.#isFollowing && status) {
      this.status = status;
    } else {
      if (command.message) this.#sent.push(command);
      this.#restart();
    }
  }

  /** @param {Command} command @param {Error} error */
  #notPosted(command, error) {
    if (error instanceof Refusal) {
      // Someone else acted first. The next read shows what they did, so it needs no notice.
      const isStale = ["busy", "wrong_state", "not_found"].includes(error.code ?? "");
      if (!isStale || command.message) this.refusal = error;
      if (command.route === "cancel") this.#stop = null;
      this.trouble = null;
    } else if (command.doubt) {
      this.#doubts.push({ ...command.doubt, isReturned: true });
      this.#waitingFiles.set(command.doubt.id, command.message?.files ?? []);
    }
    this.#giveBack(command);
    if (command.isDrawn) this.#live = null;
    if (!this.#isFollowing) this.#restart();
  }

  /** @param {Command} command */
  #giveBack(command) {
    if (!command.message) return;
    command.isKept = false;
    this.#emit("returned", command.message);
  }

  get #isStopping() {
    return this.#queue.some(({ route }) => route === "cancel");
  }

  // What outlasts a reload

  /** @returns {{ stop?: { turn: number, isSent: boolean }, unsent: Json[], doubts: Doubt[] } | undefined} */
  get #remembered() {
    return this.#client.memory.get(`conversation:${this.id}`);
  }

  /** Save what a reload needs to go on. Files are left out, since they are too large. */
  #remember() {
    const unsent = this.#queue
      .filter(({ message }) => message)
      .map(({ body }) => ({ ...body, attachments: body.attachments && [] }));
    const accepted = this.#sent.flatMap(({ doubt }) =>
      doubt ? { ...doubt, isAccepted: true } : [],
    );
    const posting = this.#queue[0]?.doubt ?? [];
    const [stop, doubts] = [this.#stop, this.#doubts.concat(accepted, posting)];
    const kept = stop || unsent.length || doubts.length ? { stop, unsent, doubts } : null;
    this.#client.memory.set(`conversation:${this.id}`, kept);
  }

  /**
   * Go on with the commands that a reload cut off.
   * @param {Json[]} unsent
   */
  #resume(unsent) {
    for (const body of unsent) {
      const command = { route: "turns", body, message: { text: body.input, files: [] } };
      const doubt = this.#doubts.find(({ id }) => id === body.request_id);
      if (this.#hasTaken(body.request_id)) {
        if (doubt) doubt.isAccepted = true;
      } else if (this.#stop || body.attachments || "keep_turns" in body) {
        if (doubt) doubt.isReturned = true;
        this.#giveBack(command);
      } else {
        this.#doubts = this.#doubts.filter((each) => each !== doubt);
        this.#enqueue(command);
      }
    }
    if (this.#stop?.isSent === false && !this.#isStopping) {
      this.#enqueue({ route: "cancel", body: {}, isLate: true });
    }
    this.#remember(); // Another reload must not give the same messages back again.
  }

  /** @param {string} requestId */
  #hasTaken(requestId) {
    return [this.status, ...this.status.inbox].some((each) => each.request_id === requestId);
  }

  // The reader

  /** @param {Command} [command] @param {Reply} [stream] The run that the command began. */
  async #restart(command, stream) {
    this.#reader.abort();
    this.#isFollowing = false;
    const { signal } = (this.#reader = new AbortController());
    try {
      for (; ; stream = undefined) {
        try {
          if (stream) await this.#follow(signal, command, stream);
          await this.#catchUp(signal);
        } catch (error) {
          this.#notRead(error);
        }
        if (this.isNew) return;
        await this.#waitForChange(signal);
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }

  /**
   * Read what is new, and follow any runs, until the conversation is at rest.
   * @param {AbortSignal} signal
   */
  async #catchUp(signal) {
    const wasLoaded = this.#isLoaded;
    const unsent = this.#remembered?.unsent ?? [];
    await this.#load(signal);
    if (!wasLoaded) this.#resume(unsent);
    for (let rounds = 0; ["running", "queued"].includes(this.status.state); rounds++) {
      this.#sent = this.#sent.filter(({ isKept }) => !isKept);
      await this.#follow(signal);
      if (rounds) await this.#client.http.pause(250, signal); // Never spin, whatever the server says.
      await this.#load(signal);
    }
    this.#settle();
    if (this.#wasCutOff() && this.#recoveriesLeft-- > 0) {
      this.#enqueue({ route: "recover", body: {} }, this.#currentTurn);
      signal.throwIfAborted();
    }
    // A whole run may have come between two polls, and only its last frame says why it failed.
    const { run_id: runId, state } = this.status;
    if (
      runId &&
      runId !== this.#outcome?.run_id &&
      !this.#latest &&
      (wasLoaded || state === "failed")
    ) {
      for await (const event of this.#events(signal)) {
        if (wasLoaded) this.#emit("event", event);
        this.#outcome = event;
      }
      this.#changed();
    } else if (runId && !this.#outcome) {
      this.#outcome = { run_id: runId };
    }
  }

  /** @param {AbortSignal} signal @param {Command} [command] @param {Reply} [stream] */
  async #follow(signal, command, stream) {
    const isReplay = !command?.isDrawn;
    if (isReplay && stream) await this.#load(signal);
    if (isReplay) this.#beginLive(this.#currentTurn, true);
    this.#latest = command;
    this.#isFollowing = true;
    this.#changed();
    const ended = new AbortController();
    this.#watchInbox(AbortSignal.any([signal, ended.signal]));
    try {
      for await (const event of this.#events(signal, stream)) {
        // The history that was read before the run began may lack its message.
        if (isReplay && event.type === "agent.run_started" && !this.#hasRead(event)) {
          await this.#load(signal);
          this.#beginLive(this.#currentTurn, true);
        }
        if (event.type === "agent.steered") await this.#readSteer(event.message_id, signal);
        this.#take(event, command);
      }
    } catch (error) {
      if (!(error instanceof Refusal && error.code === "not_found")) throw error;
    } finally {
      ended.abort();
      if (!signal.aborted) this.#isFollowing = false;
    }
  }

  /** @param {Json} event @param {Command} [command] */
  #take(event, command) {
    if (command && SUCCESSES.includes(event.type)) command.isKept = true;
    if (
      command?.message &&
      event.error_type === "GuardrailError" &&
      event.type === "agent.failed"
    ) {
      command.isKept = false;
    }
    this.#live?.apply(event);
    this.#outcome = event;
    this.isQueued = event.type === "agent.run_queued";
    this.heardAt = Date.now();
    this.#emit("event", event);
    this.#changed();
  }

  /** @param {Json} event */
  #hasRead(event) {
    return this.status.state === "running" && this.status.run_id === event.run_id;
  }

  /** @param {Turn} turn */
  #beginLive(turn, isReplay = false) {
    this.#live = new LiveTurn(turn, isReplay);
    this.isQueued = isReplay && this.status.state === "queued";
    this.heardAt = Date.now();
  }

  /**
   * Keep the status fresh during a run, whose stream says nothing of the inbox.
   * @param {AbortSignal} signal
   */
  async #watchInbox(signal) {
    while (!signal.aborted) {
      try {
        await this.#client.http.pause(POLL_MS, signal);
        const known = this.status;
        const status = await this.#poll(signal);
        // A command's reply that came meanwhile is newer.
        if (status && this.status === known) this.status = status;
        this.#changed();
      } catch {
        // The stream reports any trouble.
      }
    }
  }

  /**
   * Move a message that the agent has read from the inbox to the turn.
   * @param {string} id
   * @param {AbortSignal} signal
   */
  async #readSteer(id, signal) {
    const [status, { messages }] = await this.#read(id, signal);
    const steer = messages.find((/** @type {Json} */ message) => message.id === id);
    if (steer) this.#live?.addSteer(steer);
    this.status = status;
  }

  /**
   * Read the status, and the history from the latest turn on.
   * @param {AbortSignal} signal
   */
  async #load(signal) {
    const since = this.#stored.at(-1)?.ids[0];
    const [status, history] = await this.#read(since, signal);
    const fetched = turnsOf(history, status.pending).map((turn) => {
      const known = this.#stored.findLast(({ number }) => number === turn.number);
      return known && JSON.stringify(known) === JSON.stringify(turn) ? known : turn;
    });
    const isWhole = !since || history.reset || !fetched.length;
    const earlier = isWhole ? [] : this.#stored.filter(({ number }) => number < fetched[0].number);
    if (isWhole) this.hasEarlier = Boolean(history.next);
    if (this.#isDenied) this.refusal = null;
    this.#stored = [...earlier, ...fetched];
    this.status = status;
    if ((status.turn ?? 0) > (this.#stop?.turn ?? 0)) this.#stop = null;
    this.#isLoaded = true;
    this.#isDenied = false;
  }

  /** No run is going: give back what the server did not keep, and draw only what it has stored. */
  #settle() {
    const asked = this.#stored.flatMap(({ parts }) => parts.filter((part) => part.kind === "user"));
    for (const command of this.#sent.splice(0).reverse()) {
      command.isKept ??= asked.some(({ id }) => !command.knownIds?.has(id));
      if (!command.isKept) this.#giveBack(command);
    }
    // If the server's record does not say who stopped the turn, it could be recovered by itself.
    const mayRecover = this.status.state === "interrupted" || this.#wasAbandoned;
    if (this.#stop?.isSent && !mayRecover) this.#stop = null;
    if (!this.#queue.length) this.#resolveDoubts();
    if (!this.status.inbox.length && !this.#doubts.length) this.#waitingFiles.clear();
    this.#live = null;
    this.isQueued = false;
    this.#remember();
    this.#changed();
  }

  /** Leave each doubted message either with the server or with the visitor, and not with both. */
  #resolveDoubts() {
    const { state, request_id: latest, inbox } = this.status;
    for (const doubt of this.#doubts.splice(0).reverse()) {
      const { id, text, turn, copies, isReturned, isAccepted } = doubt;
      const isKept =
        (isAccepted && !(state === "blocked" && latest === id)) ||
        inbox.some((each) => each.request_id === id) ||
        copiesOf(text, this.#stored, turn) > copies;
      const message = { text, files: this.#waitingFiles.get(id) ?? [] };
      if (isKept && isReturned) this.#emit("kept", message);
      if (!isKept && !isReturned) this.#emit("returned", message);
    }
  }

  /** @param {unknown} error */
  #notRead(error) {
    if (!(error instanceof Refusal)) throw error;
    this.refusal = error;
    this.trouble = this.#live = null;
    if (error.isDenial) {
      this.#isDenied = true;
      this.#stored = [];
      this.hasEarlier = false;
    }
    // With no version, the next poll that succeeds counts as a change.
    this.status = error.isDenial || this.isNew ? NO_THREAD : { ...this.status, version: undefined };
    this.#changed();
  }

  /** @param {AbortSignal} signal */
  async #waitForChange(signal) {
    let refusal = this.status.version ? null : this.refusal;
    for (;;) {
      const isSlow = refusal || this.#isDenied;
      await this.#client.http.pause(
        Math.max(isSlow ? SLOW_POLL_MS : POLL_MS, refusal?.waitMs ?? 0),
        signal,
      );
      try {
        if (await this.#poll(signal)) break;
        refusal = null;
      } catch (error) {
        signal.throwIfAborted();
        refusal = error instanceof Refusal ? error : null;
        if (refusal?.isDenial) this.#notRead(refusal);
      }
    }
    if (!this.#isDenied) this.refusal = null;
    this.#latest = undefined;
  }

  /**
   * The status if it has changed. The server reads one row, and holds no thread.
   * @param {AbortSignal} signal
   */
  async #poll(signal) {
    if (this.#client.isPaused) return null;
    const status = await this.#readStatus(signal, this.status.version);
    return status === this.status && !this.#isDenied ? null : status;
  }

  /** Whether the run was cancelled because the network or the server went away. */
  get #wasAbandoned() {
    return ["abandoned", "shutdown"].includes(this.status.cancel_reason ?? "");
  }

  #wasCutOff() {
    const isRecent = Date.now() / 1000 - (this.status.updated_at ?? 0) < AUTOMATIC_RECOVERY_SECONDS;
    return this.#wasAbandoned && isRecent && !this.#stop && !this.#queue.length;
  }

  /** The latest turn. One that the application began has no message until it is answered. */
  get #currentTurn() {
    const last = this.#stored.at(-1);
    const number = this.status.turn ?? last?.number ?? 1;
    return this.#stored.findLast((turn) => turn.number === number) ?? newTurn(number);
  }

  get #lastSeen() {
    return this.#stored.at(-1)?.ids.at(-1);
  }

  // Requests

  /** @param {string} route @param {Json} [query] */
  #url(route, query) {
    return this.#client.url(this.id, route, query);
  }

  /**
   * The status, and then the history from a message's turn on.
   * @param {string | undefined} since
   * @param {AbortSignal} signal
   * @returns {Promise<[Status, Json]>}
   */
  async #read(since, signal) {
    const { http } = this.#client;
    const url = this.#url("history", { limit: TURNS_AT_ONCE, since });
    const status = await http.persist(() => this.#readStatus(signal), this.#retrying(signal));
    return [status, await http.persist(() => http.json(url, { signal }), this.#retrying(signal))];
  }

  /** @param {AbortSignal} signal @param {Reply} [stream] */
  #events(signal, stream) {
    return this.#client.http.events(this.#url("events"), this.#retrying(signal), stream);
  }

  /** @param {AbortSignal} signal @param {string} [version] @returns {Promise<Status>} */
  async #readStatus(signal, version) {
    try {
      const status = await this.#client.http.json(this.#url("status", { version }), { signal });
      return status ?? this.status;
    } catch (error) {
      if (error instanceof Refusal && error.code === "not_found") return NO_THREAD;
      throw error;
    }
  }

  /** @param {AbortSignal} signal */
  #retrying(signal) {
    return { signal, onTrouble: (/** @type {Error | null} */ error) => this.#setTrouble(error) };
  }

  /** @param {Error | null} error */
  #setTrouble(error) {
    if (error === this.trouble) return;
    this.trouble = error;
    this.#changed();
  }

  /** @param {string} type @param {unknown} detail */
  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

/**
 * How many of the visitor's messages have this text, from the turn numbered `first` on.
 * @type {(text: string, turns: Turn[], first: number) => number}
 */
function copiesOf(text, turns, first) {
  const parts = turns.filter(({ number }) => number >= first).flatMap((turn) => turn.parts);
  return parts.filter((part) => part.kind === "user" && part.text === text).length;
}

/** @type {(message: Message, fields: Json) => Command} */
function messageCommand(message, fields) {
  const attachments = message.files.map(({ digest, name, media_type, data }) =>
    digest ? { digest, name } : { name, media_type, data },
  );
  const body = { input: message.text, request_id: newId(), ...fields };
  return { route: "turns", message, body: attachments.length ? { ...body, attachments } : body };
}
