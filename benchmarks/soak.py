"""Hold many sessions open at once, then play many runs with seeded faults, all on loopback.

Exits with 1 unless every run has exactly one outcome, of a kind that its fault allows; nothing
hangs; stored logs have no gap; and threads, descriptors and memory return to where they began.
`soak_inbox.py` adds a storm on the inbox. The seed fixes the plans. It cannot fix how threads are
scheduled.
"""

import argparse
import faulthandler
import gc
import logging
import os
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter, deque
from random import Random

from replay import serving, status
from soak_faults import PlannedError
from soak_inbox import storm
from soak_runs import STORES, WAYS, Rig, Violation, draw

DRIVERS = 16
WARM_UP_RUNS = 200
SETTLE_SECONDS = 10
#: Memory is counted in the interpreter's blocks, about one an object: the C allocator keeps the
#: pages that it has been given. Caches that are still filling may add this many.
SPARE_BLOCKS = 1000


class Soak(logging.Handler):
    """Plays conversations and collects problems, the library's own warnings among them."""

    def __init__(self, url, rig, patience, seconds):
        super().__init__(logging.WARNING)
        self.url, self.rig, self.patience = url, rig, patience
        self.limit = time.monotonic() + seconds
        self.problems = []
        self.imported = set()

    def problem(self, check, seen):
        self.problems.append((check, seen))

    def emit(self, record):
        planned = record.exc_info and record.exc_info[0] is PlannedError
        if not planned and "A planned failure." not in record.getMessage():
            self.problem("nothing logged", self.format(record))

    def play(self, title, conversations, drivers):
        """Raises `Violation` on a hang, after which no later check would mean anything."""
        waiting, playing, outcomes = deque(enumerate(conversations)), {}, deque()
        began = time.monotonic()

        def drive():
            while True:
                try:
                    number, plans = waiting.popleft()
                except IndexError:
                    return
                store = plans[0].store
                thread_id = f"{title} {number}" if store else None
                for plan in plans:
                    playing[number] = time.monotonic(), plan
                    try:
                        outcomes.append(self.rig.play(plan, thread_id))
                    except Violation as violation:
                        self.problem(violation.args[0], f"{violation.args[1]} in {plan}")
                    except Exception:
                        self.problem("no stray error", f"{traceback.format_exc()}in {plan}")
                if store:
                    self.rig.runtimes[store].delete_thread(thread_id)
                del playing[number]

        threads = [threading.Thread(target=drive, daemon=True) for _ in range(drivers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.2)
                now = time.monotonic()
                since, plan = min(playing.copy().values(), key=lambda p: p[0], default=(now, None))
                if now - since > self.patience or now > self.limit:
                    waiting.clear()
                    faulthandler.dump_traceback()
                    if now > self.limit:
                        raise Violation("in time", f"{title} was not done within --seconds")
                    raise Violation("no hang", f"{now - since:.0f} s in {plan}")
        tally = ", ".join(f"{n} {name}" for name, n in Counter(outcomes).most_common())
        print(f"{title}: {len(outcomes)} runs in {time.monotonic() - began:.1f} s ({tally})")

    def storm(self, messages, random):
        for name in filter(None, STORES):
            accepted, withdrawn = storm(self.rig.stores[name], messages, random, self.patience)
            print(f"inbox, {name}: {accepted} messages, of which {withdrawn} were withdrawn")

    def in_use(self):
        """What is held with the runtimes still open, once the pooled connections are closed."""
        replies = status(self.url)["replying"]  # First: closing could hide a forgotten stream.
        threads = threading.active_count()
        for client in self.rig.clients.values():
            client.close()
        ledger = self.rig.stores["memory"]._data.ledger  # Usage outlives its threads.
        ledger.calls.clear()
        ledger._call_ids.clear()
        descriptors = len(os.listdir("/dev/fd"))
        # The interpreter keeps up to 4,096 attribute names alive. The call was renamed in 3.13.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        gc.collect()
        return {
            "open replies": replies,
            "threads": threads,
            "descriptors": descriptors,
            "memory blocks": sys.getallocatedblocks(),
        }

    def settle(self, limits):
        """Give what is ending time to end, and report what then exceeds its limit."""
        give_up = time.monotonic() + SETTLE_SECONDS
        while True:
            used = self.in_use()
            over = [name for name, limit in limits.items() if used[name] > limit]
            if not over or time.monotonic() > give_up:
                break
            time.sleep(0.1)
        for name in over:
            self.problem(name, f"{used[name]} in use, against a limit of {limits[name]}")
        if self.imported and (late := sys.modules.keys() - self.imported):
            print(f"  imported after the warm-up: {', '.join(sorted(late))}")
        self.imported = set(sys.modules)
        print("  at rest: " + ", ".join(f"{count} {name}" for name, count in used.items()))
        return used

    def run(self, sessions, apart_ms, runs, random):
        at_rest = {"open replies": 0, "threads": threading.active_count()}
        # Lazy imports, caches and the database's files come first.
        self.play("warm-up", conversations(random, WARM_UP_RUNS), DRIVERS)
        self.storm(1, random)
        limits = self.settle(at_rest) | at_rest
        limits["memory blocks"] += SPARE_BLOCKS
        self.play("at once", crowd(random, sessions, apart_ms), sessions)
        self.settle(limits)
        self.play("faults", conversations(random, runs), DRIVERS)
        self.settle(limits)
        self.storm(runs // 10, random)
        self.settle(limits)


def crowd(random, sessions, apart_ms):
    """The server waits until all of these replies are open, and ends them `apart_ms` apart."""
    ways = [way for way in WAYS if way != "break"]
    for _ in range(sessions):
        yield [
            draw(random, random.choice(STORES), ["none"], ways, meet=sessions, apart_ms=apart_ms)
        ]


def conversations(random, runs):
    """Up to four runs share a thread, so that each begins with what a fault left behind."""
    while runs:
        store, turns = random.choice(STORES), min(runs, random.randint(1, 4))
        yield [draw(random, store) for _ in range(turns)]
        runs -= turns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="200 sessions and 1,000 runs")
    parser.add_argument("--sessions", type=int, help="how many at once (1,000)")
    parser.add_argument("--apart-ms", type=int, default=0, help="between the ends of those")
    parser.add_argument("--runs", type=int, help="how many with faults (20,000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=90, help="seconds before a run has hung")
    parser.add_argument("--seconds", type=float, default=1800, help="the limit for the whole soak")
    if parser.parse_args().short:
        parser.set_defaults(sessions=200, runs=1000)
    else:
        parser.set_defaults(sessions=1000, runs=20_000)
    args = parser.parse_args()
    if min(args.sessions, args.runs) < 1:
        parser.error("--sessions and --runs are at least 1")

    with serving() as url, tempfile.TemporaryDirectory() as folder, Rig(url, folder) as rig:
        soak = Soak(url, rig, args.patience, args.seconds)
        logging.getLogger().addHandler(soak)
        logging.captureWarnings(True)
        warnings.simplefilter("always", ResourceWarning)
        threading.excepthook = sys.unraisablehook = lambda caught: soak.problem(
            "no stray error", "".join(traceback.format_exception(caught.exc_value))
        )
        try:
            soak.run(args.sessions, args.apart_ms, args.runs, Random(args.seed))
        except Violation as violation:
            soak.problem(*violation.args)
        problems = list(soak.problems)  # Closing under runs that have hung only adds noise.

    for check, count in Counter(check for check, _ in problems).items():
        print(f"FAILED {check}: {count} time(s)")
        for seen in [seen for name, seen in problems if name == check][:3]:
            print(f"  {seen}")
    print(f"Seed {args.seed}: {'failed' if problems else 'passed'}.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
