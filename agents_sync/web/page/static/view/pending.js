// The approvals and questions that a conversation waits for.

import { parse } from "../chat/json.js";
import { settings } from "../settings.js";
import { announce, button, byId, drawEach, element, icon, setChildren } from "./dom.js";
import { drawValue } from "./values.js";
import { label } from "./words.js";

// A card takes no answer for this long after it appears. A click or a key that comes sooner was
// meant for the card that was there before, and would approve something unseen.
const READING_MS = 800;

export class Pending {
  #box = byId("pending");
  // Cards are kept while one item is answered, so that the others keep what was typed.
  #cardsOf = drawEach((item) => drawCard(item, this.#answer), JSON.stringify);
  #shown = "";
  #timer;
  #answer;
  #withdraw;

  constructor({ answer, withdraw }) {
    this.#answer = answer;
    this.#withdraw = element("fieldset", {}, button(".link", "Cancel this request", withdraw));
  }

  update({ phase, status }) {
    const items = phase === "waiting" ? status.pending : [];
    const key = JSON.stringify(items);
    if (key === this.#shown) return;
    this.#shown = key;
    if (!items.length) return this.#box.replaceChildren();

    const cards = this.#cardsOf(items);
    setChildren(this.#box, [...cards, this.#withdraw]);
    for (const card of cards) announce(card.querySelector("h2").textContent);
    this.#enable(false);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#enable(true), READING_MS);
  }

  #enable(isEnabled) {
    for (const fields of this.#box.querySelectorAll("fieldset")) fields.disabled = !isEnabled;
  }
}

function drawCard(item, onAnswer) {
  const answer = (fields) => onAnswer({ id: item.id, ...fields });
  const isMine = item.may_answer ?? true;
  const [title, detail] = wordsOf(item, isMine);
  const card = element(
    "div.card",
    {},
    element("h2", { dir: "auto" }, title),
    detail && drawValue(detail),
  );
  if (item.may_have_run) {
    const note = "This was approved before and then interrupted, so it may already have been done.";
    card.append(element("p.elsewhere", {}, icon("alert"), note));
  }
  if (!isMine) {
    const note = "Someone else has to answer this. The chat will go on by itself once they have.";
    card.append(element("p.elsewhere", {}, icon("clock"), note));
  } else {
    card.append(item.kind === "question" ? replyForm(answer) : approvalForm(item, answer));
  }
  return card;
}

/** The card's title, and the data to show under it, if there is any. */
function wordsOf({ kind, question, tool_name: tool, arguments: given }, isMine) {
  if (kind === "question")
    return typeof question === "string" ? [question] : ["A question", question];
  const title = `${label(tool)} ${isMine ? "needs your approval" : "is waiting for approval"}`;
  return [title, Object.keys(given).length ? given : undefined];
}

function form(submit, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return element("form", { onsubmit }, element("fieldset", {}, ...fields));
}

function replyForm(answer) {
  const field = element("input", {
    ariaLabel: "Your reply",
    placeholder: "Your reply",
    dir: "auto",
  });
  const reply = () => field.value.trim() && answer({ kind: "reply", value: field.value.trim() });
  return form(reply, element("div.buttons", {}, field, element("button.primary", {}, "Reply")));
}

function approvalForm(item, answer) {
  const edit = () => {
    const editor = editForm(item.arguments, answer, () => editor.replaceWith(buttons));
    buttons.replaceWith(editor);
    editor.scrollIntoView({ block: "nearest" });
    editor.querySelector("textarea").focus();
  };
  const canEdit = settings.allowEdits && Object.keys(item.arguments).length;
  const buttons = element(
    "fieldset.buttons",
    {},
    button(".primary", "Approve", () => answer({ kind: "approve" })),
    button("", "Reject", () => answer({ kind: "reject" })),
    canEdit && button("", "Edit", edit),
  );
  return buttons;
}

/** A field for each argument. A string is edited as it is, and any other value as JSON. */
function editForm(given, answer, cancel) {
  const fields = Object.entries(given).map(([name, value]) => {
    const isText = typeof value === "string";
    const text = isText ? value : JSON.stringify(value);
    const field = element("textarea", { value: text, rows: Math.min(text.split("\n").length, 8) });
    const shown = field.value; // a textarea turns each CRLF into LF
    const typed = () => (isText ? field.value : parse(field.value));
    const read = () => (field.value === shown ? value : typed());
    field.oninput = () => {
      try {
        read();
        field.setCustomValidity("");
      } catch {
        field.setCustomValidity(`Write this in the same form as ${text}.`);
      }
    };
    return { name, read, row: element("label", {}, label(name), field) };
  });
  const edited = () => Object.fromEntries(fields.map(({ name, read }) => [name, read()]));
  const approve = element("button.primary", {}, "Approve with changes");
  return form(
    () => answer({ kind: "edit", arguments: edited() }),
    ...fields.map(({ row }) => row),
    element("div.buttons", {}, approve, button("", "Back", cancel)),
  );
}
