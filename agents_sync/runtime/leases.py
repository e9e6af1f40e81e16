"""Keeps a runtime's claims alive, and tells their runs when to stop.

One thread lives while any claim is held. It is not the watchdog, because it waits on the store.
"""

import threading
import time
from collections.abc import Callable

from agents_sync.runtime.workers import Background, logger
from agents_sync.store.base import Claim, Standing, Store


class Leases:
    def __init__(self, store: Store, lease: float, poll_interval: float) -> None:
        self._store = store
        self._renew_interval = lease / 3
        self._interval = min(poll_interval, self._renew_interval)
        self._next_look = self._next_renewal = 0.0
        self._lock = threading.Lock()  # guards _held
        self._held: dict[Claim, Callable[[Standing], None]] = {}
        self._thread = Background("leases", self._step)

    def keep(self, claim: Claim, on_change: Callable[[Standing], None]) -> None:
        """Renew `claim` until it is dropped, and report whenever it is no longer just held."""
        with self._lock:
            first = not self._held
            self._held[claim] = on_change
            if first:
                self._next_look = time.monotonic() + self._interval
                self._next_renewal = time.monotonic() + self._renew_interval
        if first:
            self._thread.poke()

    def drop(self, claim: Claim) -> None:
        with self._lock:
            self._held.pop(claim, None)
            idle = not self._held
        if idle:
            self._thread.wake()

    def _step(self) -> float | None:
        now = time.monotonic()
        with self._lock:
            held = dict(self._held)
        if not held:
            return None
        if now >= self._next_look:
            self._next_look = now + self._interval
            self._look(held, now)
        return max(0.0, self._next_look - time.monotonic())

    def _look(self, held: dict[Claim, Callable[[Standing], None]], now: float) -> None:
        renew = now + self._interval > self._next_renewal
        try:
            standings = self._store.standing(list(held), renew=renew)
        except Exception as error:
            # The lease outlasts a short failure, and every commit checks it anyway.
            logger.warning("Could not check or renew %d claim(s): %s", len(held), error)
            return
        if renew:
            self._next_renewal = now + self._renew_interval
        for on_change, standing in zip(held.values(), standings, strict=True):
            if standing != "held":
                on_change(standing)
