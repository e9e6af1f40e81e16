"""The stores' targets, which `scaling.py --stores` checks: pages, file size and deletion.

Each figure is a ratio within one run. A store is filled through its own interface, to 1,000
threads and then to 100,000. The common tenant and states are nearly all of them, so that a rare
filter has to find its 50 among the rest.
"""

import itertools
import sqlite3
import statistics
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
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


def row(work, figures, ratio, limit):
    return [work, figures, f"{ratio:.2f}×", f"≤ {limit:g}×", "met" if ratio <= limit else "missed"]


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


def page_times(store):
    """The least milliseconds that a page took, with each filter."""
    old = store.thread("thread-200")
    times = {}
    for name, filters in FILTERS.items():
        before = (old.updated_at, old.thread_id) if name == "the oldest page" else None
        tries = []
        for _ in range(30):
            began = time.perf_counter()
            page = store.thread_page(limit=PAGE, before=before, **filters)
            tries.append(time.perf_counter() - began)
            if len(page) != PAGE:
                raise RuntimeError(f"The page for {name} has {len(page)} threads.")
        times[name] = min(tries) * 1e3
    return times


def pages(name, store, size):
    costs = []
    for start, stop in [(0, 1000), (1000, size)]:
        for n in range(start, stop):
            add_thread(store, n)
        costs.append(page_times(store))
    for each in FILTERS:
        few, many = (cost[each] for cost in costs)
        yield row(f"{name}: page, {each}", f"{number(few)} → {number(many)} ms", many / few, 2)


def deletion(name, store):
    """Delete all that `pages` made and does not hold, while another tenant's turns go on."""
    cutoff, counts, peaks = time.time(), [], []

    def delete():
        while batch := store.delete_threads(all_tenants=True, updated_before=cutoff):
            counts.append(len(batch))
            peaks.append(tracemalloc.get_traced_memory()[1])

    with Runtime(store) as runtime, ThreadPoolExecutor(1) as pool:
        agent, ids, turns = echo(runtime), map(str, itertools.count()), []
        agent.invoke("Hi.", thread_id="warm")
        tracemalloc.start()
        deleting = pool.submit(delete)
        while not turns or not deleting.done():
            began = time.perf_counter()
            agent.invoke("Hi.", thread_id=next(ids), tenant_id="other")
            turns.append((time.perf_counter() - began) * 1e3)
            if not name.startswith("memory") or len(turns) < 20:
                continue
            deleting.result()  # Later turns would count as the deletion's memory.
        deleting.result()
        tracemalloc.stop()
    early, late = peaks[min(9, len(peaks) - 1)] / 1e6, peaks[-1] / 1e6
    figures = (
        f"{number(early)} → {number(late)} MB; {len(turns):,} turns meanwhile, "
        f"median {number(statistics.median(turns))} ms, longest {number(max(turns))} ms"
    )
    yield row(f"{name}: deleting 1,000 → {sum(counts):,}", figures, late / early, 3)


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


def main(small, postgres_url):
    rows = [["Work", "Figures", "Ratio", "Aim", "Verdict"]]
    with tempfile.TemporaryDirectory() as folder:
        rows += file_sizes(folder, 100 if small else 1000)
        for url in filter(None, ["memory://", f"sqlite:///{folder}/db", postgres_url]):
            name = url.partition(":")[0]
            print(name, file=sys.stderr)
            with open_store(url) as store:
                rows += pages(name, store, 2000 if small else 100_000)
                rows += deletion(name, store)
    print(table(rows))
    return any(each[-1] == "missed" for each in rows)
