"""A client's threads slow down together after a 429, and keep below `rate_limit`."""

import heapq
import random
import threading
import time
from functools import partial
from itertools import count, pairwise

import pytest

from agents_sync import Agent, ConfigurationError, ProviderError
from agents_sync.model import CancelToken
from agents_sync.model.cancel import Interrupted
from agents_sync.providers import pacing
from support.provider_server import HttpError
from support.rate_limits import KINDS, Allowance
from support.waiting import PATIENCE, wait_until
from tests.providers.frames import hello


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only while the pacer waits."""

    class Simulated:
        now = 0.0

        def __init__(self):
            self.planned, self._order = [], count()

        def monotonic(self):
            return self.now

        def set(self):
            pass

        def wait(self, seconds):
            until = self.now + seconds + 1e-6
            while self.planned and self.planned[0][0] <= until:
                self.now, _, happen = heapq.heappop(self.planned)
                happen()
            self.now = until

        def after(self, seconds, happen):
            heapq.heappush(self.planned, (self.now + seconds, next(self._order), happen))

    clock = Simulated()
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "Wakeup", lambda: clock)
    return clock


def send(pacer, clock):
    clock.now += 0.001
    return pacer.wait(CancelToken(), heed_refusals=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("says_when", [True, False])
def test_the_rate_settles_close_to_the_servers(clock, kind, says_when):
    pacer, allowance = pacing.Pacer(None), Allowance(kind, 40)
    while allowance.accepted < 5000:
        sent = send(pacer, clock)
        if wait := allowance.refusal(sent):
            pacer.refused(sent, ProviderError("", retry_after=wait if says_when else None))
        else:
            pacer.accepted(sent)
    assert allowance.refused < 100
    assert 5000 / clock.now > 0.8 * 40


@pytest.mark.parametrize("kind", KINDS)
def test_the_rate_holds_with_many_requests_under_way_and_uneven_delays(clock, kind):
    pacer, allowance, workers = pacing.Pacer(None), Allowance(kind, 40), threading.Semaphore(16)
    delay = partial(random.Random(1).expovariate, 1 / 0.01)

    def arrive(sent):
        if wait := allowance.refusal(clock.now):
            clock.after(delay(), partial(pacer.refused, sent, ProviderError("", retry_after=wait)))
        else:
            clock.after(delay(), partial(pacer.accepted, sent))
        clock.after(0.1, workers.release)

    while allowance.accepted < 5000:
        while not workers.acquire(blocking=False):
            clock.wait(0.001)
        clock.after(delay(), partial(arrive, pacer.wait(CancelToken(), heed_refusals=True)))
    assert allowance.refused < 500
    assert 5000 / clock.now > 0.84 * 40


def test_a_row_that_has_waited_long_stays_while_others_are_accepted(clock):
    pacer = pacing.Pacer(None)
    clock.now = 300
    assert not pacer.is_worth_waiting(began=0, refusals=1)
    pacer.accepted(send(pacer, clock))
    assert pacer.is_worth_waiting(began=0, refusals=1)
    assert not pacer.is_worth_waiting(began=0, refusals=20)


def test_one_keys_refusal_does_not_hold_up_another_key(provider_server, clock):
    provider_server.reply(HttpError(429, headers={"Retry-After": "100"}))
    provider_server.respond = lambda request: ["Hi."]
    keys = iter(["acme", "bolt", "acme"])
    client = provider_server.client(api_key=lambda: next(keys))
    with pytest.raises(ProviderError):
        client.chat(hello(retries=False))
    client.chat(hello())
    assert clock.now == 0
    client.chat(hello())
    assert clock.now >= 100


def test_a_known_limit_covers_a_key_that_is_new_each_time(provider_server, clock):
    provider_server.respond = lambda request: ["Hi."]
    numbers = count()
    client = provider_server.client(api_key=lambda: f"k{next(numbers)}", rate_limit="1/s")
    for _ in range(3):
        client.chat(hello())
    assert clock.now >= 2


def test_one_refusal_is_soon_forgotten(clock):
    pacer = pacing.Pacer(None)
    pacer.refused(send(pacer, clock), ProviderError(""))
    clock.now += 15
    first, *_, last = [send(pacer, clock) for _ in range(100)]
    assert last - first < 0.2


@pytest.mark.parametrize(
    ("limit", "gap"), [("40/s", 0.025), (" 1,200 per Minute", 0.05), ("2/h", 1800)]
)
def test_requests_keep_below_a_known_limit(clock, limit, gap):
    pacer = pacing.Pacer(limit)
    times = [send(pacer, clock) for _ in range(5)]
    assert [b - a for a, b in pairwise(times)] == pytest.approx([gap] * 4, rel=0.001)


@pytest.mark.parametrize("limit", [40, "40", "0/s", "-1/s", "1,5/s", "40/month"])
def test_a_wrong_limit_is_refused(provider_server, limit):
    with pytest.raises(ConfigurationError, match="40/s"):
        provider_server.client(rate_limit=limit)


def test_a_client_obeys_its_limit(provider_server, protocol):
    provider_server.respond = lambda request: ["Hi."]
    agent, began = (
        Agent("a", model=provider_server.client(protocol, rate_limit="20/s")),
        time.monotonic(),
    )
    assert len(list(agent.map(["a"] * 6))) == 6
    assert time.monotonic() - began >= 0.25


def test_one_threads_refusal_holds_the_others_until_they_are_cancelled(provider_server):
    provider_server.reply(HttpError(429, headers={"Retry-After": "100"}))
    client, token, stopped = provider_server.client(), CancelToken(), []
    with pytest.raises(ProviderError):
        client.chat(hello(retries=False))

    def ask():
        with pytest.raises(Interrupted):
            client.chat(hello(cancel=token))
        stopped.append(True)

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(client._pacers._own._line) == 3)
    token.cancel()
    for thread in threads:
        thread.join(PATIENCE)
    assert (len(stopped), len(provider_server.requests)) == (3, 1)


def test_a_client_with_no_retries_fails_fast(provider_server):
    provider_server.reply(HttpError(429, headers={"Retry-After": "100"}))
    provider_server.reply("Hi.")
    agent = Agent("a", model=provider_server.client(max_retries=0))
    (_, refused), (_, answered) = agent.map(["a", "b"], concurrency=1, timeout=PATIENCE)
    assert (refused.cause.kind, answered.output) == ("rate_limit", "Hi.")


def test_a_row_outlasts_more_refusals_than_its_retries(provider_server, clock):
    for _ in range(10):
        provider_server.reply(HttpError(429))
    provider_server.reply("Hi.")
    [(_, outcome)] = Agent("a", model=provider_server.client()).map(["a"])
    assert outcome.output == "Hi."
    assert clock.now > 30
