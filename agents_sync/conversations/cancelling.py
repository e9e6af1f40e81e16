"""Ending a stored turn from outside its run.

A Stop is a flag in the store, on one claim. A live run notices it and ends by itself. If the run
has died, or has just suspended, the conversation is "stopping", and `take_claim` then stops the
turn before anything else can happen.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from agents_sync.checks import UserScope
from agents_sync.conversations import regenerating, releasing, states
from agents_sync.conversations.closing import Remains, close_turn
from agents_sync.conversations.contents import Contents
from agents_sync.conversations.records import read_head, with_head
from agents_sync.conversations.storage import Storage
from agents_sync.errors import StoreError, TenantMismatchError, ThreadBusyError, ThreadNotFoundError
from agents_sync.events import RunCancelled, RunFailed
from agents_sync.frozen import copy_with
from agents_sync.kernel.journal import new_id
from agents_sync.store.base import Claim, Store, ThreadRow, Write

_POLL_SECONDS = 0.01


def take_claim(
    storage: Storage,
    thread_id: str,
    tenant_id: str | None,
    seen: ThreadRow | None,
    *,
    create: bool = False,
    user_id: UserScope = ...,
    about: str | None = None,
) -> Claim:
    """Claim a conversation, after carrying out any Stop that is pending on it."""
    if seen and states.phase(seen) == "stopping":
        end_turn(storage, seen)
    while True:
        claim = storage.store.claim(
            thread_id, tenant_id, storage.lease, create=create, user_id=user_id, about=about
        )
        if states.phase_unclaimed(claim.thread) != "stopping":
            return claim
        _end_claimed(storage, claim)


def cancel_thread(storage: Storage, row: ThreadRow, wait: bool) -> bool:
    """Stop the run that `row` shows, in any process, or the open turn that no run holds.

    Every step names that run's claim, so none can reach a later run or another incarnation.
    """
    if not states.is_held(row):
        return end_turn(storage, row) or _cancel_at_worker(storage, row, wait)
    if local := storage.claims.find(row):
        local.holder.cancel("requested")
        if wait:
            releasing.wait_until_free(local.holder)
    if not (local and local.holder.finished.is_set()):  # A local run may be suspending already.
        storage.store.request_cancel(row.incarnation, row.fence)
        if wait and not local:
            _wait_while_held(storage.store, row.thread_id, row.same_claim)
    now = storage.store.thread(row.thread_id)
    if now and not now.same_claim(row):
        _cancel_at_worker(storage, row, wait)
    elif now and not states.is_held(now):  # The run suspended, queued the turn or crashed first.
        cancel_thread(storage, now, wait)
    if wait and not local:  # The run may be in `end_if_stopping`, under a new claim.
        _wait_while_held(storage.store, row.thread_id, _is_waiting_for_answers)
    return True


def _is_waiting_for_answers(row: ThreadRow) -> bool:
    head = read_head(row.head)
    return head is not None and head.phase == "suspended"


def end_if_stopping(storage: Storage, thread_id: str) -> None:
    """Drop a turn that has just suspended, if its run was asked to cancel and never noticed.

    The run calls this after it frees its claim, and `cancel_thread` looks at the conversation after
    it asks. So whichever of the two comes second ends the turn.
    """
    with suppress(StoreError):
        row = storage.store.thread(thread_id)
        if row and states.phase(row) == "stopping":
            end_turn(storage, row)


def _cancel_at_worker(storage: Storage, row: ThreadRow, wait: bool) -> bool:
    """Cancel the submitted turn that `row` shows, if a worker has taken it since."""
    turn = read_head(row.head)
    if not (turn and turn.awaits_worker):
        return False
    now = storage.store.thread(row.thread_id)
    latest = read_head(now.head) if now and not now.same_claim(row) else None
    # Once the turn has ended, a claim on the conversation belongs to the next turn.
    if now is None or latest is None or latest.turn_id != turn.turn_id or not latest.is_open:
        return False
    return cancel_thread(storage, now, wait)


def _wait_while_held(store: Store, thread_id: str, matches: Callable[[ThreadRow], bool]) -> None:
    limit = time.monotonic() + releasing.RELEASE_SECONDS
    while (row := store.thread(thread_id)) and states.is_held(row) and matches(row):
        if time.monotonic() > limit:
            releasing.warn_still_held(thread_id)
            return
        time.sleep(_POLL_SECONDS)


def end_turn(storage: Storage, row: ThreadRow, error: Exception | None = None) -> bool:
    """Stop, or fail with `error`, a turn that might go on but that no run holds.

    It does nothing, and returns `False`, if the conversation has changed since `row` was read.
    """
    if not states.allows(states.phase_unclaimed(row), "stop"):
        return False
    try:
        claim = storage.store.claim(row.thread_id, row.tenant_id, storage.lease, create=False)
    except (ThreadBusyError, ThreadNotFoundError, TenantMismatchError):
        return False
    if not claim.thread.same_log(row):
        storage.release(claim)
        return False
    _end_claimed(storage, claim, error)
    return True


def _end_claimed(storage: Storage, claim: Claim, error: Exception | None = None) -> None:
    """Commit the end of the claimed conversation's open turn, and release the claim."""
    try:
        row, head = claim.thread, read_head(claim.thread.head)
        assert head is not None
        phase, seq = states.phase_unclaimed(row), row.last_seq + 1
        event: RunFailed | RunCancelled = RunCancelled()
        action: states.Action = "stop"
        if error and states.allows(phase, "fail"):
            event, action = RunFailed(error_type=type(error).__name__), "fail"
        # An interrupted or queued run has no last event, so it gets this one.
        run_id = head.run_id if head.phase in ("interrupted", "queued") else new_id()
        event = copy_with(event, agent_id=head.agent_id, run_id=run_id, seq=seq, time=time.time())
        head = states.move(head, phase, action, run_id=run_id, last_seq=seq)
        write = Write(events=[(seq, event.to_json())], release=True)
        if head.replaces or head.carried:
            contents = Contents(storage.store, row, head, lazy=True)
            kept = regenerating.worth_keeping(contents.results) if head.carried else {}
            messages = (*head.remains(contents.turn), *contents.later)
            remains = Remains(messages, contents.task_digests, contents.cuts, kept)
            write, head = close_turn(write, head, contents, remains)
        row = storage.store.commit(claim, with_head(write, head))
    except BaseException:
        storage.release(claim)
        raise
    storage.subscriptions.refresh(row.thread_id)
    storage.note_dequeued([claim.thread])
    if row.inbox:
        storage.advance(row.thread_id)
