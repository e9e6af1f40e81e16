"""Which event loop an async tool runs on, and that no choice of loop can hang a run."""

import asyncio
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from agents_sync import (
    Agent,
    RunContext,
    ToolCallFinished,
    UsageError,
    UserProgress,
    tool,
)
from agents_sync.kernel import parallel
from agents_sync.testing import ScriptedModel, call
from support.consumers import in_thread, runtime_threads
from support.processes import run_python
from support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.filterwarnings("error")


def using(function, *first, **options):
    """An agent that calls `function`, after the pieces `first`, and answers with its result."""

    def reply(request):
        results = request.messages[-1].tool_results
        return [results[0].content] if results else [*first, call("work")]

    return Agent("a", model=ScriptedModel(reply), tools=[tool(function, name="work")], **options)


def noting(loops):
    async def work() -> str:
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return "done"

    return work


class Stuck:
    """An async tool that waits until it is cancelled."""

    def __init__(self):
        self.began, self.unwound = threading.Event(), threading.Event()

    async def __call__(self) -> str:
        self.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.unwound.set()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


class ClientPort(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = str(self.client_address[1]).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def test_a_pooled_client_keeps_its_connection_from_run_to_run():
    with ThreadingHTTPServer(("127.0.0.1", 0), ClientPort) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.server_port}")

        async def port() -> str:
            return (await client.get("/")).text

        try:
            first = using(port).invoke("go")
            wait_until(lambda: not runtime_threads())  # The loop's thread ends, and the loop stays.
            assert using(port).session("go").result() == first
            assert in_thread(using(port).invoke, "go")() == first
        finally:
            using(client.aclose).invoke("go")
            server.shutdown()


def test_a_tool_that_blocks_its_loop_delays_no_other_tenant():
    began, go = threading.Event(), threading.Event()

    async def block() -> bool:
        began.set()
        return go.wait(PATIENCE)

    blocked = using(block).stream("go", tenant_id="a")
    assert began.wait(PATIENCE)
    for tenant in ("a", "b", None):
        assert using(noting([])).invoke("go", tenant_id=tenant) == "done"
    go.set()
    assert blocked.result() == "true"


def test_a_tenants_tool_that_uses_another_loop_is_told_the_remedy():
    loops = []
    using(noting(loops)).invoke("go", tenant_id="a")

    async def reuse() -> None:
        loops[0].call_soon(print)

    with pytest.raises(RuntimeError, match="Open the client inside the tool"):
        using(reuse).invoke("go", tenant_id="a")


def test_a_tenants_tool_is_cancelled_without_waiting_for_its_threads(runtime):
    began, go = threading.Event(), threading.Event()

    async def work() -> None:
        await asyncio.to_thread(lambda: (began.set(), go.wait(PATIENCE), began.clear()))

    session = using(work, runtime=runtime).stream("go", thread_id="t", tenant_id="a")
    assert began.wait(PATIENCE)
    session.cancel()
    wait_until(lambda: runtime.status("t", tenant_id="a").state == "cancelled")
    assert began.is_set()
    go.set()


def test_the_tools_of_many_runs_are_on_the_shared_loop_at_once():
    together = asyncio.Barrier(12)

    async def meet() -> int:
        return await together.wait()

    results = [in_thread(using(meet).invoke, "go") for _ in range(12)]
    assert sorted(int(result()) for result in results) == list(range(12))


def test_runs_do_not_wait_for_each_other_in_the_loops_executor():
    together = threading.Barrier(40)  # More than a default executor ever has.

    async def meet() -> int:
        return await asyncio.to_thread(together.wait, PATIENCE)

    results = [in_thread(using(meet).invoke, "go") for _ in range(40)]
    assert sorted(int(result()) for result in results) == list(range(40))


def test_the_shared_loop_serves_runs_that_come_as_it_stops():
    loops = []
    agent = using(noting(loops))
    results = [in_thread(lambda: [agent.invoke("go") for _ in range(40)]) for _ in range(3)]
    assert [result() for result in results] == [["done"] * 40] * 3
    assert len(set(loops)) == 1


