"""A long line of waiting turns costs few messages, loses none, and delays no other tenant."""

import threading
from datetime import timedelta

import pytest
from celery import Celery

from agents_sync import Agent, Limit, Runtime, StoreError, ThreadQueue
from agents_sync.celery import CeleryQueue
from agents_sync.store import Write
from agents_sync.testing import ScriptedModel
from support.clocks import LONG_LEASE, let_a_lease_pass
from support.stored import echo, raising
from support.waiting import wait_until

pytest_plugins = ["support.stored"]
NAMES = [f"t{number:02}" for number in range(20)]


class Broker(list):
    """A queue whose messages wait until the test has them delivered, oldest first."""

    is_down = False

    def __call__(self, *ids):
        if self.is_down:
            raise OSError("Down.")
        self.append(ids)

    def __bool__(self):
        return True

    def deliver(self, runtime, count=10_000):
        """Returns how many were delivered."""
        for delivered in range(count):
            if not len(self):
                return delivered
            runtime.work(*self.pop(0))
        return count


def completed(runtime):
    return len(runtime.threads(all_tenants=True, state="completed", limit=1000))


@pytest.fixture
def broker():
    return Broker()


@pytest.fixture(params=["queued", "timers"])
def backlog(request, url, broker):
    """A runtime on which `NAMES` have long waited for a worker. Their messages are lost."""
    with Runtime(url, queue=broker, lease=LONG_LEASE) as runtime:
        runtime.register(agent := echo(runtime))
        for name in NAMES:
            if request.param == "timers":
                agent.invoke("Hello.", thread_id=name)
            after = timedelta() if request.param == "timers" else None
            agent.submit("Hi", thread_id=name, after=after)
        let_a_lease_pass(url)
        broker.clear()
        yield runtime


def answered(runtime):
    return [name for name in NAMES if runtime.status(name).output == "re: Hi"]


def test_sweeps_do_not_repeat_a_backlog_that_stands_or_moves(backlog, broker):
    assert backlog.sweep() == len(NAMES)
    assert [thread_id for thread_id, _ in broker] == NAMES
    for delivered in (0, 0, 3, 5):
        broker.deliver(backlog, delivered)
        assert backlog.sweep() == 1


def test_a_sweep_from_a_fresh_process_does_not_repeat_a_backlog(backlog, broker, url):
    def sweep():
        with Runtime(url, queue=broker, lease=LONG_LEASE) as fresh:
            fresh.register(echo(fresh))
            return fresh.sweep()

    assert [sweep(), sweep(), backlog.sweep()] == [len(NAMES), 1, 1]
    del broker[:3]
    broker.deliver(backlog, 2)
    broker.clear()
    assert (sweep(), [thread_id for thread_id, _ in broker]) == (3, NAMES[:3])


def test_a_thread_queue_takes_up_a_backlog_at_its_first_sweep(backlog, url):
    backlog.sweep()
    with Runtime(url, queue=(queue := ThreadQueue()), lease=LONG_LEASE) as restarted:
        restarted.register(echo(restarted))
        queue.start()
        wait_until(lambda: answered(backlog) == NAMES)


def test_a_backlog_whose_repeated_messages_are_lost_too_is_sent_again(backlog, broker):
    for _ in range(3):
        backlog.sweep()
    broker.clear()
    for _ in range(4):
        backlog.sweep()
        broker.deliver(backlog)
    assert answered(backlog) == NAMES


def test_a_sweep_that_found_the_broker_down_is_made_again_in_full(backlog, broker):
    broker.is_down = True
    with pytest.raises(OSError, match="Down"):
        backlog.sweep()
    broker.is_down = False
    assert backlog.sweep() == len(NAMES)


@pytest.mark.parametrize("by", ["tenant", "user"])
def test_under_a_limit_each_turn_of_a_backlog_takes_about_one_message(url, broker, by):
    with Runtime(url, queue=broker, limits=[Limit(running=1, by=by)], lease=LONG_LEASE) as runtime:
        runtime.register(agent := echo(runtime))
        for name in NAMES:
            agent.submit("Hi", thread_id=name, tenant_id="noisy", user_id="ann")
        agent.submit("Hi", thread_id="q", tenant_id="quiet")
        assert list(broker) == [("t00", "noisy"), ("q", "quiet")]
        broker.clear()
        let_a_lease_pass(url)
        assert runtime.sweep() == 2
        assert broker.deliver(runtime) == completed(runtime) == len(NAMES) + 1


@pytest.mark.parametrize("by", ["tenant", "user"])
@pytest.mark.parametrize(
    "remove",
    [
        lambda runtime, name: runtime.cancel(name),
        lambda runtime, name: runtime.delete_thread(name),
        lambda runtime, name: runtime.take_over(name, by="eva"),
        lambda runtime, name: runtime.reassign(name, to_tenant="other"),
    ],
    ids=["cancel", "delete", "take_over", "reassign"],
)
def test_a_turn_is_sent_for_when_those_ahead_of_it_leave_the_line(any_url, broker, by, remove):
    with Runtime(any_url, queue=broker, limits=[Limit(running=2, by=by)]) as runtime:
        runtime.register(agent := echo(runtime))
        for name in NAMES[:4]:
            agent.submit("Hi", thread_id=name, user_id="ann")
        for name in NAMES[:3]:
            assert (NAMES[3], None) not in broker or name == NAMES[2]
            remove(runtime, name)
        assert (NAMES[3], None) in broker


