"""Typing during an answer, staff, turns that start by themselves, thumbs and sources."""

import re
import threading

import pytest

from agents_sync import Runtime, Source, ThreadQueue
from agents_sync.testing import call
from support.waiting import wait_until

from .shop import PICTURE, echo, one_framework, refund_tool

pytestmark = pytest.mark.browser


def type_ahead(chat, text):
    chat.box.fill(text)
    chat.box.press("Enter")


def test_a_message_during_an_answer_steers_it(make_agent, chat_with):
    first, second = threading.Event(), threading.Event()
    chat = chat_with(make_agent(["To Oslo.", first], ["To Bergen.", second]))
    chat.say("Where is it?")
    chat.shows("Where is it?", "To Oslo.", phase="working")
    type_ahead(chat, "No, the other one.")
    chat.expect(".unread").to_contain_text("Will be read during this answer")
    first.set()
    texts = "Where is it?", "To Oslo.", "No, the other one.", "To Bergen."
    for _ in range(2):
        chat.shows(*texts, phase="working")
        chat.expect(".unread").to_have_count(0)
        chat.page.reload()
    second.set()
    chat.shows(*texts)
    chat.expect(".turn").to_have_count(1)


@one_framework
def test_a_queued_message_is_answered_next_unless_it_is_taken_back(make_agent, chat_with):
    go_on = threading.Event()
    chat = chat_with(make_agent(["One.", go_on], echo), if_busy="queue")
    chat.say("First")
    chat.shows("First", "One.", phase="working")
    type_ahead(chat, "Second")
    type_ahead(chat, "Third")
    chat.expect(".unread small span").to_have_text(["Will be answered next"] * 2)
    chat.button("Take back").first.click()
    chat.expect(chat.box).to_have_value("Second")
    go_on.set()
    chat.shows("First", "One.", "Third", "Re: Third")
    chat.expect(".unread").to_have_count(0)


@one_framework
def test_stop_gives_the_waiting_messages_back(make_agent, chat_with):
    chat = chat_with(make_agent(["One", threading.Event()]))
    chat.say("First")
    chat.shows("First", "One", phase="working")
    type_ahead(chat, "Second")
    chat.attach(PICTURE)
    type_ahead(chat, "Third")
    chat.expect(chat.button("Take back")).to_have_count(2)
    chat.click("Stop")
    chat.expect(chat.box).to_have_value("Second\n\nThird")
    chat.shows("First", "One")
    chat.expect(".unread").to_have_count(0)
    chat.expect("#attachments img").to_have_count(1)


@one_framework
def test_a_turn_that_follows_a_stop_at_once_is_not_shown_as_stopped(make_agent, chat_with):
    chat = chat_with(make_agent(["One", threading.Event()], ["Two", threading.Event()]))
    chat.say("First")
    chat.shows("First", "One", phase="working")
    status = re.compile("/status$")
    chat.page.route(status, lambda route: route.abort())
    with chat.page.expect_response("**/cancel"):
        chat.click("Stop")
    chat.site.ask("Second", thread=chat.thread_id).until("token")
    chat.page.unroute(status)
    chat.shows("First", "One", "Second", "Two", phase="working")


@one_framework
def test_a_message_that_meets_another_devices_turn_waits_for_it(make_agent, chat_with):
    go_on = threading.Event()
    chat = chat_with(make_agent("Hi.", ["From afar", go_on], echo), if_busy="queue")
    chat.say("Hello")
    chat.shows("Hello", "Hi.")
    chat.page.route("**/status?version=*", lambda route: route.fulfill(status=204))
    chat.site.ask("Me first", thread=chat.thread_id).until("token")
    chat.say("Me too")
    chat.shows("Hello", "Hi.", "Me first", "From afar", phase="working")
    chat.expect(".unread .bubble").to_have_text("Me too")
    chat.page.unroute("**/status?version=*")
    go_on.set()
    chat.shows("Hello", "Hi.", "Me first", "From afar", "Me too", "Re: Me too")


@one_framework
def test_a_message_waits_behind_a_decision_of_staff(make_agent, chat_with):
    agent = make_agent(call("refund", order=1, euros=39), tools=[refund_tool([])])
    chat = chat_with(agent, may_answer=lambda request, pending: False)
    chat.say("Refund it.")
    chat.wait_for("waiting")
    type_ahead(chat, "Any news?")
    chat.expect(".unread").to_contain_text("Will be answered after the decision")
    chat.expect(".card").to_be_visible()


