"""What `scaling.py --stores` checks: pages of threads, long threads, file size and deletion.

Everything is measured through `Runtime`. Two stores of each kind hold 1,000 threads and 100,000,
which are copies of one real turn. The common tenants and states are nearly all of them, so that a
rare filter has to find its 50 among the rest.
"""

import itertools
import json
import multiprocessing
import sqlite3
import statistics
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
from agents_sync.store import MemoryStore, Write, open_store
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
}


def row(work, figures, value, limit, unit="×"):
    verdict = "met" if value <= limit else "missed"
    return [work, figures, f"{value:.2f}{unit}", f"≤ {limit:g}{unit}", verdict]


def real_turn():
    """A completed turn's head, and a write of its messages and events."""
    with MemoryStore() as store, Runtime(store) as runtime:
        echo(runtime).invoke("Hi.", thread_id="t")
        thread = store.thread("t")
        events = list(enumerate(store.events(thread.incarnation, 0, 100), 1))
        messages = store.content(thread.incarnation).messages
        return json.loads(thread.head), Write(events=events, messages=messages, title=thread.title)


def fill(store, size):
    """The rare threads are among the first 500. Every filter has a page among the first 1,000."""
    head, write = real_turn()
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
        store.commit(
            store.claim(f"thread-{n}", tenant, 86400, create=True),
            replace(write, head=json.dumps({**head, "state": state}), state=state, release=release),
        )


def page_time(runtime, name, clock):
    """The milliseconds that a page takes with this filter."""
    before = runtime.status("thread-202") if name == "the oldest page" else None
    began = clock()
    page = runtime.threads(limit=PAGE, before=before, **FILTERS[name])
    seconds = clock() - began
    if len(page) != PAGE:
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
        with Runtime(f"sqlite:///{path}") as runtime:
            agent = echo(runtime)
            for n in range(turns):
                request_id = f"{n:036}" if with_requests else None
                agent.invoke("Hi.", thread_id=f"{n // per_thread:036}", request_id=request_id)
        held, size = json_bytes(path), path.stat().st_size
        work = f"sqlite: file, threads of {per_thread} turn(s){', request ids' * with_requests}"
        yield row(work, f"{number(held / 1e6)} MB in {number(size / 1e6)} MB", size / held, 3)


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


def main(small, postgres_url):
    rows = [["Work", "Figures", "Measured", "Aim", "Verdict"]]
    with tempfile.TemporaryDirectory() as folder:
        rows += file_sizes(folder, 100 if small else 1000)
        for kind, urls in url_pairs(folder, postgres_url):
            print(kind, file=sys.stderr)
            with (
                open_store(urls[0]) as small_store,
                open_store(urls[1]) as large_store,
                Runtime(small_store) as few,
                Runtime(large_store) as many,
            ):
                fill(small_store, 1000)
                fill(large_store, 2000 if small else 100_000)
                rows += pages(kind, few, many)
                rows += deletion(kind, many, large_store, urls[1])
                for policy in (KeepRecent, Summarize):
                    rows += long_threads(kind, few, policy, 200 if small else 1500)
    print(table(rows))
    return any(each[-1] == "missed" for each in rows)
