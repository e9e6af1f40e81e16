"""One process's dealings with the store's ledger: its reservations, and the calls that it owes.

A reservation is granted while the settled spending and the other reservations are below every cap.
It is settled in the transaction that records what the call really used. So as long as estimates
are generous, any number of processes overshoot a cap by at most one call.

One thread lives while anything is reserved or owed. It renews the reservations, which therefore
end with their lease only if this process dies, and it retries what could not be recorded.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from agents_sync._concurrency import forks
from agents_sync._concurrency.workers import Background
from agents_sync._log import logger
from agents_sync.errors import LimitExceededError, StoreError
from agents_sync.events import Usage
from agents_sync.kernel.journal import new_id
from agents_sync.limits.limit import Limit
from agents_sync.store.base import Store
from agents_sync.store.ledger import Cap, Excess, Reservation, UsageRow

_IDLE_SECONDS = 1.0


class Charge(NamedTuple):
    """What a call used, if anything, and the id of the reservation that this settles, if any."""

    row: UsageRow | None
    reservation: str | None


def split(charges: Sequence[Charge]) -> tuple[list[UsageRow], list[str]]:
    """The rows and the reservations' ids, as a store takes them."""
    return [c.row for c in charges if c.row], [c.reservation for c in charges if c.reservation]


class Allowance(NamedTuple):
    """The caps of one tenant and user, each with the limit that it comes from."""

    tenant_id: str | None
    user_id: str | None
    caps: Mapping[Cap, Limit]

    def of(self, *measures: str) -> list[Cap]:
        return [cap for cap in self.caps if cap.measure in measures]

    @property
    def places(self) -> dict[str, int]:
        """How many turns may run at once, by "tenant" or "user". Empty if any number may."""
        caps = sorted(self.of("running"), key=lambda cap: -cap.amount)
        return {cap.by: math.ceil(min(cap.amount, sys.maxsize)) for cap in caps}

    def refusal(self, excesses: Sequence[Excess]) -> LimitExceededError:
        """The error for the cap that lasts longest, since trying before its end is no use."""
        last = max(excesses, key=lambda each: each.resets_at or 0)
        return self.caps[last.cap]._exceeded(last)


def is_final(excess: Excess) -> bool:
    """Whether waiting for other calls to settle cannot make room under this cap."""
    return excess.cap.measure == "running" or excess.spent >= excess.cap.amount


