"""The chat in headless Chromium, used as a visitor uses it.

    with chromium() as browser, Visitor(browser) as visitor:
        chat = visitor.open("http://127.0.0.1:8000/chat/ui")
        chat.say("Hello")
        chat.shows("Hello", "Hi!")

Playwright keeps an event loop running in the calling thread, so leave `chromium()` before any test
that runs a loop of its own. Set AGENTS_SYNC_SCREENSHOTS to a folder to keep each `picture`.
"""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from support.waiting import PATIENCE

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
DESKTOP = {"width": 1100, "height": 720}
PHONE = {"width": 375, "height": 667}

_REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) => {
    throw new Error(`${event.violatedDirective} blocked ${event.blockedURI}`);
})"""


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    # The whole browser also works, but builds a window for each visitor, which is much slower.
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "Chromium was not found. Run: apt-get install chromium-headless-shell"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
            yield browser


class Visitor:
    """One person's cookies and tabs. A script error, or a breach of the policy, fails the test."""

    def __init__(self, browser, **options):
        # With no graphics card, an animation keeps a processor busy.
        defaults = {"viewport": DESKTOP, "reduced_motion": "reduce"}
        self.context = browser.new_context(**{**defaults, **options})
        self.context.set_default_timeout(PATIENCE * 1000)
        self.context.add_init_script(_REPORT_VIOLATIONS)
        self._errors = []
        self.context.on(
            "weberror", lambda error: self._errors.append(error.error.stack or str(error.error))
        )

    def open(self, url):
        chat = Chat(self.context.new_page())
        chat.page.goto(url)
        return chat

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.context.close()
        assert not self._errors, self._errors


class Chat:
    """One tab."""

    def __init__(self, page):
        self.page = page
        self.box = page.locator("#message")

    @property
    def thread_id(self):
        return self.page.evaluate("location.hash.slice(1)")

    def expect(self, target):
        from playwright.sync_api import expect

        return expect(self.page.locator(target) if isinstance(target, str) else target)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def text(self, text):
        """A text in the transcript. The announcer repeats each answer, so it is left out."""
        return self.page.locator(".turn").get_by_text(text, exact=True)

    def click(self, name):
        self.button(name).click()

    def new_chat(self):
        self.page.locator(".new-chat:visible").click()

    def wait_for(self, phase):
        """`phase` is "loading", "working", "waiting", "idle" or "denied"."""
        self.expect("agent-chat").to_have_attribute("data-phase", phase)

    def say(self, text):
        self.wait_for("idle")
        self.box.fill(text)
        self.click("Send")

    def shows(self, *texts, phase="idle"):
        """Wait until these are the messages, the visitor's and the assistant's, in order."""
        self.wait_for(phase)
        self.expect(f"[data-phase={phase}] .turn :is(.bubble, .text)").to_have_text(list(texts))

    def attach(self, *files):
        """Pick files, and wait until the server has checked them."""
        self.page.locator("#picker").set_input_files(files)
        self.expect("#attachments [aria-busy=false]").to_have_count(len(files))

    def go_offline(self):
        self.page.context.set_offline(True)
        self.page.evaluate("window.stop()")  # which drops the connections that are open

    def go_online(self):
        self.page.context.set_offline(False)

    def picture(self, name):
        if folder := os.environ.get("AGENTS_SYNC_SCREENSHOTS"):
            # Given a path, Playwright would start a thread that outlives the test.
            Path(folder, f"{name}.png").write_bytes(self.page.screenshot(animations="disabled"))
