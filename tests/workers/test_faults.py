"""Faults on real Celery workers, with Redis as the broker and the relay, and PostgreSQL.

The tests of one pool share their servers and, as far as they survive, their workers.
"""

import os
import re
import secrets
import signal
from collections import Counter
from contextlib import closing, suppress

import pytest

from agents_sync import (
    Answer,
    Cancelled,
    ClaimLostError,
    Completed,
    DurableEvent,
    Failed,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunRecovered,
    Suspended,
)
from agents_sync.conversations.quarantine import MAX_CRASHES
from support.clocks import let_a_lease_pass
from support.consumers import in_thread, names, texts
from support.redis_server import RedisServer
from support.stored import Heard
from support.waiting import PATIENCE, wait_until
from support.workers import Cluster
from support.workers_app import ANSWER, POINTS

pytestmark = pytest.mark.workers
#: The threads pool has no children, and cannot end a task.
prefork_only = pytest.mark.parametrize("cluster", ["prefork"], indirect=True, scope="module")
RETRIES = re.compile(r'"retries": (\d+)')


@pytest.fixture(scope="module", params=["prefork", "threads"])
def cluster(request, postgres_server, tmp_path_factory):
    name = f"workers_{request.param}"
    postgres_server.execute(f"CREATE DATABASE {name}")
    store, folder = postgres_server.url(name), tmp_path_factory.mktemp(name)
    with RedisServer() as redis, Cluster(store, redis.url, folder, request.param) as cluster:
        cluster.redis = redis
        yield cluster
    postgres_server.execute(f"DROP DATABASE {name} WITH (FORCE)")


class Turn:
    """One turn on a thread of its own, with a follower from the moment that it is submitted."""

    def __init__(self, cluster):
        self.cluster, self.runtime = cluster, cluster.runtime
        self.id = secrets.token_hex(4)
        self.heard = Heard()

    def file(self, point, kind):
        return self.cluster.folder / f"{self.id}.{point}.{kind}"

    def submit(self, hold=None):
        if hold:
            self.file(hold, "hold").touch()
        self.request_id = self.cluster.agent.submit(self.id, thread_id=self.id, tenant_id="ann")
        self.listen()

    def follow(self):
        return self.runtime.follow(self.id, self.request_id, tenant_id="ann")

    def listen(self):
        self.heard, stream = Heard(), self.follow()
        self._listening = in_thread(lambda: list(map(self.heard, stream)))

    def reaches(self, point, times=1):
        """Wait for it to get there so many times, and return its process's id."""

        def pids():
            return [each["pid"] for each in self.cluster.passed(self.id) if each["point"] == point]

        return wait_until(lambda: pids()[times - 1 :])[-1]

    def release(self):
        for file in self.cluster.folder.glob(f"{self.id}.*.hold"):
            file.unlink()

    def state(self):
        return self.runtime.status(self.id, tenant_id="ann").state

    def outcome(self):
        self._listening()
        return self.heard[-1]

    def ended_once(self, kind=Completed, points=POINTS):
        """Check all that must hold after any fault, and return the thread's log."""
        outcome, log = self.outcome(), self.runtime.events(self.id, tenant_id="ann")
        assert type(outcome) is kind
        last = {Completed: RunCompleted, Failed: RunFailed, Cancelled: RunCancelled}[kind]
        assert [event for event in log if type(event) is last] == log[-1:]
        for events in (self.heard, list(self.follow())):
            assert [event for event in events if isinstance(event, DurableEvent)] == log
            assert (type(events[-1]), events[-1].run_id) == (kind, outcome.run_id)

        passed = self.cluster.passed(self.id)
        assert [each["point"] for each in passed] == points
        keys = Counter(point for point, _ in {(each["point"], each["key"]) for each in passed})
        assert set(keys.values()) <= {1}  # A task that was cut short has its key again.
        if kind is Completed:
            assert outcome.output == "".join(ANSWER)
            history = self.runtime.history(self.id, tenant_id="ann")
            assert [m.role[0] for m in history] == list("uatata")
            assert history[4].tool_results[0].content == "second for ann"
        return log


