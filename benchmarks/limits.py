"""Check what limits cost: python benchmarks/limits.py [--small] [--postgres URL]

A check must take no longer after 1,000,000 recorded calls than after 1,000, and limits may add at
most 15% to a stored turn. The turn has one tool call and a model that takes no time, which is the
worst case. The two sides alternate, so that the machine's load cancels, and each figure is the
median of rounds.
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
REPEATS = 30
_ids = map("n{}".format, itertools.count())


def compared(title, before, after, rounds, limit):
    """A row of the report, for how many times as long `after` takes as `before`."""
    times = []
    for _ in range(rounds):
        spent = {before: 0.0, after: 0.0}
        for work in (before, after) * REPEATS:
            began = time.perf_counter()
            work()
            spent[work] += time.perf_counter() - began
        times.append((spent[before], spent[after]))
    figures = [
        number(statistics.median(each) / REPEATS * 1000) for each in zip(*times, strict=True)
    ]
    ratio = statistics.median(second / first for first, second in times)
    return row(title, f"{' and '.join(figures)} ms", ratio, limit)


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
    few, many = (partial(check, store) for store in stores)
    return [compared(f"{kind}: a check after 1,000 and {calls:,} calls", few, many, rounds, 1.25)]


def look() -> str:
    return "Seen."


def turn(runtime, tenant_id):
    def reply(request):
        return "Done." if request.messages[-1].tool_results else call("look")

    model = ScriptedModel(reply, usage=Usage(100, 10), price=Price(input=1, output=5))
    agent = Agent("a", model=model, tools=[look], runtime=runtime)
    return lambda: agent.invoke("Hi.", thread_id=next(_ids), tenant_id=tenant_id, user_id="ann")


def turns(kind, store, rounds):
    for index, (name, limits) in enumerate(LIMITS.items()):
        with Runtime(store) as free, Runtime(store, limits=limits) as capped:
            plain, limited = turn(free, f"free {index}"), turn(capped, f"paid {index}")
            yield compared(f"{kind}: a stored turn, and with {name}", plain, limited, rounds, 1.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer calls and rounds")
    parser.add_argument("--postgres", metavar="URL", help="an empty database")
    args = parser.parse_args()
    calls, rounds = (10_000, 3) if args.small else (1_000_000, 41)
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
