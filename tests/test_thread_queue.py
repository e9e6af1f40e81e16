"""The queue that needs no broker."""

import threading
from datetime import timedelta

import pytest

from agents_sync import Agent, ConfigurationError, Runtime, ThreadQueue
from agents_sync.testing import ScriptedModel
from support.clocks import LONG_LEASE, let_a_lease_pass
from support.consumers import runtime_threads
from support.processes import run_python
from support.stored import die, echo, texts, worker
from support.waiting import wait_until

pytest_plugins = ["support.stored"]


def served(url, make=echo, **options):
    runtime = Runtime(url, queue=ThreadQueue(**options), lease=3600, poll_interval=0.01)
    runtime.register(agent := make(runtime))
    return runtime, agent


def test_it_runs_turns_follow_ups_and_timers_and_leaves_no_thread(any_url):
    wait_until(lambda: not runtime_threads())
    runtime, agent = served(any_url)
    assert not runtime_threads()
    with runtime:
        agent.submit("One", thread_id="t")
        agent.submit("Three", thread_id="t", after=timedelta(seconds=0.3))
        agent.submit("Two", thread_id="t", if_busy="queue")
        wait_until(lambda: len(runtime.history("t")) == 6)
        assert sorted(texts(runtime.history("t"))[::2]) == ["One", "Three", "Two"]
    wait_until(lambda: not runtime_threads())


def test_no_more_turns_run_at_once_than_it_has_workers():
    gate = threading.Event()
    model = ScriptedModel(lambda request: [gate, "Done."])
    runtime, agent = served("memory://", lambda r: Agent("a", model=model, runtime=r), workers=2)
    with runtime:
        for number in range(5):
            agent.submit("Go", thread_id=f"t{number}")
        wait_until(lambda: len(model.requests) == 2)
        assert len(runtime.threads(state="queued")) == 3
        gate.set()
        wait_until(lambda: len(runtime.threads(state="completed")) == 5)


def test_after_a_restart_it_recovers_turns_and_delivers_timers(url, fork):
    def crash():
        runtime = Runtime(url, lease=LONG_LEASE)
        agent = worker(runtime, lambda task, key: task == "b" and die())
        agent.submit("First", thread_id="t")
        agent.submit("Timer", thread_id="t", after=timedelta(seconds=0.5))
        runtime.register(agent)
        runtime.work("t")

    fork(crash).assert_killed()
    let_a_lease_pass(url)
    runtime, _ = served(url, worker)
    with runtime:
        wait_until(lambda: texts(runtime.history("t")).count("ABC") == 2)


def test_a_forked_child_has_its_own_threads(url, fork):
    runtime, agent = served(url)

    def turn(thread_id):
        return list(runtime.follow(thread_id, agent.submit("Hi", thread_id=thread_id)))[-1].output

    with runtime:
        assert turn("parent") == fork(lambda: turn("child")).result() == "re: Hi"


def test_exit_waits_for_the_running_turn_and_leaves_the_rest_queued(tmp_path):
    code = """
        import sys, threading
        from agents_sync import Agent, Runtime, ThreadQueue
        from agents_sync.testing import ScriptedModel

        began, exiting = threading.Event(), threading.Event()
        runtime = Runtime(sys.argv[1], queue=ThreadQueue(workers=1))
        model = ScriptedModel(lambda request: [began.set, exiting, 0.3, "Done."])
        runtime.register(agent := Agent("a", model=model, runtime=runtime))
        for name in "ab":
            agent.submit("Go", thread_id=name)
        began.wait()
        exiting.set()
    """
    url = f"sqlite:///{tmp_path}/runs.db"
    assert run_python(code, url).stderr == ""
    with Runtime(url) as runtime:
        assert [runtime.status(name).state for name in "ab"] == ["completed", "queued"]


def test_mistakes_are_named():
    with pytest.raises(ConfigurationError, match="workers"):
        ThreadQueue(0)
    with pytest.raises(ConfigurationError, match="Runtime"):
        (queue := ThreadQueue()).start()
    with Runtime("memory://", queue=queue), pytest.raises(ConfigurationError, match="one runtime"):
        Runtime("memory://", queue=queue)
