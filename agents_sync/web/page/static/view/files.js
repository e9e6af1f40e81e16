// Files in a message or in the message box.
//
// A file is { name, media_type, size }, with its `data` URL if it is yet to be sent, or its
// `digest` if the conversation has it.

import { urlOf } from "../chat/http.js";
import { settings } from "../settings.js";
import { element, icon } from "./dom.js";
import { size } from "./words.js";

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/** A list item with the file's picture, or else its name. It links to a file that is stored. */
export function drawFile(file, threadId) {
  const name = file.name || "File";
  const isServed = file.digest && settings.maxUpload;
  const url = isServed ? urlOf(threadId, `file?digest=${file.digest}`) : file.data;
  const caption = element(
    "span",
    {},
    element("b", {}, name),
    element("small", {}, size(file.size)),
  );
  const face =
    url && PICTURES.includes(file.media_type)
      ? element("img", { loading: "lazy", src: url, alt: name, title: name })
      : element("span.document", {}, icon("file"), caption);
  return element("li", {}, isServed ? element("a", { href: url, target: "_blank" }, face) : face);
}

export function drawFiles(files, threadId) {
  if (!files?.length) return null;
  return element("ul.files", {}, ...files.map((file) => drawFile(file, threadId)));
}
