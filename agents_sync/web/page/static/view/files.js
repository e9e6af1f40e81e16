// Files in a message or in the message box.

import { icon } from "./controls.js";
import { html, nothing } from "./lit.js";

/** @import { Attachment } from "../client/types" */
/** @import { Visit } from "./visit.js" */

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/**
 * The file's picture, or else its name. It links to a file that is stored.
 * @param {Visit} visit
 * @param {Attachment} file
 */
export function fileView({ client, conversation, settings, words }, file) {
  const { digest, name, media_type: type = "", size } = file;
  const stored =
    digest && settings.maxUpload && client.url(conversation.id, "file", { digest, name });
  const [url, label] = [stored || file.data, name || words.get("file")];
  const face =
    url && PICTURES.includes(type)
      ? html`<img loading="lazy" src=${url} alt=${label} title=${label} />`
      : html`<span class="document">${icon("file")}<span><b dir="auto">${label}</b><small>${words.size(size)}</small></span></span>`;
  return stored ? html`<a href=${stored} target="_blank">${face}</a>` : face;
}

/** @param {Visit} visit @param {Attachment[]} [files] */
export function filesView(visit, files) {
  if (!files?.length) return nothing;
  return html`<ul class="files">${files.map((file) => html`<li>${fileView(visit, file)}</li>`)}</ul>`;
}
