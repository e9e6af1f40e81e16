"""Looking at a stored thread, and stopping it, from outside its run."""

import time
from dataclasses import dataclass, replace
from typing import Any, Literal

from agents_sync.errors import TenantMismatchError, ThreadBusyError, ThreadNotFoundError
from agents_sync.events import Pending, RunCancelled
from agents_sync.runtime.persistence import claims
from agents_sync.runtime.persistence.journal import new_id
from agents_sync.runtime.persistence.records import TurnState, head_write, read_head, release
from agents_sync.runtime.persistence.storage import Storage
from agents_sync.store.base import Store, ThreadRow

ThreadState = TurnState | Literal["new", "interrupted"]

_LOOK_SECONDS = 0.01


@dataclass(frozen=True, kw_only=True)
class ThreadStatus:
    """A thread as of one moment.

    `state` is "interrupted" if its run crashed, or its lease ran out, and "new" if its first
    run crashed before storing anything. `output` is the latest turn's, as JSON data, once that
    is "completed". `run_id` and `agent_id` are those of the latest run that stored anything.
    """

    thread_id: str
    state: ThreadState
    pending: tuple[Pending, ...] = ()
    output: Any = None
    run_id: str | None = None
    agent_id: str | None = None
    last_seq: int = 0
    updated_at: float = 0.0


def status_of(row: ThreadRow) -> ThreadStatus:
    status = ThreadStatus(
        thread_id=row.thread_id,
        state="running" if row.held else "new",
        last_seq=row.last_seq,
        updated_at=row.updated_at,
    )
    head = read_head(row.head)
    if head is None:
        return status
    status = replace(status, run_id=head.run_id, agent_id=head.agent_id)
    if row.held:
        return status
    return replace(
        status,
        state="interrupted" if head.state == "running" else head.state,
        pending=head.pending,
        output=head.output and head.output["value"],
    )


def cancel_thread(storage: Storage, row: ThreadRow, wait: bool) -> bool:
    """Stop the run that `row` shows, wherever it is, or drop the turn that it left.

    Every step names that run's claim, so none can reach a later run or another incarnation.
    """
    if not row.held:
        return _drop_turn(storage, row)
    if local := storage.claims.find(row):
        local.holder.cancel("requested")
        if wait:
            claims.wait_until_free(local.holder, row.thread_id)
    else:
        storage.store.request_cancel(row.incarnation, row.fence)
        if wait:
            _wait_until_free(storage.store, row)
    now = storage.store.thread(row.thread_id)
    if now and now.same_claim(row) and not now.held:
        _drop_turn(storage, now)  # The run may have suspended or crashed first.
    return True


def _wait_until_free(store: Store, row: ThreadRow) -> None:
    limit = time.monotonic() + claims.RELEASE_SECONDS
    while (now := store.thread(row.thread_id)) and now.same_claim(row) and now.held:
        if time.monotonic() > limit:
            claims.warn_still_held(row.thread_id)
            return
        time.sleep(_LOOK_SECONDS)


def _drop_turn(storage: Storage, row: ThreadRow) -> bool:
    """Cancel a suspended or interrupted turn, unless anything has happened since `row`."""
    store, head = storage.store, read_head(row.head)
    if head is None or head.state not in ("running", "suspended"):
        return False
    try:
        claim = store.claim(row.thread_id, row.tenant_id, storage.lease, create=False)
    except (ThreadBusyError, ThreadNotFoundError, TenantMismatchError):
        return False
    if not claim.thread.same_log(row):
        release(store, claim)
        return False
    # An interrupted run gets the end that it lacks. A suspended one has had its own.
    run_id = head.run_id if head.state == "running" else new_id()
    seq = row.last_seq + 1
    event = RunCancelled(agent_id=head.agent_id, run_id=run_id, seq=seq, time=time.time())
    write = head_write(replace(head, state="cancelled", run_id=run_id, pending=(), last_seq=seq))
    try:
        store.commit(claim, replace(write, events=[(seq, event.to_json())], release=True))
    except BaseException:
        release(store, claim)
        raise
    storage.subscriptions.refresh(row.thread_id)
    return True
