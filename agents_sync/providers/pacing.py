"""Spacing out a client's requests: below a known rate limit, and after a 429.

A client sends at once until a request is refused for its rate. Then all its threads pause, and go
on in single file, a little below the rate at which it was sending. That rate grows until the next
refusal, so it stays close to the server's limit. A minute with no refusal ends the slowing down.
A client whose key is a function does this for each key, since those may be different tenants'.
"""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from functools import lru_cache

from agents_sync._concurrency.forks import ForkAware
from agents_sync._concurrency.waits import Wakeup
from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.model.cancel import CancelToken, on_cancel_inline
from agents_sync.model.retrying import LONGEST_WAIT, retry_wait

_RATE = re.compile(r"(\d+(?:,\d{3})*(?:\.\d+)?) *(?:/|per) *(s|sec|second|m|min|minute|h|hr|hour)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}

#: The share of the refused rate at which requests go on.
_CUT = 0.95
#: In requests a second. A lower limit is met by the pauses alone.
_LEAST_RATE = 2.0
# The rate hardly grows at first, since each refusal costs a pause. It has doubled after this many
# seconds, and then grows ever faster. One refusal may be a fluke, or may only mean that a burst was
# too large, so the first cut is soon undone.
_FIRST_DOUBLING, _LATER_DOUBLING = 4.0, 30.0
_FORGET_SECONDS = 60.0
_CATCH_UP_SECONDS = 0.1
#: The most keys whose refusals one client remembers.
_MAX_KEYS = 1024
#: A call that is refused this often, while others are accepted, may be too large ever to pass.
_MAX_REFUSALS = 20


class Pacer(ForkAware):
    """Decides when each of one client's requests goes out. All its threads share it."""

    def __init__(self, rate_limit: str | None) -> None:
        self._least_gap = 0.0 if rate_limit is None else _seconds_between(rate_limit)
        # Guards all below. Only the first in `_line` waits for the time, so none is overtaken.
        self._lock = threading.Lock()
        self._line: deque[Wakeup] = deque()
        #: When each request of the latest second went out.
        self._sent: deque[float] = deque()
        #: When the latest request went out, and when it was due to.
        self._last_sent = self._last_due = -math.inf
        self._refused_at = self._paused_until = -math.inf
        #: When the server last began to answer a request.
        self._accepted_at = -math.inf
        #: How many pauses there have been with no request accepted since.
        self._pauses = 0
        self._rate, self._doubling = math.inf, _FIRST_DOUBLING
        self._follow_forks()

    def _after_fork_in_child(self) -> None:
        self._lock, self._line = threading.Lock(), deque()

    def wait(self, cancel: CancelToken, *, heed_refusals: bool) -> float:
        """Block until a request may go out, and return that time."""
        with self._lock:
            now = time.monotonic()
            is_slowed = heed_refusals and now < self._paused_until + _FORGET_SECONDS
            if not (is_slowed or self._least_gap):
                return self._send(now)
        turn = Wakeup()
        try:
            with self._lock:
                self._line.append(turn)
            with on_cancel_inline(cancel, turn.set):
                while True:
                    cancel.check()
                    with self._lock:
                        now = time.monotonic()
                        delay = self._due(now) - now if self._line[0] is turn else None
                        if delay is not None and delay <= 0:
                            return self._send(now, late=-delay)
                    turn.wait(delay)
        finally:
            with self._lock:
                if turn in self._line:
                    self._line.remove(turn)
                if self._line:
                    self._line[0].set()

    def _due(self, now: float) -> float:
        learned = self._last_due + 1 / self._rate_at(now)
        return max(self._last_sent + self._least_gap, learned, self._paused_until)

    def _rate_at(self, now: float) -> float:
        since = max(now - self._paused_until, 0)
        if since >= _FORGET_SECONDS:
            return math.inf
        return self._rate * math.pow(2, min((since / self._doubling) ** 4, 64))

    def _send(self, now: float, late: float = 0.0) -> float:
        # A thread that wakes late must not lower the learned rate. A given limit is never passed.
        self._last_sent = now
        self._last_due = now - min(late, _CATCH_UP_SECONDS)
        self._sent.append(now)
        while self._sent[0] <= now - 1:
            self._sent.popleft()
        return now

    def accepted(self, sent: float) -> None:
        """Note that the server has begun to answer the request that went out at `sent`."""
        with self._lock:
            self._accepted_at = time.monotonic()
            if sent > self._refused_at:
                self._pauses = 0

    def is_worth_waiting(self, began: float, refusals: int) -> bool:
        """Whether a call that waits out rate limits should try again after these `refusals`.

        Under a low limit it spends its time queueing, so it goes on while others are accepted.
        """
        since = max(began, self._accepted_at) if refusals < _MAX_REFUSALS else began
        return time.monotonic() < since + LONGEST_WAIT

    def refused(self, sent: float, error: ProviderError) -> bool:
        """Slow down, since the request that went out at `sent` was refused for its rate.

        Returns whether `wait` will cover the server's wait. It does not if that is too long.
        """
        with self._lock:
            now, pause = time.monotonic(), retry_wait(error, self._pauses)
            if pause is None:
                return False
            # A request that was under way at the last refusal says nothing new of the rate.
            if sent <= self._refused_at:
                self._paused_until = max(self._paused_until, now + (error.retry_after or 0))
                return True
            rate = self._rate_at(now)
            if rate == math.inf:
                self._pauses, pause = 0, retry_wait(error, 0) or 0
            # While nothing is accepted, the allowance is spent and the rate is not at fault.
            if not self._pauses:
                self._doubling = _FIRST_DOUBLING if rate == math.inf else _LATER_DOUBLING
                # A pause or a busy machine can make one second's count too low, so a later cut
                # starts from no less than the one before.
                least = 0 if rate == math.inf else self._rate
                reached = min(rate, max(len(self._sent), least))
                self._rate = max(_CUT * reached, _LEAST_RATE)
            self._pauses += 1
            self._refused_at, self._paused_until = now, now + pause
            return True


class Pacers:
    """A client's pacers: its own, and one for each key that its `api_key` function gives."""

    def __init__(self, rate_limit: str | None) -> None:
        self._own = Pacer(rate_limit)
        self._by_hash = lru_cache(_MAX_KEYS)(lambda _: Pacer(None))

    def wait(
        self, key: Mapping[str, str], cancel: CancelToken, *, heed_refusals: bool
    ) -> tuple[Pacer, float]:
        """Block until a request may go out. Return the pacer to tell of its reply, and the time.

        `key` is the header that the function gave, if any. `rate_limit` covers all keys together,
        since a function may give a new token for every request.
        """
        if not key:
            return self._own, self._own.wait(cancel, heed_refusals=heed_refusals)
        pacer = self._by_hash(hash(frozenset(key.items())))
        sent = pacer.wait(cancel, heed_refusals=heed_refusals)
        self._own.wait(cancel, heed_refusals=False)
        return pacer, sent


def _seconds_between(rate_limit: object) -> float:
    found = _RATE.fullmatch(rate_limit.strip().lower()) if isinstance(rate_limit, str) else None
    if not found or not (count := float(found[1].replace(",", ""))):
        raise ConfigurationError(
            f'rate_limit is a number of requests, as in "40/s", "500/min" or "1000/h"; '
            f"not {rate_limit!r}."
        )
    return _UNIT_SECONDS[found[2][0]] / count
