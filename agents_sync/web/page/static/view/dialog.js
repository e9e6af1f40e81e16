// A modal question, which stays open and says why if the server does not carry it out.

import { button, element } from "./dom.js";
import { problem } from "./words.js";

/** `confirm` is the text of the main button, and `action` is the async function that it calls. */
export function openDialog({ title, content, confirm, isDangerous, action }) {
  const trouble = element("p.problem", { role: "alert" });
  const submit = element(isDangerous ? "button.danger" : "button.primary", {}, confirm);
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    try {
      await action();
      dialog.close();
    } catch (error) {
      trouble.textContent = problem(error);
      submit.disabled = false;
    }
  };
  const buttons = element(
    "div.buttons",
    {},
    button("", "Cancel", () => dialog.close()),
    submit,
  );
  const form = element("form", { onsubmit }, element("h2", {}, title), content, trouble, buttons);
  const dialog = element("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  document.body.appendChild(dialog).showModal();
}