@one_framework
def test_staff_take_over_and_the_chat_says_who_is_speaking(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    runtime = chat.site.agent.runtime
    chat.say("Hello")
    chat.shows("Hello", "Re: Hello")
    key = {"thread_id": chat.thread_id, "tenant_id": "ann"}
    runtime.take_over(by="Eva", **key)
    runtime.append(text="This is Eva.", by="Eva", **key)
    chat.expect("#presence").to_have_text("You are talking to Eva")
    chat.expect(".speaker b").to_have_text(["Eva"])
    chat.expect("#announcer").to_contain_text("This is Eva.")
    chat.say("Thanks")
    chat.shows("Hello", "Re: Hello", "This is Eva.", "Thanks")
    chat.expect(chat.button("Regenerate")).to_have_count(0)

    runtime.hand_back(**key)
    chat.expect("#presence").to_have_count(0)
    chat.say("Bye")
    chat.shows("Hello", "Re: Hello", "This is Eva.", "Thanks", "Bye", "Re: Bye")
    chat.expect(".speaker b").to_have_text(["Eva", "Assistant"])
    chat.expect(chat.button("Edit message")).to_have_count(2)  # The first would remove Eva's.


@one_framework
def test_a_turn_that_the_application_starts_appears(make_agent, stack, store, chat_with):
    go_on = threading.Event()
    runtime = stack.enter_context(Runtime(store, queue=ThreadQueue()))
    agent = make_agent("Hi.", ["It has ", go_on, "arrived."]).with_runtime(runtime)
    runtime.register(agent)
    chat = chat_with(agent)
    chat.say("Hello")
    chat.shows("Hello", "Hi.")
    key = {"thread_id": chat.thread_id, "tenant_id": "ann", "hidden": True}
    agent.submit("SECRET: check the parcel.", **key)
    try:
        chat.shows("Hello", "Hi.", "It has", phase="working")
    finally:
        go_on.set()
    chat.shows("Hello", "Hi.", "It has arrived.")
    chat.expect(".turn:last-child .speaker b").to_have_text("Assistant")
    assert "SECRET" not in chat.page.locator(".window").inner_html()


@one_framework
def test_an_idle_chat_asks_at_least_every_two_seconds_and_holds_no_stream(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.page.add_init_script("""
        window.waits = [];
        const set = setTimeout;
        window.setTimeout = (action, ms) => (waits.push(ms), set(action, ms));
    """)
    chat.say("Hello")
    chat.shows("Hello", "Re: Hello")
    chat.page.reload()
    chat.shows("Hello", "Re: Hello")
    chat.expect("#threads a").to_have_count(1)
    with chat.page.expect_response("**/status?version=*") as poll:
        pass
    assert poll.value.status == 204
    urls = []
    chat.page.on("request", lambda request: urls.append(request.url))
    chat.page.evaluate("waits.length = 0")
    wait_until(lambda: chat.page.title() and len(urls) > 1)
    assert all("/status?version=" in url for url in urls)
    # The longer timers are the time-outs of its requests.
    assert {ms for ms in chat.page.evaluate("waits") if ms < 20_000} == {1500}


def test_thumbs_and_a_comment_are_stored(make_agent, chat_with):
    chat = chat_with(make_agent(echo), feedback=True)
    chat.say("Hello")
    chat.click("Good answer")
    chat.expect(chat.button("Good answer")).to_have_attribute("aria-pressed", "true")
    chat.click("Bad answer")
    chat.page.get_by_label("What went wrong?").fill("Too short.")
    with chat.page.expect_response("**/rate") as rated:
        chat.click("Send feedback")
    assert rated.value.request.post_data_json["comment"] == "Too short."
    answer = chat.site.agent.runtime.history(chat.thread_id, tenant_id="ann")[-1]
    assert answer.rating == -1

    chat.page.reload()
    chat.expect("[aria-pressed=true]").to_have_accessible_name("Bad answer")
    chat.click("Bad answer")
    chat.expect("[aria-pressed=true]").to_have_count(0)


@one_framework
def test_cited_sources_are_listed_as_text_with_safe_links(make_agent, chat_with):
    def search_help() -> list[Source]:
        """Search the help articles."""
        return [
            Source("Unused", "https://shop.example/unused", "Nothing."),
            Source("<b>Returns</b>", "https://shop.example/returns", "30 days."),
            Source("Warranty", "javascript:alert(1)", "Two years."),
        ]

    answer = "30 days [2], or two years [3]."
    chat = chat_with(make_agent(call("search_help"), answer, tools=[search_help]))
    chat.say("Can I return it?")
    for _ in range(2):
        chat.shows("Can I return it?", answer)
        chat.expect(".sources li").to_have_text(["2<b>Returns</b>shop.example", "3Warranty"])
        for link in ".sources a", "cite a":
            chat.expect(link).to_have_attribute("href", "https://shop.example/returns")
        chat.page.reload()