@pytest.fixture
def turn(cluster):
    turn = Turn(cluster)
    yield turn
    turn.release()
    cluster.runtime.delete_thread(turn.id, tenant_id="ann")
    with suppress(OSError):  # Shown if the test has failed.
        print((cluster.folder / "celery.out").read_text()[-5000:])


def twice(point):
    index = POINTS.index(point)
    return POINTS[: index + 1] + POINTS[index:]


def messages(cluster):
    """What the broker has, waiting or unacknowledged, as text."""
    with cluster.redis.client() as client:
        return str(client.pipeline().lrange("celery", 0, -1).hvals("unacked").execute())


def settle(cluster, turn):
    wait_until(lambda: turn.id not in messages(cluster))


def wait_for_retries(cluster, count):
    """Wait until a message has found its thread held so many times."""
    wait_until(lambda: any(int(n) >= count for n in RETRIES.findall(messages(cluster))))


def sweep_once_interrupted(cluster, turn):
    let_a_lease_pass(cluster.store)
    assert turn.state() == "interrupted"
    assert cluster.runtime.sweep() == 1


def test_a_queued_turn_waits_for_a_worker_and_only_ids_cross_the_broker(cluster, turn):
    cluster.workers(0)
    turn.submit(hold="answer")
    assert turn.state() == "queued"
    with cluster.app.connection() as connection, connection.SimpleQueue("celery") as queue:
        message = queue.get(timeout=PATIENCE)
        assert message.payload[:2] == [[turn.id, "ann"], {}]
        message.requeue()
    cluster.workers(1)
    wait_until(lambda: texts(turn.heard) == ANSWER[:2])
    with closing(turn.follow()) as late:
        assert [next(late) for _ in turn.heard] == turn.heard
    turn.release()
    turn.ended_once()
    assert texts(turn.heard) == ANSWER
    assert "LiveGap" not in names(turn.heard)


def test_a_message_that_is_delivered_twice_runs_nothing_twice(cluster, turn):
    cluster.workers(1)
    turn.submit(hold="second")
    cluster.app.send_task("agents_sync.work", (turn.id, "ann"))
    turn.reaches("second")
    wait_for_retries(cluster, 2)
    turn.release()
    turn.outcome()
    cluster.app.send_task("agents_sync.work", (turn.id, "ann"))
    settle(cluster, turn)
    turn.ended_once()


@prefork_only
def test_a_killed_childs_turn_goes_on_with_no_sweep(cluster, turn):
    [worker] = cluster.workers(1)
    turn.submit(hold="second")
    os.kill(child := turn.reaches("second"), signal.SIGKILL)
    assert child != worker.pid
    turn.release()
    wait_for_retries(cluster, 1)
    let_a_lease_pass(cluster.store)
    assert names(turn.ended_once(points=twice("second"))).count("RunRecovered") == 1
    assert texts(turn.heard) == ANSWER


def test_stop_reaches_a_running_turn(cluster, turn):
    cluster.workers(1)
    turn.submit(hold="answer")
    turn.reaches("answer")
    assert cluster.runtime.cancel(turn.id, tenant_id="ann")
    settle(cluster, turn)
    turn.ended_once(Cancelled)
    assert turn.outcome().partial_text == "".join(texts(turn.heard)) == "It is "


def test_a_lost_message_is_made_up_for_by_beat(cluster, turn, monkeypatch):
    cluster.workers(1)
    monkeypatch.setattr(cluster.runtime._queue, "_send", lambda *ids: None)
    turn.submit()
    let_a_lease_pass(cluster.store)
    beat = cluster.celery("beat")
    try:
        turn.ended_once()
    finally:
        cluster.kill(beat)


def test_a_hung_redis_does_not_hold_the_answer_up(cluster, turn):
    cluster.workers(1)
    turn.submit(hold="answer")
    wait_until(lambda: texts(turn.heard) == ANSWER[:2])
    cluster.redis.hang()
    try:
        turn.release()
        turn.outcome()
    finally:
        cluster.redis.resume()
    turn.ended_once()
    assert names(turn.heard)[-5:-3] == ["Token", "LiveGap"]


