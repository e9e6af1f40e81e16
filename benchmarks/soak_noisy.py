"""A quiet tenant beside a noisy one, on real Celery workers. `soak_workers.py` runs this.

The noisy tenant queues 600 turns at once. Some of them kill their worker each time, and some
return 20 MB. A worker that dies is started again. Every turn of the quiet tenant must complete, in
a median time that is at most twice what it was before the noise began.
"""

import itertools
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from agents_sync import Completed, RunRecovered

#: The options of the cluster. Each tenant may use three of the twelve slots.
CLUSTER = {"lease": 3.0, "concurrency": 6, "pause": 0.1, "running": 3}
FLOOD = 600
#: What each of the noisy tenant's turns does, in rotation.
KINDS = ["plain", "huge", "deadly", *["plain"] * 22]
_QUIET_AT_ONCE = 2


class Supervisor:
    def __init__(self, cluster):
        self.cluster, self.restarts = cluster, 0
        self.workers = {pool: cluster.worker(pool) for pool in ("threads", "prefork")}
        for worker in self.workers.values():
            cluster.wait_until_ready(worker)

    def restart_the_dead(self):
        for pool, worker in self.workers.items():
            if worker.poll() is not None:
                self.workers[pool], self.restarts = self.cluster.worker(pool), self.restarts + 1


class QuietTenant:
    def __init__(self, cluster):
        self.cluster, self.numbers = cluster, itertools.count()
        self.recovered, self.incomplete = 0, Counter()

    def ask_until(self, done, times):
        """Ask one question after another, and add the seconds that each takes to `times`."""
        while not done.is_set():
            turn = {"thread_id": f"quiet{next(self.numbers)}", "tenant_id": "quiet"}
            began = time.monotonic()
            self.cluster.agent.submit(turn["thread_id"], **turn)
            events = list(self.cluster.runtime.follow(**turn))
            times.append(time.monotonic() - began)
            self.recovered += RunRecovered in map(type, events)
            if type(events[-1]) is not Completed:
                self.incomplete[f"a quiet turn did not complete: {events[-1]}"] += 1


def flood(cluster):
    for number, kind in zip(range(FLOOD), itertools.cycle(KINDS)):
        thread_id = f"{kind}{number}"
        if kind == "deadly":
            (cluster.folder / f"{thread_id}.second.die").touch()
        cluster.agent.submit(thread_id, thread_id=thread_id, tenant_id="noisy")


def noisy_turns(cluster, state):
    """How many of each kind are in this state."""
    found = cluster.runtime.threads(tenant_id="noisy", state=state, limit=FLOOD)
    return Counter(each.thread_id.rstrip("0123456789") for each in found)


def soak(cluster, turns, patience):
    """Time at least `turns` quiet turns alone, and as many beside the noise. Returns the faults."""
    supervisor, quiet, faults = Supervisor(cluster), QuietTenant(cluster), Counter()
    cluster.celery("beat")

    def timed(pool, has_been_noisy):
        times, done, count, since = [], threading.Event(), 0, time.monotonic()
        asking = [pool.submit(quiet.ask_until, done, times) for _ in range(_QUIET_AT_ONCE)]
        while not all(each.done() for each in asking):
            time.sleep(0.2)
            supervisor.restart_the_dead()
            if len(times) >= turns and has_been_noisy():
                done.set()
            elif len(times) > count and len(times) < 20 * turns:
                count, since = len(times), time.monotonic()
            if time.monotonic() - since > patience:
                raise TimeoutError(f"The soak has stalled after {len(times)} quiet turns.")
        for each in asking:
            each.result()
        return times

    def has_been_noisy():
        failed, completed = noisy_turns(cluster, "failed"), noisy_turns(cluster, "completed")
        return flooding.done() and failed["deadly"] and completed["huge"]

    with ThreadPoolExecutor(_QUIET_AT_ONCE + 1) as pool:
        try:
            alone = timed(pool, lambda: True)
            flooding = pool.submit(flood, cluster)
            beside = timed(pool, has_been_noisy)
            flooding.result()
            ended = {state: noisy_turns(cluster, state) for state in ("completed", "failed")}
            waiting = noisy_turns(cluster, "queued").total()
        finally:
            cluster.runtime.close()  # This ends any follower that still waits.
    before, after = statistics.median(alone), statistics.median(beside)
    print(
        f"Noisy tenant: {dict(ended['completed'])} completed, {dict(ended['failed'])} failed, "
        f"{waiting} still queued, {supervisor.restarts} whole workers killed.\n"
        f"Quiet tenant: {len(beside)} turns, {quiet.recovered} recovered, median {after:.2f} s "
        f"against {before:.2f} s alone ({after / before:.2f} times), longest {max(beside):.1f} s."
    )
    faults += quiet.incomplete
    faults["the quiet tenant's median more than doubled"] = int(after > 2 * before)
    faults["a harmless turn failed"] = ended["failed"].total() - ended["failed"]["deadly"]
    return +faults
