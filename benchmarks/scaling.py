"""Check that time and memory grow no faster than the work, at ten times its usual size.

Time is this process's CPU, the least of a few tries. Memory is the peak of Python's allocations,
in a try of its own, since tracing them is slow. Linear growth gives a ratio of up to 10, and
quadratic growth up to 100. Exits with 1 if a ratio is over 20.

With --stores, it checks the targets for large stores and long threads in store_scaling.py.
"""

import argparse
import gc
import itertools
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from functools import partial

import store_scaling
from contenders import lookup, our_client
from replay import Script, serving
from report import number, table

from agents_sync import Agent, Budget, Completed, Runtime, Token, ToolCallFinished
from agents_sync.testing import ScriptedModel, call

FACTOR = 10
LIMIT = 20
UNLIMITED = Budget(max_model_calls=None, max_tool_calls=None)


def play(session, kind, count):
    seen = 0
    for event in session.iter_events():
        seen += isinstance(event, kind) and not getattr(event, "is_error", False)
    if seen != count or not isinstance(event, Completed):
        raise RuntimeError(f"{seen} of {count} {kind.__name__} events came, then {event}.")


@contextmanager
def stored(model):
    with tempfile.TemporaryDirectory() as folder, Runtime(f"sqlite:///{folder}/db") as runtime:
        yield Agent("a", model=model, tools=[lookup], budget=UNLIMITED, runtime=runtime)


# Each case sets itself up, and yields the stored turn that is to be measured.


@contextmanager
def tokens(url, size, protocol):
    with our_client(url, protocol) as client, stored(client) as agent:
        prompt, ids = Script(tokens=size).prompt(), map(str, itertools.count())
        yield lambda: play(agent.session(prompt, thread_id=next(ids)), Token, size)


@contextmanager
def arguments(url, size, protocol):
    with our_client(url, protocol) as client, stored(client) as agent:
        prompt, ids = Script(rounds=1, padding=size).prompt(), map(str, itertools.count())
        yield lambda: play(agent.session(prompt, thread_id=next(ids)), ToolCallFinished, 1)


@contextmanager
def calls(url, size):
    """All in one reply. Over many replies, the protocols themselves resend a quadratic amount."""

    def reply(request):
        return "Done." if request.messages[-1].role == "tool" else [call("lookup", key="a")] * size

    with stored(ScriptedModel(reply)) as agent:
        ids = map(str, itertools.count())
        yield lambda: play(agent.session("Go.", thread_id=next(ids)), ToolCallFinished, size)


@contextmanager
def thread(url, size):
    """One more turn, on a thread that has `size` of them."""
    with our_client(url) as client, stored(client) as agent:
        prompt = Script(tokens=20, rounds=1).prompt()
        for _ in range(size):
            agent.invoke(prompt, thread_id="t")
        yield lambda: play(agent.session(prompt, thread_id="t"), Token, 20)


CASES = {
    **{
        f"tokens, {protocol}": (partial(tokens, protocol=protocol), 2000)
        for protocol in ("openai", "anthropic", "ollama")
    },
    **{
        f"argument bytes, {protocol}": (partial(arguments, protocol=protocol), 20_000)
        for protocol in ("openai", "anthropic", "ollama")
    },
    "tool calls": (calls, 100),
    "turns in the thread": (thread, 50),
}


def cost(turn):
    """CPU milliseconds and peak megabytes."""
    times = []
    for _ in range(3):
        gc.collect()
        began = time.process_time()
        turn()
        times.append(time.process_time() - began)
    with ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        turn()
        return min(times) * 1e3, tracemalloc.get_traced_memory()[1] / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a fiftieth of each size, as a check")
    parser.add_argument("--stores", action="store_true", help="check the stores' targets instead")
    parser.add_argument("--postgres", metavar="URL", help="an empty database, for --stores")
    parser.add_argument(
        "--baseline", metavar="FOLDER", help="a checkout whose turn --stores compares with"
    )
    args = parser.parse_args()
    if args.stores:
        return store_scaling.main(args.small, args.postgres, args.baseline)
    rows = [["Work", "Size", "CPU (ms)", "Ratio", "Peak (MB)", "Ratio", "Verdict"]]
    with serving() as url:
        for name, (case, size) in CASES.items():
            size = size // 50 if args.small else size
            print(name, file=sys.stderr)
            costs = []
            for each in (size, size * FACTOR):
                with case(url, each) as turn:
                    costs.append(cost(turn))
            row, linear = [name, f"{size:,} → {size * FACTOR:,}"], True
            for usual, large in zip(*costs, strict=True):
                row += [f"{number(usual)} → {number(large)}", f"{large / usual:.1f}×"]
                linear &= large / usual <= LIMIT
            rows.append([*row, "met" if linear else "missed"])
    print(table(rows))
    return any(row[-1] == "missed" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
