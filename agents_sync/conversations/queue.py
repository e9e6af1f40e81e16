"""Turns that are stored by one process and run by another. The store says what there is to do.

The user's queue only carries a hint that a conversation has a turn. So a message that comes twice
does no harm, and `sweep` makes up for one that never comes.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from agents_sync import errors
from agents_sync._log import logger
from agents_sync.checks import check_id
from agents_sync.conversations import states
from agents_sync.conversations.cancelling import end_turn
from agents_sync.conversations.journal import StoredJournal
from agents_sync.conversations.records import read_head
from agents_sync.conversations.states import Head
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.events import DurableEvent, Outcome, RunOpened, RunQueued, Suspended
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel import turn
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.context import Member
from agents_sync.kernel.request import RequestKind, RunRequest
from agents_sync.kernel.run import Run
from agents_sync.limits.ledger import Allowance
from agents_sync.store.base import Store, ThreadRow

#: A turn fails once this many of its workers have died or exited in a row, with no task finished.
MAX_CRASHES = 4
_PAGE = 200


@frozen()
class _Registered:
    runnable: Member[Any, Any]
    context: Callable[[ThreadStatus], object] | None


class TurnQueue:
    """A runtime's `queue=`, and the runnables whose turns its workers may run."""

    def __init__(self, send: Callable[[str, str | None], object] | None) -> None:
        if send is not None and not callable(send):
            raise errors.ConfigurationError(
                "queue is a function of (thread_id, tenant_id), such as CeleryQueue(app)."
            )
        self._send = send
        self.registered: dict[str, _Registered] = {}

    def register(
        self, runnable: Member[Any, Any], context: Callable[[ThreadStatus], object] | None
    ) -> None:
        if not hasattr(runnable, "_shape") or not (context is None or callable(context)):
            raise errors.ConfigurationError(
                "register takes an agent, operator or graph, and as context= a function of the "
                "thread's status."
            )
        known = self.registered.get(runnable.name)
        if known and known.runnable is not runnable:
            raise errors.ConfigurationError(
                f"Another runnable is registered as {runnable.name!r}. Give each its own name."
            )
        self.registered[runnable.name] = _Registered(runnable, context)

    def submit(self, storage: Storage, request: RunRequest) -> str | None:
        """Store a request for a worker, tell the queue, and return the turn's request id."""
        check_id("thread_id", request.thread_id, optional=False)
        request.check_options()
        journal = _SubmissionJournal(storage, request.timeout)
        run = Run(storage.registry, copy_with(request, timeout=None), journal)
        with suppress(errors.RunSuspendedError):
            turn.invoke(run, _store_request)
        if self._send and request.thread_id:
            try:
                self._send(request.thread_id, request.tenant_id)
            except Exception:
                message = "The queue failed. Thread %r waits for the next sweep"
                logger.exception(message, request.thread_id)
        return request.request_id or journal.head.request_id

    def work(self, storage: Storage, row: ThreadRow) -> None:
        """Run the conversation's unfinished turn in this thread, if it has one."""
        phase, head = states.phase(row), read_head(row.head)
        if phase == "stopping":
            end_turn(storage, row)
        if head is None or not states.allows(phase, "work"):
            return
        registered = self.registered.get(head.agent_id)
        if registered is None:
            raise errors.ConfigurationError(
                f"Thread {row.thread_id!r} has a turn of {head.agent_id!r}, which this worker does "
                "not know. Call runtime.register(...) with it, in a module that workers import."
            )
        journal = StoredJournal(storage)

        def load_context() -> object:
            if (crashes := journal.head.crashes) >= MAX_CRASHES:
                raise errors.ClaimLostError(
                    f"{crashes} workers in a row died at the same point of this turn. Find out "
                    "why, then recover the thread."
                )
            return registered.context(status_of(row)) if registered.context else None

        request = RunRequest(
            member=registered.runnable,
            kind="work",
            thread_id=row.thread_id,
            tenant_id=row.tenant_id,
            timeout=head.timeout,
            load_context=load_context,
        )
        run = Run(storage.registry, request, journal)
        try:
            turn.invoke(run)
        except (errors.RunSuspendedError, errors.RunCancelledError):
            pass
        except Exception as error:
            if error is run.refusal:
                if isinstance(error, errors.ThreadBusyError | errors.ThreadNotFoundError):
                    return
                if isinstance(error, errors.LimitExceededError):
                    return  # It stays queued, and `wake` sends it again when a place is free.
                if not isinstance(error, errors.ThreadStateError):
                    raise
                end_turn(storage, row, error)  # No worker with this code can go on.
            logger.exception("The turn on thread %r failed", row.thread_id)

    def wake(self, store: Store, allowance: Allowance) -> None:
        """Send the oldest queued turns that a place freed under `Limit(running=)` may let start.

        It sends one for each place of the cap, since turns that end together all find the same.
        """
        if self._send is None:
            return
        places = {cap.by: math.ceil(min(cap.amount, _PAGE)) for cap in allowance.of("running")}
        queued = states.UNFINISHED["queued"]._replace(
            all_tenants=False, tenant_id=allowance.tenant_id
        )
        try:
            rows = []
            if "user" in places:
                rows += store.thread_page(
                    queued._replace(user_id=allowance.user_id), places["user"]
                )
            if "user" in places and "tenant" in places:  # The oldest may all be one user's.
                firsts = {row.user_id: row for row in reversed(store.thread_page(queued, _PAGE))}
                rows += sorted(firsts.values(), key=lambda row: row.updated_at)[: places["tenant"]]
            elif "tenant" in places:
                rows += store.thread_page(queued, places["tenant"])
            for thread_id in dict.fromkeys(row.thread_id for row in rows):
                self._send(thread_id, allowance.tenant_id)
        except Exception:
            logger.exception("Turns that wait for a place now wait for the next sweep")

    def sweep(self, storage: Storage) -> int:
        """Queue again, or else run, each registered turn that no worker has."""
        # A queued turn's message may still be on its way.
        waited = (time.time() - storage.lease, "") if self._send else None
        count = 0
        for row in chain.from_iterable(
            storage.rows(selection._replace(before=waited if phase == "queued" else None))
            for phase, selection in states.UNFINISHED.items()
        ):
            head = read_head(row.head)
            if head and head.agent_id in self.registered:
                count += 1
                if self._send:
                    self._send(row.thread_id, row.tenant_id)
                else:
                    self.work(storage, row)
        return count


def _store_request(run: Run) -> None:
    """What `submit` does in place of `run_turn`: the input task, and no more."""
    if not run.admit():
        return
    try:
        with run.executing():
            turn.take_input(turn.root_scope(run))
            raise Suspension  # The turn waits for a worker.
    except BaseException as error:
        run.unwound(error)
    finally:
        run.close()


class _SubmissionJournal(StoredJournal):
    """Stores its turn as queued. `timeout` is for each worker's run."""

    submitting = True

    def __init__(self, storage: Storage, timeout: float | None) -> None:
        super().__init__(storage)
        self._timeout = None if timeout == math.inf else timeout

    def _first_head(self, head: Head, kind: RequestKind) -> Head:
        return states.move(head, "running", "enqueue", queued_as=kind, timeout=self._timeout)

    def _first_event(self, kind: RequestKind) -> RunOpened:
        return RunQueued()

    def _last_events(self, outcome: Outcome, timed_out: bool) -> Sequence[DurableEvent]:
        return () if isinstance(outcome, Suspended) else super()._last_events(outcome, timed_out)
