// The list of conversations, with rename and delete. On a phone it is a drawer.

import { requestJson, urlOf } from "../chat/http.js";
import { otherTabs } from "../chat/tabs.js";
import { settings } from "../settings.js";
import { openDialog } from "./dialog.js";
import { button, byId, element, iconButton, whenChanged } from "./dom.js";
import { problem } from "./words.js";

const MAX_TITLE_LENGTH = 200; // the routes' own limit
const DAY_MS = 86_400_000;

export class Sidebar {
  #threads = [];
  #next = null; // the cursor of the next page, if there is one
  #pages = 1;
  #note = "";
  #currentId = null;
  #latestRefresh;
  #onRenamed;
  #onDeleted;

  constructor({ onRenamed, onDeleted }) {
    this.#onRenamed = onRenamed;
    this.#onDeleted = onDeleted;
    const drawer = byId("sidebar");
    drawer.hidden = byId("menu").hidden = false;
    drawer.addEventListener(
      "click",
      ({ target }) => target.closest("a") && drawer.togglePopover(false),
    );
    otherTabs.addEventListener("change", () => this.refresh());
    addEventListener("online", () => this.refresh());
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
    this.refresh();
  }

  select(threadId) {
    this.#currentId = threadId;
    this.#draw();
  }

  /** Read again as many pages as are shown. */
  async refresh() {
    const refresh = (this.#latestRefresh = Symbol());
    const threads = [];
    let next = null;
    try {
      for (let page = 0; page === 0 || (next && page < this.#pages); page++) {
        const reply = await requestJson(settings.routes + (next ? `?before=${next}` : ""));
        threads.push(...reply.threads);
        next = reply.next;
      }
      if (refresh !== this.#latestRefresh) return;
      [this.#threads, this.#next] = [threads, next];
      this.#note = threads.length ? "" : "Your conversations will appear here.";
    } catch (error) {
      if (refresh === this.#latestRefresh) this.#note = problem(error);
    }
    this.#draw();
  }

  #draw() {
    const rows = this.#threads.map(({ thread_id: id, title, state, updated_at: time }) => ({
      id,
      title: title || "New chat",
      waits: state === "suspended",
      period: periodOf(time),
    }));
    this.#drawRows(rows, this.#currentId, this.#note, Boolean(this.#next));
  }

  #drawRows = whenChanged((rows, currentId, note, hasMore) => {
    const list = byId("threads");
    const controls = () => [...list.querySelectorAll("a, button")];
    const focused = controls().indexOf(document.activeElement);
    list.replaceChildren();
    for (const [period, members] of Map.groupBy(rows, (row) => row.period)) {
      const items = members.map((row) => this.#drawRow(row, row.id === currentId));
      list.append(element("h2", {}, period), element("ul", {}, ...items));
    }
    if (hasMore) list.append(button(".quiet", "Show more", () => this.#showMore()));
    if (note) list.append(element("p", {}, note));
    controls()[focused]?.focus();
  });

  #drawRow({ id, title, waits }, isCurrent) {
    const link = element(
      "a",
      { href: `#${encodeURIComponent(id)}`, title, ariaCurrent: isCurrent ? "page" : null },
      element("span", { dir: "auto" }, title),
      waits && element("small", {}, "Waiting"),
    );
    const rename = iconButton("edit", `Rename ${title}`, () => this.#rename(id, title));
    return element(
      "li",
      {},
      link,
      rename,
      iconButton("trash", `Delete ${title}`, () => this.#delete(id, title)),
    );
  }

  #showMore() {
    this.#pages++;
    this.refresh();
  }

  #rename(id, title) {
    const field = element("input", {
      value: title,
      ariaLabel: "Title",
      maxLength: MAX_TITLE_LENGTH,
      required: true,
    });
    openDialog({
      title: "Rename this conversation",
      content: field,
      confirm: "Save",
      action: () => this.#change(id, "rename", { title: field.value }, this.#onRenamed),
    });
    field.select();
  }

  #delete(id, title) {
    openDialog({
      title: "Delete this conversation?",
      content: element("p", {}, `“${title}” and its files will be deleted for good.`),
      confirm: "Delete",
      isDangerous: true,
      action: () => this.#change(id, "delete", {}, this.#onDeleted),
    });
  }

  async #change(id, route, body, onDone) {
    await requestJson(urlOf(id, route), { body });
    otherTabs.tell();
    onDone(id);
    this.refresh();
  }
}

function periodOf(unixTime) {
  const midnight = (date) => date.setHours(0, 0, 0, 0);
  const days = Math.round((midnight(new Date()) - midnight(new Date(unixTime * 1000))) / DAY_MS);
  if (days <= 1) return days === 1 ? "Yesterday" : "Today";
  return days <= 7 ? "Previous 7 days" : "Earlier";
}
