"""One process's side of the store's ledger: its reservations, and the usage it has yet to record.

A reservation is granted while the settled spending and the other reservations are below every cap.
It is settled in the transaction that records what the call really used. So as long as estimates
are generous, any number of processes overshoot a cap by at most one call.

One thread lives while anything is reserved or owed. It renews the reservations, which therefore
end with their lease only if this process dies, and it retries what could not be recorded.
"""

import math
import os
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
from agents_sync.store.ledger import Cap, Estimate, Excess, Reservation, UsageRow

_IDLE_SECONDS = 1.0
_NO_SURPLUS = (0, 0, 0)


class Charge(NamedTuple):
    """What a call used, if anything, and the reservation that this settles, if any."""

    row: UsageRow | None
    reservation: Reservation | None


def ordered_id() -> str:
    """An id that begins with the time, so that an index of such ids grows only at its end."""
    return f"{time.time_ns() >> 20:011x}{os.urandom(8).hex()}"


def split(charges: Sequence[Charge]) -> tuple[list[UsageRow], list[Reservation]]:
    """The rows and the reservations, as a store takes them."""
    return [c.row for c in charges if c.row], [c.reservation for c in charges if c.reservation]


class Caps:
    """The limits' amounts for one tenant and user, grouped by what they measure."""

    def __init__(self, limits: Mapping[Cap, Limit]) -> None:
        #: Each cap, with the limit that it comes from.
        self.limits = limits
        self.turns = [cap for cap in limits if cap.measure == "turns"]
        self.running = [cap for cap in limits if cap.measure == "running"]
        #: Those on cost and on tokens, which each model call is checked against.
        self.spending = [cap for cap in limits if cap.measure in ("cost", "tokens")]
        self.has_cost = any(cap.measure == "cost" for cap in limits)