class Ledger:
    """A runtime's limits in one process.

    `on_place_freed(ledger, allowance)` is called when a turn has ended under a `Limit(running=)`.
    """

    def __init__(
        self,
        store: Store,
        limits: Sequence[Limit],
        lease: float,
        on_place_freed: Callable[["Ledger", Allowance], object],
    ) -> None:
        self.store = store
        self.limits = limits
        self.origin = forks.Origin()
        self.on_place_freed = on_place_freed
        #: By model, the most by which a call has outgrown its estimate. Later estimates add it.
        self.surplus: dict[str, Usage] = {}
        #: The meters that have a finished call whose reservation waits for a commit.
        self.meters_in_debt: set[Any] = set()
        self._lease = lease
        self._lock = threading.RLock()  # Guards the three below.
        self._held: dict[str, Reservation] = {}
        self._owed: list[Charge] = []
        self._renewed_at = 0.0
        self._closed = False
        self._thread = Background("ledger", self._step)

    def allowance(self, tenant_id: str | None, user_id: str | None) -> Allowance:
        caps = [(limit._cap(tenant_id, user_id), limit) for limit in self.limits]
        return Allowance(tenant_id, user_id, {cap: limit for cap, limit in caps if cap})

    def free_places(self, allowance: Allowance) -> dict[str, int]:
        """How many of `allowance.places` no turn holds."""
        places = allowance.places
        full = {cap._replace(amount=0) for cap in allowance.of("running")}  # So each is reported.
        _, taken = self.reserve(allowance, list(full))
        return {each.cap.by: max(places[each.cap.by] - int(each.reserved), 0) for each in taken}

    def admit(self, allowance: Allowance, *, is_new: bool, runs: bool) -> str | None:
        """Count a turn that `is_new`, and take a place for one that `runs`, or refuse it.

        Returns the id of the place's reservation, if there is one.
        """
        own = allowance.of(*["turns"] * is_new, *["running"] * runs)
        caps = own + allowance.of("cost", "tokens") if is_new else own
        if not caps:
            return None
        amounts = {cap.measure: 1 for cap in own}
        id, excesses = self.reserve(allowance, caps, **amounts)
        if excesses and not any(map(is_final, excesses)):  # Its first call will wait for room.
            id, excesses = self.reserve(allowance, own, **amounts) if own else (None, [])
        if excesses:
            raise allowance.refusal(list(filter(is_final, excesses)))
        return id

    def give_turn_back(self, allowance: Allowance) -> None:
        if allowance.of("turns"):
            with suppress(StoreError):
                self.reserve(allowance, [], turns=-1)

    def reserve(
        self, allowance: Allowance, caps: Sequence[Cap], **amounts: Any
    ) -> tuple[str | None, list[Excess]]:
        """The id of the reservation, if it was granted and holds anything; and what forbids it.

        `amounts` are fields of the `Reservation`.
        """
        owner = allowance.tenant_id, allowance.user_id
        reservation = Reservation(new_id(), *owner, self._lease, **amounts)
        if self._owed:  # No cap holds while the store lacks some of the spending.
            self._pay_owed()
        excesses = self.store.reserve(reservation, caps)
        if excesses or not reservation.holds_anything:
            return None, excesses
        with self._lock:
            if not self._held:
                self._renewed_at = time.monotonic()
            self._held[reservation.id] = reservation
        self._thread.start()
        return reservation.id, []

    def note_surplus(self, model: str, estimate: Usage, usage: Usage) -> None:
        known = self.surplus.get(model, Usage())
        self.surplus[model] = Usage(
            max(known.input_tokens, usage.input_tokens - estimate.input_tokens),
            max(known.output_tokens, usage.output_tokens - estimate.output_tokens),
            web_searches=max(known.web_searches, usage.web_searches),
        )

    def pay(self, charges: Sequence[Charge]) -> None:
        """Record the charges now or, if the store fails, as soon as it works again."""
        try:
            if charges:
                self._record(charges)
        except StoreError as error:
            logger.warning("Usage could not be recorded yet: %s", error)

    def paid(self, charges: Sequence[Charge]) -> None:
        """Stop renewing the reservations of charges that the store has recorded."""
        for charge in charges:
            if charge.reservation:
                with self._lock:
                    self._held.pop(charge.reservation, None)

    def _pay_owed(self) -> None:
        with self._lock:
            owed, self._owed = self._owed, []
        self._record(owed)

    def _record(self, charges: Sequence[Charge]) -> None:
        rows, ids = split(charges)
        try:
            if rows or ids:
                self.store.record_usage(rows, settles=ids)
        except BaseException:
            with self._lock:
                self._owed += charges
            self._thread.start()
            raise
        self.paid(charges)

    def _step(self) -> float | None:
        with self._lock:
            if not self._held and (self._closed or not self._owed):
                return None
            is_due = time.monotonic() - self._renewed_at >= self._lease / 4
            held = list(self._held.values()) if is_due else []
        try:
            if held:
                self.store.renew(held)
                self._renewed_at = time.monotonic()
            self._pay_owed()
        except StoreError as error:
            if self._closed:
                return None
            logger.warning("Could not renew reservations or record usage: %s", error)
        return min(self._lease / 4, _IDLE_SECONDS)

    def close(self) -> None:
        """Try once more to record what is owed, and let the thread end."""
        self._closed = True
        try:
            self._pay_owed()
        except StoreError as error:
            logger.error("The usage of %d model call(s) is lost: %s", len(self._owed), error)
        self._thread.wake()
