"""Who pays for a run's model calls, and the reservation that each call makes first."""

import random
import threading
from contextlib import AbstractContextManager
from typing import Any

from agents_sync._concurrency.patience import give_up_when
from agents_sync._concurrency.workers import on_shared_thread, spawn
from agents_sync.events import Outcome, Usage
from agents_sync.kernel.journal import Journal
from agents_sync.kernel.run import Run, callers
from agents_sync.kernel.scope import Scope
from agents_sync.limits.ledger import Allowance, Charge, Ledger, is_final, ordered_id
from agents_sync.model import CancelToken, Price
from agents_sync.store.ledger import Estimate, Reservation, UsageRow

# A call that other calls' reservations hold back looks again after a pause that doubles.
_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5


class Meter:
    """One run's account. Its journal opens and closes it, and any of its workers may charge it.

    A stored run's own calls are paid with its next commit, which saves each a transaction.
    """

    def __init__(self, ledger: Ledger, run: Run, user_id: str | None) -> None:
        self.ledger = ledger
        self.thread_id: str | None = run.request.thread_id
        tenant_id, outer = run.request.tenant_id, meter_of(run.caller)
        #: Whether the run is part of another's turn, whose count and place it then shares.
        self._is_nested = False
        is_related = outer and outer.ledger is ledger and tenant_id == outer.allowance.tenant_id
        if outer and is_related and run.request.kind != "work":
            self._is_nested, self.thread_id = True, self.thread_id or outer.thread_id
            user_id = outer.allowance.user_id if user_id is None else user_id
        self.allowance: Allowance = ledger.allowance(tenant_id, user_id)
        self._place: Reservation | None = None
        self._is_counted = False
        self._wakes_others = True
        #: Whether `close` may wait for the store. If not, it leaves its work to another thread.
        self.may_block = True
        self._lock = threading.RLock()  # Guards the two below.
        self._unpaid: list[Charge] = []
        self._closed = False

    def admit(self, *, is_new: bool, runs: bool) -> None:
        """Count a turn that `is_new` and take a place for one that `runs`, or refuse it."""
        if self.allowance.caps.limits and not (self._is_nested and runs):
            self._place = self.ledger.admit(self.allowance, is_new=is_new, runs=runs)
            self._is_counted = is_new

    def withdraw(self, *, wake_others: bool = True) -> None:
        """Stop counting a turn that was admitted, and then did not take place.

        Without `wake_others`, no waiting turn is sent to the queue when its place is freed.
        """
        was_counted, self._is_counted, self._wakes_others = self._is_counted, False, wake_others
        if was_counted:
            self.ledger.give_turn_back(self.allowance)

    def reserve(
        self,
        model: str,
        price: Price | None,
        request_tokens: int,
        most: Usage,
        token: CancelToken,
        *,
        may_wait: bool,
    ) -> Reservation | None:
        """Wait until a call may go out, and return its reservation.

        `most` is set aside for it. If this process dies, the call counts as its `request_tokens`.
        Raises `LimitExceededError` once a cap is spent, and `StoreError` if the store cannot say.
        """
        ledger, allowance, pause = self.ledger, self.allowance, _FIRST_PAUSE_SECONDS
        cost, least = (price.of(most), price.of(Usage(request_tokens))) if price else (0.0, None)
        estimate = Estimate(self.thread_id, model, request_tokens, least)
        if self._unpaid:
            self._pay_unpaid()
        while True:
            reservation, excesses = ledger.reserve(
                allowance, allowance.caps.spending, cost, most.total_tokens, estimate=estimate
            )
            if not excesses:
                return reservation
            if (spent := list(filter(is_final, excesses))) or not may_wait:
                raise allowance.refusal(spent or excesses)
            # A finished call's commit may be waiting for this call, as when a guardrail makes it.
            for meter in ledger.meters_in_debt.copy():
                meter._pay_unpaid()
            token.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def charge(self, reservation: Reservation | None, *, can_wait: bool, **call: Any) -> None:
        """Record a call, given as fields of a `UsageRow`. With none, only end its reservation.

        `can_wait` says that the run's journal is about to commit.
        """
        row = self._row(**call) if call else None
        with self._lock:
            if can_wait and not self._closed:
                self._unpaid.append(Charge(row, reservation))
                if reservation:
                    self.ledger.meters_in_debt.add(self)
                return
        self.ledger.pay(self.allowance.tenant_id, [Charge(row, reservation)])

    def _row(self, **call: Any) -> UsageRow:
        tenant_id, user_id, _ = self.allowance
        return UsageRow(
            tenant_id=tenant_id,
            user_id=user_id,
            thread_id=self.thread_id,
            call_id=ordered_id(),
            **call,
        )

    def _pay_unpaid(self) -> None:
        self.ledger.pay(self.allowance.tenant_id, self.take_unpaid())

    def take_unpaid(self, *, last: bool = False) -> list[Charge]:
        """The charges that wait for a commit. The caller must pay them, or give them to `close`."""
        with self._lock:
            unpaid, self._unpaid = self._unpaid, []
            self.ledger.meters_in_debt.discard(self)
            if last and not self._closed:
                self._closed = True
                unpaid += [Charge(None, self._place)] if self._place else []
        return unpaid

    def close(self, unpaid: list[Charge]) -> None:
        """Record the usage that no commit has, and free the run's place. This can be repeated."""
        if self.ledger.origin.inherited:  # A tool's forked child is unwinding through the run.
            return
        charges = [*unpaid, *self.take_unpaid(last=True)]
        place, self._place = self._place, None

        def settle() -> None:
            self.ledger.pay(self.allowance.tenant_id, charges)
            if place and self._wakes_others:
                self.ledger.on_place_freed(self.ledger, self.allowance)

        must_not_block = on_shared_thread() or not self.may_block  # The watchdog ends stuck runs.
        if (charges or place) and must_not_block:
            spawn("worker", settle)
        else:
            settle()


class StoreBackedJournal(Journal):
    """The base of every journal that uses a store, for its conversation or only for its usage."""

    #: Pays for the run's model calls, if the run has a meter of its own.
    meter: Meter | None = None

    def limit_waits(self, run: Run) -> AbstractContextManager[None]:
        """Once the run is stopped, it gives up on a database that does not answer."""
        return give_up_when(lambda: run.token.cancelled or run.timed_out is not None)


def meter_of(scope: Scope | None) -> Meter | None:
    """Return the meter that pays for calls in `scope`: its run's, or else a calling run's."""
    for each in callers(scope):
        journal = each._run.journal
        if isinstance(journal, StoreBackedJournal) and journal.meter and not each._run.inherited:
            return journal.meter
    return None


class MeteredJournal(StoreBackedJournal):
    """The journal of a run that has no conversation, on a runtime that has a store."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def _open(self, run: Run) -> Outcome | None:
        super()._open(run)
        request, outer = run.request, meter_of(run.caller)
        has_owner = request.tenant_id is not None or request.user is not None
        if has_owner or (self._ledger.limits and not (outer and outer.ledger.limits)):
            self._ledger.store.check_caller()
            self.meter = Meter(self._ledger, run, request.user)
            self.meter.admit(is_new=True, runs=True)
        return None

    def close(self, outcome: Outcome | None, *, timed_out: bool = False) -> None:
        try:
            if self.meter:
                self.meter.close([])
        finally:
            super().close(outcome, timed_out=timed_out)
