"""Turns that are stored by one process and run by another. The store says what there is to do.

The user's queue only carries a hint that a conversation has a turn. So a message that comes twice
does no harm, and `sweep` makes up for one that never comes.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from agents_sync import errors
from agents_sync._log import logger
from agents_sync.conversations import backlog, quarantine, states
from agents_sync.conversations.admission import Plan, next_work
from agents_sync.conversations.appending import append_waiting
from agents_sync.conversations.cancelling import end_turn
from agents_sync.conversations.contents import Contents
from agents_sync.conversations.inbox import Inbox, Item, change_inbox, inbox_of, read_again
from agents_sync.conversations.journal import StoredJournal
from agents_sync.conversations.managed_queue import ManagedQueue
from agents_sync.conversations.opening import crashes_in_a_row
from agents_sync.conversations.quarantine import MAX_CRASHES
from agents_sync.conversations.records import read_head
from agents_sync.conversations.request import StoredRequest
from agents_sync.conversations.states import Head
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.events import DurableEvent, Failed, Outcome
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel import turn
from agents_sync.kernel.context import Member
from agents_sync.kernel.journal import TaskResult
from agents_sync.kernel.run import Run
from agents_sync.limits.ledger import Allowance, Ledger
from agents_sync.store.base import Store, ThreadRow

_PAGE = 200
_STARTING_SECONDS = 0.5
_POLL_SECONDS = 0.005


@frozen()
class _Registered:
    runnable: Member[Any, Any]
    context: Callable[[ThreadStatus], object]


class TurnQueue:
    """A runtime's `queue=`, and the runnables whose turns its workers may run."""

    def __init__(self, send: Callable[[str, str | None], object] | None) -> None:
        if send is not None and not callable(send):
            raise errors.ConfigurationError(
                "queue is a function of (thread_id, tenant_id), such as CeleryQueue(app)."
            )
        self._send = send
        self._managed = send if isinstance(send, ManagedQueue) else None
        self.registered: dict[str, _Registered] = {}
        self.reset_backlog()

    def reset_backlog(self) -> None:
        """Forget the refused turns. A forked child must, since it may have copied a held lock."""
        self._refused = backlog.WaitingForPlace()

    @property
    def has_workers(self) -> bool:
        return self._send is not None

    @property
    def has_local_workers(self) -> bool:
        return self._managed is not None and self._managed._is_local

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
        self.registered[runnable.name] = _Registered(runnable, context or (lambda status: None))

    def context_maker(self, name: str) -> Callable[[ThreadStatus], object] | None:
        """What gives the context of a runnable's turns, or `None` if it is not registered."""
        registered = self.registered.get(name)
        return registered.context if registered else None

    def start(self) -> None:
        if self._managed:
            self._managed._start()

    def close(self) -> None:
        if self._managed:
            self._managed._close()

    def tell(self, thread_id: str, tenant_id: str | None) -> None:
        """Tell the user's queue, if there is one, that a conversation has work."""
        try:
            if self._send:
                self._send(thread_id, tenant_id)
        except Exception:
            logger.exception("The queue failed. Thread %r waits for the next sweep", thread_id)

    def advance(self, storage: Storage, row: ThreadRow) -> None:
        """Append the inbox's waiting messages, and tell the queue when its next item is due."""
        row = _tidied(storage, row)
        # A run that is "starting" may yet be refused and tell nobody, so a worker must check too.
        phase, inbox = states.phase(row), inbox_of(row)
        plan = next_work(row, phase)
        if (plan and plan.action != "work") or (phase == "starting" and _has_due(inbox, row.now)):
            self.tell(row.thread_id, row.tenant_id)
        if self._managed:
            times = [inbox.expires_at or 0, *[item.due for item in inbox.items]]
            self._managed._wake_at(
                min([each for each in times if each > row.now], default=math.inf)
            )

    def work(self, storage: Storage, row: ThreadRow) -> None:
        """Do the conversation's next work in this thread. With no queue, do all that is due."""
        while self._work_once(storage, row) and not self._send:
            latest = storage.store.thread(row.thread_id)
            if not (latest and latest.incarnation == row.incarnation and latest.inbox):
                break
            if not self._can_deliver(row := latest):
                break

    def _knows(self, plan: Plan) -> bool:
        turn = plan.item or plan.head
        return turn is not None and turn.agent_id in self.registered

    def _work_once(self, storage: Storage, row: ThreadRow, tries: int = 5) -> bool:
        """Run one turn, and return whether there was one that this worker could take."""
        row = _tidied(storage, _once_started(storage.store, row))
        plan = next_work(row, states.phase(row))
        if plan is None or (taken := plan.item or plan.head) is None:
            return False
        registered = self.registered.get(taken.agent_id)
        if registered is None:
            raise errors.ConfigurationError(
                f"Thread {row.thread_id!r} has a turn of {taken.agent_id!r}, which this worker "
                "does not know. Call runtime.register(...) with it, in a module that workers "
                "import."
            )
        make_context, status = registered.context, status_of(storage.store, row)
        run = worker_run(storage, row, registered.runnable, taken, lambda: make_context(status))
        call_back = partial(self.tell, row.thread_id, row.tenant_id)
        try:
            crashes = _crashes(storage.store, row, plan)
            with quarantine.admitted(row.thread_id, crashes, storage.lease, call_back) as progress:
                if progress is None:
                    return False
                cast(_WorkerJournal, run.journal).on_task = progress
                turn.invoke(run)
        except (errors.RunSuspendedError, errors.RunCancelledError):
            pass
        except Exception as error:
            if error is run.error_at_start:
                if isinstance(error, errors.ThreadBusyError | errors.ThreadNotFoundError):
                    now = storage.store.thread(row.thread_id)
                    # Whoever came first may only have withdrawn an item, or added a message.
                    if now and now.incarnation == row.incarnation and _has_changed(row, now):
                        return tries > 1 and self._work_once(storage, now, tries - 1)
                    return False
                if isinstance(error, errors.LimitExceededError):
                    if states.phase(row) != "queued":
                        self._refused.add(row)
                    return False  # It waits, and `wake` sends it again when a place is free.
                if not isinstance(error, errors.ThreadStateError):
                    raise
                end_turn(storage, row, error)  # No worker with this code can go on.
            logger.exception("The turn on thread %r failed", row.thread_id)
        return not storage.registry.closed

    def wake(self, ledger: Ledger, allowance: Allowance) -> None:
        """Send the turns that may start, now that a place under `Limit(running=)` is free."""
        if self._send is None:
            return
        try:
            waiting = [*self._refused.take(allowance), *backlog.next_in_line(ledger, allowance)]
            for thread_id in waiting:
                self._send(thread_id, allowance.tenant_id)
        except Exception:
            logger.exception("Turns that wait for a place now wait for the next sweep")

    def sweep(self, storage: Storage) -> int:
        """Queue again, or else run, the work of each conversation that has some and no worker."""
        # A queued turn's message may still be on its way.
        waited = (time.time() - storage.lease, "") if self._send else None
        count = 0
        for phase, selection in states.UNFINISHED.items():
            rows = storage.rows(selection._replace(before=waited if phase == "queued" else None))
            turns = ((row.updated_at, row) for row in rows if self._knows_turn(row))
            count += self._dispatch(storage, turns, phase if phase == "queued" else None)
        rows = (_tidied(storage, row) for row in _due(storage.store))
        items = ((row.due_at or 0.0, row) for row in rows if self._can_deliver(row))
        return count + self._dispatch(storage, items, "due")

    def _knows_turn(self, row: ThreadRow) -> bool:
        head = read_head(row.head)
        return head is not None and head.agent_id in self.registered

    def _can_deliver(self, row: ThreadRow) -> bool:
        plan = next_work(row, states.phase(row))
        return plan is not None and plan.action != "work" and self._knows(plan)

    def _dispatch(
        self,
        storage: Storage,
        waiting: Iterator[tuple[float, ThreadRow]],
        line: str | None,
    ) -> int:
        """Send or run the `waiting` turns, each given with the time since which it has waited.

        `line` names them if they may be a long backlog, whose messages should not all be repeated.
        """
        count = 0
        if self._send is None:
            for _, row in waiting:
                self.work(storage, row)
                count += 1
            return count
        if self._managed and self._managed._drops_repeats:
            line = None
        repeats = backlog.Repeats(storage.store, [line, *sorted(self.registered)] if line else None)
        try:
            for ids in backlog.worth_repeating(storage.ledger, repeats, waiting):
                self._send(*ids)
                count += 1
        except BaseException:
            with suppress(errors.StoreError):
                repeats.save(were_sent=False)
            raise
        repeats.save(were_sent=True)
        return count


