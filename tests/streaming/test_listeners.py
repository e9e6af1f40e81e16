"""Listeners: what they get, and what they cannot do to a run."""

import threading
import time
import tracemalloc

import pytest

from agents_sync import (
    Agent,
    Completed,
    ConfigurationError,
    Disconnected,
    DisconnectReason,
    DurableEvent,
    EventHandlers,
    InputError,
    Listener,
    LiveEvent,
    LiveGap,
    RunCancelledError,
    RunCompleted,
    RunContext,
    RunStarted,
    Skill,
    Token,
)
from support.consumers import Gate, Recorder, in_thread, names, numbers, playing, texts
from support.waiting import PATIENCE, wait_until


def skill(function):
    return Agent("a", skills=[Skill("work", implemented_by=function)])


def seqs(events):
    return [event.seq for event in events if isinstance(event, DurableEvent)]


@pytest.mark.parametrize("listeners", [1, 3])
def test_listeners_that_append_lose_nothing_of_20000_tokens_and_see_one_order(listeners):
    sent, lists = numbers(20_000), [[] for _ in range(listeners)]
    playing(*sent).stream("go", *[each.append for each in lists]).result()
    assert texts(lists[0]) == sent
    assert all(each == lists[0] for each in lists)


@pytest.mark.parametrize("capacity", [1, 4, 64])
def test_a_listener_that_appends_loses_nothing_with_a_small_queue(capacity):
    sent, heard = numbers(1000), []
    playing(*sent).session("go").start(heard.append, capacity=capacity).result()
    assert texts(heard) == sent


def test_a_listener_that_was_stuck_loses_nothing_once_it_has_been_quick():
    heard, caught_up = [], threading.Semaphore(0)

    def listener(event):
        if isinstance(event, RunStarted):
            stuck()
        heard.append(event)
        if isinstance(event, LiveGap) or getattr(event, "text", "") == "end":
            caught_up.release()

    def catch_up():
        stuck.open()
        assert caught_up.acquire(timeout=PATIENCE)

    with Gate() as stuck:
        rounds = [*numbers(500), "end", catch_up] * 12
        script = [*numbers(2000), catch_up, *rounds, *numbers(10_000)]
        playing(*script).stream("go", listener).result()
    assert sum(isinstance(event, LiveGap) for event in heard) == 1
    assert texts(heard)[-10_000:] == numbers(10_000)


def test_a_stuck_listener_is_told_what_it_missed():
    stuck, sent = Recorder(at=RunStarted), numbers(20_000)
    with stuck.gate:
        session = playing(stuck.gate.wait, *sent).stream("go", stuck)
        wait_until(lambda: session.status == "completed")
    assert session.result() == "".join(sent)
    delivered = sum(isinstance(event, LiveEvent) for event in stuck.events)
    dropped = sum(event.dropped for event in stuck.events if isinstance(event, LiveGap))
    assert (delivered, delivered + dropped) == (1024, 20_003)
    assert seqs(stuck.events) == [1, 2, 3]


def test_a_stuck_listeners_memory_does_not_grow_with_the_run():
    stuck, sizes = Recorder(at=RunStarted), []

    def work(query: str, ctx: RunContext) -> str:
        for _ in range(2):
            for number in range(500):
                ctx.progress("test.step", 1, f"{number:10000}")
            sizes.append(tracemalloc.get_traced_memory()[0])
        return "done"

    tracemalloc.start()
    try:
        with stuck.gate:
            session = skill(work).session("go").start(stuck, capacity=16)
            wait_until(lambda: session.status == "completed")
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 500_000  # of the 5,000,000 bytes sent between them


@pytest.mark.parametrize("error", [ValueError("bug"), SystemExit(1), KeyboardInterrupt()])
def test_a_raising_listener_is_disconnected_and_nothing_else_changes(error, caplog):
    bad, good = [], []

    def listener(event):
        bad.append(event)
        if isinstance(event, RunCompleted | Disconnected):
            raise error

    assert playing("a", "b").stream("go", listener, good.append).result() == "ab"
    assert bad[-1] == Disconnected(last_seq=2, reason=DisconnectReason.LISTENER_FAILED, error=error)
    assert bad[:-1] == good[:-1]
    assert "A listener raised on agent.run_completed" in caplog.text


