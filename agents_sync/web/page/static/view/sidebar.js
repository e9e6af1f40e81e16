// The list of conversations, with rename and delete. On a phone it is a drawer.

import { requestJson, urlOf } from "../chat/http.js";
import { otherTabs } from "../chat/tabs.js";
import { settings } from "../settings.js";
import { openDialog } from "./dialog.js";
import { button, byId, drawEach, element, iconButton, setChildren } from "./dom.js";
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
  #rowsOf = drawEach((row) => this.#drawRow(row), JSON.stringify);
  #groupsOf = drawEach((period) => [element("h2", {}, period), element("ul")]);
  #more = button(".quiet", "Show more", () => this.#showMore());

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
    const list = byId("threads");
    const controls = () => [...list.querySelectorAll("a, button")];
    const focused = document.activeElement;
    const place = controls().indexOf(focused);
    setChildren(list, [...this.#drawGroups(rows), ...this.#footer()]);
    if (place >= 0) (focused.isConnected ? focused : controls()[place])?.focus();
  }

  /** A heading and a list for each period. */
  #drawGroups(rows) {
    const items = this.#rowsOf(rows);
    for (const [index, item] of items.entries()) {
      item.firstChild.ariaCurrent = rows[index].id === this.#currentId ? "page" : null;
    }
    const byPeriod = Map.groupBy(items, (_, index) => rows[index].period);
    const groups = this.#groupsOf([...byPeriod.keys()]);
    for (const [heading, list] of groups) setChildren(list, byPeriod.get(heading.textContent));
    return groups.flat();
  }

  #footer() {
    return [this.#next && this.#more, this.#note && element("p", {}, this.#note)].filter(Boolean);
  }

  #drawRow({ id, title, waits }) {
    const link = element(
      "a",
      { href: `#${encodeURIComponent(id)}`, title },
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
