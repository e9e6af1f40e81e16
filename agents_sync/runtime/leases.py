"""Keeps a runtime's claims alive, and tells their runs when to stop.

One thread lives while any claim is held. It is not the watchdog, because it waits on the store.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from agents_sync.runtime.workers import Background, logger
from agents_sync.store.base import Claim, Standing, Store


@dataclass
class _Holder:
    on_change: Callable[[Standing], None]
    renewed_at: float = field(default_factory=time.monotonic)


class Leases:
    def __init__(self, store: Store, lease: float, poll_interval: float) -> None:
        self._store = store
        self._lease = lease
        self._interval = min(poll_interval, lease / 3)
        self._lock = threading.Lock()  # guards the two below
        self._held: dict[Claim, _Holder] = {}
        self._next_look = 0.0
        self._thread = Background("leases", self._step)

    def keep(self, claim: Claim, on_change: Callable[[Standing], None]) -> None:
        """Renew `claim` until it is dropped, and report whenever it is no longer just held."""
        with self._lock:
            first = not self._held
            self._held[claim] = _Holder(on_change)
            if first:
                self._next_look = time.monotonic() + self._interval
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
            if not self._held:
                return None
            if now < self._next_look:
                return self._next_look - now
            self._next_look = now + self._interval
            held = dict(self._held)
        self._look(held, now)
        return 0.0

    def _look(self, held: Mapping[Claim, _Holder], now: float) -> None:
        oldest = min(holder.renewed_at for holder in held.values())
        renew = now + self._interval - oldest > self._lease / 3
        try:
            standings = self._store.standing(list(held), renew=renew)
        except Exception as error:
            # A lease outlasts a short failure. After a long one, another run may have the thread.
            logger.warning("Could not check or renew %d claim(s): %s", len(held), error)
            for holder in held.values():
                if time.monotonic() - holder.renewed_at > self._lease:
                    holder.on_change("lost")
            return
        for holder, standing in zip(held.values(), standings, strict=True):
            if renew:
                holder.renewed_at = now
            if standing != "held":
                holder.on_change(standing)
