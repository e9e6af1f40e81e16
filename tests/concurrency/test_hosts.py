"""The programs that a run may find itself in, each a process of its own."""

import os
import signal
import subprocess
import textwrap

import pytest

from agents_sync import Runtime
from support.processes import python_command, run_python
from support.provider_server import Endless, Hold
from support.waiting import PATIENCE

PRELUDE = """
import asyncio, os, sys, threading, time
from agents_sync import *
from agents_sync.testing import ScriptedModel, call

agent = Agent("a", model="ollama:test-model")

def every_sync_way(agent):
    heard = []
    return [
        agent.invoke("go"),
        "".join(agent.session("go", timeout=60).iter_text()),
        agent.stream("go", heard.append).result(),
        heard[-1].output,
        "".join(token.text for token in agent.session("go").observe(Token)),
    ]
"""

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGINT")


def program(code):
    return PRELUDE + textwrap.dedent(code)


@pytest.fixture
def server(provider_server):
    def respond(request):
        query = request.body["messages"][-1]["content"]
        return {"hold": ["a", Hold()], "endless": [Endless()]}.get(query, ["a", "b"])

    provider_server.respond = respond
    return provider_server


def test_the_sync_api_works_inside_a_running_loop(server):
    code = """
        async def double(n: int) -> int:
            "Double."
            await asyncio.sleep(0)
            return 2 * n

        async def cell():
            assert every_sync_way(agent) == ["ab"] * 5
            model = ScriptedModel(call("double", n=2), "done")
            events = Agent("b", model=model, tools=[double]).session("go").observe(ToolCallFinished)
            assert [event.result for event in events] == [4]
            model = ScriptedModel(call("double", n=2), "done")
            print(Agent("b", model=model, tools=[double]).invoke("go"))

        asyncio.run(cell())
    """
    done = run_python(program(code), env=server.environ)
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_the_sync_api_works_under_gevent(server, tmp_path):
    code = """
        import gc, gevent

        jobs = [gevent.spawn(every_sync_way, agent) for _ in range(8)]
        assert [job.get() for job in jobs] == [["ab"] * 5] * 8

        heard = []
        Agent("b", model=ScriptedModel(["x"] * 20_000)).stream("go", heard.append).result()
        assert sum(isinstance(event, Token) for event in heard) == 20_000

        stored = agent.with_runtime(Runtime("sqlite:///runs.db"))
        for query in ("hold", "endless"):
            session = stored.session(query, thread_id=query)
            for _ in session.iter_text():
                break
            assert session.status == "cancelled"

        session = agent.session("hold")
        cycle = [session.iter_text()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
        assert [type(event) for event in session.observe(Cancelled)] == [Cancelled]

        try:
            with gevent.Timeout(0.2):
                stored.invoke("hold", thread_id="t")
        except gevent.Timeout:
            print(stored.invoke("go", thread_id="t"))
        try:
            agent.invoke("hold", timeout=0.2)
        except DeadlineExceededError:
            print("timed out")
    """
    patch = "from gevent import monkey; monkey.patch_all()\n"
    done = run_python(patch + program(code), env=server.environ, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("ab\ntimed out\n", "")


@posix_only
def test_a_forked_child_runs_its_own_turns_and_leaves_the_parents_alone(server, tmp_path):
    code = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        stored = agent.with_runtime(Runtime("sqlite:///runs.db"))
        session = stored.session("first", thread_id="t", timeout=60)
        session.subscribe(lambda event: None)
        stream = session.iter_text()
        assert next(stream) == "a"

        if os.fork() == 0:
            for action in (session.result, stream.__next__, lambda: session.subscribe(print)):
                try:
                    action()
                except UsageError as error:
                    print("forked" in str(error))
            session.cancel()
            del stream
            assert every_sync_way(agent) == ["ab"] * 5
            assert stored.invoke("go", thread_id="child") == "ab"
            try:
                agent.invoke("hold", timeout=0.1)
            except DeadlineExceededError:
                sys.exit(0)  # through the exit handlers
            sys.exit(1)

        assert os.wait()[1] == 0
        agent.invoke("release")
        print(list(stream), stored.runtime.status("t").state)
    """
    hold, respond = Hold(), server.respond
    server.reply("a", hold, "b")

    def releasing(request):
        if request.body["messages"][-1]["content"] == "release":
            hold.event.set()
        return respond(request)

    server.respond = releasing
    done = run_python(program(code), env=server.environ, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True\nTrue\nTrue\n['b'] completed\n", "")


WAITS = {
    "invoke": "agent.invoke('hold', thread_id='t')",
    "result": "agent.stream('hold', lambda event: None, thread_id='t').result()",
    "stuck_listener": "agent.stream('hold', lambda e: time.sleep(600), thread_id='t').result()",
    "iterating": "list(agent.session('hold', thread_id='t').iter_events())",
    "flood": "for _ in agent.session('endless', thread_id='t').iter_events(): pass",
    "observing": "list(agent.session('hold', thread_id='t').observe(Token))",
    "parallel": "Parallel(agent, agent).invoke('hold', thread_id='t')",
    "awaiting": "asyncio.run(agent.ainvoke('hold', thread_id='t'))",
    "closing": "agent.stream('hold', thread_id='t'); agent.runtime.close(600)",
}


@posix_only
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_script_and_frees_its_thread(wait, server, tmp_path):
    code = f"""
        agent = agent.with_runtime(Runtime("sqlite:///runs.db"))
        {WAITS[wait]}
    """
    with subprocess.Popen(
        python_command(program(code)),
        env=os.environ | server.environ,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as script:
        try:
            request = server.wait_for_request()
            script.send_signal(signal.SIGINT)
            errors = script.communicate(timeout=PATIENCE)[1]
        finally:
            script.kill()
    assert errors.endswith("KeyboardInterrupt\n"), errors
    assert "Exception ignored" not in errors
    assert request.closed.wait(PATIENCE)
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        assert runtime.status("t").state == "cancelled"


def test_a_ctrl_c_during_a_collection_is_not_lost():
    code = """
        import _thread, gc

        class Pressing:
            __del__ = staticmethod(_thread.interrupt_main)

        garbage = Pressing()
        garbage.cycle = garbage
        try:
            del garbage
            gc.collect()
            time.sleep(0)
        except KeyboardInterrupt:
            print("heard")
    """
    done = run_python(program(code))
    assert (done.stdout, done.stderr) == ("heard\n", "")


PATIENT_EXIT = """
from agents_sync.streaming import listeners

listeners._EXIT_SECONDS = 30
"""


def test_exit_cancels_what_is_left_tells_listeners_and_frees_claims(server, tmp_path):
    code = """
        runtime = Runtime("sqlite:///runs.db")
        agent = agent.with_runtime(runtime)
        runtime.subscribe("reading", lambda event: None)

        def slowly(event):
            time.sleep(0.05)
            print("told")

        session = agent.session("hold", thread_id="reading")
        session.subscribe(EventHandlers().on(Cancelled, slowly))
        reading = session.iter_text()
        full = agent.session("endless", thread_id="full").iter_text()
        next(reading), next(full)

        stuck = threading.Event()
        skill = Skill("s", implemented_by=lambda query: (stuck.set(), time.sleep(600)))
        Agent("b", skills=[skill], runtime=runtime).stream("go", thread_id="stuck")
        stuck.wait()
    """
    done = run_python(PATIENT_EXIT + program(code), env=server.environ, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("told\n", "")
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        assert [status.state for status in runtime.threads()] == ["cancelled"] * 3


def test_exit_lets_a_listener_finish_with_a_run_that_has_ended():
    code = """
        session = Agent("b", model=ScriptedModel("a")).session("go")
        slowly = lambda outcome: (time.sleep(0.05), print("told"))
        session.subscribe(EventHandlers().on(Completed, slowly))
        list(session.iter_events())
    """
    done = run_python(PATIENT_EXIT + program(code))
    assert (done.stdout, done.stderr) == ("told\n", "")
