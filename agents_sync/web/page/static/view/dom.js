// Small builders of elements. A string that they are given is always text, never markup.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** `element("p.note", { title: "A tip" }, "Text", child)`. Falsy children are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length) made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

/** One of the symbols in index.html. */
export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.classList.add("icon", name);
  svg.ariaHidden = "true";
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${name}`);
  return svg;
}

/** The second click of a double click is ignored: it may land on what the first brought up. */
export function button(classes, text, action) {
  const onclick = (event) => event.detail > 1 || action(event);
  return element(`button${classes}`, { type: "button", onclick }, text);
}

export function iconButton(name, title, action) {
  return Object.assign(button(".quiet", icon(name), action), { title, ariaLabel: title });
}

export function copyButton(title, getText) {
  const made = iconButton("copy", title, async () => {
    await copy(getText());
    made.focus();
    made.replaceChildren(icon("check"));
    announce("Copied.");
    setTimeout(() => made.replaceChildren(icon("copy")), 1500);
  });
  return made;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // On plain HTTP, only a selection can be copied.
  const field = document.body.appendChild(element("textarea.spoken", { value: text }));
  field.select();
  document.execCommand("copy");
  field.remove();
}

/** Have a screen reader say `text`. */
export function announce(text) {
  const line = byId("announcer").appendChild(element("p", {}, text));
  setTimeout(() => line.remove(), 10_000);
}

/** Make `nodes` the children of `parent`. Those that stay keep their focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * A function from items to their elements, which calls `draw` only for an item whose key is new.
 * An element that was replaced between a press and its release would lose the click.
 */
export function drawEach(draw, keyOf = (item) => item) {
  let drawn = new Map();
  return (items) => {
    drawn = new Map(items.map((item) => [keyOf(item), drawn.get(keyOf(item)) ?? draw(item)]));
    return items.map((item) => drawn.get(keyOf(item)));
  };
}

/** A function that calls `draw` with its arguments, unless they are equal to the last ones. */
export function whenChanged(draw) {
  let drawn;
  return (...data) => {
    const key = JSON.stringify(data);
    if (key !== drawn) draw(...data);
    drawn = key;
  };
}

export const hasTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Enter submits the field's form, and Shift+Enter adds a line. On a phone, Enter adds a line. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    // Safari ends an input method's composition before the key that ends it, whose code is 229.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing || hasTouchScreen()) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

/** Make a textarea as tall as its text, up to its max-height. */
export function fit(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}
