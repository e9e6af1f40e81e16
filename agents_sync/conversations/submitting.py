"""Storing a request for later: as a queued turn if the conversation is free, or else in its inbox.

Either way, the input guardrails run now, in a run that does no more than the turn's first task.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from json import loads
from typing import Any, NamedTuple, get_args

from agents_sync.checks import unix_time
from agents_sync.conversations import backlog, states
from agents_sync.conversations.admission import check_repeat, check_storable, input_digest
from agents_sync.conversations.files import ThreadFiles
from agents_sync.conversations.inbox import Inbox, Item, ItemKind, change_inbox, inbox_of
from agents_sync.conversations.journal import StoredJournal
from agents_sync.conversations.records import read_head
from agents_sync.conversations.request import IfBusy, StoredRequest
from agents_sync.conversations.states import Head
from agents_sync.conversations.steering import Steering
from agents_sync.conversations.storage import Storage
from agents_sync.errors import (
    InputError,
    RunCancelledError,
    RunSuspendedError,
    StoreError,
    TakenOverError,
    ThreadStateError,
)
from agents_sync.events import DurableEvent, Outcome, RunOpened, RunQueued, Suspended
from agents_sync.frozen import copy_with
from agents_sync.kernel import turn
from agents_sync.kernel.journal import INPUT_TASK, new_id
from agents_sync.kernel.request import RequestKind, RunRequest
from agents_sync.kernel.run import Registry, Run
from agents_sync.limits.ledger import Ledger
from agents_sync.limits.meter import Meter, StoreBackedJournal
from agents_sync.model import File, Message
from agents_sync.store import rules
from agents_sync.store.base import Store, ThreadRow


def submit(
    storage: Storage,
    request: StoredRequest,
    if_busy: IfBusy = "refuse",
    after: timedelta | datetime | None = None,
) -> str | None:
    """Store a request, tell the queue if there is work, and return the turn's request id."""
    request.check_options()
    due = _check_waiting(request, if_busy, after)
    may_wait = request.kind == "new" and not request.changes_history
    if due is None and (if_busy == "refuse" or _is_free(_row(storage, request))):
        journal = _SubmissionJournal(storage, request.timeout)
        run = Run(storage.registry, copy_with(request, timeout=None), journal)
        try:
            with suppress(RunSuspendedError):
                turn.invoke(run, _take_input_only)
        except RunCancelledError:
            if run.registry.closed or not (journal.has(INPUT_TASK) or _was_taken(storage, request)):
                raise
            return request.request_id or journal.head.request_id  # It was stored, then stopped.
        except ThreadStateError as error:
            waits = if_busy != "refuse" or isinstance(error, TakenOverError)
            if not (may_wait and waits and error is run.error_at_start):
                raise
        else:
            _tell_queue(storage, request, journal.meter)
            return request.request_id or journal.head.request_id
    kind: ItemKind = "steer" if if_busy == "steer" and due is None else "queue"
    _put_in_inbox(storage, request.validated(), kind, due)
    return request.request_id


def _tell_queue(storage: Storage, request: StoredRequest, meter: Meter | None) -> None:
    thread_id = str(request.thread_id)
    with suppress(StoreError):
        if meter and backlog.is_far_back(storage.store, meter.allowance, thread_id):
            return
    storage.tell_queue(thread_id, request.tenant_id)


def _check_waiting(request: StoredRequest, if_busy: object, after: object) -> float | None:
    """Check the options that let a message wait, and return when it is due, if it is a timer."""
    if if_busy not in get_args(IfBusy):
        raise InputError(f"if_busy is 'refuse', 'queue' or 'steer'; not {if_busy!r}.")
    if request.changes_history and (if_busy != "refuse" or after is not None):
        raise InputError("A turn that edits the history cannot wait. Leave out if_busy and after.")
    if isinstance(after, timedelta) and after >= timedelta():
        return time.time() + after.total_seconds()
    if not isinstance(after, datetime | None):
        raise InputError(f"after is a datetime or a delay, as in timedelta(days=1); not {after!r}.")
    return unix_time("after", after)


def _row(storage: Storage, request: RunRequest) -> ThreadRow | None:
    return storage.find(str(request.thread_id), request.tenant_id, request.user_id)


def _was_taken(storage: Storage, request: StoredRequest) -> bool:
    """Whether an earlier request had the same id."""
    row = _row(storage, request)
    return bool(row and request.key and _is_repeat(storage.store, row, request.key, ""))


def _is_free(row: ThreadRow | None) -> bool:
    """Whether a turn can begin now, without overtaking a message in the inbox."""
    if row is None:
        return True
    return states.allows(states.phase(row), "deliver") and not inbox_of(row).next_turn(row.now)


def _put_in_inbox(
    storage: Storage, request: StoredRequest, kind: ItemKind, due: float | None
) -> None:
    row = _row(storage, request)
    if row is None:
        raise rules.not_found(str(request.thread_id))
    assert request.request_id is not None
    check_storable(request)
    own = request.hidden or due is not None
    digest = input_digest(request.input, request.attachments)
    if _is_repeat(storage.store, row, states.request_key(request.request_id, own), digest):
        return
    is_turn = due is not None or not inbox_of(row).taken_over_by
    request = copy_with(request, user_id=row.user_id, about=row.about)
    passed = check_input(storage.registry, storage.ledger, request, is_turn=is_turn)
    add_message(storage, row, request, passed, kind, due)


class CheckedInput(NamedTuple):
    """An input as the guardrails left it."""

    input: Any
    message: Message
    #: The input's digest. It is empty if a guardrail rewrote the input.
    digest: str
    #: The meter that has counted it against the limits on turns.
    meter: Meter | None


