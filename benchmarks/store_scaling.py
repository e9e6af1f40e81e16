"""The stores' targets, which `scaling.py --stores` checks: pages, file size and deletion.

Two stores of each kind are filled through their own interface, with 1,000 threads and with
100,000. The common tenants and states are nearly all of them, so that a rare filter has to find
its 50 among the rest.
"""

import itertools
import multiprocessing
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

from report import number, table

from agents_sync import Agent, Runtime, Usage
from agents_sync.store import Write, open_store
from agents_sync.testing import ScriptedModel

PAGE = 50
MESSAGE = '{"role":"user","content":[{"text":"Hi.","kind":"text"}],"agent":null}'
FILTERS = {
    "no tenant": {},
    "a common tenant": {"tenant_id": "common"},
    "a rare tenant": {"tenant_id": "rare"},
    "all tenants": {"all_tenants": True},
    "a common state": {"all_tenants": True, "state": "completed"},
    "a rare state": {"all_tenants": True, "state": "queued"},
    "a tenant and a rare state": {"tenant_id": "common", "state": "queued"},
    "running": {"all_tenants": True, "state": "running"},
    "interrupted": {"tenant_id": "common", "state": "interrupted"},
    "cancelled by a shutdown": {"all_tenants": True, "cancel_reason": "shutdown"},
    "the oldest page": {"all_tenants": True},
}


def row(work, figures, value, limit, unit="×"):
    verdict = "met" if value <= limit else "missed"
    return [work, figures, f"{value:.2f}{unit}", f"≤ {limit:g}{unit}", verdict]


def add_thread(store, n):
    """The first 500 are the rare ones. Every later filter has a page among the first 1,000."""
    tenant, state, reason, release = [
        ("rare", "completed", None, True),
        ("common", "queued", None, True),
        ("common", "cancelled", "shutdown", True),
        ("common", "running", None, False),
        ("common", "running", None, True),
        ("common", "cancelled", "requested", True),
        ("common", "completed", None, True),
        (None, "completed", None, True),
    ][n % 8 if n < 500 else 4 + n % 4]
    write = Write(
        head="{}",
        messages=[MESSAGE],
        state=state,
        cancel_reason=reason,
        title="Hi.",
        release=release,
    )
    store.commit(store.claim(f"thread-{n}", tenant, 86400, create=True), write)


def page_time(store, name):
    """The milliseconds that a page takes with this filter."""
    old = store.thread("thread-200")
    before = (old.updated_at, old.thread_id) if name == "the oldest page" else None
    began = time.perf_counter()
    page = store.thread_page(limit=PAGE, before=before, **FILTERS[name])
    seconds = time.perf_counter() - began
    if len(page) != PAGE:
        raise RuntimeError(f"The page for {name} has {len(page)} threads.")
    return seconds * 1e3


def pages(kind, small, large):
    """The least of 30 tries. The two stores take turns, so that both meet the same load."""
    for name in FILTERS:
        tries = [(page_time(small, name), page_time(large, name)) for _ in range(30)]
        few, many = map(min, zip(*tries, strict=True))
        yield row(f"{kind}: page, {name}", f"{number(few)} → {number(many)} ms", many / few, 2)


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


def deletion(kind, store, url):
    """Delete every thread that is not held, while another process, or else a thread, takes turns."""
    spawn, cutoff, count = multiprocessing.get_context("spawn"), time.time(), 0
    ready, done, results = spawn.Event(), spawn.Event(), spawn.Queue()
    start, shared = (threading.Thread, store) if kind == "memory" else (spawn.Process, url)
    other = start(target=take_turns, args=[shared, ready, done, results], daemon=True)
    other.start()
    ready.wait(60)
    tracemalloc.start()
    while batch := store.delete_threads(all_tenants=True, updated_before=cutoff):
        count += len(batch)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    done.set()
    times = results.get(timeout=60)
    other.join()
    yield row(f"{kind}: deleting {count:,}", "peak memory", peak, 5, " MB")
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
            with open_store(urls[0]) as few, open_store(urls[1]) as many:
                for store, size in [(few, 1000), (many, 2000 if small else 100_000)]:
                    for n in range(size):
                        add_thread(store, n)
                rows += pages(kind, few, many)
                rows += deletion(kind, many, urls[1])
    print(table(rows))
    return any(each[-1] == "missed" for each in rows)
