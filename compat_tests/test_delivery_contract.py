"""Listeners, handlers, observers and the async forms, as programs rely on them."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Completed,
    Disconnected,
    DisconnectReason,
    DurableEvent,
    EventHandlers,
    EventType,
    Listener,
    LiveEvent,
    LiveGap,
    ProviderError,
    RunCancelledError,
    RunContext,
    RunStarted,
    Runtime,
    Skill,
    Token,
    UsageError,
)
from support.consumers import Recorder, names, numbers, playing, texts
from support.provider_server import Hold
from support.waiting import PATIENCE, wait_until

TURN = [
    *("RunStarted", "SkillStarted", "ModelCallStarted", "Token", "Token"),
    *("ModelCallCompleted", "SkillCompleted", "RunCompleted", "Completed"),
]


@dataclass
class Step:
    number: int


Stepped = EventType("myapp.stepped", 1, Step)


def test_listeners_and_the_iterator_get_the_same_events_on_their_own_threads():
    first, second, threads = [], [], {threading.current_thread()}
    session = playing("a", "b").session("go")
    for events in (first, second):
        session.subscribe(
            lambda e, to=events: (to.append(e), threads.add(threading.current_thread()))
        )
    assert session.status == "new"
    iterated = list(session.iter_events())
    assert session.result() == "ab"
    assert first == second == iterated
    assert (names(iterated), len(threads)) == (TURN, 3)


def test_a_late_subscriber_gets_the_durable_events_and_the_outcome():
    seen, session = [], playing("a").session("go")
    session.result()
    subscription = session.subscribe(seen.append)
    assert subscription.wait(PATIENCE)
    assert names(seen) == ["RunStarted", "ModelCallCompleted", "RunCompleted", "Completed"]
    assert subscription.last_seq == 3


def test_a_listener_class_is_told_how_each_run_ended():
    endings = []

    class Endings(Listener):
        def on_complete(self, outcome):
            endings.append(outcome.output)

        def on_error(self, error):
            endings.append(error)

    playing("a").stream("go", Endings()).result()
    with pytest.raises(ProviderError) as failure:
        playing(ProviderError("cut")).stream("go", Endings()).result()
    assert endings == ["a", failure.value]


def test_appending_loses_nothing_beside_a_stuck_and_a_raising_listener():
    sent, seen, stuck, raised = numbers(20_000), [], Recorder(at=RunStarted), []

    def raising(event):
        raised.append(event)
        raise ValueError

    with stuck.gate:
        session = playing(*sent).stream("go", seen.append, stuck, raising)
        wait_until(lambda: session.status == "completed")
    assert session.result() == "".join(sent)
    assert texts(seen) == sent
    assert (raised[-1].reason, raised[-1].last_seq) == (DisconnectReason.LISTENER_FAILED, 0)
    dropped = sum(event.dropped for event in stuck.events if isinstance(event, LiveGap))
    assert sum(isinstance(event, LiveEvent) for event in stuck.events) == 1024 == 20_003 - dropped


def test_a_lagging_listener_can_subscribe_again_and_lose_nothing():
    def work(query: str, ctx: RunContext) -> str:
        for number in range(20):
            Stepped.emit(ctx, Step(number))
        return "done"

    slow, rest = Recorder(at=RunStarted), []
    session = Agent("a", skills=[Skill("work", implemented_by=work)]).session("go")
    with slow.gate:
        session.start(slow, capacity=4)
        assert [step.number for step in session.observe(Stepped)] == list(range(20))
    session.result()
    last = slow.events[-1]
    assert last == Disconnected(last_seq=last.last_seq, reason=DisconnectReason.LAGGING)
    assert session.subscribe(rest.append, after_seq=last.last_seq).wait(PATIENCE)
    assert [e.seq for e in slow.events + rest if isinstance(e, DurableEvent)] == list(range(1, 23))


def test_observed_handlers_run_in_the_consumer():
    handlers = EventHandlers().on(Completed, lambda outcome: threading.current_thread())
    assert list(playing("a").session("go").observe(handlers)) == [threading.current_thread()]


def test_a_listener_may_cancel_its_run(provider_server):
    provider_server.reply("a", Hold())
    session = Agent("a", model=provider_server.client()).session("go")
    with pytest.raises(RunCancelledError) as cancelled:
        session.start(EventHandlers().on(Token, lambda token: session.cancel())).result()
    assert cancelled.value.partial_text == "a"
    assert provider_server.requests[0].closed.wait(PATIENCE)


def test_the_async_forms_give_what_the_sync_ones_do():
    agent = playing("a", "b")

    async def main():
        assert names([event async for event in agent.session("go")]) == TURN
        assert names([event async for event in agent.session("go").aiter_events()]) == TURN
        assert [text async for text in agent.session("go").aiter_text()] == ["a", "b"]
        assert texts([token async for token in agent.session("go").observe(Token)]) == ["a", "b"]
        assert await agent.session("go") == await agent.ainvoke("go") == agent.invoke("go") == "ab"

    asyncio.run(main())


def test_cancelling_the_task_closes_the_socket_unless_it_is_shielded(provider_server):
    provider_server.reply(Hold())
    session = Agent("a", model=provider_server.client()).session("go")

    async def main():
        task = asyncio.ensure_future(session)
        request = await asyncio.to_thread(provider_server.wait_for_request)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(task), 0.01)
        assert session.status == "running"
        task.cancel()
        assert await asyncio.to_thread(request.closed.wait, PATIENCE)

    asyncio.run(main())
    with pytest.raises(RunCancelledError):
        session.result()


def test_closing_a_runtime_cancels_what_outlasts_the_timeout():
    runtime = Runtime()
    agent = playing(threading.Event(), runtime=runtime)
    session = agent.stream("go")
    runtime.close(0.01)
    assert session.status == "cancelled"
    with pytest.raises(UsageError, match="closed"):
        agent.invoke("go")
