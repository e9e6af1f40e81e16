"""Scrolling, long conversations, the keyboard and phones."""

import threading

import pytest

from agents_sync.web import Page
from support.browser import PHONE

from .shop import one_framework

pytestmark = [pytest.mark.browser, one_framework]

TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def lines(first, last):
    return "".join(f"Line {number}.\n\n" for number in range(first, last + 1))


def top_of(chat, text):
    chat.page.evaluate(TWO_FRAMES)
    return chat.text(text).bounding_box()["y"]


def test_the_view_follows_the_answer_until_the_reader_scrolls_up(make_agent, chat_with):
    more, last = threading.Event(), threading.Event()
    chat = chat_with(make_agent([lines(1, 60), more, lines(61, 90), last, lines(91, 120)]))
    chat.say("Go on.")
    chat.expect(chat.text("Line 60.")).to_be_in_viewport()

    chat.page.locator("#scroller").evaluate("(box) => box.scrollBy(0, -30)")
    before = top_of(chat, "Line 55.")
    more.set()
    chat.expect(chat.text("Line 90.")).to_be_attached()
    assert top_of(chat, "Line 55.") == before

    chat.click("Go to the latest message")
    last.set()
    chat.wait_for("idle")
    chat.expect(chat.text("Line 120.")).to_be_in_viewport()


def test_history_comes_in_pages_and_a_turn_brings_only_itself(make_agent, site_of, visit):
    earlier = make_agent(lambda request: f"**Answer** to {request.messages[-1].text}")
    for number in range(50):
        earlier.invoke(f"question {number}", thread_id="long", tenant_id="ann")
    chat = visit(site_of(make_agent("The end.")), "ui#long")
    chat.expect(chat.text("Answer to question 49")).to_be_in_viewport()
    chat.expect(".turn").to_have_count(20)

    # Nearing the top brings more, and leaves in its place what was being read.
    before = chat.page.locator("#scroller").evaluate("""(box) => {
        box.scrollTop = 0;
        return box.querySelector(".bubble").getBoundingClientRect().y;
    }""")
    chat.expect(".turn").to_have_count(40)
    assert top_of(chat, "question 30") == pytest.approx(before, abs=1)
    chat.page.locator("#scroller").evaluate("(box) => box.scrollTo(0, 0)")
    chat.expect(".turn").to_have_count(50)
    chat.expect(".earlier").to_have_count(0)

    chat.page.locator(".turn:not(:last-child)").evaluate_all("""(turns) => {
        window.changes = 0;
        const observer = new MutationObserver((records) => (window.changes += records.length));
        const everything = { subtree: true, childList: true, attributes: true };
        for (const turn of turns) observer.observe(turn, everything);
        window.firstTurn = turns[0];
    }""")
    with chat.page.expect_request("**/history?*") as fetched:
        chat.say("One more.")
    messages = chat.page.request.get(fetched.value.url).json()["messages"]
    assert {message["turn"] for message in messages} == {50, 51}
    chat.wait_for("idle")
    chat.expect(chat.text("The end.")).to_be_in_viewport()
    assert chat.page.evaluate("[window.changes, window.firstTurn.isConnected]") == [0, True]


def test_the_keyboard_alone_sends_stops_and_edits(make_agent, chat_with):
    chat = chat_with(make_agent(["Well", threading.Event()], "**Hi** there."))
    keys = chat.page.keyboard
    chat.expect(chat.box).to_be_focused()
    for key in ["a", "Shift+Enter", "b", "Enter"]:
        keys.press(key)
    chat.shows("a\nb", "Well", phase="working")
    chat.text("Well").click()
    keys.press("Escape")
    chat.shows("a\nb", "Well")
    chat.expect(chat.button("Try again")).to_be_visible()

    for _ in range(5):  # past Attach, Try again, Regenerate and Copy
        keys.press("Shift+Tab")
    chat.expect(chat.button("Edit message")).to_be_focused()
    for key in ["Enter", "Escape", "Enter", "c", "Enter"]:
        keys.press(key)
    chat.shows("a\nbc", "Hi there.")
    chat.expect(chat.box).to_be_focused()
    chat.expect("#announcer p:last-child").to_have_text("Hi there.")


def test_on_a_phone_the_list_is_a_drawer_and_nothing_overflows(make_agent, site_of, visit):
    word = "wide" * 60
    reply = f"{word}\n\n```\n{word}\n```\n\n| a | b |\n|---|---|\n| {word} | {word} |"
    site = site_of(make_agent(reply), page=Page(suggestions=["Refund my order, and do it soon"]))
    chat = visit(site, viewport=PHONE, is_mobile=True, has_touch=True)
    chat.box.fill(word)
    chat.box.press("Enter")
    chat.expect(chat.box).to_have_value(f"{word}\n")
    chat.button("Send").tap()
    chat.expect(".text td").to_have_count(2)
    for box in ("html", "#scroller"):
        assert chat.page.locator(box).evaluate("(box) => box.scrollWidth - box.clientWidth") == 0

    chat.expect("#sidebar").to_be_hidden()
    chat.button("Conversations").tap()
    chat.expect("#threads a").to_be_in_viewport()
    chat.page.locator("#sidebar .new-chat").tap()
    chat.expect("#sidebar").to_be_hidden()
    chat.shows()

    # A tap on the dimmed area closes the drawer, and presses nothing beneath it.
    box = chat.page.locator("#suggestions button").bounding_box()
    chat.button("Conversations").tap()
    chat.page.touchscreen.tap(box["x"] + box["width"] - 20, box["y"] + box["height"] / 2)
    chat.expect("#sidebar").to_be_hidden()
    chat.page.evaluate(TWO_FRAMES)
    chat.expect("#welcome").to_be_visible()
    assert len(site.agent.runtime.threads(tenant_id="ann")) == 1


def test_the_newest_chat_is_a_few_keys_from_the_box(make_agent, site_of, visit):
    agent = make_agent(lambda request: "Yes.")
    for title in ["Oldest", "Older", *["Newest"] * 10]:
        agent.invoke(title, thread_id=title, tenant_id="ann")
    chat = visit(site_of(agent), "ui#Newest")
    chat.expect("#threads a").to_have_count(3)
    chat.expect(chat.box).to_be_focused()
    for key in ["Tab"] * 3:  # past New chat and Search
        chat.page.keyboard.press(key)
    chat.expect(chat.page.get_by_role("link", name="Newest")).to_be_focused()
    for key in ["ArrowDown", "ArrowDown", "Enter"]:
        chat.page.keyboard.press(key)
    chat.shows("Oldest", "Yes.")
    chat.expect(chat.box).to_be_focused()
