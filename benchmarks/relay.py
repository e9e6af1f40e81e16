"""What the relay costs, and how late its tokens are. It exits with 1 if a target is missed.

This process submits and follows turns, as a web process does, and another runs them, as a worker
does. They share PostgreSQL and Redis. The model is `replay.py`, in a process of its own.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache

import replay
import servers
from contenders import lookup, our_client
from replay import Script
from report import number, table
from works import percentile

from agents_sync import Agent, Completed, Runtime, Token

PARTIES = {
    "worker": "Workers'",
    "web": "Web processes'",
    "redis": "Redis's",
    "postgres": "PostgreSQL's",
}


@cache
def agent_of(model_url, store, relay):
    agent = Agent(
        "a", model=our_client(model_url), tools=[lookup], runtime=Runtime(store, relay=relay)
    )
    agent.runtime.register(agent)
    return agent


def work(urls, thread_ids, at_once, apart):
    """In the worker's process: run the turns, begun `apart` seconds apart. Returns its CPU time."""
    runtime, began = agent_of(*urls).runtime, time.process_time()
    with ThreadPoolExecutor(at_once) as pool:
        turns = [time.sleep(apart) or pool.submit(runtime.work, each) for each in thread_ids]
    if {turn.result().state for turn in turns} != {"completed"}:
        raise RuntimeError("A turn did not complete.")
    return time.process_time() - began


def read(stream):
    """Each token's text and when it came."""
    seen = []
    for event in stream:
        if type(event) is Token:
            seen.append((event.text, time.monotonic()))
    if type(event) is not Completed:
        raise RuntimeError(f"A follower ended with {event}.")
    return seen


class Rig:
    def __init__(self, model_url, postgres, redis, worker):
        self.model_url, self.postgres, self.redis, self.worker = model_url, postgres, redis, worker

    def clocks(self):
        with self.redis.client() as client:
            info = client.info()
        return {
            "web": time.process_time(),
            "postgres": servers.cpu_seconds(self.postgres._process.pid),
            "redis": info["used_cpu_user"] + info["used_cpu_sys"],
            "redis_bytes": info["used_memory"],
        }

    def play(self, script, turns, *, relay, at_once, apart=0.0):
        """Submit, follow and run `turns`. Returns what each party used, and the tokens' times."""
        urls = (self.model_url, self.postgres.url(), self.redis.url if relay else None)
        agent, ids = agent_of(*urls), [uuid.uuid4().hex for _ in range(turns)]
        before, began = self.clocks(), time.process_time()
        with ThreadPoolExecutor(turns) as pool:
            try:
                for thread_id in ids:
                    agent.submit(script.prompt(), thread_id=thread_id)
                followers = [pool.submit(read, agent.runtime.follow(each)) for each in ids]
                worker = self.worker.submit(work, urls, ids, at_once, apart).result()
            except BaseException:
                agent.runtime.close()  # Or the followers would wait for ever.
                raise
        web = time.process_time() - began
        used = {name: now - before[name] for name, now in self.clocks().items()}
        seen = [token for follower in followers for token in follower.result()]
        return used | {"worker": worker, "web": web}, seen


def alternating(rig, tries, *args, **options):
    """The results of `tries` plays with the relay, and of as many without, taken in turn."""
    plays = [rig.play(*args, relay=n % 2 == 0, **options) for n in range(2 * tries)]
    return plays[::2], plays[1::2]


def cost(plays, party, count, scale=1e6):
    return statistics.median(used[party] for used, _ in plays) / count * scale


def target(name, value, unit, limit):
    verdict = "met" if value <= limit else "missed"
    return [name, number(value) + unit, f"≤ {limit:g}{unit}", verdict]


def added_cost(name, relayed, plain, tokens):
    ours, base = cost(relayed, "worker", tokens), cost(plain, "worker", tokens)
    label = f"{name}: worker's CPU per token, {number(base)} → {number(ours)} µs"
    return target(label, ours / base, "×", 1.2)


def reckoning(per_token):
    """What 100,000 conversations need, from each party's CPU seconds and Redis's bytes a token."""
    rates = [100_000 * 50 / 6, 100_000 * 50]
    yield ["100,000 conversations", "One in six answering", "All answering"]
    yield ["Tokens a second", *map(number, rates)]
    for party, label in PARTIES.items():
        yield [f"{label} cores", *(number(rate * per_token[party]) for rate in rates)]
    kept = per_token["redis_bytes"] * 65 / 1e9  # A minute after the end of a ten-second answer.
    yield ["Redis's memory (GB)", *(number(rate * kept) for rate in rates)]


def measure(rig, streams, tokens, tries, per_token):
    """Yields the rows of the figures, and fills `per_token` in."""
    for relay in (True, False):  # Imports, connections and tables.
        rig.play(Script(tokens=5, rounds=1), 8, relay=relay, at_once=8)

    burst = 40 * tokens
    relayed, plain = alternating(rig, 2 * tries + 1, Script(tokens=burst), 1, at_once=1)
    yield added_cost("One stream, no pauses", relayed, plain, burst)
    lost = sum(burst - len(seen) for _, seen in relayed)

    name, count = f"{streams} streams", streams * tokens
    script = Script(tokens=tokens, gap_ms=20)
    relayed, plain = alternating(rig, tries, script, streams, at_once=streams, apart=0.01)
    yield added_cost(name, relayed, plain, count)
    late = [[(at - float(text)) * 1e3 for text, at in seen] for _, seen in relayed]
    p50, p99 = (statistics.median(percentile(each, p) for each in late) for p in (50, 99))
    yield target(f"{name}: lateness in another process, p99", p99, " ms", 150)
    yield [f"{name}: lateness in another process, p50", f"{number(p50)} ms", "", ""]
    lost += sum(count - len(seen) for _, seen in relayed)
    yield ["Tokens that a follower missed", str(lost), "0", "missed" if lost else "met"]
    for party, label in [("web", "follower's"), ("redis", "Redis's"), ("postgres", "PostgreSQL's")]:
        yield [
            f"{name}: {label} CPU per token",
            f"{number(cost(relayed, party, count))} µs",
            "",
            "",
        ]
    size = max(used["redis_bytes"] for used, _ in relayed) / count  # Earlier ones may expire.
    per_token |= {party: cost(relayed, party, count, 1) for party in PARTIES}
    per_token["redis_bytes"] = size
    yield [f"{name}: Redis's memory per token", f"{number(size)} bytes", "", ""]

    script = Script(tokens=20, rounds=1)
    plays = [rig.play(script, streams, relay=True, at_once=1) for _ in range(tries)]
    for party, label in [("worker", "worker's"), ("web", "web's"), ("postgres", "PostgreSQL's")]:
        figure = f"{number(cost(plays, party, streams, 1e3))} ms"
        yield [f"A short turn with one tool call: {label} CPU", figure, "", ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=500, help="in each stream, 50 a second")
    parser.add_argument("--tries", type=int, default=3, help="each figure is their median")
    args = parser.parse_args()
    with replay.serving() as model_url, servers.running() as (postgres, redis):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            rig = Rig(model_url, postgres, redis, worker)
            rows = list(measure(rig, args.streams, args.tokens, args.tries, per_token := {}))
    print(table([["Figure", "Measured", "Aim", "Verdict"], *rows]))
    print(f"\n{table(list(reckoning(per_token)))}")
    return any(row[-1] == "missed" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
