"""Check `map` against a rate limit, and over many rows: python benchmarks/rows.py [--small]

Against a server that allows 40 requests a second, 5,000 rows at a concurrency of 16 must lose none,
have under 10% of their requests refused, and reach 80% of that rate. 50,000 rows must run in flat
memory, with at most 1.3 times the CPU of `invoke` in a thread pool. Their model takes no time,
which is the worst case. This needs Linux, and takes about five minutes.
"""

import argparse
import itertools
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from report import table

from agents_sync import Agent, Completed, Message, ModelClient, Runtime
from agents_sync.model import LlmResponse

sys.path.append(str(Path(__file__).resolve().parent.parent))

from support.provider_server import HttpError, ProviderServer
from support.rate_limits import Allowance

RATE, CONCURRENCY, REPLY_SECONDS = 40, 16, 0.1
MOST_REFUSED, LEAST_RATE, MOST_CPU, MOST_GROWTH_MB = 0.1, 0.8, 1.3, 10


def against_a_limit(kind, says_when, rows):
    allowance, lock = Allowance(kind, RATE), threading.Lock()

    def respond(request):
        with lock:
            wait = allowance.refusal(time.monotonic())
        if wait:
            return [HttpError(429, headers={"Retry-After": str(wait)} if says_when else {})]
        time.sleep(REPLY_SECONDS)
        return ["billing"]

    with ProviderServer(respond) as server, server.client() as client:
        began = time.monotonic()
        pairs = Agent("label", model=client).map(["A row."] * rows, concurrency=CONCURRENCY)
        lost = sum(not isinstance(outcome, Completed) for _, outcome in pairs)
        reached = rows / (time.monotonic() - began) / RATE
    refused = allowance.refused / (allowance.refused + allowance.accepted)
    is_met = not lost and refused < MOST_REFUSED and reached >= LEAST_RATE
    name = f"{kind}, {'with' if says_when else 'no'} Retry-After"
    return [name, str(lost), f"{refused:.1%}", f"{reached:.0%}", verdict(is_met)]


class Instant(ModelClient):
    def chat(self, request):
        return LlmResponse(Message.assistant("billing"))


def cost_of(way, rows):
    """The CPU seconds, and how far the peak memory rose after the first tenth of the rows."""
    with tempfile.TemporaryDirectory() as folder, Runtime(f"sqlite:///{folder}/runs.db") as runtime:
        agent = Agent("label", model=Instant(), runtime=runtime)
        inputs, began = (f"Row {n}" for n in range(rows)), time.process_time()
        if way == "invoke in a thread pool":
            results = ThreadPoolExecutor(CONCURRENCY).map(agent.invoke, inputs)
        else:
            resume = "job" if "resume" in way else None
            pairs = agent.map(inputs, concurrency=CONCURRENCY, resume=resume)
            results = (outcome.output for _, outcome in pairs)
        done = sum(1 for _ in itertools.islice(results, rows // 10))
        early = peak_mb()
        assert done + sum(1 for _ in results) == rows
        return time.process_time() - began, peak_mb(), peak_mb() - early


def peak_mb():
    """This process's own peak. `getrusage` would give its parent's, if that is higher."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def many_rows(rows, rounds):
    ways = ["invoke in a thread pool", "map"]
    # Each in a new process, and in turns, so that the machine's load cancels.
    order = [*ways * rounds, "map, resume= on SQLite"]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        found = list(zip(order, processes.map(cost_of, order, [rows] * len(order)), strict=True))
    medians = {
        way: list(map(statistics.median, zip(*[c for w, c in found if w == way], strict=True)))
        for way in order
    }
    for way, (seconds, peak, growth) in medians.items():
        ratio = seconds / medians[ways[0]][0]
        is_met = growth <= MOST_GROWTH_MB and (way != "map" or ratio <= MOST_CPU)
        cpu = [f"{seconds / rows * 1e6:.0f} µs", f"{ratio:.2f}×"]
        memory = [f"{peak:.0f} MB", f"{growth:.1f} MB"]
        yield [way, *cpu, *memory, "" if way == ways[0] else verdict(is_met)]


def verdict(is_met):
    return "met" if is_met else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    small = parser.parse_args().small
    limited, many = (100, 500) if small else (5000, 50_000)
    servers = list(itertools.product(["bucket", "sliding window"], [True, False]))
    # They mostly wait, so they run together, each in a process of its own.
    with ProcessPoolExecutor(len(servers), get_context("spawn")) as processes:
        jobs = [processes.submit(against_a_limit, *server, limited) for server in servers]
        first = [job.result() for job in jobs]
    print(table([[f"{limited:,} rows", "Lost", "Refused", "Of the allowed rate", ""], *first]))
    second = list(many_rows(many, 1 if small else 3))
    headings = [f"{many:,} rows", "CPU a row", "Ratio", "Peak memory", "Its growth", ""]
    print(f"\n{table([headings, *second])}")
    print(f"\nLoad average {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores.")
    return any(row[-1] == "missed" for row in first + second)


if __name__ == "__main__":
    sys.exit(main())
