// Keeps a conversation's page and the queue up to date. Both work without this script.
"use strict";

document.addEventListener("DOMContentLoaded", () => {
  const live = document.querySelector("[data-version]");
  if (!live) return;
  const isTranscript = live.id === "agents-transcript";
  let submitted = false;

  const toEnd = () => { if (isTranscript) live.scrollTop = live.scrollHeight; };
  const isAtEnd = () => live.scrollHeight - live.scrollTop - live.clientHeight < 40;
  // A new row must not move another button under the pointer, or take away a half-typed reason.
  const isInUse = () => [...live.querySelectorAll(".agents-decision")].some(
    (form) => form.matches(":hover, :focus-within") || form.elements.reason.value,
  );

  function show(page) {
    const fresh = page.getElementById(live.id);
    if (!fresh || fresh.dataset.version === live.dataset.version || submitted || isInUse()) return;
    const followed = isAtEnd();
    for (const details of live.querySelectorAll("details[open]")) {
      page.getElementById(details.id)?.setAttribute("open", "");
    }
    live.dataset.version = fresh.dataset.version;
    for (const part of document.querySelectorAll("[data-live]")) {
      part.replaceChildren(...page.getElementById(part.id).childNodes);
    }
    if (followed) toEnd();
  }

  async function refresh() {
    if (!document.hidden && !submitted) {
      const url = new URL(live.dataset.url ?? location.href, location.href);
      if (isTranscript) url.searchParams.set("unless", live.dataset.version);
      try {
        const response = await fetch(url, { redirect: "manual" });
        if (response.type === "opaqueredirect") return; // Signed out, or the conversation is gone.
        if (response.status === 200) {
          show(new DOMParser().parseFromString(await response.text(), "text/html"));
        }
      } catch {
        // The network may be back for the next attempt.
      }
    }
    setTimeout(refresh, live.dataset.seconds * 1000);
  }

  document.querySelector("#content").addEventListener("submit", (event) => {
    if (submitted) event.preventDefault(); // A second click would send a reply twice.
    submitted = true;
    event.submitter?.setAttribute("aria-busy", "true");
  });
  addEventListener("pageshow", () => { submitted = false; toEnd(); });
  document.querySelector(".agents-reply textarea")?.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.target.form.querySelector("button").click();
    }
  });
  // A picture that loads late must not push the approval's buttons out of sight.
  live.addEventListener("load", (event) => {
    if (live.scrollHeight - live.scrollTop - live.clientHeight < event.target.height + 40) toEnd();
  }, true);
  toEnd();
  setTimeout(refresh, live.dataset.seconds * 1000);
});
