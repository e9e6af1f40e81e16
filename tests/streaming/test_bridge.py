"""Sessions in an event loop."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from agents_sync import (
    Agent,
    EventHandlers,
    InputError,
    ProviderError,
    RunCancelledError,
    Runtime,
    Skill,
    ThreadBusyError,
    Token,
)
from agents_sync.testing import ScriptedModel
from support.consumers import Gate, SlowToClaim, names, numbers, playing, runtime_threads, texts
from support.provider_server import Call, Endless, Hold
from support.waiting import PATIENCE, wait_until


def run(coroutine):
    """Run it, and check that it leaves no task behind."""

    async def main():
        result = await coroutine
        for _ in range(3):  # a wake-up may have been on its way
            await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    return asyncio.run(main())


async def collect(stream):
    return [item async for item in stream]


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


def comparable(event):
    blanks = {"run_id": "", "task_id": "", "call_id": "", "time": 0, "duration": 0}
    blanks["response_id"] = None
    return replace(event, **{key: blanks[key] for key in blanks.keys() & vars(event).keys()})


def test_the_async_stream_equals_the_sync_one(provider_server, protocol):
    def lookup(key: str) -> str:
        """Look a key up."""
        return key.upper()

    for _ in range(2):
        provider_server.reply("Looking.", Call("lookup", {"key": "a"}))
        provider_server.reply(*numbers(300))
    agent = Agent("a", model=provider_server.client(protocol), tools=[lookup])
    blocking, awaited = list(agent.session("go").iter_events()), run(collect(agent.session("go")))
    assert list(map(comparable, awaited)) == list(map(comparable, blocking))
    assert texts(awaited) == ["Looking.", *numbers(300)]


def test_each_async_view_gives_what_its_sync_form_does():
    agent, heard = playing("a", "b"), []
    lengths = EventHandlers().on(Token, lambda token: len(token.text))

    async def main():
        assert await agent.ainvoke("go") == "ab"
        assert await collect(agent.session("go").aiter_text()) == ["a", "b"]
        assert await collect(agent.session("go").observe(lengths)) == [1, 1]
        session = agent.stream("go", heard.append)
        assert await asyncio.gather(session, asyncio.ensure_future(session)) == ["ab", "ab"]
        assert names(heard)[-1] == "Completed"
        with pytest.raises(ProviderError):
            await playing(ProviderError("cut")).ainvoke("go")

    run(main())


def test_a_stream_may_go_from_sync_to_async_in_the_middle_of_a_burst():
    session = playing(*numbers(20)).session("go")
    stream = session.iter_text()
    session.result()
    assert [next(stream), *run(collect(stream))] == numbers(20)


def test_awaiting_lifts_the_owners_bound():
    async def main():
        session = playing(*numbers(200)).session("go")
        stream = session.aiter_events(buffer_size=1)
        assert await session == "".join(texts(await collect(stream)))

    run(main())


def test_a_refusal_is_raised_before_any_event():
    async def main():
        with pytest.raises(InputError, match="blank"):
            await anext(playing("a").session(" ").aiter_events())
        with Runtime("memory://") as runtime:
            agent = playing(threading.Event(), runtime=runtime)
            async with agent.stream("go", thread_id="t"):
                with pytest.raises(ThreadBusyError):
                    await agent.ainvoke("go", thread_id="t")

    run(main())


async def by_cancelling(waiting, connected):
    task = asyncio.ensure_future(waiting)
    await until(connected)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_cancelling_the_iteration(session, connected):
    await by_cancelling(collect(session), connected)


async def by_timeout(session, connected):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            async for event in session:
                if isinstance(event, Token) and timeout.when() is None:
                    timeout.reschedule(0)


async def by_break(session, connected):
    async for event in session:
        if isinstance(event, Token):
            break


async def by_aclose(session, connected):
    stream = session.aiter_text()
    await anext(stream)
    await stream.aclose()
    assert await collect(stream) == []


async def by_leaving_the_block(session, connected):
    async with session:
        stream = session.aiter_text()
        await anext(stream)
    assert session.status == "cancelled"


@pytest.mark.parametrize("step", [Hold, Endless])
@pytest.mark.parametrize(
    "leave",
    [
        by_cancelling,
        by_cancelling_the_iteration,
        by_timeout,
        by_break,
        by_aclose,
        by_leaving_the_block,
    ],
)
def test_leaving_ends_the_run_and_closes_the_socket(leave, step, provider_server):
    provider_server.reply("a", step())
    session = Agent("a", model=provider_server.client()).session("go")

    async def main():
        await leave(session, lambda: provider_server.requests)
        await until(provider_server.requests[0].closed.is_set)
        await until(lambda: session.status == "cancelled" and not runtime_threads())

    run(main())


@pytest.mark.parametrize("step", [Hold, Endless])
@pytest.mark.parametrize("consume", [collect, lambda session: session])
def test_a_closed_loop_ends_the_run_and_closes_the_socket(consume, step, provider_server):
    provider_server.reply("a", step())
    session = Agent("a", model=provider_server.client()).session("go")
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # "Task was destroyed but it is pending"
    task = asyncio.ensure_future(consume(session), loop=loop)
    loop.run_until_complete(until(lambda: provider_server.requests))
    loop.close()
    assert provider_server.requests[0].closed.wait(PATIENCE)
    with pytest.raises(RunCancelledError):
        session.result(PATIENCE)
    wait_until(lambda: not runtime_threads())
    del task
    gc.collect()


@pytest.mark.parametrize("consume", [collect, lambda session: session])
def test_the_loop_runs_and_can_cancel_while_admission_waits_on_the_store(consume):
    store = SlowToClaim()

    async def main(runtime):
        session = playing("a", runtime=runtime).session("go", thread_id="t")
        await by_cancelling(consume(session), store.gate.reached.is_set)
        store.gate.open()
        await until(lambda: [status.state for status in runtime.threads()] == ["cancelled"])

    with Runtime(store) as runtime, store.gate:
        run(main(runtime))


def test_the_loop_runs_while_a_listener_finishes():
    async def main(listener):
        session = playing("a").stream("go", listener)
        task = asyncio.ensure_future(session)
        await until(lambda: session.status == "completed")
        assert not task.done()
        listener.open()
        assert await task == "a"

    with Gate() as listener:
        run(main(listener))


def test_a_consumer_that_never_has_to_wait_still_lets_other_tasks_run():
    session, turns = playing("a").session("go"), []
    stream = session.iter_events()
    session.result()

    async def first_event():
        asyncio.get_running_loop().call_soon(turns.append, "other")
        await anext(stream)
        assert turns == ["other"]

    run(first_event())


def test_a_burst_costs_the_loop_one_task():
    burst, sent, tasks = threading.Event(), threading.Event(), []

    def factory(loop, coroutine, **options):
        tasks.append(coroutine)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def main(end):
        stream = playing("a", burst, *numbers(50), sent.set, end).session("go").aiter_text()
        await anext(stream)
        reader = asyncio.create_task(anext(stream))
        await asyncio.sleep(0)
        asyncio.get_running_loop().set_task_factory(factory)
        burst.set()
        assert sent.wait(PATIENCE)  # on purpose: the reader stays parked for all 50 puts
        assert (await reader, len(tasks)) == ("0 ", 1)
        end.open()
        assert await collect(stream) == numbers(50)[1:]

    with Gate() as end:
        run(main(end))


def test_500_sessions_run_at_once_without_the_default_executor():
    class Refusing(ThreadPoolExecutor):
        def submit(self, *args, **kwargs):
            pytest.fail("The default executor was used.")

    barrier = threading.Barrier(500, timeout=3 * PATIENCE)
    model = ScriptedModel(lambda request: [barrier.wait, "I heard ", request.messages[-1].text])
    agent = Agent("a", model=model)

    async def iterate(query):
        return "".join(texts(await collect(agent.session(query))))

    async def main():
        asyncio.get_running_loop().set_default_executor(Refusing())
        ways = [agent.ainvoke, iterate]
        return await asyncio.gather(*[ways[n % 2](f"q{n}") for n in range(500)])

    assert run(main()) == [f"I heard q{n}" for n in range(500)]


@pytest.mark.parametrize("error", [StopAsyncIteration, StopIteration])
def test_no_failure_passes_for_the_end_of_the_text(error):
    def fail(query):
        raise error

    async def read():
        session = Agent("a", skills=[Skill("s", implemented_by=fail)]).session("go")
        with pytest.raises(RuntimeError, match=error.__name__):
            await anext(session.aiter_text(), None)

    run(read())
