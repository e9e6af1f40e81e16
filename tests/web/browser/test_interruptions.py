"""Stop, failures, waiting, a lost network and several tabs."""

import json
import subprocess
import sys
import threading
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import agents_sync
from agents_sync import Block, Limit, ProviderError, Runtime
from agents_sync.model import ThinkingChunk
from agents_sync.testing import call
from agents_sync.web import Reveal
from support import ROOT
from support.clocks import let_a_lease_pass
from support.provider_server import Hold
from support.waiting import wait_until
from support.web import Server

from .shop import one_framework, refund_tool

pytestmark = pytest.mark.browser

APP = """
import os, flask
from agents_sync import Agent, Runtime
from agents_sync.web.flask import blueprint
from support.clocks import LONG_LEASE

runtime = Runtime("sqlite:///chat.db", lease=LONG_LEASE)
agent = Agent("helper", model="openai:test-model", runtime=runtime)
app = flask.Flask("app")
app.register_blueprint(blueprint(agent, authorize=lambda *_: "ann", page=True), url_prefix="/chat")
app.run(port=int(os.environ["PORT"]))
"""


WORKER = """
import sys, threading
from agents_sync import Agent, Runtime
from agents_sync.testing import ScriptedModel
from support.clocks import LONG_LEASE

store, relay, thread_id, text = sys.argv[1:]
runtime = Runtime(store, relay=relay, lease=LONG_LEASE)
runtime.register(Agent("helper", model=ScriptedModel([text, threading.Event()]), runtime=runtime))
runtime.work(thread_id, "ann")
"""


def status(chat):
    return chat.site.agent.runtime.status(chat.thread_id, tenant_id="ann")


def test_stop_keeps_what_was_read_across_a_reload(make_agent, chat_with):
    chat = chat_with(make_agent(["Once upon a ", threading.Event()], "A whole story."))
    chat.say("A story, please.")
    chat.shows("A story, please.", "Once upon a", phase="working")
    chat.click("Stop")
    for _ in range(2):
        chat.shows("A story, please.", "Once upon a")
        chat.expect(".notice").to_contain_text("Stopped.")
        chat.page.reload()
    chat.click("Try again")
    chat.shows("A story, please.", "A whole story.")


def test_the_answer_comes_after_an_outage_longer_than_grace(make_agent, chat_with):
    chat = chat_with(make_agent(["One ", threading.Event()], "One two three."), grace=0.1)
    chat.say("Count.")
    chat.shows("Count.", "One", phase="working")
    chat.go_offline()
    chat.expect("#progress").to_contain_text("You are offline.")
    wait_until(lambda: status(chat).cancel_reason == "abandoned")
    chat.go_online()
    chat.shows("Count.", "One two three.")
    chat.expect(".notice").to_have_count(0)


@one_framework
def test_a_short_outage_loses_and_repeats_nothing(make_agent, chat_with):
    second, last = threading.Event(), threading.Event()
    chat = chat_with(make_agent(["One ", second, "two ", last, "three."]))
    chat.say("Count.")
    chat.shows("Count.", "One", phase="working")
    chat.go_offline()
    second.set()
    chat.expect("#progress").to_contain_text("You are offline.")
    chat.go_online()
    chat.shows("Count.", "One two", phase="working")
    last.set()
    chat.shows("Count.", "One two three.")


def test_a_server_that_is_killed_mid_answer(stack, tmp_path, provider_server, visit):
    env = {**provider_server.environ, "PYTHONPATH": str(Path(agents_sync.__file__).parents[1])}

    def start(port=None):
        server = Server(["-c", APP], tmp_path, env, port)
        return stack.enter_context(server).wait_until_up()

    provider_server.reply("Half an ", Hold())
    provider_server.reply("A whole answer.")
    chat = visit(server := start())
    chat.say("Hello")
    chat.shows("Hello", "Half an", phase="working")
    server.kill()
    chat.expect("#progress").to_contain_text("The server cannot be reached.")
    let_a_lease_pass(f"sqlite:///{tmp_path}/chat.db")
    start(server.port)
    chat.expect(".notice").to_contain_text("This answer was interrupted.")
    chat.click("Try again")
    chat.shows("Hello", "A whole answer.")


@one_framework
@pytest.mark.parametrize("reloads_first", [False, True])
def test_stop_while_offline_is_not_undone_on_return(make_agent, chat_with, reloads_first):
    chat = chat_with(make_agent(["One ", threading.Event()], "Unwanted."), grace=0.1)
    chat.say("Count.")
    chat.shows("Count.", "One", phase="working")
    url = chat.page.url
    chat.go_offline()
    chat.click("Stop")
    wait_until(lambda: status(chat).cancel_reason == "abandoned")
    if not reloads_first:
        with chat.page.expect_response("**/cancel"):
            chat.go_online()
    else:
        chat.page.route("**/cancel", lambda route: route.abort())
        chat.go_online()
        chat.page.goto("about:blank")
        chat.page.unroute("**/cancel")
    chat.page.goto(url)
    for _ in range(2):
        chat.expect(chat.button("Try again")).to_be_visible()
        chat.expect(".notice p").to_have_text("Stopped.")
        chat.shows("Count.", "One")
        chat.page.reload()