async def last_text(session):
    return [text async for text in session.aiter_text()][-1]


async def last_output(session):
    return [event async for event in session][-1].output


@pytest.mark.parametrize("consume", [lambda session: session, last_text, last_output])
@pytest.mark.parametrize("place", ["own", "timed", "member", "invoked"])
def test_an_async_callers_tools_run_on_its_loop(consume, place):
    loops = []
    agent = using(noting(loops))
    root = {
        "own": agent,
        "timed": using(tool(noting(loops), timeout=PATIENCE)),
        "member": agent | agent,
        "invoked": using(lambda: agent.invoke("go")),
    }[place]

    async def main():
        assert await consume(root.session("go")) == "done"
        assert set(loops) == {asyncio.get_running_loop()}

    asyncio.run(main())


@pytest.mark.parametrize("caller", ["sync", "async"])
def test_progress_past_the_buffer_does_not_block_the_loop_and_is_not_lost(caller):
    async def report(ctx: RunContext) -> str:
        for number in range(300):
            ctx.progress("step", 1, number)
        return "done"

    async def collect(session):
        return [event async for event in session.aiter_events(buffer_size=2)]

    session = using(report).session("go")
    events = asyncio.run(collect(session)) if caller == "async" else session.iter_events()
    assert [e.payload for e in events if isinstance(e, UserProgress)] == list(range(300))


def test_cancelling_the_run_cancels_the_task_and_no_other(runtime):
    stuck, other = Stuck(), Stuck()
    with using(other).stream("go") as bystander:
        session = using(stuck, runtime=runtime).stream("go", thread_id="t")
        assert stuck.began.wait(PATIENCE) and other.began.wait(PATIENCE)
        session.cancel()
        assert stuck.unwound.is_set() and runtime.status("t").state == "cancelled"
        assert (bystander.status, other.unwound.is_set()) == ("running", False)


def test_a_timeout_cancels_the_task(monkeypatch):
    stuck, spawn = Stuck(), parallel.spawn
    # The time counts from the return of `spawn`, so it cannot run out before the task has begun.
    monkeypatch.setattr(parallel, "spawn", lambda *a: (spawn(*a), stuck.began.wait(PATIENCE))[0])
    assert "timed out" in using(tool(stuck, timeout=0.05)).invoke("go")
    assert stuck.unwound.wait(PATIENCE)


@pytest.mark.parametrize("stop", ["task", "cancel", "with", "thread", "runtime"])
def test_an_async_caller_can_stop_a_tool_that_is_on_its_loop(runtime, stop):
    """The blocking ways cannot wait for the tool, since it needs the loop to unwind."""
    stuck = Stuck()
    session = using(stuck, runtime=runtime).session("go", thread_id="t")

    async def main():
        task = asyncio.ensure_future(last_output(session))
        await until(stuck.began.is_set)
        {
            "task": task.cancel,
            "cancel": session.cancel,
            "with": lambda: session.__exit__(None),
            "thread": lambda: runtime.cancel("t"),
            "runtime": lambda: runtime.close(0),
        }[stop]()
        await until(lambda: stuck.unwound.is_set() and session._run.finished.is_set())
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert session.status == "cancelled"


@pytest.mark.parametrize("wait", ["result", "iterate"])
def test_an_async_caller_may_go_on_in_a_blocking_way_before_the_tool_begins(wait):
    loops = []

    async def main():
        blocked = lambda: wait_until(lambda: session._run.callers_loop.blocked)  # noqa: E731
        session = using(noting(loops), blocked).session("go")
        await anext(events := session.aiter_events())
        assert (session.result(PATIENCE) if wait == "result" else list(events)[-1].output) == "done"
        assert loops != [asyncio.get_running_loop()]

    asyncio.run(main())


@pytest.mark.parametrize("wait", ["result", "iterate"])
def test_blocking_the_loop_that_a_tool_is_on_is_an_error_and_no_hang(wait):
    async def main():
        async with using(stuck := Stuck()).session("go") as session:
            await anext(events := session.aiter_events())
            await until(stuck.began.is_set)
            with pytest.raises(UsageError, match="async tool"):
                session.result(5) if wait == "result" else list(events)

    asyncio.run(main())


