"""Time that passes when a test says so.

A limit that is short enough to wait for can run out too early on a busy machine. So a test sets a
long one, waits for the interesting point, and then moves the clock.
"""

import time
from datetime import timedelta

from agents_sync.model import CancelToken
from agents_sync.providers import pacing
from agents_sync.store import open_store

LONG_LEASE = 600


class Clock:
    """Stands in for `time` in these modules. It runs as usual, and `advance` makes it jump."""

    def __init__(self, monkeypatch, *modules):
        self._ahead = 0.0
        for module in modules:
            monkeypatch.setattr(module, "time", self)

    def advance(self, seconds):
        self._ahead += seconds

    def monotonic(self):
        return time.monotonic() + self._ahead

    def __getattr__(self, name):
        return getattr(time, name)


def skip_retry_waits(monkeypatch):
    """Make a client's waits pass at once, and return the list that gets their lengths."""
    waits, clock = [], Clock(monkeypatch, pacing)

    def sleep(self, seconds):
        waits.append(seconds)
        clock.advance(seconds + 1)

    monkeypatch.setattr(CancelToken, "sleep", sleep)
    return waits


def let_a_lease_pass(url):
    """Make every thread in this database `LONG_LEASE` older, with its lease and watcher's mark."""
    columns = ("created_at", "updated_at", "leased_until", "watched_until")
    earlier = ", ".join(f"{column} = {column} - {LONG_LEASE}" for column in columns)
    if url.startswith("django:"):
        from django.db import connection
        from django.db.models import F

        from agents_sync.django.models import Conversation

        ages = [timedelta(seconds=LONG_LEASE)] * 2 + [LONG_LEASE] * 2
        Conversation.objects.update(**{c: F(c) - age for c, age in zip(columns, ages, strict=True)})
        return connection.close()
    with open_store(url) as store:
        store._write(lambda sql: sql.run(f"UPDATE agents_sync_threads SET {earlier}"))
