"""The example apps, each started by its one command, in headless Chromium.

Set AGENTS_SYNC_SCREENSHOTS to a folder to keep a picture of each state.
"""

import os
import shutil
from pathlib import Path

import pytest

from support.provider_server import Call, Hold, HttpError
from support.waiting import PATIENCE
from support.web import EXAMPLES, Server

pytestmark = pytest.mark.browser

ORDER = "A blue kettle, 39 euros, delivered on Monday."
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(params=["flask", "django"])
def start(request, provider_server, stack, tmp_path):
    env = provider_server.environ | {"MODEL": "openai:test-model"}
    command = [EXAMPLES / f"{request.param}_app.py"]
    return lambda port=None: stack.enter_context(Server(command, tmp_path, env, port))


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def chat(server):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "Chromium was not found. Run: apt-get install chromium"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        context = browser.new_context(viewport={"width": 640, "height": 580})
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield Chat(context.new_page(), server.wait_until_up().url)
        browser.close()
    assert errors == []


class Chat:
    def __init__(self, page, url):
        self.page = page
        page.goto(url)

    def expect(self, selector):
        from playwright.sync_api import expect

        return expect(self.page.locator(selector))

    def say(self, text):
        self.expect("#send").to_be_enabled()
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def click(self, name):
        self.page.get_by_role("button", name=name).click()

    def shows(self, *texts, state):
        self.expect("body").to_have_attribute("data-state", state)
        self.expect(".user, .assistant:not(:empty)").to_have_text(list(texts))

    def picture(self, name):
        if folder := os.environ.get("AGENTS_SYNC_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder) / f"{name}.png")


def test_tools_approval_and_a_reload_mid_answer(chat, provider_server):
    hold = Hold()
    provider_server.reply("Let me look.", Call("find_order", {"number": 1042}))
    provider_server.reply("Your blue kettle ", hold, "was delivered on Monday.")
    said = ["Where is order 1042?", "Let me look.", "Your blue kettle "]
    chat.say(said[0])
    for _ in range(2):
        chat.shows(*said, state="working")
        chat.expect(".tool").to_have_text(["find_orderdonenumber: 1042→ " + ORDER])
        chat.picture("streaming")
        chat.page.reload()
    chat.shows(*said, state="working")
    hold.event.set()
    said[-1] += "was delivered on Monday."
    chat.shows(*said, state="idle")
    assert len(provider_server.requests) == 2

    for button, reply, result in [
        ("Reject", "Left.", "rejected"),
        ("Approve", "Paid.", "Refunded"),
    ]:
        provider_server.reply(Call("refund", {"number": 1042, "euros": 39}))
        provider_server.reply(reply)
        chat.say("It leaks. Please refund it.")
        said.append("It leaks. Please refund it.")
        chat.shows(*said, state="waiting")
        chat.page.reload()
        chat.expect(".pending").to_contain_text("euros: 39")
        chat.picture(f"before-{button.lower()}")
        chat.click(button)
        said.append(reply)
        chat.shows(*said, state="idle")
        assert result in provider_server.requests[-1].body["messages"][-1]["content"]
    chat.expect(".tool small").to_have_text(["done", "failed", "done"])


def test_stop_errors_and_markup(chat, provider_server):
    markup = '<img src=x onerror="document.title=1"> <b>bold</b>'
    provider_server.reply(markup, Hold())
    chat.say(markup)
    chat.shows(markup, markup, state="working")
    chat.click("Stop")
    chat.expect(".note").to_contain_text("Stopped.")
    chat.shows(markup, markup, state="idle")
    assert provider_server.requests[0].closed.wait(PATIENCE)
    chat.expect("#log img, #log b").to_have_count(0)
    chat.picture("stopped")

    provider_server.reply(HttpError(400, "SECRET"))
    chat.click("Continue")
    chat.expect(".error").to_contain_text("The model could not answer.")
    assert "SECRET" not in chat.page.content()
    chat.page.emulate_media(color_scheme="dark")
    chat.page.set_viewport_size({"width": 360, "height": 480})
    chat.picture("error-dark-narrow")
    provider_server.reply("Fine now.")
    chat.click("Retry")
    chat.shows(markup, "Fine now.", state="idle")

    too_long = "x" * 300_000
    chat.say(too_long)
    chat.expect(".error").to_contain_text("over the limit")
    assert chat.page.get_by_label("Message").input_value() == too_long


def test_a_dropped_connection_and_a_tab_on_another_worker(chat, server, start, provider_server):
    other, holds = start(), [Hold(), Hold()]
    provider_server.reply("One ", holds[0], "two ", holds[1], "three.")
    chat.say("Count.")
    chat.shows("Count.", "One ", state="working")
    with chat.page.expect_request("**/events") as reconnection:
        chat.page.evaluate("window.stop()")  # drops the page's connections
        holds[0].event.set()
    assert reconnection.value.headers["last-event-id"]
    chat.shows("Count.", "One two ", state="working")

    url = chat.page.url.replace(server.url, other.wait_until_up().url)
    far = Chat(chat.page.context.new_page(), url)
    far.expect("#state").to_have_text("Working…")
    far.shows("Count.", state="working")
    holds[1].event.set()
    for tab in (chat, far):
        tab.shows("Count.", "One two three.", state="idle")
    assert len(provider_server.requests) == 1


def test_a_second_tab_and_a_server_that_dies(chat, server, start, provider_server):
    provider_server.reply("Half an ", Hold())
    second = Chat(chat.page.context.new_page(), chat.page.url)
    second.shows(state="idle")
    chat.say("Hello")
    chat.shows("Hello", "Half an ", state="working")
    second.say("Me too")  # the thread is busy, so this tab follows it, and keeps its text
    second.shows("Hello", "Half an ", state="working")
    assert second.page.get_by_label("Message").input_value() == "Me too"

    server.kill()
    chat.expect("#state").to_have_text("Reconnecting…")
    start(server.port)
    chat.expect(".error").to_contain_text("The server stopped")
    provider_server.reply("A whole answer.")
    chat.click("Retry")
    chat.shows("Hello", "A whole answer.", state="idle")
    assert len(provider_server.requests) == 2
