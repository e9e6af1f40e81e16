"""The owner's iterator and observers: their bounds, and what leaving them does."""

import gc
import queue
import sys
import threading
import traceback

import pytest

from agents_sync import (
    Agent,
    DisconnectedError,
    InputError,
    LiveEvent,
    LiveGap,
    ProviderError,
    RunCancelledError,
    RunContext,
    Runtime,
    Skill,
    Token,
    UsageError,
)
from agents_sync._concurrency import interrupts
from agents_sync._concurrency.watchdog import watchdog
from agents_sync.store import MemoryStore
from agents_sync.streaming import mailbox
from agents_sync.streaming.mailbox import Mailbox
from support.consumers import Gate, in_thread, names, numbers, playing, texts
from support.provider_server import Endless, Hold
from support.stored import tap
from support.waiting import PATIENCE, wait_until


def until_a_token(stream):
    return next(event for event in stream if isinstance(event, Token))


def test_the_provider_is_read_no_further_than_the_buffer_allows():
    read = []
    session = playing(*[p for text in numbers(99) for p in (lambda: read.append(1), text)]).session(
        "go"
    )
    stream = session.iter_events(buffer_size=8)
    wait_until(lambda: len(read) == 7)  # two other live events, six tokens, and one in hand
    for event in stream:
        if isinstance(event, Token):
            assert len(read) <= int(event.text) + 1 + 8 + 1
    assert len(read) == 99


def test_result_lifts_the_bound_and_the_stream_still_loses_nothing():
    session = playing(*numbers(500)).session("go")
    stream = session.iter_events(buffer_size=1)
    assert session.result() == "".join(texts(stream))


def test_a_dropping_stream_lets_the_run_go_on():
    session = playing(*numbers(1000)).session("go")
    stream = session.iter_events(overflow="drop")
    wait_until(lambda: session.status == "completed")
    events = list(stream)
    assert sum(isinstance(event, LiveEvent) for event in events) == 256
    assert sum(event.dropped for event in events if isinstance(event, LiveGap)) == 1003 - 256


@pytest.mark.parametrize("overflow", ["block", "drop"])
def test_durable_events_never_wait_for_room(overflow):
    def work(query: str, ctx: RunContext) -> str:
        for number in range(1100):
            ctx.emit("test.step", 1, number)
        return "done"

    session = Agent("a", skills=[Skill("work", implemented_by=work)]).session("go")
    stream = session.iter_events(overflow=overflow)
    wait_until(lambda: session.status == "completed")
    if overflow == "block":
        assert names(stream).count("UserEvent") == 1100
    else:
        with pytest.raises(DisconnectedError, match="after event 1024: lagging"):
            list(stream)


def test_a_buffer_left_full_cancels_the_run(monkeypatch, provider_server, caplog):
    monkeypatch.setattr(mailbox, "STALL_SECONDS", 0.05)
    provider_server.reply(Endless())
    stream = Agent("a", model=provider_server.client()).session("go").iter_events()
    assert provider_server.wait_for_request().closed.wait(PATIENCE)
    assert names(stream) == ["RunStarted", "RunCancelled", "Cancelled"]
    assert "left its buffer full" in caplog.text


@pytest.mark.parametrize("step", [Hold, Endless])
@pytest.mark.parametrize("leave", ["close", "drop"])
def test_leaving_the_stream_closes_the_socket_and_frees_the_thread(leave, step, provider_server):
    provider_server.reply("a", step())
    provider_server.reply("again")
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=provider_server.client(), runtime=runtime)
        session = agent.session("go", thread_id="t")
        stream = session.iter_events()
        until_a_token(stream)
        if leave == "close":
            stream.close()
            assert list(stream) == []
        del stream
        assert session.status == "cancelled"
        assert agent.recover("t") == "again"
    assert provider_server.requests[0].closed.wait(PATIENCE)


def in_a_with_block(session):
    with session:
        yield from session.iter_events()


