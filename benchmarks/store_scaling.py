"""What `scaling.py --stores` checks: pages of threads, sweeps, long threads, size and deletion.

Everything is measured through `Runtime`. Two stores of each kind hold 1,000 threads and 100,000,
which are copies of one real turn. The common tenants and states are nearly all of them, so that a
rare filter has to find its 50 among the rest. Every user has about 60, and every thread has a timer
that is not due. The memory store has no indexes, so it has no targets for pages or sweeps.
"""

import itertools
import json
import multiprocessing
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from report import number, table

from agents_sync import Agent, KeepRecent, Runtime, Summarize, Usage
from agents_sync.store import InboxWrite, MemoryStore, Selection, SqliteStore, Write, open_store
from agents_sync.testing import ScriptedModel

PAGE = 50
FILTERS = {
    "no tenant": {},
    "a common tenant": {"tenant_id": "common"},
    "a rare tenant": {"tenant_id": "rare"},
    "all tenants": {"all_tenants": True},
    "a common state": {"all_tenants": True, "state": "completed"},
    "a rare state": {"all_tenants": True, "state": "failed"},
    "a tenant and a rare state": {"tenant_id": "common", "state": "failed"},
    "running": {"all_tenants": True, "state": "running"},
    "interrupted": {"tenant_id": "common", "state": "interrupted"},
    "the oldest page": {"all_tenants": True},
    "a user": {"tenant_id": "common", "user_id": "user-1"},
    "a user, searched": {"tenant_id": "common", "user_id": "user-1", "search": "HELLO hi"},
    "a user, searched in vain": {"tenant_id": "common", "user_id": "user-1", "search": "absent"},
}

#: Prints a stored turn's CPU time. It uses only what the previous release has too.
TURN = """
import tempfile, time
from agents_sync import Agent, Runtime, Usage
from agents_sync.store import SqliteStore
from agents_sync.testing import ScriptedModel, call

def look(key: str) -> str:
    "Look a key up."
    return "found"

def reply(request):
    return "It was found." if request.messages[-1].role == "tool" else call("look", key="a")

def batch(first):
    began = time.process_time()
    for n in range(first, first + 30):
        agent.invoke("Look it up.", thread_id=str(n // 3))
    return (time.process_time() - began) / 30 * 1e3

with tempfile.TemporaryDirectory() as folder, SqliteStore(folder + "/db", fsync=False) as store:
    with Runtime(store) as runtime:
        model = ScriptedModel(reply, usage=Usage(3, 4))
        agent = Agent("a", model=model, tools=[look], runtime=runtime)
        print(min(map(batch, range(0, 600, 30))))
"""


def row(work, figures, value, limit, unit="×"):
    verdict = "met" if value <= limit else "missed"
    return [work, figures, f"{value:.2f}{unit}", f"≤ {limit:g}{unit}", verdict]


def real_turn():
    """A completed turn's head, and a write of its messages and events."""
    with MemoryStore() as store, Runtime(store) as runtime:
        echo(runtime).invoke("Hello.", thread_id="t")
        thread = store.thread("t")
        events = list(enumerate(store.events(thread.incarnation, 0, 100), 1))
        messages = store.content(thread.incarnation).messages
        requests = dict(store.requests(thread.incarnation))
        write = Write(events=events, messages=messages, requests=requests, title=thread.title)
        return json.loads(thread.head), write


def fill(store, size):
    """The rare threads are among the first 500. Every filter has a page among the first 1,000."""
    head, write = real_turn()
    write = replace(write, inbox=InboxWrite(0, None, due_at=time.time() + 86400))
    for n in range(size):
        tenant, state, release = [
            ("rare", "completed", True),
            ("common", "failed", True),
            ("common", "running", False),
            ("common", "running", True),
            ("common", "cancelled", True),
            ("common", "completed", True),
            (None, "completed", True),
        ][n % 7 if n < 500 else 3 + n % 4]
        user = f"user-{n // 80}"
        store.commit(
            store.claim(f"thread-{n}", tenant, 86400, create=True, user_id=user),
            replace(write, head=json.dumps({**head, "state": state}), state=state, release=release),
        )