class Allowance(NamedTuple):
    """The caps of one tenant and user."""

    tenant_id: str | None
    user_id: str | None
    caps: Caps

    @property
    def places(self) -> dict[str, int]:
        """How many turns may run at once, by "tenant" or "user". Empty if any number may."""
        caps = sorted(self.caps.running, key=lambda cap: -cap.amount)
        return {cap.by: math.ceil(min(cap.amount, sys.maxsize)) for cap in caps}

    def refusal(self, excesses: Sequence[Excess]) -> LimitExceededError:
        """The error for the cap that lasts longest, since trying before its end is no use."""
        last = max(excesses, key=lambda each: each.resets_at or 0)
        return self.caps.limits[last.cap]._exceeded(last)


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
        #: By model, the most input, output and web searches by which a call outgrew its estimate.
        self._surplus: dict[str, tuple[int, int, int]] = {}
        #: The meters that have a finished call whose reservation waits for a commit.
        self.meters_in_debt: set[Any] = set()
        self._lease = lease
        is_fixed = not any(callable(limit.amount) for limit in limits)
        self._fixed_caps = self._caps(None, None) if is_fixed else None
        self._lock = threading.RLock()  # Guards the four below.
        self._held: dict[str, Reservation] = {}
        #: By tenant, the charges that the store has refused so far.
        self._owed: dict[str | None, list[Charge]] = {}
        self._renewed_at = 0.0
        #: Whether anything has been reserved since the thread's last step.
        self._is_in_use = False
        self._closed = False
        self._thread = Background("ledger", self._step)

    def allowance(self, tenant_id: str | None, user_id: str | None) -> Allowance:
        return Allowance(tenant_id, user_id, self._fixed_caps or self._caps(tenant_id, user_id))

    def _caps(self, tenant_id: str | None, user_id: str | None) -> Caps:
        caps = [(limit._cap(tenant_id, user_id), limit) for limit in self.limits]
        return Caps({cap: limit for cap, limit in caps if cap})

    def free_places(self, allowance: Allowance) -> dict[str, int]:
        """How many of `allowance.places` no turn holds."""
        places = allowance.places
        full = {cap._replace(amount=0) for cap in allowance.caps.running}  # So each is reported.
        _, taken = self.reserve(allowance, list(full))
        return {each.cap.by: max(places[each.cap.by] - int(each.reserved), 0) for each in taken}

    def admit(self, allowance: Allowance, *, is_new: bool, runs: bool) -> Reservation | None:
        """Count a turn that `is_new`, and take a place for one that `runs`, or refuse it.

        Returns the place's reservation, if there is one.
        """
        turns = allowance.caps.turns if is_new else []
        running = allowance.caps.running if runs else []
        own = turns + running
        caps = own + allowance.caps.spending if is_new else own
        if not caps:
            return None
        counts = 1 if turns else 0, 1 if running else 0
        place, excesses = self.reserve(allowance, caps, 0.0, 0, *counts)
        if excesses and not any(map(is_final, excesses)):  # Its first call will wait for room.
            place, excesses = self.reserve(allowance, own, 0.0, 0, *counts) if own else (None, [])
        if excesses:
            raise allowance.refusal(list(filter(is_final, excesses)))
        return place

    def give_turn_back(self, allowance: Allowance) -> None:
        if allowance.caps.turns:
            with suppress(StoreError):
                self.reserve(allowance, [], turns=-1)

    def reserve(
        self,
        allowance: Allowance,
        caps: Sequence[Cap],
        cost: float = 0.0,
        tokens: int = 0,
        turns: int = 0,
        running: int = 0,
        estimate: Estimate | None = None,
    ) -> tuple[Reservation | None, list[Excess]]:
        """Ask the store for a reservation. Returns its id, if any, and the caps that refuse it."""
        tenant_id, user_id, _ = allowance
        if tenant_id in self._owed:  # No cap holds while the store lacks some of the spending.
            self._pay_owed(tenant_id)
        asked = Reservation(
            new_id(), tenant_id, user_id, self._lease, cost, tokens, turns, running, estimate
        )
        excesses = self.store.reserve(asked, caps)
        if excesses or not asked.holds_anything:
            return None, excesses
        with self._lock:
            if not self._is_in_use:
                self._thread.start()
                self._is_in_use = True
            if not self._held:
                self._renewed_at = time.monotonic()
            self._held[asked.id] = asked
        return asked, []

    def most(self, model: str, input_tokens: int, output_tokens: int) -> Usage:
        """What to reserve for a call of this estimated size."""
        more_input, more_output, searches = self._surplus.get(model, _NO_SURPLUS)
        return Usage(input_tokens + more_input, output_tokens + more_output, web_searches=searches)

    def note_surplus(self, model: str, input_tokens: int, output_tokens: int, used: Usage) -> None:
        """Reserve more for this model from now on, if a call has outgrown its estimated size."""
        known = self._surplus.get(model, _NO_SURPLUS)
        self._surplus[model] = (
            max(known[0], used.input_tokens - input_tokens),
            max(known[1], used.output_tokens - output_tokens),
            max(known[2], used.web_searches),
        )

    def pay(self, tenant_id: str | None, charges: Sequence[Charge]) -> None:
        """Record a tenant's charges now or, if the store fails, as soon as it works again.

        A write that fails may still have been committed. The calls' ids make it safe to repeat.
        """
        try:
            self._record(charges)
        except BaseException as error:
            with self._lock:
                self._owed[tenant_id] = [*self._owed.get(tenant_id, ()), *charges]
            self._thread.start()
            if not isinstance(error, StoreError):
                raise
            logger.warning("Usage could not be recorded yet: %s", error)

    def paid(self, charges: Sequence[Charge]) -> None:
        """Stop renewing the reservations of charges that the store has recorded."""
        for charge in charges:
            if charge.reservation:
                with self._lock:
                    self._held.pop(charge.reservation.id, None)

    def _pay_owed(self, tenant_id: str | None) -> None:
        with self._lock:
            if (owed := self._owed.pop(tenant_id, None)) is None:
                return
            # It stays owed until it is written, but goes last, so that it holds up no other tenant.
            self._owed[tenant_id] = owed
        self._record(owed)
        with self._lock:
            if self._owed.get(tenant_id) is owed:  # Otherwise more has been added.
                del self._owed[tenant_id]

    def _record(self, charges: Sequence[Charge]) -> None:
        rows, settles = split(charges)
        if rows or settles:
            self.store.record_usage(rows, settles=settles)
            self.paid(charges)

    def _step(self) -> float | None:
        with self._lock:
            # Turns in a row share one thread, since it waits a step longer after the last.
            may_end, self._is_in_use = not self._is_in_use, False
            if not self._held and (self._closed or (may_end and not self._owed)):
                return None
            is_due = time.monotonic() - self._renewed_at >= self._lease / 4
            held, debtors = list(self._held.values()) if is_due else [], list(self._owed)
        try:
            if held:
                self.store.renew(held)
                self._renewed_at = time.monotonic()
            for tenant_id in debtors:
                self._pay_owed(tenant_id)
        except StoreError as error:
            if self._closed:
                return None
            logger.warning("Could not renew reservations or record usage: %s", error)
        return min(self._lease / 4, _IDLE_SECONDS)

    def close(self) -> None:
        """Try once more to record what is owed, and let the thread end."""
        self._closed = True
        try:
            for tenant_id in self._owed.copy():
                self._pay_owed(tenant_id)
        except StoreError as error:
            lost = sum(len(split(owed)[0]) for owed in self._owed.copy().values())
            logger.error("The usage of %d model call(s) is lost: %s", lost, error)
        self._thread.wake()
