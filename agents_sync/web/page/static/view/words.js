// What the page says of waiting and of each failure.

import { Refusal } from "../chat/http.js";

const SLOW_SECONDS = 10;
const VERY_SLOW_SECONDS = 45;

// By the `error_kind` of a provider's failure, or else by the `error_type`.
const FAILURES = {
  rate_limit: "The model is busy. Wait a moment, then try again.",
  timeout: "The model took too long to answer.",
  quota: "The assistant has used up its allowance with the model's provider.",
  auth: "The assistant is not set up correctly: the model's provider refused its key.",
  context_overflow: "That is too much for the model to read. Send less, or start a new chat.",
  content_filter: "The model's provider would not answer that. Try other words.",
  ProviderError: "The model could not answer.",
  OutputError: "The model's answer could not be used.",
  GuardrailError: "That was blocked by this assistant's rules. Try other words.",
  BudgetExceededError: "The assistant reached its limit for one answer. Try a smaller request.",
  LimitExceededError: "A usage limit has been reached. Try again later.",
  DeadlineExceededError: "The answer took too long, and was stopped.",
  StoreError: "The answer could not be saved.",
  Interrupted: "The server stopped in the middle of this answer.",
};

// By the `error` of a refusal, or else by its status.
const REFUSALS = {
  busy: "Your message was not sent, since another answer had begun.",
  wrong_state: "Your message was not sent, since the chat had moved on.",
  bad_answer: "That answer was not accepted. The request may have been answered already.",
  cross_site: "This page has expired. Reload it, and try again.",
  401: "You are not signed in.",
  403: "You are not signed in, or may not do that here.",
  413: "That is too large to send. Shorten the message, or attach less.",
};

export const TOOL_STATES = {
  running: "Running",
  waiting: "Waiting",
  done: "Done",
  failed: "Failed",
  declined: "Declined",
  unfinished: "Not finished",
};

/** "find_order" or "findOrder" as "Find order". */
export function label(name) {
  const words = name.replace(/([a-z])([A-Z])(?=[a-z])/g, (_, a, b) => `${a} ${b.toLowerCase()}`);
  return (
    words
      .replaceAll("_", " ")
      .trim()
      .replace(/^./, (first) => first.toUpperCase()) || name
  );
}

export function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  if (bytes < 1024 ** 2) return `${Math.round(bytes / 1024)} KB`;
  return `${Number((bytes / 1024 ** 2).toFixed(1))} MB`;
}

export function duration(seconds) {
  return seconds < 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

export const failure = ({ error_kind: kind, error_type: type, message }) =>
  message ?? FAILURES[kind] ?? FAILURES[type] ?? "Something went wrong on the server.";

/** Why a request did not succeed. */
export function problem(error) {
  if (!(error instanceof Refusal)) return "The server cannot be reached.";
  if (error.code === "bad_request" || error.isWorded) return error.message;
  return REFUSALS[error.code] ?? REFUSALS[error.status] ?? "Something went wrong on the server.";
}

/** What is going on, after `seconds` with no news. `isSlow` asks for the time to be shown. */
export function progress(conversation, seconds) {
  const { phase, trouble, stopping, queued, attempt } = conversation;
  if (trouble?.status === 429) return { text: "The assistant is busy. Waiting for a free place…" };
  if (trouble && !navigator.onLine)
    return { text: "You are offline. This will go on when you are back." };
  if (trouble) return { text: "The server cannot be reached. Trying again…" };
  if (phase === "loading") return { text: "Loading…" };
  if (stopping) return { text: "Stopping…" };
  if (phase !== "working") return { text: "" };

  const isSlow = seconds >= SLOW_SECONDS;
  const parts = conversation.turns.at(-1).parts;
  const tool = parts.findLast((part) => part.state === "running");
  if (queued) return { text: "Waiting in the queue…", isSlow };
  if (seconds >= VERY_SLOW_SECONDS) {
    return {
      text: "This is taking longer than usual. You can wait, or stop and try again.",
      isSlow,
    };
  }
  if (tool) return { text: "Working…", isSlow };
  if (parts.at(-1)?.writing && !isSlow) return { text: "Writing…" };
  if (attempt > 1)
    return { text: `The model did not answer. Trying again (try ${attempt})…`, isSlow };
  return { text: isSlow ? "Still waiting for the model…" : "Thinking…", isSlow };
}
