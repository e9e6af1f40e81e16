"""Check what limits cost: python benchmarks/limits.py [--small] [--postgres URL]

A check must take no longer after 1,000,000 recorded calls than after 1,000, and limits may add at
most 15% to a stored turn. The turn has one tool call and a model that takes no time, which is the
worst case. Each figure is a median of rounds that take turns, so that the machine's load cancels.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial

from report import number, table
from store_scaling import row, url_pairs

from agents_sync import Agent, Limit, Price, Runtime, Usage
from agents_sync.store import open_store
from agents_sync.store.ledger import Cap, Reservation, UsageRow
from agents_sync.testing import ScriptedModel, call

LIMITS = {
    "a cost limit": [Limit(cost=1e12, per="month")],
    "cost, turns and running": [
        Limit(cost=1e12, per="month"),
        Limit(turns=10**9, per="hour", by="user"),
        Limit(running=4),
    ],
}
_ids = map(str, itertools.count())


def medians(works, rounds, repeats):
    """The seconds that each of `works` takes."""
    times = [[] for _ in works]
    for _ in range(rounds):
        for work, seconds in zip(works, times, strict=True):
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            seconds.append((time.perf_counter() - began) / repeats)
    return [statistics.median(each) for each in times]


def compared(work, before, after, limit):
    return row(
        work, f"{number(before * 1000)} and {number(after * 1000)} ms", after / before, limit
    )


def check(store):
    reservation = Reservation(next(_ids), "acme", "ann", 30, cost=1)
    assert not store.reserve(reservation, [Cap("cost", 1e12, "month")])
    store.record_usage([], settles=[reservation])


def checks(kind, stores, calls, rounds):
    thousand = [UsageRow(tenant_id="acme", model="m", usage=Usage(1, 1), cost=0.01)] * 1000
    for store, count in zip(stores, (1000, calls), strict=True):
        for _ in range(count // 1000):
            store.record_usage(thousand)
        check(store)  # The first check in a period adds up that period's calls.
    few, many = medians([partial(check, store) for store in stores], rounds, 20)
    return [compared(f"{kind}: a check after 1,000 and {calls:,} calls", few, many, 1.25)]


def look() -> str:
    return "Seen."


def turn(runtime, tenant_id):
    def reply(request):
        return "Done." if request.messages[-1].tool_results else call("look")

    model = ScriptedModel(reply, usage=Usage(100, 10), price=Price(input=1, output=5))
    agent = Agent("a", model=model, tools=[look], runtime=runtime)
    return lambda: agent.invoke("Hi.", thread_id=next(_ids), tenant_id=tenant_id, user_id="ann")


def turns(kind, store, rounds):
    for name, limits in LIMITS.items():
        with Runtime(store) as free, Runtime(store, limits=limits) as capped:
            plain, limited = medians([turn(free, "free"), turn(capped, name)], rounds, 10)
        yield compared(f"{kind}: a stored turn, and with {name}", plain, limited, 1.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer calls and rounds")
    parser.add_argument("--postgres", metavar="URL", help="an empty database")
    args = parser.parse_args()
    calls, rounds = (10_000, 7) if args.small else (1_000_000, 41)
    rows = [["Work", "Figures", "Measured", "Aim", "Verdict"]]
    with tempfile.TemporaryDirectory() as folder:
        for kind, urls in url_pairs(folder, args.postgres):
            with open_store(urls[0]) as few, open_store(urls[1]) as many:
                rows += checks(kind, (few, many), calls, rounds)
                rows += turns(kind, few, rounds)
    print(table(rows))
    return any(each[-1] == "missed" for each in rows)


if __name__ == "__main__":
    sys.exit(main())