def page_time(runtime, name, clock):
    """The milliseconds that a page takes with this filter."""
    before = runtime.status("thread-202") if name == "the oldest page" else None
    began = clock()
    page = runtime.threads(limit=PAGE, before=before, **FILTERS[name])
    seconds = clock() - began
    if len(page) != (0 if name.endswith("in vain") else PAGE):
        raise RuntimeError(f"The page for {name} has {len(page)} threads.")
    return seconds * 1e3


def pages(kind, small, large):
    """The least of 30 tries, in CPU time, or in wall time where a server does the work.

    The two stores take turns, so that both meet the same load.
    """
    clock = time.perf_counter if kind == "postgres" else time.process_time
    for name in FILTERS:
        tries = [[page_time(each, name, clock) for each in (small, large)] for _ in range(30)]
        few, many = map(min, zip(*tries, strict=True))
        yield row(f"{kind}: page, {name}", f"{number(few)} → {number(many)} ms", many / few, 2)


def sweeps(kind, stores):
    """A sweep with nothing due, among as many waiting timers as there are threads."""
    clock = time.perf_counter if kind == "postgres" else time.process_time

    def sweep(runtime):
        began = clock()
        if runtime.sweep():
            raise RuntimeError("The sweep found something to do.")
        return (clock() - began) * 1e3

    head = json.dumps(real_turn()[0])
    for store in stores:  # An interrupted turn is something to do.
        while page := store.thread_page(
            Selection(all_tenants=True, state="running", held=False), 500
        ):
            for each in page:
                claim = store.claim(each.thread_id, each.tenant_id, 600, create=False)
                store.commit(claim, Write(head=head, state="completed", release=True))
    with Runtime(stores[0]) as small, Runtime(stores[1]) as large:
        few, many = map(min, zip(*[(sweep(small), sweep(large)) for _ in range(30)], strict=True))
    yield row(f"{kind}: sweep, nothing due", f"{number(few)} → {number(many)} ms", many / few, 1.2)


def turn_against(baseline):
    """A turn with one tool call and no inbox, here and in another checkout, taken in turns."""

    def cost(folder):
        env = {**os.environ, "PYTHONPATH": str(folder)}
        return float(subprocess.check_output([sys.executable, "-c", TURN], env=env, cwd=folder))

    folders = [Path(baseline).resolve(), Path(__file__).resolve().parents[1]]
    then, now = map(min, zip(*[map(cost, folders) for _ in range(5)], strict=True))
    figures = f"{number(then)} → {number(now)} ms"
    yield row("sqlite: a turn, against the baseline", figures, now / then, 1.05)


def cpu_milliseconds(work):
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1e3


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def long_threads(kind, runtime, policy, length):
    """A thread of 100 turns and one of `length` take turns, 40 each for time and then for memory.

    A turn's cost rises until the history is next cut, and 40 turns span more than one cut.
    """
    model = ScriptedModel(lambda request: "A short answer. " * 10)
    agent = Agent("a", model=model, compaction=policy(2000), runtime=runtime)

    def turn(thread):
        agent.invoke("A short question. " * 10, thread_id=f"{policy.__name__}-{thread}")
        model.requests.clear()

    for thread in (100, length):
        for _ in range(thread - 1):
            turn(thread)
    for what, measure, summary, unit in [
        ("CPU", cpu_milliseconds, statistics.median, "ms"),
        ("peak memory", peak_megabytes, max, "MB"),
    ]:
        tries = [[measure(partial(turn, thread)) for thread in (100, length)] for _ in range(40)]
        early, late = map(summary, zip(*tries, strict=True))
        work = f"{kind}: {policy.__name__}, turn 100 → {length:,}, {what}"
        yield row(work, f"{number(early)} → {number(late)} {unit}", late / early, 1.5)


def take_turns(store, ready, done, results):
    """Time turns until `done`. `store` may be a URL."""
    with Runtime(store) as runtime:
        agent, times = echo(runtime), []
        agent.invoke("Hi.", thread_id="warm", tenant_id="other")
        ready.set()
        while not times or not done.wait(0.02):
            began = time.perf_counter()
            agent.invoke("Hi.", thread_id=str(len(times)), tenant_id="other")
            times.append((time.perf_counter() - began) * 1e3)
    results.put(times)


