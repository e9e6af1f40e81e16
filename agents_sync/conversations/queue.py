"""Turns that are stored by one process and run by another. The store says what there is to do.

The user's queue only carries a hint that a conversation has a turn. So a message that comes twice
does no harm, and `sweep` makes up for one that never comes.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from agents_sync import errors
from agents_sync._log import logger
from agents_sync.conversations import states
from agents_sync.conversations.admission import Plan, next_work
from agents_sync.conversations.appending import append_waiting
from agents_sync.conversations.cancelling import end_turn
from agents_sync.conversations.inbox import Inbox, Item, change_inbox, inbox_of, read_again
from agents_sync.conversations.journal import StoredJournal
from agents_sync.conversations.records import read_head
from agents_sync.conversations.request import StoredRequest
from agents_sync.conversations.states import Head
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel import turn
from agents_sync.kernel.context import Member
from agents_sync.kernel.run import Run
from agents_sync.limits.ledger import Allowance
from agents_sync.store.base import Store, ThreadRow

#: A turn fails once this many of its workers have died or exited in a row, with no task finished.
MAX_CRASHES = 4
_PAGE = 200
_STARTING_SECONDS = 0.5
_POLL_SECONDS = 0.005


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
        self._start = getattr(send, "_start", None)
        self.registered: dict[str, _Registered] = {}

    @property
    def has_workers(self) -> bool:
        return self._send is not None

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

    def start(self) -> None:
        if self._start:
            self._start()

    def close(self) -> None:
        if close := getattr(self._send, "_close", None):
            close()

    def tell(self, thread_id: str, tenant_id: str | None) -> None:
        """Tell the user's queue, if there is one, that a conversation has work."""
        try:
            if self._send:
                self._send(thread_id, tenant_id)
        except Exception:
            logger.exception("The queue failed. Thread %r waits for the next sweep", thread_id)

    def advance(self, storage: Storage, row: ThreadRow) -> None:
        """Append what waits for that, and tell the queue of an item that is due, or will be."""
        row = _tidied(storage, row)
        # Whoever is starting may be refused, and would then tell nobody. A worker waits to see.
        phase, inbox = states.phase(row), inbox_of(row)
        plan = next_work(row, phase)
        if (plan and plan.action != "work") or (phase == "starting" and _has_due(inbox, row.now)):
            self.tell(row.thread_id, row.tenant_id)
        if wake_at := getattr(self._send, "_wake_at", None):
            times = [inbox.expires_at or 0, *[item.due for item in inbox.items]]
            wake_at(min([each for each in times if each > row.now], default=math.inf))

    def work(self, storage: Storage, row: ThreadRow) -> None:
        """Do the conversation's next work in this thread. With no queue, do all that is due."""
        while self._work_once(storage, row) and not self._send:
            latest = storage.store.thread(row.thread_id)
            if not (latest and latest.incarnation == row.incarnation and latest.inbox):
                break
            plan = next_work(row := latest, states.phase(latest))
            if not (plan and plan.action != "work" and self._knows(plan)):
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
        make_context = registered.context or (lambda status: None)
        status = status_of(storage.store, row)
        run = worker_run(storage, row, registered.runnable, taken, lambda: make_context(status))
        try:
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
                    return False  # It stays queued, and `wake` sends it again when a place is free.
                if not isinstance(error, errors.ThreadStateError):
                    raise
                end_turn(storage, row, error)  # No worker with this code can go on.
            logger.exception("The turn on thread %r failed", row.thread_id)
        return not storage.registry.closed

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
        """Queue again, or else run, the work of each conversation that has some and no worker."""
        # A queued turn's message may still be on its way.
        waited = (time.time() - storage.lease, "") if self._send else None
        count = 0
        for row in chain.from_iterable(
            storage.rows(selection._replace(before=waited if phase == "queued" else None))
            for phase, selection in states.UNFINISHED.items()
        ):
            head = read_head(row.head)
            if head and head.agent_id in self.registered:
                count += self._dispatch(storage, row)
        for row in _due(storage.store):
            row = _tidied(storage, row)
            plan = next_work(row, states.phase(row))
            if plan and plan.action != "work" and self._knows(plan):
                count += self._dispatch(storage, row)
        return count

    def _dispatch(self, storage: Storage, row: ThreadRow) -> int:
        if self._send:
            self._send(row.thread_id, row.tenant_id)
        else:
            self.work(storage, row)
        return 1


def worker_run(
    storage: Storage,
    row: ThreadRow,
    member: Member[Any, Any],
    taken: Head | Item,
    make_context: Callable[[], object],
) -> Run:
    """A run, not yet started, of the unfinished turn or the inbox's item that is `taken`."""
    journal = StoredJournal(storage)

    def load_context() -> object:
        if (crashes := journal.head.crashes) >= MAX_CRASHES:
            raise errors.ClaimLostError(
                f"{crashes} workers in a row died at the same point of this turn. Find out "
                "why, then recover the thread."
            )
        return make_context()

    request = StoredRequest(
        member=member,
        kind="work",
        thread_id=row.thread_id,
        tenant_id=row.tenant_id,
        works_on=taken.key,
        timeout=taken.timeout,
        load_context=load_context,
    )
    return Run(storage.registry, request, journal)


def _has_due(inbox: Inbox, now: float) -> bool:
    return inbox.due_at is not None and inbox.due_at <= now


def _has_changed(row: ThreadRow, now: ThreadRow) -> bool:
    return not (row.same_claim(now) and row.inbox_version == now.inbox_version)


def _once_started(store: Store, row: ThreadRow) -> ThreadRow:
    """The row once a claim has become a running turn or been given back, if that happens soon."""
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
    """Do for a conversation all that is due and needs no agent, and return its row."""
    store, phase = storage.store, states.phase(row)
    if states.is_held(row) or not (row.inbox or phase == "stopping"):
        return row
    if phase == "stopping" or (inbox_of(row).taken_over_by and states.allows(phase, "work")):
        end_turn(storage, row)

    def tidy(row: ThreadRow, inbox: Inbox) -> Inbox | None:
        """Drop the expiry of a turn that waits no more, and an item whose id a turn has taken."""
        head, item = read_head(row.head), inbox.next_turn(row.now)
        if item and store.request(row.incarnation, item.key):
            return inbox.without([item])
        is_stale = inbox.expires_at and not (states.is_held(row) or (head and head.pending))
        return copy_with(inbox, expires_at=None) if is_stale else None

    with suppress(errors.ThreadNotFoundError):
        change_inbox(store, read_again(store, row), tidy)
        return append_waiting(storage, read_again(store, row))
    return row