@one_framework
def test_a_message_written_offline_is_sent_on_return_or_given_back(make_agent, chat_with):
    chat = chat_with(make_agent("Hi."))
    chat.wait_for("idle")
    chat.go_offline()
    chat.say("Hello")
    chat.expect("#progress").to_contain_text("You are offline.")
    chat.click("Stop")
    chat.expect(chat.box).to_have_value("Hello")
    chat.click("Send")
    chat.expect("#progress").to_contain_text("You are offline.")
    chat.go_online()
    chat.shows("Hello", "Hi.")
    chat.expect(chat.box).to_have_value("")


@one_framework
def test_a_message_whose_reply_is_lost_is_not_run_twice(make_agent, chat_with):
    chat = chat_with(make_agent("Once.", "Twice."))

    def lose_the_reply(route):
        route.fetch()
        route.abort()

    chat.page.route("**/turns", lose_the_reply, times=1)
    chat.say("Hello")
    chat.shows("Hello", "Once.")


@one_framework
def test_a_hanging_model_is_explained_and_its_failure_keeps_the_message(make_agent, chat_with):
    give_up = threading.Event()
    reply = [ThinkingChunk("Hm."), give_up, ProviderError("SECRET", kind="timeout")]
    chat = chat_with(make_agent(reply, "Here."), reveal=Reveal(thinking=True))
    began = datetime.now()
    chat.page.clock.set_fixed_time(began)  # Its timers still run.
    chat.page.reload()  # so that the page uses that clock
    chat.say("Are you there?")
    chat.expect(".thinking").to_be_attached()  # No more comes, so the wait counts from `began`.
    chat.expect("#progress").to_have_text("Thinking…")
    for seconds, words in [(10, "Still waiting for the answer…"), (45, "taking longer than usual")]:
        chat.page.clock.set_fixed_time(began + timedelta(seconds=seconds))
        chat.expect("#progress").to_contain_text(words)
    chat.expect("#announcer").to_contain_text("taking longer than usual")

    give_up.set()
    for _ in range(2):
        chat.expect(".notice").to_contain_text("The model took too long to answer.")
        chat.shows("Are you there?")
        assert "SECRET" not in chat.page.content()
        chat.page.reload()
    chat.click("Try again")
    chat.shows("Are you there?", "Here.")


@one_framework
def test_a_message_that_is_blocked_or_too_long_goes_back_in_the_box(make_agent, chat_with):
    def no_secrets(text):
        if "password" in text:
            raise Block("A secret.")

    chat = chat_with(make_agent("Hi.", input_guardrails=[no_secrets]), max_body=1024, uploads=False)
    chat.say("Hello")
    chat.shows("Hello", "Hi.")
    for text, where, words in [
        ("My password", ".notice", "blocked by this assistant's rules"),
        ("x" * 1020, ".notice", "too large to send"),
        ("é" * 1000, "#composer-problem", "The limit is 1 kB."),
    ]:
        chat.say(text)
        chat.expect(where).to_contain_text(words)
        chat.expect(chat.box).to_have_value(text)
        chat.shows("Hello", "Hi.")
        chat.expect(".notice button").to_have_count(0)


@one_framework
def test_a_rate_limit_of_the_sites_own_is_not_retried(make_agent, chat_with):
    chat = chat_with(make_agent("Hi."))
    posts = []
    chat.page.route("**/turns", lambda route: posts.append(route.fulfill(status=429, body="Slow")))
    chat.say("Hello")
    chat.expect(".notice").to_contain_text("too many requests")
    chat.expect(chat.box).to_have_value("Hello")
    chat.shows()
    assert len(posts) == 1


@one_framework
def test_a_limit_is_told_in_the_applications_words(make_agent, stack, store, chat_with):
    limit = Limit(turns=1, per="month", message="Your free question is used up.")
    runtime = stack.enter_context(Runtime(store, limits=[limit]))
    chat = chat_with(make_agent("Hi.").with_runtime(runtime))
    chat.say("Hello")
    chat.shows("Hello", "Hi.")
    chat.say("More")
    chat.expect(".notice").to_have_text("Your free question is used up.")
    chat.expect(chat.box).to_have_value("More")
    chat.shows("Hello", "Hi.")


@one_framework
def test_a_full_server_is_waited_for(make_agent, chat_with):
    free = threading.Event()
    chat = chat_with(make_agent(["First.", free], "Second."), max_runs=1)
    chat.site.ask(tenant="bob").until("token")
    chat.say("Hello")
    chat.expect("#progress").to_contain_text("The assistant is busy.")
    free.set()
    chat.shows("Hello", "Second.")