def deletion(kind, runtime, store, url):
    """Delete every thread that is not held, while another process or thread takes turns."""
    spawn, cutoff, counts = multiprocessing.get_context("spawn"), datetime.now(UTC), []
    ready, done, results = spawn.Event(), spawn.Event(), spawn.Queue()
    start, shared = (threading.Thread, store) if kind == "memory" else (spawn.Process, url)
    other = start(target=take_turns, args=[shared, ready, done, results], daemon=True)
    other.start()
    ready.wait(60)
    peak = peak_megabytes(
        lambda: counts.append(runtime.delete_threads(all_tenants=True, older_than=cutoff))
    )
    done.set()
    times = results.get(timeout=60)
    other.join()
    yield row(f"{kind}: deleting {counts[0]:,}", "peak memory", peak, 5, " MB")
    figures = f"{len(times):,} turns, median {number(statistics.median(times))} ms"
    yield row(f"{kind}: longest turn meanwhile", figures, max(times) / 1e3, 2, " s")


def echo(runtime):
    return Agent(
        "a", model=ScriptedModel(lambda request: "Hi.", usage=Usage(3, 4)), runtime=runtime
    )


def json_bytes(path):
    parts = ["head FROM agents_sync_threads"]
    parts += [
        f"body FROM agents_sync_{name}" for name in ("events", "messages", "tasks", "requests")
    ]
    with closing(sqlite3.connect(path)) as connection:
        return sum(len(text) for part in parts for (text,) in connection.execute(f"SELECT {part}"))


def file_sizes(folder, turns):
    """Turns of one word each way, with ids as long as UUIDs."""
    for per_thread, with_requests in itertools.product([1, 50], [False, True]):
        path = Path(folder, f"size-{per_thread}-{with_requests}.db")
        with opened(f"sqlite:///{path}") as store, Runtime(store) as runtime:
            agent = echo(runtime)
            for n in range(turns):
                request_id = f"{n:036}" if with_requests else None
                agent.invoke("Hi.", thread_id=f"{n // per_thread:036}", request_id=request_id)
        held, size = json_bytes(path), path.stat().st_size
        work = f"sqlite: file, threads of {per_thread} turn(s){', request ids' * with_requests}"
        yield row(work, f"{number(held / 1e6)} MB in {number(size / 1e6)} MB", size / held, 3)


def opened(url):
    """Filling a SQLite file would take far longer if each commit waited for the disk."""
    path = url.removeprefix("sqlite:///")
    return open_store(url) if path == url else SqliteStore(path, fsync=False)


def url_pairs(folder, postgres_url):
    """For each kind of store, where to keep the few threads and where the many."""
    yield "memory", ["memory://"] * 2
    yield "sqlite", [f"sqlite:///{folder}/{name}.db" for name in ("few", "many")]
    if postgres_url:
        import psycopg

        with psycopg.connect(postgres_url) as connection:
            connection.execute("CREATE SCHEMA few; CREATE SCHEMA many")
        url = f"{postgres_url}{'&' if '?' in postgres_url else '?'}options=-csearch_path%3D"
        yield "postgres", [url + "few", url + "many"]


def main(small, postgres_url, baseline):
    rows = [["Work", "Figures", "Measured", "Aim", "Verdict"]]
    with tempfile.TemporaryDirectory() as folder:
        rows += turn_against(baseline) if baseline else []
        rows += file_sizes(folder, 100 if small else 1000)
        for kind, urls in url_pairs(folder, postgres_url):
            print(kind, file=sys.stderr)
            with (
                opened(urls[0]) as small_store,
                opened(urls[1]) as large_store,
                Runtime(small_store) as few,
                Runtime(large_store) as many,
            ):
                fill(small_store, 1000)
                fill(large_store, 2000 if small else 100_000)
                if kind != "memory":
                    rows += pages(kind, few, many)
                    rows += sweeps(kind, [small_store, large_store])
                rows += deletion(kind, many, large_store, urls[1])
                for policy in (KeepRecent, Summarize):
                    rows += long_threads(kind, few, policy, 200 if small else 1500)
    print(table(rows))
    return any(each[-1] == "missed" for each in rows)