def test_a_turn_that_moves_to_a_user_with_a_free_place_is_sent_for(any_url, broker):
    with Runtime(any_url, queue=broker, limits=[Limit(running=1, by="user")]) as runtime:
        runtime.register(agent := echo(runtime))
        for name in NAMES[:2]:
            agent.submit("Hi", thread_id=name, user_id="guest")
        runtime.reassign(NAMES[1], to_user="ann")
        assert (NAMES[1], None) in broker


def test_a_follow_up_that_found_no_place_goes_before_the_backlog(any_url, broker):
    go = threading.Event()
    model = ScriptedModel(lambda request: [go, "ok"] if "wait" in request.messages[-1].text else "")
    with Runtime(any_url, queue=broker, limits=[Limit(running=1)]) as runtime:
        runtime.register(agent := Agent("a", model=model, runtime=runtime))
        go.set()
        agent.invoke("wait", thread_id="chat")
        go.clear()
        holding = agent.stream("wait")
        agent.submit("wait", thread_id="queued")
        agent.submit("wait", thread_id="chat", after=timedelta())
        assert broker.deliver(runtime) == 2
        go.set()
        holding.result()
        assert wait_until(lambda: len(broker) == 2 and list(broker))[0] == ("chat", None)


@pytest.mark.parametrize("state", ["queued", "interrupted"])
def test_celery_does_not_retry_a_turn_that_waits_for_a_place(state):
    plan, queue = [1], CeleryQueue(Celery(broker="memory://", set_as_current=False))
    with Runtime("memory://", queue=queue, limits=[Limit(running=lambda _: plan[0])]) as runtime:
        runtime.register(agent := echo(runtime))
        agent.submit("Hi", thread_id="t")
        if state == "interrupted":
            claim = runtime._store.claim("t", None, 30, create=False)
            head = claim.thread.head.replace('"queued"', '"running"', 1)
            runtime._store.commit(claim, Write(head=head, state="running", release=True))
        plan[0] = 0
        assert (queue._work("t", None), runtime.status("t").state) == (False, state)


def test_a_turn_that_no_worker_can_open_is_not_sent_for_by_its_own_place(broker):
    with Runtime("memory://", queue=broker, limits=[Limit(running=1)]) as runtime:
        runtime.register(agent := echo(runtime))
        agent.submit("Hi", thread_id="t")
        runtime._store.claim = raising(StoreError("Damaged."))
        with pytest.raises(StoreError):
            broker.deliver(runtime)
        assert not len(broker)


def test_a_tenant_whose_limit_raises_does_not_end_the_sweep(url, broker):
    plans = {"gone": 1, "acme": 1}
    limits = [Limit(running=lambda tenant_id: plans[tenant_id])]
    with Runtime(url, queue=broker, limits=limits, lease=LONG_LEASE) as runtime:
        runtime.register(agent := echo(runtime))
        for name in plans:
            agent.submit("Hi", thread_id=name, tenant_id=name)
        del plans["gone"], broker[:]
        let_a_lease_pass(url)
        runtime.sweep()
        assert ("acme", "acme") in broker


@pytest.mark.slow
def test_600_queued_turns_of_one_tenant_do_not_delay_another_on_a_thread_queue(url):
    go = threading.Event()
    model = ScriptedModel(lambda request: "ok" if request.messages[-1].text == "Hi" else [go, "ok"])
    queue = ThreadQueue(workers=4)
    with Runtime(url, queue=queue, limits=[Limit(running=3)], lease=LONG_LEASE) as runtime:
        runtime.register(agent := Agent("a", model=model, runtime=runtime))
        try:
            for number in range(600):
                agent.submit("wait", thread_id=f"n{number}", tenant_id="noisy")
            agent.submit("Hi", thread_id="q", tenant_id="quiet")
            assert list(runtime.follow("q", tenant_id="quiet"))[-1].output == "ok"
            wait_until(lambda: len(model.requests) == 4)
        finally:
            go.set()
        wait_until(lambda: len(model.requests) == 601, 120)  # With no sweep to help.


def test_a_child_that_is_forked_while_a_refusal_is_noted_can_end_a_turn(tmp_path, fork):
    url, limits = f"sqlite:///{tmp_path}/runs.db", [Limit(running=1)]
    with Runtime(url, queue=Broker(), limits=limits) as runtime:
        agent = Agent("a", model=ScriptedModel("Hi."), runtime=runtime)
        with runtime._queue._refused._lock:
            child = fork(lambda: agent.invoke("Go", thread_id="t"))
        assert child.result() == "Hi."