@one_framework
def test_two_tabs_show_the_same_turn_and_one_answer_serves_both(make_agent, chat_with):
    paid, go_on = [], threading.Event()
    reply = ["One moment.", go_on, call("refund", order=1, euros=39)]
    first = chat_with(make_agent("Hi.", reply, "Paid.", tools=[refund_tool(paid)]))
    first.say("Hello")
    first.shows("Hello", "Hi.")
    second = first.another_tab()
    second.shows("Hello", "Hi.")
    second.box.fill("Half a thought")

    first.say("Refund it.")
    second.shows("Hello", "Hi.", "Refund it.", "One moment.", phase="working")
    go_on.set()
    first.wait_for("waiting")
    second.click("Approve")
    for tab in (first, second):
        tab.shows("Hello", "Hi.", "Refund it.", "One moment.", "Paid.")
    second.expect(second.box).to_have_value("Half a thought")
    assert paid == [39]


@one_framework
def test_a_run_outside_the_routes_is_followed_to_its_answer(make_agent, site_of, visit):
    go_on = threading.Event()
    elsewhere = make_agent(["One ", go_on, "two."])
    with elsewhere.stream("Count.", lambda event: None, thread_id="t", tenant_id="ann"):
        wait_until(lambda: elsewhere.runtime.history("t", tenant_id="ann"))
        chat = visit(site_of(make_agent()), "ui#t")
        chat.shows("Count.", phase="working")
        go_on.set()
        chat.shows("Count.", "One two.")


@one_framework
def test_a_queued_turn_says_so_across_a_reload(make_agent, stack, store, chat_with):
    runtime = stack.enter_context(Runtime(store, poll_interval=0.01, queue=lambda *ids: None))
    agent = make_agent("Done.").with_runtime(runtime)
    runtime.register(agent)
    chat = chat_with(agent, submit=True)
    chat.say("Audit my orders.")
    for _ in range(2):
        chat.expect("#progress").to_have_text("Waiting in the queue…")
        chat.shows("Audit my orders.", phase="working")
        chat.page.reload()
    runtime.work(chat.thread_id, "ann")
    chat.shows("Audit my orders.", "Done.")


def frames(*events):
    """A stream that breaks off after these events, as its worker's death leaves it."""
    fields = {"run_id": "r", "task_id": "t", "attempt": 1}
    lines = [json.dumps({**fields, **event, "type": f"agent.{event['type']}"}) for event in events]
    return {"content_type": "text/event-stream", "body": "".join(f"data: {x}\n\n" for x in lines)}


@one_framework
def test_a_recovered_runs_text_replaces_the_dead_half(make_agent, chat_with):
    chat = chat_with(make_agent())
    dead = [{"type": "model_call_started"}, {"type": "token", "text": "Dead half"}]
    fresh = [{**event, "task_id": "new"} for event in (dead[0], {**dead[1], "text": "Fresh"})]
    stream = frames(*dead, {"type": "run_recovered"}, *fresh)
    chat.page.route("**/turns", lambda route: route.fulfill(**stream))
    chat.page.route("**/events", lambda route: None)
    chat.say("Hello")
    chat.shows("Hello", "Fresh", phase="working")

    # Stop does not wait for a server that gives no reply.
    chat.page.route("**/cancel", lambda route: None)
    chat.click("Stop")
    chat.shows("Hello", "Fresh")
    chat.expect(".notice").to_have_text("Stopped.")


@one_framework
def test_a_stream_with_no_heartbeat_is_blamed_on_the_network(make_agent, site_of, visit):
    site = site_of(make_agent(["One ", threading.Event()]), heartbeat=600)
    chat = visit(site)
    # The page expects a heartbeat that does not come, and cannot connect again.
    chat.page.route(
        "**/settings.json*",
        lambda route: route.fulfill(json={**route.fetch().json(), "heartbeat": 0.1}),
    )
    chat.page.route("**/events", lambda route: None)
    chat.page.reload()
    chat.say("Count.")
    chat.expect("#progress").to_have_text("The server cannot be reached. Trying again…")


@one_framework
@pytest.mark.workers
@pytest.mark.filterwarnings("ignore:A cancelled run still holds")
def test_a_worker_that_is_killed_mid_answer(make_agent, stack, tmp_path, redis_server, chat_with):
    store = f"sqlite:///{tmp_path}/chat.db"
    runtime = stack.enter_context(Runtime(store, relay=redis_server.url, queue=lambda *ids: None))
    runtime.register(agent := make_agent("Yes.").with_runtime(runtime))
    chat = chat_with(agent, submit=True)
    chat.say("Hello")
    chat.expect("#progress").to_have_text("Waiting in the queue…")

    def write_and_die(text):
        command = [sys.executable, "-c", WORKER, store, redis_server.url, chat.thread_id, text]
        with subprocess.Popen(command, cwd=ROOT) as worker:
            try:
                chat.shows("Hello", text, phase="working")
            finally:
                worker.kill()

    write_and_die("Dead half")
    let_a_lease_pass(store)
    runtime.sweep()
    write_and_die("Fresh text")

    # The dead worker's lease has long to go, and Stop does not wait for it.
    chat.click("Stop")
    chat.expect(".notice p").to_have_text("Stopped.")
    chat.say("Anyone there?")
    chat.expect(".unread").to_contain_text("Will be answered next")
    let_a_lease_pass(store)
    runtime.sweep()
    runtime.work(chat.thread_id, "ann")
    chat.shows("Hello", "Anyone there?", "Yes.")
