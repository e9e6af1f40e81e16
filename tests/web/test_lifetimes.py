"""When a run that nobody watches is cancelled, and when its window is freed."""

import gc
import os
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from agents_sync import Skill, StoreError
from agents_sync.store.base import Claim, Write
from agents_sync.web import Reveal, follower, grace, marks, window
from agents_sync.web.streams import Streams, Visit
from agents_sync.web.threads import Thread, storage_of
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


@pytest.fixture
def far_browser(serve, make_agent, monkeypatch):
    """Follows a run on a new site from another worker. Gives the site, and the response."""
    closed = threading.Event()
    close = follower.Follower.close
    monkeypatch.setattr(follower.Follower, "close", lambda self: (close(self), closed.set()))
    monkeypatch.setattr(follower, "windows", Windows())

    def follow(gate, grace=60):
        site = serve(make_agent(["One ", gate, "two."], "Next."), grace=7)
        first = site.ask()
        first.until("token")
        first.close()
        response = serve(make_agent(), grace=grace).get("events", last_id=first.last_id)
        response.until("live_gap")
        response.leave = lambda: (response.close(), wait_until(closed.is_set))
        return site, response

    return follow


def lapse(store):
    """As when nobody has renewed them."""
    rows = store.threads(" web")
    assert rows
    for row in rows:
        store.commit(Claim(thread=row, lease=1), Write(release=True))


def test_a_browser_on_another_worker_keeps_the_run(far_browser, timers, store):
    site, response = far_browser(threading.Event())

    def outlives_a_period():
        timers.wait_for([7])
        timers.expire()
        return list(timers.values()) == [7] and site.state() == "running"

    assert outlives_a_period()
    assert outlives_a_period()
    assert [each.thread_id for each in site.agent.runtime.threads(tenant_id="ann")] == ["t"]
    response.leave()
    assert outlives_a_period()  # that browser has its own grace to come back in
    lapse(store)
    assert not outlives_a_period()
    wait_until(lambda: site.state() == "cancelled")
    assert store.threads(" web") == []


def test_a_mark_is_renewed_and_one_that_lapsed_is_replaced(store, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(marks, "time", SimpleNamespace(monotonic=lambda: now[0]))
    renewals, standing = [], store.standing
    store.standing = lambda claims, renew: renewals.append(renew) or standing(claims, renew=renew)
    mark = marks.Mark(store, "abc", grace=60)
    for now[0] in (0, 29, 30, 59):
        mark.keep()
    assert (renewals, marks.sweep(store)) == ([True], {"abc"})
    lapse(store)
    assert marks.sweep(store) == set()
    now[0] = 60
    mark.keep()
    assert marks.sweep(store) == {"abc"}


def test_a_store_that_stumbles_cancels_no_watched_run(far_browser, timers, store):
    def fail(*args):
        raise StoreError("Restarting.")

    site, _ = far_browser(threading.Event())
    timers.wait_for([7])
    store.thread = store.threads = fail
    timers.expire()
    del store.thread, store.threads
    assert (list(timers.values()), site.state()) == ([7], "running")


@pytest.mark.parametrize("end", ["outcome", "deletion"])
def test_a_browser_that_stays_to_the_end_leaves_no_row(far_browser, store, end):
    site, response = far_browser(gate := threading.Event())
    assert store.threads(" web")
    if end == "deletion":
        site.agent.runtime.delete_thread("t", tenant_id="ann")
    gate.set()
    list(response)
    assert store.threads(" web") == []


def test_the_next_run_removes_the_row_that_a_crash_left(serve, make_agent, store):
    store.claim("crashed", "ann", 60, create=True)  # and its process is never heard of again
    agent = make_agent("One.")
    body = (
        Streams(0.01, 7, Reveal())
        .follow(Thread(storage_of(agent.runtime), "crashed", "ann"), None)
        .body
    )
    next(body), next(body)
    body.close()
    agent.runtime.delete_thread("crashed", tenant_id="ann")
    lapse(store)
    list(serve(agent).ask(thread="another", tenant="bob"))
    wait_until(lambda: store.threads(" web") == [])


def test_with_no_grace_no_row_is_written(far_browser, store):
    far_browser(threading.Event(), grace=None)
    assert store.threads(" web") == []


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
