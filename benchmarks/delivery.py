"""What consumers cost a run: a listener that drops events, and drafts of a typed answer.

The model is scripted and sends at full speed, which is the worst case for both. Each figure is the
least of several tries, taken in turns. Exits with 1 if a ratio misses its target.
"""

import argparse
import gc
import itertools
import sys
import time

from report import number, table

from agents_sync import Agent, Completed
from agents_sync.testing import ScriptedModel

SLOW_LISTENER_LIMIT = 1.5
#: For ten times the text. Linear growth gives up to 10, and quadratic growth up to 100.
DRAFTS_LIMIT = 20


def pausing(seconds, every=1):
    count = itertools.count(1)
    return lambda event: next(count) % every or time.sleep(seconds)


#: Between its pauses this one looks quick, so the run waits for it. It has no target.
BATCHING = "sleeps 10 ms at every 500th"
LISTENERS = {
    "idle": lambda: lambda event: None,
    "sleeps 0.1 ms": lambda: pausing(0.0001),
    "sleeps 1 ms": lambda: pausing(0.001),
    "sleeps 20 ms": lambda: pausing(0.02),
    BATCHING: lambda: pausing(0.01, every=500),
}


def run_time(listener, tokens):
    """Seconds until the run's outcome, however far behind its listener then is."""
    session = Agent("a", model=ScriptedModel(["word "] * tokens)).session("Talk.")
    with session.subscribe(listener) as subscription:
        began = time.perf_counter()
        next(session.observe(Completed))
        seconds = time.perf_counter() - began
    subscription.wait()
    return seconds


def drafts_time(size):
    """CPU seconds to read every draft of an answer of `size` bytes, which comes 4 at a time."""
    text = '{"value": [' + ",".join(['"seven b"'] * (size // 10)) + "]}"
    pieces = [text[start : start + 4] for start in range(0, len(text), 4)]
    session = Agent("a", model=ScriptedModel(pieces), output_type=list[str]).session("List.")
    began = time.process_time()
    lengths = [len(draft) for draft in session.iter_partial()]
    if len(lengths) < 10 or lengths[-1] != size // 10:
        raise RuntimeError(f"The drafts had these lengths: {lengths}")
    return time.process_time() - began


def least(measures, tries):
    def once(measure):
        gc.collect()
        return measure()

    return list(map(min, zip(*[list(map(once, measures)) for _ in range(tries)], strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a fiftieth of each size, as a check")
    tries, share = (1, 50) if parser.parse_args().small else (7, 1)
    tokens, size = 20_000 // share, 20_000 // share
    rows = [["Work", "Base (ms)", "Measured (ms)", "Ratio", "Verdict"]]

    def judge(name, base, measured, limit):
        verdict = "no target" if limit is None else "met" if measured / base < limit else "missed"
        times = [number(base * 1e3), number(measured * 1e3)]
        rows.append([name, *times, f"{measured / base:.2f}×", verdict])

    runs = [lambda make=make: run_time(make(), tokens) for make in LISTENERS.values()]
    idle, *slow = least(runs, tries)
    for name, seconds in zip(list(LISTENERS)[1:], slow, strict=True):
        limit = None if name == BATCHING else SLOW_LISTENER_LIMIT
        judge(f"{tokens:,} tokens, a listener that {name}", idle, seconds, limit)
    usual, large = least([lambda: drafts_time(size), lambda: drafts_time(10 * size)], tries)
    judge(f"iter_partial, {size:,} → {10 * size:,} bytes (CPU)", usual, large, DRAFTS_LIMIT)
    print(table(rows))
    return any(row[-1] == "missed" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