def check_input(
    registry: Registry, ledger: Ledger | None, request: StoredRequest, *, is_turn: bool
) -> CheckedInput:
    """Apply the input guardrails and the limits to a message that begins no run now, or raise."""
    journal = _CheckingJournal(ledger, is_turn)
    with suppress(RunSuspendedError):
        turn.invoke(Run(registry, copy_with(request, timeout=None), journal), _take_input_only)
    [message], input = journal.messages, journal.input
    unchanged = input_digest(input, message.files) == journal.digest
    message = replace(message, id=new_id(), time=time.time())
    return CheckedInput(input, message, journal.digest if unchanged else "", journal.meter)


def add_message(
    storage: Storage,
    row: ThreadRow,
    request: StoredRequest,
    passed: CheckedInput,
    kind: ItemKind,
    due: float | None = None,
) -> None:
    """Put a user's or the application's message in the inbox."""
    files: dict[str, File] = {}
    record = ThreadFiles(storage.store, row.incarnation).record(passed.message, files)
    item = Item(
        kind=kind,
        request_id=request.request_id or passed.message.id,
        message=loads(record),
        digests=list(files),
        due=due or 0.0,
        timed=due is not None,
        own=request.hidden or due is not None,
        agent_id=request.member.name,
        input=request.member._input.store(passed.input),
        input_digest=passed.digest,
        timeout=_for_workers(request.timeout),
    )
    data, is_added = {item.file_key(key): file.data for key, file in files.items()}, False
    try:
        is_added = add_item(storage, row, item, data)
    finally:
        if passed.meter and not is_added:
            passed.meter.withdraw()


def add_item(storage: Storage, row: ThreadRow, item: Item, files: dict[str, bytes]) -> bool:
    """Add an item and see that it is delivered. False if its request id has been used."""
    is_new = False

    def add(row: ThreadRow, inbox: Inbox) -> Inbox | None:
        nonlocal is_new
        if not (is_new := not _is_repeat(storage.store, row, item.key, item.input_digest)):
            return None
        return inbox.plus(item if item.timed else copy_with(item, due=row.now), row.thread_id)

    change_inbox(storage.store, row, add, files)
    storage.advance(row.thread_id)
    return is_new


def _is_repeat(store: Store, row: ThreadRow, key: str, digest: str) -> bool:
    """Whether the request waits or was delivered. Raises if it then had another input."""
    earlier = inbox_of(row).find(key) or read_head(store.request(row.incarnation, key))
    if earlier and digest:
        check_repeat(earlier, digest)
    return earlier is not None


def _for_workers(timeout: float | None) -> float | None:
    return None if timeout == math.inf else timeout


def _take_input_only(run: Run) -> None:
    """Run only the turn's first task. A submission calls this in place of `run_turn`."""
    if not run.admit():
        return
    try:
        with run.executing():
            turn.take_input(turn.root_scope(run))
        run.decide(Suspended(pending=()))  # The turn waits for a worker.
    except BaseException as error:
        run.unwound(error)
    finally:
        run.close()


class _Queueing(StoreBackedJournal):
    """A run that only takes an input opens with `RunQueued`, and has no last event."""

    def _first_event(self, kind: RequestKind) -> RunOpened:
        return RunQueued()

    def _last_events(self, outcome: Outcome, timed_out: bool) -> Sequence[DurableEvent]:
        return () if isinstance(outcome, Suspended) else super()._last_events(outcome, timed_out)


class _SubmissionJournal(_Queueing, StoredJournal):
    """Stores its turn as queued. `timeout` is for each worker's run."""

    submitting = True

    def __init__(self, storage: Storage, timeout: float | None) -> None:
        super().__init__(storage)
        self._timeout = _for_workers(timeout)

    def _first_head(self, head: Head, kind: RequestKind) -> Head:
        return states.move(head, "running", "enqueue", queued_as=kind, timeout=self._timeout)


class _CheckingJournal(_Queueing):
    """Stores nothing, but pays for any model calls that the guardrails make."""

    digest = ""

    def __init__(self, ledger: Ledger | None, is_turn: bool) -> None:
        super().__init__()
        self._ledger = ledger
        self._is_turn = is_turn

    def _open(self, run: Run) -> Outcome | None:
        self.digest = input_digest(run.request.input, run.request.attachments)
        if self._ledger:
            self.meter = Meter(self._ledger, run, run.request.user)
            self.meter.admit(is_new=self._is_turn, runs=False)
        return None

    @property
    def input(self) -> Any:
        return self._results[INPUT_TASK]

    def close(self, outcome: Outcome | None, *, timed_out: bool = False) -> None:
        if self.meter:
            self.meter.close([])
        super().close(outcome, timed_out=timed_out)


def steer(run: Run, text: str) -> bool:
    """Offer a message to the agent of a run of this process, and return whether it joined."""
    steering, journal, own = run.extensions.get(Steering), run.journal, run.request
    if steering is None or run.stopping or not run.lifecycle.is_admitted:
        return False
    if not steering.offer(lambda: None):  # If it is too late, do not run the guardrails.
        return False
    names = ("member", "thread_id", "tenant_id", "user_id", "about", "context")
    fields = {name: getattr(own, name) for name in names}
    request = StoredRequest(kind="new", input=text, **fields).validated()
    meter = journal.meter if isinstance(journal, StoreBackedJournal) else None
    passed = check_input(run.registry, meter.ledger if meter else None, request, is_turn=True)

    def add() -> None:
        if isinstance(journal, StoredJournal):
            add_message(journal.storage, journal.inbox.row, request, passed, "steer")
        else:
            steering.add(passed.message)

    has_joined = not run.stopping and bool(steering.offer(add))
    if passed.meter and not has_joined:
        passed.meter.withdraw()
    return has_joined
