"""For tests of stored threads: databases, forked processes, and hooks around a store's calls.

With `pytest_plugins = ["support.stored"]`, `url` is each database that processes can share,
`any_url` and `runtime` are each store, and `fork` runs a function in a child process.

PYTEST_DONT_REWRITE, since test files import this before pytest does.
"""

import multiprocessing
import os
import signal
import threading
import traceback

import pytest

from agents_sync import (
    Agent,
    Answer,
    Disconnected,
    DurableEvent,
    RunContext,
    RunSuspendedError,
    Runtime,
    Usage,
)
from agents_sync.store import open_store
from agents_sync.testing import ScriptedModel, call
from support.waiting import PATIENCE, wait_until

POSTGRES = pytest.param("postgres", marks=pytest.mark.postgres)
processes = multiprocessing.get_context("fork")


def _url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return "memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/runs.db"


@pytest.fixture(params=["sqlite", POSTGRES])
def url(request, tmp_path):
    return _url(request, tmp_path)


@pytest.fixture(params=["memory", "sqlite", POSTGRES])
def any_url(request, tmp_path):
    return _url(request, tmp_path)


@pytest.fixture
def store(any_url):
    with open_store(any_url) as store:
        yield store


@pytest.fixture
def runtime(any_url):
    with Runtime(any_url, poll_interval=0.01) as runtime:
        yield runtime


class Child:
    """A forked process that calls `work`, and sends back what it returns."""

    def __init__(self, work):
        self._results, theirs = processes.Pipe(duplex=False)

        def main():
            try:
                theirs.send((work(), None))
            except BaseException:
                theirs.send((None, traceback.format_exc()))

        self.process = processes.Process(target=main)
        self.process.start()
        theirs.close()

    def result(self):
        assert self._results.poll(PATIENCE), "The child has no result."
        value, failure = self._results.recv()
        assert failure is None, failure
        return value

    def signal(self, number):
        os.kill(self.process.pid, number)

    def assert_killed(self):
        self.process.join(PATIENCE)
        assert self.process.exitcode == -signal.SIGKILL, self.result()

    def end(self):
        self.process.kill()
        self.process.join()
        self._results.close()


@pytest.fixture
def fork():
    children = []

    def start(work):
        children.append(Child(work))
        return children[-1]

    yield start
    for child in children:
        child.end()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def tap(store, method, *, before=None, after=None, call=1):
    """Run `before` and `after` around one call of a store's method: the `call`-th from now."""
    original, calls, lock = getattr(store, method), [0], threading.Lock()

    def tapped(*args, **keywords):
        with lock:
            calls[0] += 1
            chosen = calls[0] == call
        if chosen and before:
            before()
        result = original(*args, **keywords)
        if chosen and after:
            after()
        return result

    setattr(store, method, tapped)


def raising(error):
    def fail(*args, **keywords):
        raise error

    return fail


class Heard(list):
    """A listener that keeps its events. With a `gate`, it waits there after each one."""

    def __init__(self, gate=None):
        self._gate = gate

    def __call__(self, event):
        self.append(event)
        if self._gate:
            assert self._gate.wait(PATIENCE)

    @property
    def durable(self):
        return [event for event in self if isinstance(event, DurableEvent)]

    def until_seq(self, seq):
        wait_until(lambda: self.durable and self.durable[-1].seq >= seq)
        return self.durable

    def until_disconnected(self):
        wait_until(lambda: self and isinstance(self[-1], Disconnected))
        return self[-1]


def kinds(events):
    return [type(event).__name__ for event in events]


def texts(messages):
    return [m.tool_results[0].content if m.role == "tool" else m.text for m in messages]


def echo(runtime, **options):
    model = ScriptedModel(lambda request: f"re: {request.messages[-1].text}", usage=Usage(3, 4))
    return Agent("echo", model=model, runtime=runtime, **options)


#: A turn of `worker` commits its input, a model call, three tools, a model call and its end.
TASKS = ["plan", "a", "b", "c", "answer"]
COMMITS = len(TASKS) + 2


def worker(runtime, note=lambda task, key: None, **options):
    """An agent whose every task first calls `note(task, idempotency_key)`."""

    def step(name: str, ctx: RunContext) -> str:
        """Do one step."""
        note(name, ctx.idempotency_key)
        return name.upper()

    def reply(request):
        if request.messages[-1].role == "user":
            note("plan", "")
            return [call("step", name=name) for name in "abc"]
        note("answer", "")
        return "".join(texts(request.messages[-3:]))

    model = ScriptedModel(reply, usage=Usage(3, 4))
    return Agent("worker", model=model, tools=[step], runtime=runtime, **options)


def answer_all(runnable, thread_id):
    """Approve each call and answer each question with "Ada", until the turn ends."""
    while True:
        answers = [
            Answer.approve(item.id) if item.kind == "approval" else Answer.reply(item.id, "Ada")
            for item in runnable.runtime.status(thread_id).pending
        ]
        try:
            return runnable.resume(thread_id, answers)
        except RunSuspendedError:
            pass
