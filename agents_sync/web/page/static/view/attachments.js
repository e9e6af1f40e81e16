// The files of the message that is being written. They come by button, paste or drop.

import { settings } from "../settings.js";
import { announce, byId, drawEach, iconButton, setChildren } from "./dom.js";
import { drawFile } from "./files.js";
import { size } from "./words.js";

const MAX_FILES = 10; // the routes' own limit

export class Attachments {
  /** As files.js describes them. A file has no `data` until it has been read. */
  files = [];
  #threadId;
  #onChange;
  #itemsOf = drawEach((file) => this.#drawItem(file));

  /** `onChange(problem)` is called at each change, with words about a file that was not added. */
  constructor(onChange) {
    this.#onChange = onChange;
    if (!settings.maxUpload) return;
    const picker = byId("picker");
    Object.assign(byId("attach"), { hidden: false, onclick: () => picker.click() });
    picker.onchange = () => {
      this.#add(picker.files);
      picker.value = "";
    };
    byId("message").addEventListener("paste", (event) => {
      // A spreadsheet or a word processor offers a picture of the text that was copied from it.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add(files);
    });
    this.#acceptDrops();
  }

  get areRead() {
    return this.files.every((file) => file.data || file.digest);
  }

  set(files, threadId) {
    this.files = files;
    this.#threadId = threadId;
    this.#draw();
  }

  #acceptDrops() {
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
    addEventListener("dragover", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      highlight(true);
    });
    addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
    addEventListener("drop", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      highlight(false);
      this.#add(event.dataTransfer.files);
    });
  }

  #add(blobs) {
    const problems = [];
    for (const blob of blobs) {
      const problem = this.#problemWith(blob);
      if (problem) problems.push(`${blob.name} was not attached: ${problem}`);
      else this.#read(blob);
    }
    this.#draw(problems.join(" "));
  }

  #problemWith(blob) {
    const total = this.files.reduce((sum, file) => sum + file.size, blob.size);
    if (!blob.size) return "it is empty.";
    if (this.files.length >= MAX_FILES) return `a message can have ${MAX_FILES} files.`;
    if (total > settings.maxUpload)
      return `a message can have ${size(settings.maxUpload)} of files.`;
    return null;
  }

  #read(blob) {
    const file = { name: blob.name, media_type: blob.type || undefined, size: blob.size };
    this.files = [...this.files, file];
    const reader = new FileReader();
    reader.onload = () => {
      file.data = reader.result;
      const item = this.#itemsOf(this.files)[this.files.indexOf(file)];
      item?.firstChild.replaceWith(drawFile(file).firstChild); // a picture can now be shown
      announce(`${file.name} is attached.`);
      this.#draw();
    };
    reader.onerror = () => this.#remove(file, `${file.name} could not be read.`);
    reader.readAsDataURL(blob);
  }

  #remove(file, problem) {
    this.files = this.files.filter((each) => each !== file);
    this.#draw(problem);
  }

  #drawItem(file) {
    const item = drawFile(file, this.#threadId);
    const remove = () => {
      this.#remove(file, "");
      byId("message").focus();
    };
    item.append(iconButton("close", `Remove ${file.name}`, remove));
    return item;
  }

  #draw(problem) {
    setChildren(byId("attachments"), this.#itemsOf(this.files));
    byId("attachments").hidden = !this.files.length;
    this.#onChange(problem);
  }
}
