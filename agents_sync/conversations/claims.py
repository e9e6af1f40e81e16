"""The claims that this process's runs hold on conversations, and the renewal of their leases.

One thread lives while any claim is held. It waits on the store, which may hang, so the watchdog
tells a run when its lease has run out by this process's own clock.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.watchdog import watchdog
from agents_sync._concurrency.workers import Background
from agents_sync._log import logger
from agents_sync.conversations.states import Head
from agents_sync.errors import ClaimLostError
from agents_sync.kernel.run import Run
from agents_sync.store.base import Claim, Store, ThreadRow

# After a pause of the whole process, the store gets this long to say that a lease still stands.
_LAST_CHANCE_SECONDS = 1.0
# The thread outlives the last claim by up to this long, so that turns in a row share one.
_LINGER_SECONDS = 0.05


@dataclass
class Lease:
    """A claim that a run of this process holds."""

    claim: Claim
    holder: Run
    #: The head of the run's turn, as it was when the run began.
    head: Head
    renewed_at: float


class Claims:
    def __init__(self, store: Store, seconds: float, poll_interval: float) -> None:
        self._store = store
        self._seconds = seconds
        self._interval = min(poll_interval, seconds / 3)
        self._lock = threading.RLock()  # Guards the two below.
        self._leases: dict[tuple[str, int], Lease] = {}
        self._next_check = 0.0
        self._thread = Background("leases", self._step)

    def find(self, row: ThreadRow) -> Lease | None:
        """The local claim that `row` shows, and not an earlier or a later one."""
        return self._leases.get((row.incarnation, row.fence))

    def keep(self, claim: Claim, holder: Run, head: Head) -> None:
        """Renew `claim` until it is dropped. Stop `holder` if it is lost, or asked to cancel."""
        now = time.monotonic()
        with self._lock:
            if not self._leases:
                self._next_check = now + self._interval
            self._leases[claim.thread.incarnation, claim.fence] = Lease(claim, holder, head, now)
        self._thread.start()

    def drop(self, claim: Claim) -> None:
        with self._lock:
            self._leases.pop((claim.thread.incarnation, claim.fence), None)

    def lose_all(self, is_lost: Callable[[Lease], bool]) -> None:
        for lease in filter(is_lost, self._leases.copy().values()):
            thread_id = lease.claim.thread.thread_id
            lease.holder.fail(
                ClaimLostError(
                    f"The run lost its claim on thread {thread_id!r}: its lease ran out, or the "
                    "thread was deleted. Recover the thread, and consider a longer lease=."
                )
            )
            self.drop(lease.claim)

    def _step(self) -> float | None:
        now = time.monotonic()
        with self._lock:
            if not self._leases:
                return None
            if now < self._next_check:
                return min(self._next_check - now, _LINGER_SECONDS)
            self._next_check = now + self._interval
            leases = list(self._leases.values())
        oldest = min(lease.renewed_at for lease in leases)
        renew = now + self._interval - oldest > self._seconds / 3
        answered = Latch()
        stop_timer = self._expire_unless(answered, oldest)
        try:
            standings = self._store.standing([lease.claim for lease in leases], renew=renew)
        except Exception as error:  # A lease outlasts a short failure.
            if self._leases:  # Or else the runs have ended, and their store may have been closed.
                logger.warning("Could not check or renew %d claim(s): %s", len(leases), error)
            self._expire()
            return 0.0
        finally:
            answered.set()
            stop_timer()
        for lease, standing in zip(leases, standings, strict=True):
            if standing == "busy":  # Its row was locked, so it has yet to be renewed.
                self._next_check = now + self._interval / 4
            elif renew:
                lease.renewed_at = now
            if standing == "cancel_requested":
                lease.holder.cancel("requested")
        lost = {id(each) for each, said in zip(leases, standings, strict=True) if said == "lost"}
        self.lose_all(lambda lease: id(lease) in lost)
        return 0.0

    def _expire_unless(self, answered: Latch, oldest: float) -> Callable[[], None]:
        """Have the watchdog expire each lease that runs out before the store has answered."""

        def expire() -> None:
            if not answered.is_set():
                self._expire()
                watchdog.after(self._interval, expire)

        seconds = max(oldest + self._seconds - time.monotonic(), _LAST_CHANCE_SECONDS)
        with suppress(RuntimeError):  # With no thread to spare, renewing matters more.
            return watchdog.after(seconds, expire)
        return lambda: None

    def _expire(self) -> None:
        self.lose_all(lambda lease: time.monotonic() - lease.renewed_at > self._seconds)