@pytest.mark.parametrize("open_stream", [lambda session: session.iter_events(), in_a_with_block])
def test_the_collector_may_drop_a_stream_while_our_locks_are_held(open_stream, monkeypatch):
    monkeypatch.setattr(interrupts, "_HANDOVER_SECONDS", 0.01)
    session = playing("a", threading.Event()).session("go")
    cycle = [open_stream(session)]
    cycle.append(cycle)
    until_a_token(cycle[0])
    with session._run.lifecycle._lock:  # Cancelling needs it.
        del cycle
        gc.collect()
        assert session.status == "running"
    wait_until(lambda: session.status == "cancelled")


@pytest.mark.parametrize("open_stream", [lambda session: session.iter_events(), in_a_with_block])
def test_a_stream_that_the_watchdog_happens_to_collect_does_not_hold_it_up(open_stream):
    with Runtime(store := MemoryStore()) as runtime, Gate() as closing:
        session = playing("a", threading.Event(), runtime=runtime).session("go", thread_id="t")
        streams, went_on = [open_stream(session)], threading.Event()
        until_a_token(streams[0])
        tap(store, "commit", before=closing)
        watchdog.after(0, streams.clear)
        watchdog.after(0, went_on.set)
        closing.wait()
        assert went_on.wait(2)  # Waiting for the run would take 5 s.


def test_dropping_a_stream_that_was_never_read_means_the_run_never_starts():
    with Runtime("memory://") as runtime:
        session = playing("a", runtime=runtime).session("go", thread_id="t")
        session.aiter_events()
        with pytest.raises(RunCancelledError):
            session.result()
        assert runtime.threads() == []


def is_in_a_queues_get(frame):
    return any(each.f_code is queue.Queue.get.__code__ for each, _ in traceback.walk_stack(frame))


def test_another_thread_may_close_a_stream_that_is_being_read():
    session = playing("a", threading.Event()).session("go")
    stream = session.iter_events()
    until_a_token(stream)
    rest = in_thread(list, stream)
    wait_until(lambda: any(map(is_in_a_queues_get, sys._current_frames().values())))
    stream.close()
    assert set(names(rest())) <= {"RunCancelled", "Cancelled"}
    assert session.status == "cancelled"


def test_ctrl_c_while_waiting_for_an_event_cancels_the_run(monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    session = playing(threading.Event()).session("go")
    stream = session.iter_events()
    monkeypatch.setattr(Mailbox, "take", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert session.status == "cancelled"


def test_a_second_stream_is_refused_and_leaves_the_first_alone():
    session = playing("a", "b").session("go")
    stream = session.iter_text()
    with pytest.raises(UsageError, match="only once"):
        session.iter_events()
    assert list(stream) == ["a", "b"]


def test_iter_text_raises_the_failure_after_the_text():
    stream = playing("a", ProviderError("cut")).session("go").iter_text()
    assert next(stream) == "a"
    with pytest.raises(ProviderError, match="cut"):
        next(stream)


def test_iter_text_gives_an_answer_that_was_not_streamed_in_one_piece():
    assert list(playing("a", "b", streaming=False).session("go").iter_text()) == ["ab"]


def test_an_observer_neither_cancels_the_run_nor_raises_its_error():
    go_on = threading.Event()
    session = playing("a", go_on, "b", ProviderError("cut")).session("go")
    leaving, staying = session.observe(Token), session.observe(Token)
    assert next(leaving).text == "a"
    leaving.close()
    go_on.set()
    assert texts(staying) == ["a", "b"]
    assert session.status == "failed"


def test_an_observer_that_asks_for_gaps_is_told_of_them():
    session = playing(*numbers(10)).session("go")
    observer = session.observe(Token, LiveGap, capacity=4)
    session.result()
    *kept, gap = observer
    assert (texts(kept), gap) == (numbers(4), LiveGap(dropped=6))


def test_an_observer_that_does_not_ask_for_gaps_raises_at_one():
    session = playing(*numbers(10)).session("go")
    observer = session.observe(Token, capacity=4)
    session.result()
    assert [next(observer).text for _ in range(4)] == numbers(4)
    with pytest.raises(DisconnectedError, match="fell behind") as raised:
        next(observer)
    assert raised.value.reason == "lagging"


def test_an_observer_that_starts_the_run_gets_the_refusal():
    with pytest.raises(InputError, match="blank"):
        next(playing("a").session(" ").observe(Token))