class _WorkerJournal(StoredJournal):
    """The journal of a worker's run. `make_context` gives that run its `context`."""

    #: Called after each commit that finishes a task.
    on_task: Callable[[], object] | None = None

    def __init__(self, storage: Storage, make_context: Callable[[], object]) -> None:
        super().__init__(storage)
        self._make_context = make_context

    def before_executing(self, run: Run) -> None:
        """The attempt is stored first, so a crash in `make_context` counts against the turn."""
        super().before_executing(run)
        if (crashes := self.head.crashes) >= MAX_CRASHES:
            raise errors.ClaimLostError(
                f"{crashes} workers in a row died at the same point of this turn. Find out "
                "why, then recover the thread."
            )
        run.request = copy_with(run.request, context=self._make_context())

    def commit(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        super().commit(events, results)
        if results and self.on_task:
            self.on_task()

    def _write_last(self, events: Sequence[DurableEvent], outcome: Outcome) -> None:
        """A turn whose lease could not be renewed is left for another worker, as after a crash.

        The store may still honour the claim, but the stall may well be another turn's doing.
        """
        cause = outcome.cause if isinstance(outcome, Failed) else None
        if isinstance(cause, errors.ClaimLostError) and self.head.crashes < MAX_CRASHES:
            raise cause
        super()._write_last(events, outcome)


def worker_run(
    storage: Storage,
    row: ThreadRow,
    member: Member[Any, Any],
    taken: Head | Item,
    make_context: Callable[[], object],
) -> Run:
    """Make a run, not yet started, for `taken`: an unfinished turn, or an item of the inbox."""
    request = StoredRequest(
        member=member,
        kind="work",
        thread_id=row.thread_id,
        tenant_id=row.tenant_id,
        works_on=taken.key,
        timeout=taken.timeout,
    )
    return Run(storage.registry, request, _WorkerJournal(storage, make_context))


def _crashes(store: Store, row: ThreadRow, plan: Plan) -> int:
    """How many workers in a row have died with the turn that `plan` goes on with."""
    head = plan.head
    if plan.action != "work" or head is None or head.phase == "queued":
        return 0
    return crashes_in_a_row(head, Contents(store, row, head, lazy=True, going_on=True))


def _has_due(inbox: Inbox, now: float) -> bool:
    return inbox.due_at is not None and inbox.due_at <= now


def _has_changed(row: ThreadRow, now: ThreadRow) -> bool:
    return not (row.same_claim(now) and row.inbox_version == now.inbox_version)


def _once_started(store: Store, row: ThreadRow) -> ThreadRow:
    """Wait briefly for a "starting" run to commit or be refused, and return the latest row."""
    limit = time.monotonic() + _STARTING_SECONDS
    with suppress(errors.ThreadNotFoundError):
        while states.phase(row) == "starting" and time.monotonic() < limit:
            time.sleep(_POLL_SECONDS)
            row = read_again(store, row)
    return row


def _due(store: Store) -> Iterator[ThreadRow]:
    now, after = time.time(), None
    while page := store.due_threads(now, limit=_PAGE, after=after):
        yield from page
        after = (page[-1].due_at or 0.0, page[-1].thread_id)


def _tidied(storage: Storage, row: ThreadRow) -> ThreadRow:
    """Do the conversation's due work that needs no agent, and return its row afterwards."""
    store, phase = storage.store, states.phase(row)
    if states.is_held(row) or not (row.inbox or phase == "stopping"):
        return row
    if phase == "stopping" or (inbox_of(row).taken_over_by and states.allows(phase, "work")):
        end_turn(storage, row)

    def tidy(row: ThreadRow, inbox: Inbox) -> Inbox | None:
        """Drop an expiry that no longer applies, or an item whose request id a turn has used."""
        head, item = read_head(row.head), inbox.next_turn(row.now)
        if item and item.is_spent(store, row.incarnation):
            return inbox.without([item])
        is_stale = inbox.expires_at and not (states.is_held(row) or (head and head.pending))
        return copy_with(inbox, expires_at=None) if is_stale else None

    with suppress(errors.ThreadNotFoundError):
        change_inbox(store, read_again(store, row), tidy)
        return append_waiting(storage, read_again(store, row))
    return row
