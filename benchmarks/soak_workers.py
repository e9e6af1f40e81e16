"""Queued turns on two real Celery workers, with seeded kills. It fails if one is lost or doubled.

One worker's pool is prefork, and the other's is threads. Redis is the broker and the relay,
PostgreSQL is the store, and Celery beat sweeps. Each turn has a follower in this process. The seed
decides at which point of which turns a whole worker, or one child, gets `kill -9`. Every fourth
conversation then gets a steer, a follow-up and a timer, which must arrive once each, in order.

Then `soak_noisy.py` times a quiet tenant beside a noisy one.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import servers
import soak_noisy

from agents_sync import (
    Completed,
    DurableEvent,
    ModelCallCompleted,
    RunCompleted,
    RunEnded,
    RunRecovered,
    ToolExecuted,
)
from support.waiting import wait_until
from support.workers import Cluster
from support.workers_app import ANSWER, NOTE, POINTS

#: How many turns may be unfinished at once.
WINDOW = 40
#: What is sent through an inbox, behind a turn that has just been submitted.
NOTES = {
    "steer": {"if_busy": "steer"},
    "next": {"if_busy": "queue"},
    "timer": {"after": timedelta()},
}
SENT = [f"{NOTE} {name}" for name in ("first", *NOTES)]


def has_notes(thread_id):
    return int(thread_id[1:]) % 4 == 0


def faults_of(cluster, thread_id, heard):
    """The names of the checks that a turn fails. `heard` is what its follower got."""
    log, history = cluster.runtime.events(thread_id), cluster.runtime.history(thread_id)
    if has_notes(thread_id):
        ends = [event.seq for event in log if type(event) is RunCompleted]
        later = [each.text for each in history if each.turn > 1]
        log, history = log[: ends[0]] if ends else log, history[: len(history) - len(later)]
        if [text for text in later if NOTE in text] != SENT or later[-1] != "Noted.":
            yield "inbox"
    if not heard or type(heard[-1]) is not Completed or heard[-1].output != "".join(ANSWER):
        yield "not completed"
    if [event for event in heard if isinstance(event, DurableEvent)] != log:
        yield "follower's events"
    if [event for event in log if isinstance(event, RunEnded)] != log[-1:]:
        yield "not one ending"
    if sum(isinstance(event, ModelCallCompleted | ToolExecuted) for event in log) != len(POINTS):
        yield "tasks in the log"
    # Only the task under way at a kill may run again: so each one in order, once for each run.
    passed = cluster.passed(thread_id)
    order = [POINTS.index(each["point"]) for each in passed]
    recoveries = sum(type(event) is RunRecovered for event in log)
    if order != sorted(order) or not 0 <= len(order) - len(POINTS) <= recoveries:
        yield "a finished task ran again"
    if len({(each["point"], each["key"]) for each in passed}) != len(POINTS):
        yield "idempotency keys"
    if len(history) != len(POINTS) + 1:
        yield "history"


class Killer:
    def __init__(self, cluster, rng, patience):
        self.cluster, self.rng, self.patience, self.kills = cluster, rng, patience, Counter()
        self.workers = {pool: cluster.worker(pool) for pool in ("prefork", "threads")}

    def submit_and_kill(self, thread_id, submit):
        """Hold a new turn at some point, and kill the process that has it, with all its turns."""
        point, whole = self.rng.choice(POINTS), self.rng.random() < 0.5
        hold = self.cluster.folder / f"{thread_id}.{point}.hold"
        hold.touch()
        submit(thread_id)
        [*_, there] = wait_until(
            lambda: [each for each in self.cluster.passed(thread_id) if each["point"] == point],
            self.patience,
        )
        pool = "threads" if there["pid"] == self.workers["threads"].pid else "prefork"
        if pool == "prefork" and not whole:
            os.kill(there["pid"], signal.SIGKILL)
            self.kills["child"] += 1
        else:
            self.cluster.kill(self.workers[pool])
            self.workers[pool] = self.cluster.worker(pool)
            self.kills[pool] += 1
        hold.unlink()


def soak(cluster, turns, kills, seed, patience):
    rng, room, heard = random.Random(seed), threading.Semaphore(WINDOW), {}
    kill_at, killer = set(rng.sample(range(turns), kills)), Killer(cluster, rng, patience)
    cluster.celery("beat")

    def follow(thread_id, stream):
        with suppress(Exception):  # Closing the runtime ends those that are still waiting.
            for event in stream:
                heard[thread_id].append(event)
            if has_notes(thread_id):
                cluster.agent.submit(f"{NOTE} first", thread_id=thread_id)
                for name, how in NOTES.items():
                    last = cluster.agent.submit(f"{NOTE} {name}", thread_id=thread_id, **how)
                list(cluster.runtime.follow(thread_id, last))
        room.release()

    def submit(thread_id):
        heard[thread_id] = []
        cluster.agent.submit(thread_id, thread_id=thread_id)
        pool.submit(follow, thread_id, cluster.runtime.follow(thread_id))

    with ThreadPoolExecutor(WINDOW) as pool:
        try:
            for number in range(turns):
                if not room.acquire(timeout=patience):
                    break
                if number in kill_at:
                    killer.submit_and_kill(f"t{number}", submit)
                else:
                    submit(f"t{number}")
            all(room.acquire(timeout=patience) for _ in range(WINDOW))
            faults = Counter(f for each in heard for f in faults_of(cluster, each, heard[each]))
        finally:
            cluster.runtime.close()
    if len(heard) < turns:
        faults["never submitted"] = turns - len(heard)
    recovered = sum(type(e) is RunRecovered for each in heard.values() for e in each)
    print(f"{len(heard)} turns, {kills} kills {dict(killer.kills)}, {recovered} recoveries")
    return faults


@contextmanager
def new_cluster(**options):
    with (
        servers.running() as (postgres, redis),
        tempfile.TemporaryDirectory() as folder,
        Cluster(postgres.url(), redis.url, Path(folder), "prefork", **options) as cluster,
    ):
        yield cluster


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--quiet", type=int, default=100, help="turns beside the noisy tenant")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--patience", type=float, default=90, help="seconds with no turn ending")
    args, began = parser.parse_args(), time.monotonic()
    faults = Counter()
    if args.turns:
        with new_cluster(lease=3.0, concurrency=4, pause=0.02) as cluster:
            faults += soak(cluster, args.turns, args.kills, args.seed, args.patience)
    if args.quiet:
        with new_cluster(**soak_noisy.CLUSTER) as cluster:
            faults += soak_noisy.soak(cluster, args.quiet, args.patience)
    for name, count in faults.items():
        print(f"FAILED {name}: {count}")
    print(f"{'Failed' if faults else 'None lost or doubled'}, in {time.monotonic() - began:.0f} s.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
