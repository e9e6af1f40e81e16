// The lines under the last turn: what is going on, or how the turn ended and what to do next.

import { settings } from "../settings.js";
import { announce, button, byId, element, icon, whenChanged } from "./dom.js";
import * as words from "./words.js";

// Trying again would only be refused again.
const FINAL_FAILURES = ["GuardrailError", "content_filter", "context_overflow"];

export class Notices {
  #recover;

  constructor({ recover }) {
    this.#recover = recover;
  }

  update(conversation) {
    const seconds = Math.floor((Date.now() - conversation.heardAt) / 1000);
    const { text, isSlow } = words.progress(conversation, seconds);
    this.#drawProgress(text, Boolean(isSlow || conversation.trouble));
    this.#drawTime(isSlow ? words.duration(seconds) : "");
    this.#drawNotices([refusalOf(conversation), endOf(conversation)].filter(Boolean));
  }

  #drawProgress = whenChanged((text, isNews) => {
    byId("progress").hidden = !text;
    byId("progress-text").textContent = text;
    if (isNews) announce(text);
  });

  #drawTime = whenChanged((text) => (byId("progress-time").textContent = text));

  #drawNotices = whenChanged((notices) => {
    byId("notices").replaceChildren(...notices.map((notice) => this.#drawNotice(notice)));
    for (const { text } of notices) announce(text);
  });

  #drawNotice({ text, isError, recovery, needsSignIn }) {
    return element(
      isError ? "div.notice.error" : "div.notice",
      {},
      isError && icon("alert"),
      element("p", {}, text),
      recovery && button("", recovery, this.#recover),
      needsSignIn &&
        settings.signInUrl &&
        element("a.button", { href: settings.signInUrl }, "Sign in"),
    );
  }
}

function refusalOf({ refusal }) {
  if (!refusal) return null;
  return { text: words.problem(refusal), isError: true, needsSignIn: refusal.needsSignIn };
}

function endOf({ phase, status, lastEvent: outcome, turns, wasReturned }) {
  if (phase !== "idle") return null;
  // With no stored message, there is no turn to go on with.
  const offer = (recovery) => (turns.length && !wasReturned ? recovery : null);
  if (status.state === "interrupted") {
    return {
      text: words.failure({ error_type: "Interrupted" }),
      isError: true,
      recovery: offer("Try again"),
    };
  }
  if (status.state === "cancelled") {
    const text = status.cancel_reason === "requested" ? "Stopped." : "This answer was cut short.";
    return { text, recovery: offer("Try again") };
  }
  const hasFailed = ["failed", "blocked"].includes(status.state) || wasReturned;
  if (outcome?.type === "agent.failed" && hasFailed) {
    const isFinal = [outcome.error_type, outcome.error_kind].some((each) =>
      FINAL_FAILURES.includes(each),
    );
    return {
      text: words.failure(outcome),
      isError: true,
      recovery: isFinal ? null : offer("Try again"),
    };
  }
  if (outcome?.finish_reason === "length" && outcome.run_id === status.run_id) {
    return { text: "The answer reached the model's limit of length. Ask it to go on." };
  }
  return null;
}
