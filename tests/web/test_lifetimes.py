"""When a run that nobody watches is cancelled, and when its tape is dropped."""

import gc
import os
import threading
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agents_sync import Skill, StoreError
from agents_sync._log import logger
from agents_sync.runtime import conversation_of
from agents_sync.store import MemoryStore
from agents_sync.streaming import kept_tapes, tape_cache
from agents_sync.web import Reveal
from agents_sync.web.sse import grace
from agents_sync.web.sse.source import FrameSource
from agents_sync.web.sse.streams import Streams, Visit
from support.provider_server import Hold
from support.waiting import PATIENCE, wait_until
from support.web import kinds, text_of


class Timers(dict):
    """Stands in for the watchdog: a grace period runs out when the test says so."""

    def after(self, seconds, callback):
        self[callback] = seconds
        return lambda: self.pop(callback, None)

    def wait_for(self, seconds):
        wait_until(lambda: list(self.values()) == seconds)

    def expire(self):
        callback, _ = self.popitem()
        callback().join()


@pytest.fixture
def timers(monkeypatch):
    monkeypatch.setattr(grace, "watchdog", timers := Timers())
    return timers


def start(session, grace=7):
    return Streams(5, grace, Reveal()).run(session, Visit("POST", None, nullcontext)).body


@pytest.mark.parametrize("path", ["/chat/t/turns", "/own", "/bare"])
def test_heartbeats_reveal_a_departure_while_the_provider_is_silent(
    serve, make_agent, provider_server, path
):
    provider_server.reply(Hold())
    site = serve(make_agent(model=provider_server.client()), grace=0)
    response = site.request("POST", path, {"input": "Hello"})
    response.until("model_call_started")
    request = provider_server.wait_for_request()
    assert [response.block() for _ in range(3)] == [[":"]] * 3
    assert not request.closed.is_set()
    response.close()
    assert request.closed.wait(PATIENCE)


def test_the_grace_begins_when_the_last_tab_leaves(serve, make_agent, timers):
    site = serve(make_agent(["One ", threading.Event()]), grace=7)
    first = site.ask()
    first.until("token")
    timers.wait_for([])
    first.close()
    timers.wait_for([7])
    [late] = timers
    tabs = [site.get("events"), site.get("events")]
    for tab in tabs:
        tab.until("token")
    assert not timers
    late().join()  # an expiry that was already on its way
    tabs[0].close()
    for _ in range(5):
        assert tabs[1].block() == [":"]
    assert (site.state(), timers) == ("running", {})
    tabs[1].close()
    timers.wait_for([7])
    timers.expire()
    wait_until(lambda: site.state() == "cancelled")


@pytest.fixture
def far_browser(serve, make_agent, monkeypatch, elsewhere):
    """Follows a run on a new site from another worker. Gives the site, and the response."""
    closed = threading.Event()
    close = FrameSource.close
    monkeypatch.setattr(FrameSource, "close", lambda self: (close(self), closed.set()))
    elsewhere()

    def follow(gate, grace=60):
        site = serve(make_agent(["One ", gate, "two."], "Next."), grace=7)
        first = site.ask()
        first.until("token")
        first.close()
        assert closed.wait(PATIENCE)
        closed.clear()
        response = serve(make_agent(), grace=grace).get("events", last_id=first.last_id)
        response.until("live_gap")
        response.leave = lambda: (response.close(), wait_until(closed.is_set))
        return site, response

    return follow


@pytest.fixture
def store(stack):
    return stack.enter_context(MemoryStore())


def lapse(store):
    """End every mark, as when nobody has renewed it."""
    read = store.thread
    store.thread = lambda id: (row := read(id)) and replace(row, watched=False)


def test_a_browser_on_another_worker_keeps_the_run(far_browser, timers, store):
    site, response = far_browser(threading.Event())
    wait_until(lambda: store.thread("t").watched)

    def outlives_a_period():
        timers.wait_for([7])
        timers.expire()
        return list(timers.values()) == [7] and site.state() == "running"

    assert outlives_a_period()
    assert outlives_a_period()
    assert [each.thread_id for each in site.agent.runtime.threads(tenant_id="ann")] == ["t"]
    response.leave()
    assert outlives_a_period()  # That browser has its own grace to come back in.
    lapse(store)
    assert not outlives_a_period()
    wait_until(lambda: site.state() == "cancelled")


