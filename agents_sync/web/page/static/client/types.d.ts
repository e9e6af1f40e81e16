// The data of the client module. docs/reference/web.md describes what the routes send.

/** What `ui/settings.json` says of the application and its routes. */
export interface Settings {
  version: string;
  language: string;
  title: string;
  words: Record<string, string>;
  suggestions: string[];
  links: [text: string, url: string][];
  theme: Record<string, string>;
  script: string | null;
  signInUrl: string | null;
  manageThreads: boolean;
  feedback: boolean;
  allowEdits: boolean;
  isTyped: boolean;
  ifBusy: "steer" | "queue";
  heartbeat: number;
  maxBody: number;
  maxFiles: number;
  maxUpload: number | null;
}

/** Whoever `authorize` takes the browser for. `latest` is their most recent conversation. */
export interface Visitor {
  id: string;
  latest: string | null;
}

/** Keeps JSON values across a reload. Setting null removes one. */
export interface Memory {
  get(name: string): any;
  set(name: string, value: unknown): void;
}

/** A file has a `data` URL until it is sent, and a `digest` once the conversation has it. */
export interface Attachment {
  name?: string;
  media_type?: string;
  size: number;
  data?: string;
  digest?: string;
}

export interface Message {
  text: string;
  files: Attachment[];
}

/** A message that the agent has not read yet. */
export interface WaitingMessage {
  request_id: string;
  text: string;
  delivery: "sending" | "queued" | "steered" | "stored";
}

export interface PendingItem {
  id: string;
  kind: "approval" | "question";
  call_id: string;
  tool_name: string;
  arguments: Record<string, unknown>;
  question?: unknown;
  may_answer?: boolean;
  may_have_run?: boolean;
}

export interface Status {
  state: string;
  pending: PendingItem[];
  inbox: WaitingMessage[];
  turn?: number;
  version?: string;
  title?: string;
  run_id?: string;
  request_id?: string;
  updated_at?: number;
  cancel_reason?: string;
  taken_over_by?: string | null;
  delivery?: string;
  withdrawn?: WaitingMessage[];
}

export interface ListedThread {
  thread_id: string;
  title: string | null;
  state: string;
  updated_at: number;
}

/** One frame of a stream, or one message of the history. */
export type Json = Record<string, any>;

export interface UserPart extends Message {
  kind: "user";
  id?: string;
  time?: number;
}

/** `number` is the one that the text cites it by. */
export interface Source {
  title: string;
  url: string | null;
  number: number | null;
}

export interface TextPart {
  kind: "text";
  text: string;
  id?: string;
  time?: number;
  /** The person who wrote it, if the agent did not. */
  by?: string;
  rating?: Rating;
  sources?: Source[];
  /** Whether more of it is coming. */
  writing?: boolean;
  /** A typed answer's fields so far. */
  draft?: unknown;
}

export interface ThinkingPart {
  kind: "thinking";
  text: string;
}

export interface ToolPart {
  kind: "tool";
  id: string;
  name: string;
  state: "running" | "waiting" | "done" | "failed" | "declined" | "unfinished";
  arguments?: Record<string, unknown>;
  /** Whether `result` is as it will stay. It is undefined unless `Reveal` names the tool. */
  hasResult?: boolean;
  result?: unknown;
  files?: Attachment[];
}

/** One of the application's own events. */
export interface EventPart {
  kind: "event";
  type: string;
  payload: unknown;
}

/** How the agent's own work ended, in a turn that a person then added to. */
export interface EndingPart {
  kind: "ending";
  ending: Ending;
}

export type Part = UserPart | TextPart | ThinkingPart | ToolPart | EventPart | EndingPart;
export type Rating = 1 | -1 | null;

export interface Ending {
  kind: "stopped" | "failed" | "cut_off" | "interrupted";
  error_type?: string;
  error_kind?: string;
  /** The application's own words for the visitor. */
  message?: string;
  canRetry?: boolean;
}

/** A turn that has not changed stays the same object. */
export interface Turn {
  number: number;
  parts: Part[];
  /** The ids of its stored messages. */
  ids: string[];
  ending?: Ending;
  /** Whether it holds another person's decision or message, which no edit may remove. */
  isLocked?: boolean;
  /** Whether it holds an action that the visitor approved. */
  isConfirmed?: boolean;
}
