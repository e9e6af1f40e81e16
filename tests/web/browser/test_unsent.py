"""What the visitor wrote is neither lost nor sent twice, wherever they go meanwhile."""

import threading

import pytest

from agents_sync import Block
from support.waiting import wait_until

from .shop import PICTURE, echo, one_framework

pytestmark = [pytest.mark.browser, one_framework]


def go_to(chat, title):
    if title == "New chat":
        chat.new_chat()
    else:
        chat.page.get_by_role("link", name=title).click()
    chat.expect("#threads [aria-current]").to_have_text([] if title == "New chat" else [title])


def test_a_file_that_was_sent_is_not_attached_to_the_next_new_chat(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.wait_for("idle")
    chat.attach(PICTURE)
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle crack.png")
    go_to(chat, "New chat")
    chat.say("Toaster")
    chat.shows("Toaster", "Re: Toaster")


def test_a_message_on_its_way_is_still_sent_when_another_chat_is_opened(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    chat.expect("#threads a").to_have_text(["Kettle"])
    chat.attach(PICTURE)
    chat.go_offline()
    chat.say("Look")
    go_to(chat, "New chat")
    chat.go_online()
    go_to(chat, "Kettle")
    chat.shows("Kettle", "Re: Kettle", "Look", "Re: Look crack.png")
    chat.page.reload()
    chat.wait_for("idle")
    chat.expect(chat.box).to_have_value("")


def test_a_message_that_is_blocked_in_the_background_is_kept(make_agent, chat_with):
    decide = threading.Event()

    def no_secrets(text):
        if "password" in text:
            decide.wait()
            raise Block("A secret.")

    chat = chat_with(make_agent(echo, input_guardrails=[no_secrets]))
    try:
        chat.say("Kettle")
        chat.shows("Kettle", "Re: Kettle")
        with chat.page.expect_response("**/turns"):
            chat.say("My password")
        go_to(chat, "New chat")
    finally:
        decide.set()
    chat.expect(chat.box).to_have_value("")
    go_to(chat, "Kettle")
    chat.expect(chat.box).to_have_value("My password")


def test_a_turn_from_another_device_does_not_decide_what_comes_back(make_agent, chat_with):
    def no_secrets(text):
        if "password" in text:
            raise Block("A secret.")

    agent = make_agent(echo, input_guardrails=[no_secrets])
    chat = chat_with(agent)
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    agent.invoke("Lid", thread_id=chat.thread_id, tenant_id="ann")
    chat.say("My password")
    chat.shows("Kettle", "Re: Kettle", "Lid", "Re: Lid")
    chat.expect(chat.box).to_have_value("My password")

    agent.runtime.rewind(chat.thread_id, 2, tenant_id="ann")
    chat.say("Toaster")
    chat.shows("Toaster", "Re: Toaster")
    chat.expect(chat.box).to_have_value("")


def test_a_double_click_on_stop_does_not_send_the_draft(make_agent, chat_with):
    chat = chat_with(make_agent(["One ", threading.Event()], echo))
    chat.say("Count.")
    chat.shows("Count.", "One", phase="working")
    chat.box.fill("Half a thought")
    chat.click("Stop")
    chat.wait_for("idle")
    # The second click comes just after Send has taken the place of Stop.
    chat.page.locator("#send").evaluate("""(send) => send.dispatchEvent(
        new MouseEvent("click", { detail: 2, bubbles: true, cancelable: true }))""")
    assert chat.box.input_value() == "Half a thought"


def test_stop_reaches_a_turn_whose_reply_was_lost(make_agent, chat_with):
    chat = chat_with(make_agent(["One ", threading.Event()]), grace=None)
    held = []
    chat.page.route("**/turns", lambda route: held.append(route))
    chat.say("Count.")
    chat.click("Stop")
    wait_until(lambda: chat.page.title() and held)  # Playwright calls handlers only while in use.
    [route] = held
    thread_id, request_id = chat.thread_id, route.request.post_data_json["request_id"]
    turn = {"thread_id": thread_id, "tenant_id": "ann", "request_id": request_id}
    with chat.site.agent.session("Count.", **turn) as session:
        next(text := session.iter_text())
        route.abort()
        # The notice is drawn at the click, so it does not show that the Stop has arrived.
        runtime = chat.site.agent.runtime
        wait_until(lambda: runtime.status(thread_id, tenant_id="ann").state == "cancelled")
        text.close()
    chat.shows("Count.", "One")
    chat.expect(".notice").to_contain_text("Stopped.")
    assert chat.thread_id == thread_id


def test_escape_in_an_input_method_keeps_the_edit(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    chat.click("Edit message")
    editor = chat.page.get_by_label("Edited message")
    editor.fill("やかん")
    editor.dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    chat.expect(editor).to_have_value("やかん")


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_reload_just_after_send_leaves_the_message_once(make_agent, chat_with, has_arrived):
    chat = chat_with(make_agent("Once.", "Twice."))
    held = []
    chat.page.route("**/turns", lambda route: held.append(has_arrived and route.fetch()), times=1)
    chat.say("Hello")
    wait_until(lambda: chat.page.title() and held)
    chat.page.reload()
    chat.shows("Hello", "Once.")
    chat.expect(chat.box).to_have_value("")
    assert len(chat.site.agent.runtime.history(chat.thread_id, tenant_id="ann")) == 2


def test_a_reload_does_not_send_a_message_without_its_files(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.attach(PICTURE)
    chat.page.route("**/turns", lambda route: None, times=1)
    with chat.page.expect_request("**/turns"):
        chat.say("Look")
    chat.page.reload()
    chat.expect(chat.box).to_have_value("Look")
    chat.shows()


def lose_the_reply(chat, name):
    """The next POST to this route takes effect. The list gets it, with its reply held back."""
    held = []
    chat.page.route(f"**/{name}", lambda route: (route.fetch(), held.append(route)), times=1)
    return held


@pytest.mark.parametrize("reloads", [False, True])
def test_waiting_messages_come_back_though_the_reply_to_stop_is_lost(
    make_agent, chat_with, reloads
):
    chat = chat_with(make_agent(["One", threading.Event()]))
    chat.say("Again")
    chat.shows("Again", "One", phase="working")
    for text in "Again", "And again":
        chat.box.fill(text)
        chat.box.press("Enter")
    chat.expect(chat.button("Take back")).to_have_count(2)
    held = lose_the_reply(chat, "cancel")
    chat.click("Stop")
    wait_until(lambda: chat.page.title() and held)
    if reloads:
        chat.page.reload()
    else:
        held[0].abort()
    for _ in range(2):
        chat.expect(chat.button("Try again")).to_be_visible()
        chat.expect(chat.box).to_have_value("Again\n\nAnd again")
        chat.page.reload()


def test_stop_does_not_leave_a_message_in_both_the_box_and_the_history(make_agent, chat_with):
    chat = chat_with(make_agent("Hi."))
    held = lose_the_reply(chat, "turns")
    chat.say("Hello")
    wait_until(lambda: chat.page.title() and held)
    chat.box.fill("Half a thought")
    chat.click("Stop")
    held[0].abort()
    chat.shows("Hello", "Hi.")
    chat.expect(chat.box).to_have_value("Half a thought")


def test_stop_gives_a_waiting_message_back_once_though_its_reply_was_lost(make_agent, chat_with):
    chat = chat_with(make_agent(["One", threading.Event()]))
    chat.say("First")
    chat.shows("First", "One", phase="working")
    held = lose_the_reply(chat, "turns")
    chat.box.fill("Second")
    chat.box.press("Enter")
    wait_until(lambda: chat.page.title() and held)
    chat.click("Stop")
    held[0].abort()
    chat.expect(chat.button("Try again")).to_be_visible()
    chat.expect(chat.box).to_have_value("Second")


def test_deleting_a_conversation_keeps_the_new_chats_draft(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    go_to(chat, "New chat")
    chat.box.fill("Half a thought")
    go_to(chat, "Kettle")
    chat.box.fill("About the kettle")
    chat.page.locator("#threads li button").last.click()
    chat.click("Delete")
    chat.shows()
    chat.expect(chat.box).to_have_value("Half a thought")


@pytest.mark.parametrize("text", ["My password", "Look"])
def test_a_reload_while_a_guardrail_decides_leaves_the_message_once(make_agent, chat_with, text):
    decide = threading.Event()

    def no_secrets(text):
        if text != "Kettle":
            decide.wait()
        if "password" in text:
            raise Block("A secret.")

    chat = chat_with(make_agent(echo, input_guardrails=[no_secrets]))
    try:
        chat.say("Kettle")
        chat.shows("Kettle", "Re: Kettle")
        chat.attach(PICTURE)
        if text == "Look":  # The server has it, but the page never hears so.
            chat.page.evaluate("""() => {
                const real = fetch;
                window.fetch = (...given) => real(...given).then(() => new Promise(() => {}));
            }""")
        with chat.page.expect_response("**/turns"):
            chat.say(text)
        chat.page.reload()
        chat.wait_for("working")
    finally:
        decide.set()
    answered = ["Look", "Re: Look crack.png"] if text == "Look" else []
    for _ in range(2):
        chat.shows("Kettle", "Re: Kettle", *answered)
        chat.expect(chat.box).to_have_value("" if answered else text)
        chat.page.reload()
