"""What is measured. Each work runs in a fresh process, which is also the way to profile one:

python benchmarks/works.py agents_sync token
"""

import argparse
import asyncio
import inspect
import itertools
import json
import math
import random
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import NamedTuple

import views
from contenders import BUILDERS, FLOOR, OURS, PEERS, THREADED_FLOOR, our_client
from replay import End, Script, serving, status

#: Each figure's key, label and unit, in the order of the table. Less is always better.
FIGURES = {
    "token": ("Per token", "µs"),
    "responses": ("Per token, Responses stream", "µs"),
    "anthropic": ("Per token, Anthropic stream", "µs"),
    "ollama": ("Per token, Ollama stream", "µs"),
    "listener": ("Per token, 1 listener", "µs"),
    "listeners": ("Per token, 8 listeners", "µs"),
    "async": ("Per token, async for", "µs"),
    "flask.burst": ("Flask: CPU per token, in a burst", "µs"),
    "flask.paced": ("Flask: CPU per token, 1 ms apart", "µs"),
    "flask.slow": ("Flask: CPU per token, 20 ms apart", "µs"),
    "django.burst": ("Django: CPU per token, in a burst", "µs"),
    "django.paced": ("Django: CPU per token, 1 ms apart", "µs"),
    "django.slow": ("Django: CPU per token, 20 ms apart", "µs"),
    "turn": ("Turn with one tool call", "ms"),
    "cold": ("Import and first turn", "ms"),
    "crowd.cpu": ("200 streams: CPU per token", "µs"),
    "crowd.late": ("200 streams: p99 lateness", "ms"),
    "crowd.memory": ("200 streams: peak memory", "MB"),
    "stored.time": ("Stored turn, mean of 100", "ms"),
    "long.cpu": ("Stored turn 500: CPU", "ms"),
    "stored.size": ("Stored after 100 turns", "MB"),
    "long.size": ("Stored after 500 turns", "MB"),
    "burst.late": ("1,000 stored at once: worst lateness", "ms"),
    "burst.time": ("1,000 stored at once: until all end", "s"),
    "cancel.p50": ("Cancel to socket closed: p50", "ms"),
    "cancel.p99": ("Cancel to socket closed: p99", "ms"),
    "crowd_cancel.p50": ("Cancel among 200 streams: p50", "ms"),
    "crowd_cancel.p99": ("Cancel among 200 streams: p99", "ms"),
}


class Trial(NamedTuple):
    contender: str
    url: str
    small: bool

    def size(self, full):
        return math.ceil(full / 20) if self.small else full


class Driver:
    """Runs a contender's turns, and checks that every token arrives."""

    def __init__(self, trial, **options):
        self._turn = BUILDERS[trial.contender](trial.url, **options)
        self._loop = asyncio.new_event_loop()
        self._copies = options.get("listeners", 1)
        self.seen = []

    def run(self, scripts, together=1):
        """Play each script `together` times at once. Returns the wall and the CPU seconds."""
        turn, seen = self._turn, []

        def on_text(text):
            seen.append((text, time.monotonic()))

        async def gather(prompt):
            await asyncio.gather(*(turn(prompt, on_text) for _ in range(together)))

        prompts = [script.prompt() for script in scripts]
        began, cpu_began = time.perf_counter(), time.process_time()
        for prompt in prompts:
            if inspect.iscoroutinefunction(turn):
                self._loop.run_until_complete(gather(prompt))
            elif together == 1:
                turn(prompt, on_text)
            else:
                with ThreadPoolExecutor(together) as pool:
                    list(pool.map(turn, [prompt] * together, [on_text] * together))
        spent = time.perf_counter() - began, time.process_time() - cpu_began
        words = sum(len(text.split()) for text, _ in seen)
        expected = sum(script.tokens for script in scripts) * together * self._copies
        if words != expected:
            raise RuntimeError(f"{words} tokens arrived, not {expected}.")
        self.seen = seen
        return spent


def percentile(values, percent):
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def per_token(trial, **options):
    """Two replies of 5,000 tokens, sent with no pause, each token a chunk of its own."""
    driver, script = Driver(trial, **options), Script(tokens=trial.size(5000))
    driver.run([Script(tokens=trial.size(1000))])
    wall, _ = driver.run([script] * 2)
    return wall / (2 * script.tokens) * 1e6


