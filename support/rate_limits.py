"""A server's rate limit, in each of the ways that servers count."""

import math
from collections import deque

KINDS = ("bucket", "small bucket", "fixed window", "sliding window")


class Allowance:
    """Allows `rate` requests a second. A bucket saves up a second's worth, and a small one 4."""

    def __init__(self, kind, rate):
        self.accepted = self.refused = 0
        self._kind, self._rate = kind, rate
        self._recent = deque(maxlen=rate)
        self._full_at = -math.inf

    def refusal(self, now):
        """The whole seconds of `Retry-After` for a request at `now`, or 0 if it is accepted."""
        if self._kind.endswith("bucket"):
            size = self._rate if self._kind == "bucket" else 4
            allowed = self._full_at - now <= (size - 1) / self._rate
        else:
            start = math.floor(now) if self._kind == "fixed window" else now - 1
            allowed = len(self._recent) < self._rate or self._recent[0] < start
        if not allowed:
            self.refused += 1
            return 1
        self.accepted += 1
        self._recent.append(now)
        self._full_at = max(self._full_at, now) + 1 / self._rate
        return 0