def test_a_mark_is_renewed_twice_in_each_grace(monkeypatch):
    now, marks = [0.0], []
    monkeypatch.setattr(grace, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(grace, "spawn", lambda role, work: work())
    conversation = SimpleNamespace(mark_watched=lambda seconds: marks.append((now[0], seconds)))
    watcher, careless = grace.Watcher(conversation, 60), grace.Watcher(conversation, None)
    for now[0] in (0, 29, 30, 59):
        watcher.watch(None), careless.watch(None)
    assert marks == [(0, 90), (30, 90)]


def test_a_store_that_stumbles_cancels_no_watched_run(store, make_agent):
    def fail(*args):
        raise StoreError("Restarting.")

    (agent := make_agent("One.")).invoke("Hello", thread_id="t")
    conversation = conversation_of(agent.runtime, "t", None)
    assert not grace.is_marked(conversation)
    store.thread = fail
    assert grace.is_marked(conversation)


def test_a_grace_that_runs_out_as_the_runtime_closes_still_cancels(make_agent, timers):
    (agent := make_agent("One.")).invoke("Hello", thread_id="t")
    cancelled = threading.Event()
    period = grace.Grace("run", conversation_of(agent.runtime, "t", None), 7, cancelled.set)
    period.begin()
    [expire] = timers
    agent.runtime.close()
    expire().join()
    period.end()
    assert cancelled.is_set()


def test_a_repeated_request_continues_a_turn_that_was_left_but_not_one_that_was_stopped(
    serve, make_agent, timers
):
    replies = [["One ", threading.Event()], ["Two ", threading.Event()], "Whole."]
    site = serve(make_agent(*replies), grace=7)
    left = site.ask(request_id="r", thread="left")
    left.until("token")
    left.close()
    timers.wait_for([7])
    timers.expire()
    wait_until(lambda: site.state(thread="left") == "cancelled")
    stopped = site.ask(request_id="r")
    stopped.until("token")
    assert site.post("cancel").json()["cancel_reason"] == "requested"
    assert list(stopped)[-1]["cancel_reason"] == "requested"
    assert site.get("status", "left").json()["cancel_reason"] == "abandoned"
    assert list(site.get("events", "left"))[-1]["cancel_reason"] == "abandoned"

    assert kinds(site.ask(request_id="r")) == ["cancelled"]
    assert list(site.ask(request_id="r", thread="left"))[-1]["output"] == "Whole."


def test_a_head_request_is_no_watcher(serve, make_agent, timers):
    site = serve(make_agent(["One ", threading.Event()]), grace=7)
    first = site.ask()
    first.until("token")
    first.close()
    timers.wait_for([7])
    before = dict(timers)
    response = site.request("HEAD", "/chat/t/events")
    assert (response.status, response.block()) == (200, [])
    assert timers == before


def test_with_no_grace_the_run_goes_on(serve, make_agent, timers):
    gate = threading.Event()
    site = serve(make_agent(["One ", gate, "two."]), grace=None)
    first = site.ask()
    first.until("token")
    first.close()
    second = site.get("events", last_id=first.last_id)
    assert not timers
    gate.set()
    assert text_of(second) == "two."


@pytest.mark.parametrize(("closed", "seconds"), [(True, 7), (False, grace.FIRST_READ_SECONDS)])
def test_a_response_that_is_never_read_leaves_no_run(make_agent, timers, closed, seconds):
    session = make_agent([threading.Event()]).session("Hello")
    body = start(session)
    if closed:
        body.close()
    timers.wait_for([seconds])
    timers.expire()
    wait_until(lambda: session.status == "cancelled")


@pytest.mark.parametrize("reply", ["One.", ValueError("Broken.")])
def test_an_ended_run_keeps_neither_timer_nor_context(make_agent, timers, reply, monkeypatch):
    class User:
        pass

    def skill(query):
        if isinstance(reply, str):
            return reply
        raise type(reply)(*reply.args)

    monkeypatch.setattr(logger, "disabled", True)  # pytest keeps what is logged.
    user = User()
    agent = make_agent(skills=[Skill("s", implemented_by=skill)])
    session = agent.session("Hello", thread_id="t", context=user)
    run_id, alive = session.run_id, weakref.ref(user)
    assert b"-end\n" in b"".join(start(session))
    del session, user
    wait_until(lambda: gc.collect() >= 0 and alive() is None)
    assert kept_tapes.find(run_id)[1].outcome
    assert not timers


def test_the_tapes_of_ended_runs_are_bounded_in_size_and_age(make_agent, monkeypatch):
    monkeypatch.setattr(tape_cache, "KEPT_BYTES", 50_000)
    agent = make_agent(lambda request: "x" * 10_000)  # once as a token, once as the output
    sessions = [agent.session("Hello", thread_id=f"t{number}") for number in range(5)]
    for session in sessions:
        start(session).close()
        session.result()

    def kept():
        return [kept_tapes.find(each.run_id) is not None for each in sessions]

    assert kept() == [False, False, False, True, True]
    monkeypatch.setattr(tape_cache, "KEPT_SECONDS", 0)
    assert not any(kept())


def test_a_refused_run_leaves_no_tape(make_agent):
    session = make_agent().session(" ", thread_id="t")
    with pytest.raises(ValueError, match="blank"):
        start(session)
    assert kept_tapes.find(session.run_id) is None


def test_an_output_with_no_json_form_still_ends_the_stream(serve, make_agent, caplog):
    site = serve(make_agent(output_type=object, skills=[Skill("s", implemented_by=lambda q: os)]))
    assert kinds(site.request("GET", "/own"))[-1] == "failed"
    assert "no JSON form" in caplog.text