def through_a_view(trial, make_app):
    """Replies of 5,000 tokens with no pause, 1,000 that come 1 ms apart, and 250 at 20 ms.

    The response goes over a socket to another process, which counts the tokens in it.
    """
    scripts = {
        "warm": Script(tokens=trial.size(1000)),
        "burst": Script(tokens=trial.size(5000)),
        "paced": Script(tokens=trial.size(1000), gap_ms=1),
        "slow": Script(tokens=trial.size(250), gap_ms=20),
    }
    count = [sys.executable, "-c", "import sys; print(sys.stdin.read().count('\"text\":'))"]
    found, (ours, theirs) = {}, socket.socketpair()
    with tempfile.TemporaryDirectory() as folder, ours, theirs:
        browser = subprocess.Popen(count, stdin=theirs, stdout=subprocess.PIPE)
        app = make_app(trial.contender, trial.url, f"{folder}/runs.db")
        for name, script in scripts.items():
            began = time.process_time()
            views.post(app, script.prompt(), ours)
            found[name] = (time.process_time() - began) / script.tokens * 1e6
    arrived, expected = int(browser.communicate()[0]), sum(s.tokens for s in scripts.values())
    if arrived != expected:
        raise RuntimeError(f"{arrived} tokens arrived, not {expected}.")
    return found


def per_turn(trial):
    """Two model calls, one tool call and 20 tokens."""
    driver, script, turns = Driver(trial), Script(tokens=20, rounds=1), trial.size(50)
    driver.run([script] * 2)
    wall, _ = driver.run([script] * turns)
    return wall / turns * 1e3


def cold(trial):
    began = time.perf_counter()
    Driver(trial).run([Script()])
    return (time.perf_counter() - began) * 1e3


def crowd(trial):
    """200 replies at once, each of 100 tokens at 20 a second."""
    driver = Driver(trial)
    driver.run([Script(tokens=20)])
    _, cpu = driver.run([Script(tokens=trial.size(100), gap_ms=50)], together=trial.size(200))
    late = [at - float(sent) for text, at in driver.seen for sent in text.split()]
    return {
        "cpu": cpu / len(late) * 1e6,
        "late": percentile(late, 99) * 1e3,
        "memory": peak_megabytes(),
    }


def stored(trial, turns):
    """One conversation in SQLite. Its first turn, which makes the tables, is not timed.

    The CPU is the mean of the last twentieth of the turns.
    """
    import sqlite3

    first, *rest = (Script(tokens=20, rounds=1, turn=n + 1) for n in range(trial.size(turns)))
    with tempfile.TemporaryDirectory() as folder:
        driver = Driver(trial, db=f"{folder}/runs.db")
        driver.run([first])
        last = math.ceil(len(rest) / 20)
        earlier, _ = driver.run(rest[:-last])
        later, cpu = driver.run(rest[-last:])
        # Pages, not files: a write-ahead log's size says when it was last emptied, and no more.
        with closing(sqlite3.connect(f"{folder}/runs.db")) as db:
            pages = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            [(size,)] = db.execute(pages)
    mean = (earlier + later) / len(rest)
    return {"time": mean * 1e3, "cpu": cpu / last * 1e3, "size": size / 1e6}


def burst(trial):
    """1,000 sessions in SQLite start in one instant. Once all are open, they end in one instant.

    Each has a listener. A token is late from the server's write, and a durable event from its
    commit. A run that fails, as one that has lost its lease does, fails the sample.
    """
    from agents_sync import Agent, DurableEvent, Runtime, Token
    from agents_sync.store import SqliteStore

    count, committed, late = trial.size(1000), {}, []
    start = threading.Barrier(count)

    class TimedStore(SqliteStore):
        def commit(self, claim, write):
            row = super().commit(claim, write)
            for seq, _ in write.events:
                committed[claim.thread.thread_id, seq] = time.monotonic()
            return row

    def play(thread_id):
        def listener(event):
            if isinstance(event, Token):
                late.append(time.monotonic() - float(event.text))
            elif isinstance(event, DurableEvent):
                late.append(time.monotonic() - committed[thread_id, event.seq])

        prompt = Script(tokens=3, gap_ms=1, meet=count).prompt()
        session = agent.session(prompt, thread_id=thread_id)
        subscription = session.subscribe(listener)
        start.wait()
        session.result()
        subscription.wait()

    with tempfile.TemporaryDirectory() as folder, TimedStore(f"{folder}/runs.db") as store:
        agent = Agent("a", model=our_client(trial.url), runtime=Runtime(store))
        agent.invoke(Script().prompt(), thread_id="first")
        began = time.monotonic()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(play, map(str, range(count))))
        seconds = time.monotonic() - began
    if len(late) != 6 * count:  # Three tokens, and three durable events.
        raise RuntimeError(f"{len(late)} events arrived, not {6 * count}.")
    return {"late": max(late) * 1e3, "time": seconds}


