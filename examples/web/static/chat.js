// The page: stored history first, then the live run. All that it shows is set as text.

import { Refusal, Thread, newId } from "./thread.js";

const $ = (selector) => document.querySelector(selector);
const [past, live, notices, input] = ["#history", "#live", "#notices", "textarea"].map($);

if (!location.hash) history.replaceState(null, "", `#${newId()}`);
addEventListener("hashchange", () => location.reload());
const thread = new Thread(`chat/${encodeURIComponent(location.hash.slice(1))}`);

const FAILURES = {
  Interrupted: "The server stopped in the middle of this answer.",
  ProviderError: "The model could not answer. The server's log says why.",
  DeadlineExceededError: "The answer took too long.",
};
const CALL_STATES = { succeeded: "done", errored: "failed", needs_approval: "waiting", asked: "waiting" };

let calls = new Map(); // the latest turn's tool calls, by id
let replies = new Map(); // the live run's texts, by task
let missedText = false;

// Drawing

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function card(className, text, buttons = {}, detail = "") {
  const box = add(notices, "div", `card ${className}`);
  add(add(box, "div", "", text), "pre", "", detail);
  Object.entries(buttons).forEach(([label, action], index) => {
    add(box, "button", index ? "plain" : "", label).onclick = action;
  });
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const asLines = (object = {}) =>
  Object.entries(object).map(([key, value]) => `${key}: ${asText(value)}`).join("\n");

function drawCall(parent, data, state) {
  if (!calls.has(data.call_id)) {
    const box = add(parent, "div", "tool");
    add(box, "b", "", data.tool_name);
    calls.set(data.call_id, { state: add(box, "small"), arguments: add(box, "pre"), result: add(box, "pre") });
  }
  const call = calls.get(data.call_id);
  if (state) call.state.className = call.state.textContent = state;
  if (data.arguments) call.arguments.textContent = asLines(data.arguments);
  if ("result" in data) call.result.textContent = `→ ${asText(data.result)}`;
}

function drawHistory(messages) {
  [past, live].forEach((part) => part.replaceChildren());
  [calls, replies] = [new Map(), new Map()];
  for (const message of messages) {
    if (message.role === "tool") {
      drawCall(past, message, message.is_error ? "failed" : "done");
      continue;
    }
    if (message.role === "user") calls = new Map();
    add(past, "div", message.role, message.text);
    for (const call of message.tool_calls ?? []) drawCall(past, call, "waiting");
  }
}

function drawPending(item) {
  const answer = (fields) => run("answers", { answers: [{ id: item.id, ...fields }] });
  if (item.kind === "question") {
    card("pending", asText(item.question), {
      Reply: () => {
        const value = prompt(asText(item.question));
        if (value !== null) answer({ kind: "reply", value });
      },
      Cancel: () => stop().then(load),
    });
  } else {
    const buttons = { Approve: () => answer({ kind: "approve" }), Reject: () => answer({ kind: "reject" }) };
    card("pending", `Allow ${item.tool_name}?`, buttons, asLines(item.arguments));
  }
}

function drawEnd(state, errorType) {
  const recover = () => run("recover", {});
  if (state === "cancelled") card("note", "Stopped.", { Continue: recover });
  else if (errorType === "GuardrailError") card("error", "That was blocked. Try something else.");
  else card("error", FAILURES[errorType] ?? "Something went wrong on the server.", { Retry: recover });
}

function drawEvent(event) {
  switch (event.type) {
    case "agent.live_gap": // text with a hole in it would mislead, so wait for the whole
      missedText = true;
      return setState("working", "Working…");
    case "agent.model_call_started":
      missedText = false;
      replies.get(event.task_id)?.remove(); // an earlier attempt's
      return replies.set(event.task_id, add(live, "div", "assistant"));
    case "agent.token":
      return missedText || replies.get(event.task_id)?.append(event.text);
    case "agent.tool_call_started":
      // After a reload, the history may already have this reply.
      if (past.contains(calls.get(event.call_id)?.state ?? null)) return replies.get(event.task_id)?.remove();
      return drawCall(live, event, "running");
    case "agent.tool_call_ready":
      return drawCall(live, event, "running");
    case "agent.tool_call_finished":
      return drawCall(live, event);
    case "agent.tool_executed":
      return drawCall(live, event, CALL_STATES[event.outcome] ?? event.outcome);
  }
}

function setState(state, text = "") {
  document.body.dataset.state = state;
  $("#state").textContent = text;
  $("#stop").hidden = state !== "working";
  $("#send").hidden = state === "working";
  $("#send").disabled = state !== "idle";
}

// Talking to the server

function report(error) {
  card("error", error instanceof TypeError ? "The server cannot be reached. Reload to go on." : error.message);
}

const refresh = async () => drawHistory((await thread.json("history")).messages);
const stop = () => thread.json("cancel", {}).catch(report);

async function load() {
  setState("loading");
  notices.replaceChildren();
  try {
    const status = await thread.json("status").catch((error) => {
      if (error.code !== "not_found") throw error;
      return { state: "new" };
    });
    await refresh();
    if (["new", "completed"].includes(status.state)) setState("idle");
    else await run("events");
  } catch (error) {
    setState("idle");
    report(error);
  }
}

async function run(route, body) {
  setState("loading");
  notices.replaceChildren();
  let last;
  let accepted = false;
  const onConnection = (up) => {
    accepted ||= up;
    setState(accepted ? "working" : "loading", up ? "Answering…" : "Reconnecting…");
  };
  try {
    if (body) await refresh(); // which drops the text of a run that was cut short
    if (body?.input) add(live, "div", "user", body.input);
    for await (last of thread.stream(route, body, onConnection)) drawEvent(last);
    const outcome = last?.type.replace("agent.", "");
    if (outcome !== "cancelled") await refresh();
    if (outcome === "suspended") last.pending.forEach(drawPending);
    if (outcome === "failed" || outcome === "cancelled") drawEnd(outcome, last.error_type);
    setState(outcome === "suspended" ? "waiting" : "idle");
  } catch (error) {
    if (body?.input && !accepted) {
      live.replaceChildren();
      input.value ||= body.input;
    }
    if (body && error instanceof Refusal) await load(); // another tab may have been first
    else setState("idle");
    if (error.status !== 409) report(error);
  }
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  const text = input.value.trim();
  if (!text || $("#send").disabled) return;
  input.value = "";
  $("main").scrollTop = 0;
  run("turns", { input: text, request_id: newId() });
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("#stop").onclick = stop;

load();