def test_a_restart_of_redis_in_the_middle_of_the_answer(cluster, turn):
    cluster.workers(0)  # One that has just met a hung Redis may still be reconnecting.
    cluster.workers(1)
    turn.submit(hold="answer")
    wait_until(lambda: texts(turn.heard) == ANSWER[:2])
    cluster.redis.stop()
    cluster.redis.start()
    turn.release()
    turn.ended_once()
    cluster.workers(0)  # Celery 5.7 exits when it acknowledges a message from before the restart.
    assert texts(turn.heard) == ANSWER


def test_a_broker_that_is_down_leaves_the_turn_to_the_sweep(cluster, turn, caplog):
    cluster.workers(0)
    cluster.redis.stop()
    try:
        turn.submit()
        assert turn.state() == "queued"
        assert "waits for the next sweep" in caplog.text
    finally:
        cluster.redis.start()
    cluster.workers(1)
    let_a_lease_pass(cluster.store)
    assert cluster.runtime.sweep() == 1
    turn.ended_once()


def test_a_warm_shutdown_finishes_the_turn(cluster, turn):
    [worker] = cluster.workers(1)
    turn.submit(hold="second")
    turn.reaches("second")
    out = cluster.folder / "celery.out"
    before = out.read_text().count("Warm shutdown")
    worker.terminate()
    wait_until(lambda: out.read_text().count("Warm shutdown") > before)
    turn.release()
    assert "RunRecovered" not in names(turn.ended_once())
    assert texts(turn.heard) == ANSWER
    assert worker.wait(PATIENCE) == 0


@prefork_only
def test_a_cold_shutdown_leaves_the_turn_to_another_worker(cluster, turn):
    [worker] = cluster.workers(1)
    turn.submit(hold="second")
    turn.reaches("second")
    worker.send_signal(signal.SIGQUIT)
    worker.wait(PATIENCE)
    turn.release()
    let_a_lease_pass(cluster.store)
    cluster.workers(1)
    wait_until(lambda: cluster.runtime.sweep() or turn.state() == "completed")
    turn.ended_once(points=twice("second"))


def test_a_queued_turn_that_is_stopped_never_runs(cluster, turn):
    cluster.workers(0)
    turn.submit()
    assert cluster.runtime.cancel(turn.id, tenant_id="ann")
    turn.outcome()
    cluster.workers(1)
    settle(cluster, turn)
    turn.ended_once(Cancelled, points=[])


def test_an_approval_is_answered_on_another_worker(cluster, turn):
    cluster.workers(1)
    turn.id = f"ask-{turn.id}"
    turn.submit()
    asked = turn.outcome()
    assert isinstance(asked, Suspended)
    cluster.workers(0)
    answers = [Answer.approve(asked.pending[0].id, by="bob")]
    assert cluster.agent.submit_answers(turn.id, answers, tenant_id="ann") == turn.request_id
    cluster.workers(1)
    turn.listen()
    log = turn.ended_once()
    assert turn.reaches("replan") != turn.reaches("second")
    assert [e.answered_by for e in log if getattr(e, "answered_by", None)] == ["bob"]


def test_a_killed_workers_turn_goes_on_after_a_sweep(cluster, turn):
    [worker] = cluster.workers(1)
    turn.submit(hold="answer")
    wait_until(lambda: texts(turn.heard) == ANSWER[:2])
    cluster.kill(worker)
    turn.release()
    cluster.workers(1)
    sweep_once_interrupted(cluster, turn)
    turn.ended_once(points=twice("answer"))
    recovered = list(map(type, turn.heard)).index(RunRecovered)
    assert (texts(turn.heard[:recovered]), texts(turn.heard[recovered:])) == (ANSWER[:2], ANSWER)


def test_a_turn_that_kills_its_worker_each_time_fails(cluster, turn):
    [worker] = cluster.workers(1)
    turn.file("second", "die").touch()
    turn.submit()
    for crashes in range(1, MAX_CRASHES + 1):
        turn.reaches("second", times=crashes)
        if cluster.pool == "threads":  # The whole worker dies.
            assert worker.wait(PATIENCE) == -signal.SIGKILL
            [worker] = cluster.workers(1)
            sweep_once_interrupted(cluster, turn)
        else:
            let_a_lease_pass(cluster.store)
    turn.ended_once(Failed, points=POINTS[:3] + ["second"] * MAX_CRASHES)
    assert isinstance(turn.outcome().cause, ClaimLostError)
    assert cluster.runtime.sweep() == 0
