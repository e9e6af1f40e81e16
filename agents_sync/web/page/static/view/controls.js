// Icons, buttons and text fields that several views use.

import { html, nothing } from "./lit.js";

/** @import { App } from "./app.js" */

const CIRCLE = "M21 12a9 9 0 1 1-18 0 9 9 0 0 1 18 0";
const ICONS = {
  alert: `${CIRCLE}M12 7.5V13m0 3.5v.01`,
  check: "m5 12.5 4.5 4.5L19 7.5",
  clip: "M17.5 8v7.5a5.5 5.5 0 0 1-11 0v-9a3.5 3.5 0 0 1 7 0v9a1.5 1.5 0 0 1-3 0V8",
  clock: `${CIRCLE}M12 7v5l3 2`,
  close: "m6 6 12 12M18 6 6 18",
  compose:
    "M11 4H7a3 3 0 0 0-3 3v10a3 3 0 0 0 3 3h10a3 3 0 0 0 3-3v-4M10 14l.7-3.5L18 3.2 20.8 6l-7.3 7.3z",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M5 15a1 1 0 0 1-1-1V6a2 2 0 0 1 2-2h8a1 1 0 0 1 1 1",
  down: "M12 5v14m-6-6 6 6 6-6",
  edit: "m4 20 1-5L16 4l4 4L9 19zM13.5 6.5l4 4",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  lock: "M7 11h10a2 2 0 0 1 2 2v5a2 2 0 0 1-2 2H7a2 2 0 0 1-2-2v-5a2 2 0 0 1 2-2m1 0V8a4 4 0 0 1 8 0v3",
  menu: "M4 7h16M4 12h16M4 17h10",
  redo: "M20 4v5h-5M19.5 9A8 8 0 1 0 20 13",
  search: "M17 11a6 6 0 1 1-12 0 6 6 0 0 1 12 0m3 9-4.7-4.7",
  spark: "M12 3c.6 5.4 3.6 8.4 9 9-5.4.6-8.4 3.6-9 9-.6-5.4-3.6-8.4-9-9 5.4-.6 8.4-3.6 9-9",
  spinner: "M12 4a8 8 0 1 0 8 8",
  stop: "M8.5 7h7A1.5 1.5 0 0 1 17 8.5v7a1.5 1.5 0 0 1-1.5 1.5h-7A1.5 1.5 0 0 1 7 15.5v-7A1.5 1.5 0 0 1 8.5 7",
  thumb:
    "M7.5 10.5V20H4v-9.5zm0 0L11.5 3c1.7 0 2.7 1.3 2.4 3l-.6 3.5h4.9a2 2 0 0 1 2 2.4l-1.3 6.5a2 2 0 0 1-2 1.6H7.5",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5m4-5v5",
  up: "M12 19V5m-6 6 6-6 6 6",
};
const COPIED_MS = 1500;

/** @param {keyof typeof ICONS} name */
export const icon = (name) =>
  html`<svg class="icon ${name}" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>`;

/**
 * A handler that ignores the second click of a double click, which may land on what the first
 * brought up.
 * @param {(event: MouseEvent) => unknown} action
 */
export const once = (action) => (/** @type {MouseEvent} */ event) =>
  event.detail > 1 || action(event);

/** @type {(classes: string, content: unknown, action: () => unknown) => unknown} */
export const button = (classes, content, action) =>
  html`<button type="button" class=${classes} @click=${once(action)}>${content}</button>`;

/**
 * @param {keyof typeof ICONS} name
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} action
 * @param {boolean} [isPressed]
 */
export const iconButton = (name, label, action, classes = "", isPressed) =>
  html`<button type="button" class="quiet ${classes}" title=${label} aria-label=${label}
    aria-pressed=${isPressed ?? nothing} @click=${once(action)}>${icon(name)}</button>`;

/** @param {App} app @param {string} label @param {(button: HTMLElement) => string} getText */
export function copyButton(app, label, getText) {
  const copy = async (/** @type {MouseEvent} */ event) => {
    const pressed = /** @type {HTMLElement} */ (event.currentTarget);
    await writeToClipboard(getText(pressed), pressed);
    app.announce(app.words.get("copied"));
    pressed.classList.add("copied");
    setTimeout(() => pressed.classList.remove("copied"), COPIED_MS);
  };
  return html`<button type="button" class="quiet copies" title=${label} aria-label=${label} @click=${copy}>${icon("copy")}${icon("check")}</button>`;
}

/** @param {string} text @param {HTMLElement} pressed */
async function writeToClipboard(text, pressed) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // On plain HTTP, only a selection can be copied.
  const field = Object.assign(document.createElement("textarea"), {
    className: "spoken",
    value: text,
  });
  pressed.after(field);
  field.select();
  document.execCommand("copy");
  pressed.focus();
  field.remove();
}

/**
 * A submit handler that gives `action` the form's fields, by name.
 * @param {(fields: Record<string, string>) => unknown} action
 */
export const submitted = (action) => (/** @type {SubmitEvent} */ event) => {
  event.preventDefault();
  const fields = new FormData(/** @type {HTMLFormElement} */ (event.currentTarget));
  action(Object.fromEntries([...fields].map(([name, value]) => [name, String(value)])));
};

/**
 * Enter submits the field's form, and Shift+Enter adds a line. On a phone, Enter adds a line.
 * @param {KeyboardEvent} event
 */
export function submitOnEnter(event) {
  // Safari ends an input method's composition before the key that ends it, whose code is 229.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing) return;
  if (matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  /** @type {HTMLTextAreaElement} */ (event.target).form?.requestSubmit();
}

/**
 * A key handler that calls `action` on Esc, which then does nothing else.
 * @param {() => unknown} action
 */
export const onEscape = (action) => (/** @type {KeyboardEvent} */ event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  event.preventDefault();
  action();
};

/**
 * Make a textarea as tall as its text, up to its max-height.
 * @param {EventTarget | null} field
 */
export function fit(field) {
  if (!(field instanceof HTMLTextAreaElement)) return;
  field.style.height = "";
  if (field.value && field.scrollHeight) field.style.height = `${field.scrollHeight}px`;
}
