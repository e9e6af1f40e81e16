// The chat page. It opens the conversation that the URL names after "#", and connects it to the
// views. chat/ talks to the server, and view/ draws.

import { Conversation } from "./chat/conversation.js";
import { draftOf } from "./chat/drafts.js";
import { settings } from "./settings.js";
import { Composer } from "./view/composer.js";
import { announce, button, byId, element, whenChanged } from "./view/dom.js";
import { Notices } from "./view/notices.js";
import { Pending } from "./view/pending.js";
import { Scroller } from "./view/scroller.js";
import { Sidebar } from "./view/sidebar.js";
import { Transcript } from "./view/transcript.js";

// Runs that go on while another conversation is open. A browser has six connections to a host.
const MAX_BACKGROUND_RUNS = 2;

let conversation;
let address; // its id as the URL has it: null in a new chat
let background = [];
let drawnPhase;
let nextFrame = 0;

const scroller = new Scroller();
const transcript = new Transcript(scroller, send);
const composer = new Composer({ send, stop: () => conversation.stop() });
const notices = new Notices({ recover: () => command(() => conversation.recover()) });
const pending = new Pending({
  answer: (answer) => command(() => conversation.answer(answer)),
  withdraw: () => command(() => conversation.stop()),
});
const sidebar = settings.manageThreads ? new Sidebar({ onRenamed, onDeleted }) : null;

// Commands

function open() {
  address = threadIdInUrl();
  conversation?.leave();
  const running = [...background, conversation].filter((each) => each?.phase === "working");
  conversation = running.find((each) => each.id === address) ?? create(address);
  conversation.enter();
  background = running.filter((each) => each !== conversation);
  composer.open(address);
  sidebar?.select(address);
  if (background.length > MAX_BACKGROUND_RUNS) background.shift().close();
  draw();
  scroller.follow();
}

/** The listeners stay while it is in the background, where its message may still come back. */
function create(threadId) {
  const made = new Conversation(threadId);
  made.addEventListener("change", () => {
    if (made === conversation) nextFrame ||= requestAnimationFrame(draw);
  });
  made.addEventListener("accepted", () => draftOf(made.id).set({ sending: "" }));
  made.addEventListener("returned", ({ detail }) => onReturned(made, detail));
  made.addEventListener("stored", () => sidebar?.refresh());
  return made;
}

/** Give the open conversation its id as its address, or null to make it the new chat again. */
function setAddress(threadId) {
  history.replaceState(null, "", `#${threadId ?? ""}`);
  composer.move(address, threadId);
  sidebar?.select(threadId);
  address = threadId;
}

function threadIdInUrl() {
  let id = location.hash.slice(1);
  try {
    id = decodeURIComponent(id);
  } catch {} // it has a "%" that escapes nothing
  // In a request's path, "." or ".." would lead out of the chat's routes.
  return ["", ".", ".."].includes(id) ? null : id;
}

/** Send a message, or with `index` replace the turns from there on. Says whether it could. */
function send(message, index) {
  if (conversation.phase !== "idle") return false;
  if (!address) setAddress(conversation.id);
  command(() => conversation.send(message, index));
  return true;
}

/** Give a command, and draw at once so that its button cannot be clicked again. */
function command(give) {
  give();
  draw();
  scroller.follow();
  composer.focus();
}

function onReturned(from, message) {
  composer.restore(from.id, message);
  if (!from.isNew) return;
  // The list does not have it, so the visitor could not find its draft again, as after signing in.
  if (from === conversation) setAddress(null);
  else composer.move(from.id, null);
}

function onRenamed(threadId) {
  if (threadId === conversation.id) conversation.refresh();
}

function onDeleted(threadId) {
  if (threadId === conversation.id) {
    history.replaceState(null, "", "#");
    open();
  }
  background.find((each) => each.id === threadId)?.close();
  background = background.filter((each) => each.id !== threadId);
  draftOf(threadId).clear();
}

// Drawing

const drawTitle = whenChanged((title) => {
  document.title = title ? `${title} – ${settings.title}` : settings.title;
});

function draw() {
  cancelAnimationFrame(nextFrame);
  nextFrame = 0;
  const { phase, status, turns } = conversation;
  if (!address && !conversation.isNew) setAddress(conversation.id); // it was stored after all
  if (document.body.dataset.phase !== phase) document.body.dataset.phase = phase;
  byId("welcome").hidden = phase !== "idle" || turns.length > 0;
  drawTitle(status.title);
  for (const view of [transcript, pending, notices, composer]) view.update(conversation);
  // A screen reader gets the answer once it is whole, and not token by token.
  const hasAnswered = drawnPhase === "working" && phase === "idle" && status.state === "completed";
  if (hasAnswered) announce(transcript.latestAnswer);
  drawnPhase = phase;
}

document.body.classList.toggle("manages-threads", settings.manageThreads);
for (const text of settings.suggestions) {
  byId("suggestions").append(button("", text, () => send({ text, files: [] })));
}
for (const [text, href] of settings.links) {
  byId("links").append(element("a.button.quiet", { href }, text));
}
addEventListener("hashchange", open);
setInterval(() => notices.update(conversation), 1000); // a wait grows longer with no event
open();
