"""What the visitor wrote is neither lost nor sent twice, wherever they go meanwhile."""

import threading

import pytest

from agents_sync import Block
from agents_sync.web import Page
from support.waiting import wait_until

from .shop import one_framework, png

pytestmark = [pytest.mark.browser, one_framework]

PICTURE = {"name": "crack.png", "mimeType": "image/png", "buffer": png()}


def echo(request):
    message = request.messages[-1]
    return " ".join([f"Re: {message.text}", *(file.name for file in message.files)])


def go_to(chat, title):
    if title == "New chat":
        chat.new_chat()
    else:
        chat.page.get_by_role("link", name=title).click()
    chat.expect("#threads [aria-current]").to_have_text([] if title == "New chat" else [title])


def attach(chat):
    chat.page.locator("#picker").set_input_files(PICTURE)
    chat.expect("#attachments img").to_have_count(1)


def test_a_file_that_was_sent_is_not_attached_to_the_next_new_chat(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.wait_for("idle")
    attach(chat)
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
    chat.go_offline()
    attach(chat)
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


def test_a_first_message_is_in_the_box_after_signing_in(make_agent, site_of, visit):
    chat = visit(site_of(make_agent(echo), page=Page(sign_in_url="/login")), name=None)
    url = chat.page.url
    chat.say("Hello")
    chat.page.get_by_role("link", name="Sign in").click()
    chat.page.wait_for_url("**/login")
    chat.page.context.add_cookies([{"name": "visitor", "value": "ann", "url": url}])
    chat.page.goto(url)
    chat.expect(chat.box).to_have_value("Hello")
    chat.click("Send")
    chat.shows("Hello", "Re: Hello")


def test_a_double_click_on_stop_does_not_send_the_draft(make_agent, chat_with):
    chat = chat_with(make_agent(["One ", threading.Event()], echo))
    chat.say("Count.")
    chat.shows("Count.", "One", phase="working")
    chat.box.fill("Half a thought")
    chat.click("Stop")
    chat.wait_for("idle")
    # The second click comes just after Send has taken the place of Stop.
    chat.page.evaluate("""() => document.querySelector("#send").dispatchEvent(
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
        chat.expect(".notice").to_contain_text("Stopped.")
        text.close()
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