def test_subscribing_again_after_lagging_loses_and_repeats_nothing():
    slow, rest = Recorder(at=RunStarted), []

    def work(query: str, ctx: RunContext) -> str:
        slow.gate.wait()
        for number in range(50):
            ctx.emit("test.step", 1, number)
        return "done"

    with slow.gate:
        session = skill(work).session("go").start(slow, capacity=4)
        wait_until(lambda: session.status == "completed")
    session.result()
    assert slow.events[-1] == Disconnected(last_seq=5, reason=DisconnectReason.LAGGING)
    assert session.subscribe(rest.append, after_seq=5, capacity=4).wait(PATIENCE)
    assert seqs(slow.events + rest) == list(range(1, 53))
    assert isinstance(rest[-1], Completed)


def test_a_blocking_listener_holds_the_run_up_and_loses_nothing():
    slow, sent = Recorder(at=Token), numbers(200)
    with slow.gate:
        session = playing(*sent).session("go").start(slow, capacity=2, overflow="block")
        slow.gate.wait()
        with pytest.raises(TimeoutError):
            session.result(timeout=0.05)
    session.result()
    assert texts(slow.events) == sent


def test_what_is_sent_during_a_replay_keeps_its_place():
    late = Recorder(at=RunStarted)
    with Gate() as model, late.gate:
        session = playing("early", model, "late").session("go").start()
        model.wait()
        session.subscribe(late)
        late.gate.wait()
        model.open()
        wait_until(lambda: session.status == "completed")
    session.result()
    expected = "RunStarted Token ModelCallCompleted SkillCompleted RunCompleted Completed"
    assert (names(late.events), texts(late.events)) == (expected.split(), ["late"])


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize("moment", ["before_last_commit", "before_outcome", "after_outcome"])
def test_subscribing_as_the_run_ends_gives_each_durable_event_and_one_outcome(moment, cancelled):
    seen, subscriptions = [], []
    session = playing("a", lambda: cancelled and session.cancel(), "b").session("go")
    feed = session._run.broadcaster
    send_durable, end = feed.send_durable, feed.end

    def at(now):
        if now == moment and not subscriptions:
            subscriptions.append(session.subscribe(seen.append))

    def send(events):
        if names(events)[-1:] in (["RunCompleted"], ["RunCancelled"]):
            at("before_last_commit")
        send_durable(events)

    feed.send_durable = send
    feed.end = lambda outcome: (at("before_outcome"), end(outcome), at("after_outcome"))
    session.start()
    assert wait_until(lambda: subscriptions)[0].wait(PATIENCE)
    expected = (
        "RunCancelled Cancelled" if cancelled else "ModelCallCompleted RunCompleted Completed"
    )
    assert names(seen) == ["RunStarted", *expected.split()]


def test_cancelling_withholds_live_events_that_are_already_queued():
    slow, sent = Recorder(at=Token), threading.Event()
    with slow.gate:
        session = playing(*numbers(10), sent.set, threading.Event()).stream("go", slow)
        slow.gate.wait()
        assert sent.wait(PATIENCE)
        session.cancel()
    with pytest.raises(RunCancelledError):
        session.result()
    assert names(slow.events)[-4:] == ["ModelCallStarted", "Token", "RunCancelled", "Cancelled"]


@pytest.mark.parametrize("overflow", ["drop", "block"])
def test_listeners_may_all_wait_for_their_own_result(overflow):
    results, session = [], playing(*numbers(50)).session("go")

    def listener(event):
        if isinstance(event, RunStarted):
            results.append(session.result())

    session.start(listener, listener, listener, capacity=4, overflow=overflow)
    assert results == [session.result()] * 3


def test_blocking_listeners_of_two_sessions_may_wait_for_each_others_result():
    results, sessions = [], [playing(*numbers(50)).session("go") for _ in range(2)]
    for session, other in zip(sessions, reversed(sessions), strict=True):
        handlers = EventHandlers().on(Token, lambda _, other=other: results.append(other.result()))
        session.subscribe(handlers, capacity=1, overflow="block")
    assert sessions[0].result() == sessions[1].result()
    assert len(results) == 100


