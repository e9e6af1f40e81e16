"""When a run that nobody watches is cancelled, and when its window is freed."""

import gc
import os
import threading
import weakref
from contextlib import nullcontext

import pytest

from agents_sync import Skill
from agents_sync.web import Reveal, follower, grace, window
from agents_sync.web.streams import Streams, Visit
from agents_sync.web.window import Access, Windows, windows
from support.provider_server import Hold
from support.waiting import PATIENCE, wait_until
from support.web import kinds, text_of

ANYONES = Access(None, None, Reveal())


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


def test_a_browser_on_another_worker_keeps_the_run(serve, make_agent, timers, store, monkeypatch):
    site = serve(make_agent(["One ", threading.Event()]), grace=7)
    other = serve(make_agent(), grace=0.04)
    first = site.ask()
    first.until("token")
    first.close()
    monkeypatch.setattr(follower, "windows", Windows())
    closed = threading.Event()
    close = follower.Follower.close
    monkeypatch.setattr(follower.Follower, "close", lambda self: (close(self), closed.set()))
    second = other.get("events", last_id=first.last_id)
    for _ in range(3):
        timers.wait_for([7])
        wait_until(lambda: store.threads(" web"))
        timers.expire()
        assert site.state() == "running"
    assert [each.thread_id for each in site.agent.runtime.threads(tenant_id="ann")] == ["t"]

    second.close()
    assert closed.wait(PATIENCE)
    wait_until(lambda: (timers and timers.expire()) or site.state() == "cancelled")
    wait_until(lambda: not store.threads(" web"))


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


def test_an_ended_run_keeps_neither_timer_nor_context(make_agent, timers):
    class User:
        pass

    user = User()
    session = make_agent("One.").session("Hello", context=user)
    run_id, alive = session.run_id, weakref.ref(user)
    assert b"agent.completed" in b"".join(start(session))
    del session, user
    wait_until(lambda: gc.collect() >= 0 and alive() is None)
    assert windows.find(run_id, ANYONES).ended
    assert not timers


def test_ended_windows_are_bounded_in_size_and_age(make_agent, monkeypatch):
    monkeypatch.setattr(window, "KEPT_BYTES", 50_000)
    agent = make_agent(lambda request: "x" * 10_000)  # once as a token, once as the output
    sessions = [agent.session("Hello") for _ in range(5)]
    for session in sessions:
        start(session).close()
        session.result()

    def kept():
        return [windows.find(each.run_id, ANYONES) is not None for each in sessions]

    assert kept() == [False, False, False, True, True]
    monkeypatch.setattr(window, "KEPT_SECONDS", 0)
    assert not any(kept())


def test_a_refused_run_leaves_no_window(make_agent):
    session = make_agent().session(" ")
    with pytest.raises(ValueError, match="blank"):
        start(session)
    assert windows.find(session.run_id, ANYONES) is None


def test_an_output_with_no_json_form_still_ends_the_stream(serve, make_agent, caplog):
    site = serve(make_agent(output_type=object, skills=[Skill("s", implemented_by=lambda q: os)]))
    assert kinds(site.request("GET", "/own"))[-1] == "failed"
    assert "no JSON form" in caplog.text