def cancel(trial, others):
    """From just before `cancel()` until the server, in its own process, sees the socket close.

    The cancelled reply has sent a token and stalled. The `others` send 20 tokens a second each.
    """
    from agents_sync import Agent, Token

    agent = Agent("a", model=our_client(trial.url))
    tags = itertools.count(time.monotonic_ns())  # The server outlives this process.
    pauses, asked_at = random.Random(0), {}

    def begin(script):
        session = agent.session(script.prompt())
        return session, session.iter_events()

    def first_token(events):
        return next(event for event in events if isinstance(event, Token))

    with ThreadPoolExecutor(others + 1) as pool, ExitStack() as stack:
        streams = []
        for _ in range(trial.size(others)):
            session, events = begin(Script(tokens=10**6, gap_ms=pauses.randint(49, 51)))
            stack.enter_context(session)
            streams.append(events)
        for events in streams:
            first_token(events)
            pool.submit(deque, events, maxlen=0)
        for tag in itertools.islice(tags, trial.size(200)):
            session, events = begin(Script(end=End.STALL, tag=tag))
            first_token(events)
            time.sleep(pauses.uniform(0.002, 0.01))  # Lets the worker block in its read.
            asked_at[str(tag)] = time.monotonic()
            session.cancel()
        time.sleep(0.5)
        server = status(trial.url)
    if server["replying"] != trial.size(others):
        raise RuntimeError(f"{server['replying']} streams were open, not {trial.size(others)}.")
    delays = [server["left_at"][tag] - at for tag, at in asked_at.items()]
    return {"p50": percentile(delays, 50) * 1e3, "p99": percentile(delays, 99) * 1e3}


class Work(NamedTuple):
    measure: Callable[[Trial], float | dict[str, float]]
    contenders: tuple[str, ...] = (OURS,)
    #: Samples for each repeat. A short work gets more, since one slow spell can cover all of it.
    samples: int = 1


ALL = (FLOOR, OURS, *PEERS)
WORKS = {
    "token": Work(per_token, ALL, samples=3),
    "responses": Work(partial(per_token, protocol="openai-responses"), (FLOOR, OURS)),
    "anthropic": Work(partial(per_token, protocol="anthropic"), (FLOOR, OURS)),
    "ollama": Work(partial(per_token, protocol="ollama"), (FLOOR, OURS)),
    "listener": Work(partial(per_token, listeners=1)),
    "listeners": Work(partial(per_token, listeners=8)),
    "async": Work(partial(per_token, bridge=True)),
    "flask": Work(partial(through_a_view, make_app=views.flask_app), (FLOOR, OURS)),
    "django": Work(partial(through_a_view, make_app=views.django_app), (FLOOR, OURS)),
    "turn": Work(per_turn, (*ALL, THREADED_FLOOR), samples=3),
    "cold": Work(cold, ALL, samples=3),
    "crowd": Work(crowd, (*ALL, THREADED_FLOOR)),
    "stored": Work(partial(stored, turns=100), (OURS, "openai_agents", "langgraph", "agno")),
    # A peer's turn grows with its history, so that 500 would take minutes.
    "long": Work(partial(stored, turns=500), (FLOOR, OURS)),
    "burst": Work(burst),
    "cancel": Work(partial(cancel, others=0)),
    "crowd_cancel": Work(partial(cancel, others=200)),
}


def measure(name, trial):
    found = WORKS[name].measure(trial)
    if not isinstance(found, dict):
        return {name: found}
    return {key: value for part, value in found.items() if (key := f"{name}.{part}") in FIGURES}


def main():
    parser = argparse.ArgumentParser(description="Run one work, and print its figures as JSON.")
    parser.add_argument("contender", choices=BUILDERS)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--url", help="a replay server that is already running")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if args.contender not in WORKS[args.work].contenders:
        parser.error(f"{args.work} is for {', '.join(WORKS[args.work].contenders)}")
    with nullcontext(args.url) if args.url else serving() as url:
        print(json.dumps(measure(args.work, Trial(args.contender, url, args.small))))


if __name__ == "__main__":
    main()