@pytest.mark.parametrize("then", ["closed", "only stopped"])
@pytest.mark.filterwarnings("ignore")  # asyncio reports the task that the loop left.
def test_a_loop_that_its_owner_abandons_does_not_keep_the_claim(runtime, then):
    began = threading.Event()

    async def work() -> None:
        began.set()
        await asyncio.Event().wait()

    session = using(work, runtime=runtime).session("go", thread_id="t")
    loop, events = asyncio.new_event_loop(), session.aiter_events()

    async def begin():
        await anext(events)
        await until(began.is_set)

    loop.run_until_complete(begin())
    if then == "closed":
        loop.close()
    session.cancel()
    assert runtime.status("t").state == "cancelled"
    loop.close()
    events.close()


@pytest.mark.parametrize("outer", ["invoke", "ainvoke"])
@pytest.mark.parametrize("inner", ["invoke", "ainvoke", "iter_text", "to_thread"])
def test_an_async_tool_may_run_an_agent_that_has_async_tools(outer, inner):
    def calling(agent):
        async def work() -> str:
            if inner == "ainvoke":
                return await agent.ainvoke("go")
            if inner == "to_thread":
                return await asyncio.to_thread(agent.invoke, "go")
            return (
                agent.invoke("go")
                if inner == "invoke"
                else "".join(agent.session("go").iter_text())
            )

        return using(work)

    agent = calling(calling(using(noting([]))))
    answer = agent.invoke("go") if outer == "invoke" else asyncio.run(agent.ainvoke("go"))
    assert answer == "done"


def test_what_a_tool_raises_stops_no_loop():
    async def leave() -> str:
        raise SystemExit

    async def cancel_itself() -> str:
        raise asyncio.CancelledError

    with pytest.raises(SystemExit):
        using(leave).session("go").result()
    finished = next(using(cancel_itself).session("go").observe(ToolCallFinished))
    assert finished.is_error and "cancelled" in finished.result
    assert using(noting([])).invoke("go") == "done"


PROGRAM = """
import asyncio, os, threading
from agents_sync import Agent, tool
from agents_sync.testing import ScriptedModel, call

def using(function):
    def reply(request):
        results = request.messages[-1].tool_results
        return [results[0].content] if results else call("work")
    return Agent("a", model=ScriptedModel(reply), tools=[tool(function, name="work")])

async def nap() -> str:
    await asyncio.sleep(0.01)
    return "done"
"""


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_forked_child_has_a_loop_of_its_own_whatever_its_parents_was_doing():
    code = """
import signal, warnings
warnings.filterwarnings("ignore", ".*fork")

def in_child() -> str:
    if (pid := os.fork()) == 0:
        signal.alarm(10)
        os._exit(using(nap).invoke("go") != "done")
    return str(os.waitpid(pid, 0)[1])

began, go = threading.Event(), threading.Event()

async def busy() -> str:
    began.set()
    while not go.is_set():
        await nap()
    return "done"

session = using(busy).stream("go")
began.wait()
print(in_child(), asyncio.run(using(in_child).ainvoke("go")))
go.set()
print(session.result())
"""
    done = run_python(PROGRAM + code)
    assert (done.stdout, done.stderr) == ("0 0\ndone\n", "")


def test_greenlets_share_the_loop_under_gevent():
    code = """
import gevent

async def awaiting() -> str:
    return await using(nap).ainvoke("go")

for work, tenant in (nap, None), (awaiting, None), (nap, "a"):
    jobs = [gevent.spawn(using(work).invoke, "go", tenant_id=tenant) for _ in range(8)]
    print({job.get() for job in jobs})
"""
    done = run_python("from gevent import monkey; monkey.patch_all()\n" + PROGRAM + code)
    assert (done.stdout, done.stderr) == ("{'done'}\n" * 3, "")
