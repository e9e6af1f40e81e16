"""Ending a stored thread's turn from outside its run."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from agents_sync.conversations import claims
from agents_sync.conversations.records import head_write, read_head, release
from agents_sync.conversations.storage import Storage
from agents_sync.errors import StoreError, TenantMismatchError, ThreadBusyError, ThreadNotFoundError
from agents_sync.events import RunCancelled, RunFailed
from agents_sync.kernel.journal import new_id
from agents_sync.store.base import Store, ThreadRow

_POLL_SECONDS = 0.01


def cancel_thread(storage: Storage, row: ThreadRow, wait: bool) -> bool:
    """Stop the run that `row` shows, wherever it is, or drop the turn that it left.

    Every step names that run's claim, so none can reach a later run or another incarnation.
    """
    if not row.held:
        return end_turn(storage, row) or _cancel_at_worker(storage, row, wait)
    if local := storage.claims.find(row):
        local.holder.cancel("requested")
        if wait:
            claims.wait_until_free(local.holder, row.thread_id)
    if not (local and local.holder.finished.is_set()):  # A local run may be suspending already.
        storage.store.request_cancel(row.incarnation, row.fence)
        if wait and not local:
            _wait_while_held(storage.store, row.thread_id, row.same_claim)
    now = storage.store.thread(row.thread_id)
    if now and not now.same_claim(row):
        _cancel_at_worker(storage, row, wait)
    elif now and not now.held:  # The run may have suspended, queued the turn or crashed first.
        cancel_thread(storage, now, wait)
    if wait and not local:  # The run may be in `end_if_cancelled`, under a new claim.
        _wait_while_held(storage.store, row.thread_id, lambda now: now.state == "suspended")
    return True


def end_if_cancelled(storage: Storage, claimed: ThreadRow) -> None:
    """Drop a turn that has just suspended, if its run was asked to cancel and never noticed.

    The run calls this after it frees its claim, and `cancel_thread` looks at the thread after it
    asks. So whichever of the two comes second ends the turn.
    """
    with suppress(StoreError):
        row = storage.store.thread(claimed.thread_id)
        if row and row.same_claim(claimed) and row.cancel_requested:
            end_turn(storage, row)


def _cancel_at_worker(storage: Storage, row: ThreadRow, wait: bool) -> bool:
    """A worker may have taken the submitted turn that `row` shows. It is still the same turn."""
    turn = read_head(row.head)
    if not (turn and turn.queued_as and turn.is_unfinished):
        return False
    now = storage.store.thread(row.thread_id)
    latest = read_head(now.head) if now and not now.same_claim(row) else None
    if now is None or latest is None or latest.turn_id != turn.turn_id:
        return False
    # Once the turn has ended, a claim on the thread belongs to the next turn.
    goes_on = latest.is_unfinished or latest.state == "suspended"
    return goes_on and cancel_thread(storage, now, wait)


def _wait_while_held(store: Store, thread_id: str, matches: Callable[[ThreadRow], bool]) -> None:
    limit = time.monotonic() + claims.RELEASE_SECONDS
    while (row := store.thread(thread_id)) and row.held and matches(row):
        if time.monotonic() > limit:
            claims.warn_still_held(thread_id)
            return
        time.sleep(_POLL_SECONDS)


def end_turn(storage: Storage, row: ThreadRow, error: Exception | None = None) -> bool:
    """Cancel, or fail with `error`, a turn that might go on but that no run holds.

    It does nothing if anything has happened since `row`.
    """
    store, head = storage.store, read_head(row.head)
    if head is None or not (head.is_unfinished or head.state == "suspended"):
        return False
    try:
        claim = store.claim(row.thread_id, row.tenant_id, storage.lease, create=False)
    except (ThreadBusyError, ThreadNotFoundError, TenantMismatchError):
        return False
    try:
        if not claim.thread.same_log(row):
            release(store, claim)
            return False
        # An interrupted or queued run has no last event, so it gets this one.
        run_id = head.run_id if head.state in ("running", "queued") else new_id()
        seq = row.last_seq + 1
        head = replace(head, run_id=run_id, pending=(), last_seq=seq)
        if error:
            event: RunFailed | RunCancelled = RunFailed(error_type=type(error).__name__)
            head = replace(head, state="failed", cancel_reason=None)
        else:
            event = RunCancelled()
            head = replace(head, state="cancelled", cancel_reason="requested")
        event = replace(event, agent_id=head.agent_id, run_id=run_id, seq=seq, time=time.time())
        write = replace(head_write(head), events=[(seq, event.to_json())], release=True)
        store.commit(claim, write)
    except BaseException:
        release(store, claim)
        raise
    storage.subscriptions.refresh(row.thread_id)
    return True
