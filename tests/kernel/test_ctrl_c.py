"""A program may go on after Ctrl-C, as a notebook does, wherever in a run's life it struck."""

import sys
import threading
from contextlib import suppress

import pytest

from agents_sync import Agent, Parallel, Runtime
from agents_sync._concurrency import interrupts, watchdog
from agents_sync.conversations import claims, storage
from agents_sync.kernel import lifecycle, run
from agents_sync.testing import ScriptedModel
from support.consumers import playing, runtime_threads
from support.processes import run_python
from support.signals import is_ctrl_c_point, unnoticed_ctrl_c
from support.waiting import PATIENCE, wait_until

FILES = {module.__file__ for module in (claims, interrupts, lifecycle, run, storage, watchdog)}


def interrupt_somewhere_new(action, tried):
    """Raise where Python takes signals: as a function begins, or as a built-in returns."""
    before = len(tried)

    def strike(frame, event, argument):
        place = (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)
        ours = frame.f_code.co_filename in FILES
        if ours and is_ctrl_c_point(event, argument) and place not in tried:
            tried.add(place)
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(strike)
            action()
        finally:
            sys.setprofile(None)
    return len(tried) > before


@pytest.mark.parametrize("way", ["invoke", "session"])
def test_no_claim_is_renewed_and_no_timer_is_left_after_ctrl_c_at_any_step(way):
    tried = set()
    with Runtime("memory://") as runtime:
        agent = playing("a", runtime=runtime)

        def turn():
            options = {"thread_id": f"t{len(tried)}", "timeout": 2 * PATIENCE}
            if way == "invoke":
                agent.invoke("go", **options)
            else:
                agent.session("go", **options).result()

        while interrupt_somewhere_new(turn, tried):
            wait_until(lambda: not runtime_threads())
    assert len(tried) > 20


def wait_for_a_listener(agent):
    with agent.session("go") as session:
        subscription = session.subscribe(lambda event: None)
        session.start()
        subscription.wait()


WAITS = {
    "sleep": lambda agent: agent.invoke("go"),
    "result": lambda agent: agent.session("go").result(),
    "iterator": lambda agent: list(agent.session("go").iter_events()),
    "parallel": lambda agent: Parallel(agent, agent).invoke("go"),
    "listener": wait_for_a_listener,
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_ctrl_c_that_comes_just_before_a_wait_ends_it(wait):
    called = threading.Event()

    def reply(request):
        called.set()
        request.cancel.sleep(10 * PATIENCE)

    with unnoticed_ctrl_c(called):
        WAITS[wait](Agent("a", model=ScriptedModel(reply)))
    wait_until(lambda: not runtime_threads())


def test_a_worker_that_ctrl_c_left_running_keeps_the_claim():
    began, go = threading.Event(), threading.Event()

    def stuck(request):
        began.set()
        assert go.wait(PATIENCE)
        return "Late."

    with Runtime("memory://") as runtime:
        both = Parallel(Agent("slow", model=ScriptedModel(stuck)), playing("a"))
        with unnoticed_ctrl_c(began):
            both.with_runtime(runtime).invoke("go", thread_id="t")
        assert runtime.status("t").state == "running"
        go.set()
        wait_until(lambda: runtime.status("t").state == "cancelled")


EVERYTHING_HANGS = """
import contextlib, os, signal, sys, threading, time
from agents_sync import Agent, Runtime
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call

signal.signal(signal.SIGINT, signal.default_int_handler)
way, apart = sys.argv[1], float(sys.argv[2])

def hang(*args):
    threading.Event().wait()

def work() -> None:
    store.commit = hang
    threading.Thread(target=press_twice, daemon=True).start()
    hang()

def press_twice():
    for pause in (0.1, apart):
        time.sleep(pause)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

runtime = Runtime(store := MemoryStore(), listeners=[hang])
agent = Agent("a", model=ScriptedModel(call("work")), tools=[work], runtime=runtime)
with runtime if "with" in way else contextlib.nullcontext():
    if "invoke" in way:
        agent.invoke("go", thread_id="t")
    else:
        list(agent.session("go", thread_id="t").iter_events())
"""


@pytest.mark.slow
@pytest.mark.parametrize("apart", ["0.2", "0.8"])
@pytest.mark.parametrize("way", ["invoke", "iterate", "iterate with"])
def test_a_second_ctrl_c_ends_a_process_whose_tool_listener_and_store_all_hang(way, apart):
    done = run_python(EVERYTHING_HANGS, way, apart, check=False, timeout=PATIENCE)
    assert "KeyboardInterrupt" in done.stderr
