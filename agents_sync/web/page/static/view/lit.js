// What the views use of lit-html. A value in a template is always text, never markup.

export { html, nothing, render } from "../vendor/lit-html/lit-html.js";
export { guard } from "../vendor/lit-html/directives/guard.js";
export { live } from "../vendor/lit-html/directives/live.js";
export { repeat } from "../vendor/lit-html/directives/repeat.js";
export { unsafeHTML } from "../vendor/lit-html/directives/unsafe-html.js";
