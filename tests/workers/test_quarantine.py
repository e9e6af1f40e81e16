"""A turn that kills its worker fails, and the turns that died with it do not."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents_sync import Agent, RunContext, Runtime
from agents_sync.conversations import quarantine
from agents_sync.conversations.quarantine import MAX_CRASHES
from agents_sync.testing import ScriptedModel, call
from support.clocks import LONG_LEASE, let_a_lease_pass
from support.consumers import in_thread
from support.stored import die
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]


def serving(runtime, reply, **options):
    runtime.register(agent := Agent("a", model=ScriptedModel(reply), runtime=runtime, **options))
    return agent


def test_only_the_turn_that_kills_its_worker_fails(url, fork):
    names = ["poison", "ann", "bob", "eve"]

    def worker():
        """The poison kills it once each turn has begun or been turned away. No other ends first."""
        here, calling = threading.Semaphore(0), set()

        def reply(request):
            calling.add(name := request.messages[-1].text)
            here.release()
            if name == "poison":
                all(here.acquire(timeout=PATIENCE) for _ in names)
                die()
            return [threading.Event()] if "poison" in calling else "ok"

        def work(name):
            runtime.work(name, name)
            here.release()

        with Runtime(url, lease=0.5) as runtime, ThreadPoolExecutor(len(names)) as pool:
            serving(runtime, reply)
            poison = pool.submit(work, "poison")
            wait_until(lambda: calling or poison.done())
            list(pool.map(work, names[1:]))

    with Runtime(url) as runtime:
        for name in names:
            serving(runtime, "unused").submit(name, thread_id=name, tenant_id=name)
            runtime._queue.registered.clear()
    for _ in range(MAX_CRASHES):
        fork(worker).assert_killed()
        let_a_lease_pass(url)
    with Runtime(url) as runtime:
        serving(runtime, lambda request: "ok")
        runtime.sweep()
        states = [runtime.status(name, tenant_id=name).state for name in names]
    assert states == ["failed", "completed", "completed", "completed"]


def test_a_turn_whose_worker_stalled_past_its_lease_goes_on(runtime):
    def stall(ctx: RunContext) -> str:
        if not stalls:
            stalls.append(runtime._storage.claims.lose_all(lambda lease: True))
            ctx.sleep(PATIENCE)
        return "Done."

    stalls, model = [], ScriptedModel(call("stall"), "ok")
    runtime.register(agent := Agent("a", model=model, tools=[stall], runtime=runtime))
    following = runtime.follow("t", agent.submit("Hi", thread_id="t"))
    assert runtime.work("t").state == "interrupted"
    assert runtime.work("t").output == list(following)[-1].output == "ok"


class Worker:
    """Its turns call a tool that waits for `go`, after a model call that waits for `answer`."""

    def __init__(self, runtime):
        self.runtime, self.exits, self.began = runtime, False, []
        self.answer, self.go = threading.Event(), threading.Event()

        def wait() -> bool:
            return self.go.wait(PATIENCE)

        self.agent = serving(runtime, self.reply, tools=[wait])

    def reply(self, request):
        if self.exits:
            raise SystemExit
        if request.messages[-1].tool_results:
            return "ok"
        self.began.append(request.messages[-1].text)
        return [self.answer, call("wait")]

    def submit(self, name, crashes=0):
        self.agent.submit(name, thread_id=name)
        self.exits = True
        for _ in range(crashes):
            with pytest.raises(SystemExit):
                self.runtime.work(name)
        self.exits = False

    def finish(self, *working):
        self.answer.set()
        self.go.set()
        assert {each().state for each in working} == {"completed"}


def test_the_next_suspect_is_sent_for_once_the_first_gets_past_its_task():
    sent = []
    with Runtime("memory://", queue=lambda thread_id, _: sent.append(thread_id)) as runtime:
        worker = Worker(runtime)
        for name, crashes in {"first": 2, "second": 2, "once": 1}.items():
            worker.submit(name, crashes)
        sent.clear()
        first = in_thread(runtime.work, "first")
        wait_until(lambda: worker.began)
        once = in_thread(runtime.work, "once")
        runtime.work("second")
        wait_until(lambda: "once" in worker.began)
        assert (worker.began, sent) == (["first", "once"], [])
        worker.answer.set()
        assert wait_until(lambda: sent) == ["second"]
        worker.finish(first, once, in_thread(runtime.work, "second"))


def test_the_last_try_waits_for_the_other_turns_and_new_ones_wait_for_it():
    with Runtime("memory://", lease=LONG_LEASE) as runtime:
        worker = Worker(runtime)
        for name, crashes in {"last": MAX_CRASHES - 1, "old": 0, "new": 0}.items():
            worker.submit(name, crashes)
        old = in_thread(runtime.work, "old")
        wait_until(lambda: worker.began)
        last = in_thread(runtime.work, "last")
        wait_until(lambda: quarantine._process.suspect)
        new = in_thread(runtime.work, "new")
        assert runtime.cancel("old")
        wait_until(lambda: "last" in worker.began)
        assert (worker.began, runtime.status("new").state) == (["old", "last"], "queued")
        assert old().state == "cancelled"
        worker.finish(last, new)


def test_neither_of_those_waits_outlasts_a_lease():
    with Runtime("memory://", lease=0.6) as runtime:
        worker, working = Worker(runtime), []
        turns = {"old": 0, "last": MAX_CRASHES - 1, "new": 0}
        for name, crashes in turns.items():
            worker.submit(name, crashes)
        for name in turns:
            working.append(in_thread(runtime.work, name))
            wait_until(lambda name=name: name in worker.began)
        worker.finish(*working)