@pytest.mark.parametrize("own", [True, False])
def test_a_blocking_listener_may_subscribe_and_cancel(own):
    agent, seen = playing(*numbers(50), threading.Event()), []
    session = agent.session("go")
    target = session if own else agent.stream("go")

    def on_token(token):
        subscription = target.subscribe(seen.append)
        target.cancel()
        session.cancel()
        assert subscription.wait(PATIENCE)

    session.start(EventHandlers().on(Token, on_token), capacity=1, overflow="block")
    with pytest.raises(RunCancelledError):
        session.result()
    assert names(seen)[-2:] == ["RunCancelled", "Cancelled"]


def test_a_listener_that_a_tool_subscribed_may_wait_for_the_result():
    results = []

    def work(query: str) -> str:
        session.subscribe(
            EventHandlers().on(RunStarted, lambda _: results.append(session.result()))
        )
        return "done"

    session = skill(work).session("go")
    assert results == [session.result()]


def test_result_warns_of_a_listener_that_does_not_finish(monkeypatch):
    monkeypatch.setattr("agents_sync.streaming.listeners.LISTENER_SECONDS", 0.01)
    with Gate() as stuck, pytest.warns(RuntimeWarning, match="still busy"):
        assert playing("a").stream("go", stuck).result() == "a"


def test_a_cancelled_subscription_gets_nothing_more():
    listener, session = Recorder(at=RunStarted), playing("a").session("go")
    with listener.gate, session.subscribe(listener):
        result = in_thread(session.result)
        listener.gate.wait()
    assert (result(), names(listener.events)) == ("a", ["RunStarted"])


def test_a_subscription_cancelled_before_the_start_is_over_at_once():
    subscription = playing("a").session("go").subscribe(print)
    subscription.cancel()
    assert subscription.wait(0)


def test_a_refused_start_tells_only_the_listeners_that_came_earlier():
    earlier, joining, session = [], [], playing("a").session("  ")
    subscription = session.subscribe(earlier.append)
    with pytest.raises(InputError):
        session.start(joining.append)
    assert subscription.wait(PATIENCE)
    assert (names(earlier), joining) == (["Failed"], [])


async def coroutine(event):
    pass


class AsyncListener(Listener):
    async def on_complete(self, outcome):
        pass


@pytest.mark.parametrize(
    ("listener", "options", "message"),
    [
        (Listener, {}, "Listener instance"),
        (None, {}, "function of one event"),
        (coroutine, {}, "async def"),
        (AsyncListener(), {}, "async def"),
        (EventHandlers().on(Token, coroutine), {}, "async def"),
        (print, {"capacity": 0}, "1 event or more"),
        (print, {"overflow": "wait"}, "'block' or 'drop'"),
    ],
)
def test_a_bad_listener_is_refused_before_the_run_starts(listener, options, message):
    session = playing("a").session("go")
    with pytest.raises(ConfigurationError, match=message):
        session.start(listener, **options)
    assert session.status == "new"


@pytest.mark.parametrize("after_seq", [-1, "3", None])
def test_a_bad_after_seq_is_refused(after_seq):
    with pytest.raises(InputError, match="after_seq"):
        playing("a").session("go").subscribe(print, after_seq=after_seq)


def yielding(event):
    yield event


async def awaiting(event):
    pass


async def awaiting_and_yielding(event):
    yield event


@pytest.mark.parametrize("function", [yielding, awaiting, awaiting_and_yielding])
def test_a_listener_whose_body_would_never_run_is_refused(function):
    inner = EventHandlers().on(Token, function)
    for listener in (function, inner, EventHandlers().on_child("child", inner)):
        with pytest.raises(ConfigurationError, match="for event in session"):
            playing("a").stream("go", listener)


def test_a_run_does_not_wait_for_a_slow_listener_that_may_drop():
    heard = []

    def slow(event):
        heard.append(event)
        time.sleep(0.001)

    session = playing(*numbers(5000)).session("go").start(slow, capacity=64)
    session.result()
    dropped = sum(event.dropped for event in heard if isinstance(event, LiveGap))
    assert dropped > 2500  # A run that waited for each half of the queue would drop none.
    assert sum(isinstance(event, LiveEvent) for event in heard) + dropped == 5003
