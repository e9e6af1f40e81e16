// The files of the message that is being written. They come by button, paste or drop.
//
// The server checks each one as it is added, since only the server knows what a model can be given.

import { Refusal } from "../client/index.js";
import { icon, iconButton } from "./controls.js";
import { fileView } from "./files.js";
import { html, nothing, repeat } from "./lit.js";

/** @import { Attachment } from "../client/types" */
/** @import { Visit } from "./visit.js" */

export class Attachments {
  #visit;
  /** Files that are being read or checked. @type {Set<Attachment>} */
  #unready = new Set();
  #isDropping = false;

  /** @param {Visit} visit */
  constructor(visit) {
    this.#visit = visit;
  }

  /** @param {Attachment[]} files */
  areReady(files) {
    return !files.some((file) => this.#unready.has(file));
  }

  view() {
    const visit = this.#visit;
    const { app, composer, words } = visit;
    if (!visit.settings.maxUpload) return nothing;
    const { files } = composer.draft;
    const item = (/** @type {Attachment} */ file) => {
      const remove = () => {
        composer.detach(file);
        composer.complain("");
      };
      const isBusy = this.#unready.has(file);
      return html`<li aria-busy=${isBusy}>${fileView(visit, file)}${isBusy ? icon("spinner") : nothing}${iconButton("close", words.get("remove", { name: file.name }), remove)}</li>`;
    };
    const picked = (/** @type {{ target: HTMLInputElement }} */ { target }) => {
      this.#add([...(target.files ?? [])]);
      target.value = "";
    };
    return html`
      <ul id="attachments" class="files" aria-label=${words.get("attachments")} ?hidden=${!files.length}>${repeat(files, (file) => file, item)}</ul>
      ${iconButton("clip", words.get("attach"), () => app.find("#picker")?.click())}
      <input id="picker" type="file" multiple hidden @change=${picked} />
      ${this.#isDropping ? html`<div class="dropping">${words.get("drop")}</div>` : nothing}`;
  }

  /**
   * Take the files of a paste or a drop.
   * @param {ClipboardEvent | DragEvent} event
   */
  handleEvent(event) {
    const data = "clipboardData" in event ? event.clipboardData : event.dataTransfer;
    if (!this.#visit.settings.maxUpload || !data?.types.includes("Files")) return;
    // A spreadsheet or a word processor offers a picture of the text that was copied from it.
    const isText = data.types.includes("text/plain") && data.types.includes("text/html");
    if (event.type === "paste" && isText) return;
    event.preventDefault();
    event.stopPropagation();
    this.#isDropping = event.type === "dragover";
    if (["paste", "drop"].includes(event.type)) this.#add([...data.files]);
    this.#visit.app.update();
  }

  /** @param {File[]} blobs */
  #add(blobs) {
    const { composer } = this.#visit;
    composer.complain("");
    for (const blob of blobs) {
      const reason = this.#reasonAgainst(blob);
      if (reason) this.#turnAway(blob.name, reason);
      else this.#attach(blob);
    }
  }

  /** @param {File} blob */
  #reasonAgainst(blob) {
    const { composer, settings, words } = this.#visit;
    const { files } = composer.draft;
    const room = settings.maxUpload ?? 0;
    if (!blob.size) return words.get("file_empty");
    if (files.length >= settings.maxFiles)
      return words.get("files_too_many", { number: settings.maxFiles });
    const total = files.reduce((sum, file) => sum + file.size, blob.size);
    return total > room ? words.get("files_too_large", { size: words.size(room) }) : null;
  }

  /** @param {File} blob */
  async #attach(blob) {
    const { app, client, composer, conversation, words } = this.#visit;
    /** @type {Attachment} */
    const file = { name: blob.name, media_type: blob.type || undefined, size: blob.size };
    composer.draft.files = [...composer.draft.files, file];
    this.#unready.add(file);
    let reason;
    try {
      file.data = await dataUrlOf(blob);
      app.update();
      await client.check(conversation.id, file);
    } catch (error) {
      if (!file.data) reason = words.get("file_unreadable");
      // After any other failure the file may be good, and Send will tell.
      else if (error instanceof Refusal && [400, 413].includes(error.status)) {
        const isExplained = words.isEnglish || error.status === 413;
        reason = isExplained
          ? words.problem(error).replace(/^The file ('.*?'|".*?") /, "It ")
          : words.get("file_unusable");
      }
    }
    this.#unready.delete(file);
    if (!reason) return app.announce(words.get("attached", { name: file.name }));
    composer.detach(file);
    this.#turnAway(blob.name, reason);
  }

  /** @param {string} name @param {string} reason */
  #turnAway(name, reason) {
    const { composer, words } = this.#visit;
    composer.complain(
      `${composer.problem}\n${words.get("not_attached", { name })} ${reason}`.trim(),
    );
  }
}

/** @type {(blob: Blob) => Promise<string>} */
const dataUrlOf = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = reject;
    reader.readAsDataURL(blob);
  });
