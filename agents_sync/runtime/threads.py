"""Looking at a stored thread, and stopping it, from outside its run."""

import time
from dataclasses import dataclass, replace
from typing import Any, Literal

from agents_sync.errors import ThreadBusyError, ThreadNotFoundError
from agents_sync.events import Cancelled, Pending, RunCancelled
from agents_sync.runtime.engine import Storage
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.journal import new_id
from agents_sync.runtime.records import TurnState, read_contents, read_head
from agents_sync.runtime.run import PATIENCE_SECONDS, warn_still_held
from agents_sync.runtime.thread_journal import ThreadJournal, release
from agents_sync.store.base import ThreadRow

ThreadState = TurnState | Literal["new", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class ThreadStatus:
    """A thread as of one moment.

    `state` is "interrupted" if its run crashed, or its lease ran out. `output` is the latest
    turn's, as JSON data, once that is "completed". `run_id` and `agent_id` are the latest run's.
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
    """Stop the thread's run, wherever it is, or drop a turn that no run holds."""
    if not row.held:
        return _cancel_turn(storage, row)
    if run := storage.holders.get(row.incarnation):
        run.cancel()
        if wait:
            run.wait_until_free()
    else:
        storage.store.request_cancel(row.incarnation)
        if wait and not _wait_until_free(storage, row):
            warn_still_held(row.thread_id)
    if wait:
        _cancel_turn(storage, row)  # the run may have suspended or crashed first
    return True


def _wait_until_free(storage: Storage, row: ThreadRow) -> bool:
    limit = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < limit:
        now = storage.store.thread(row.thread_id)
        if now is None or now.incarnation != row.incarnation or not now.held:
            return True
        if (head := read_head(now.head)) and _ended_since(row, head.run_id):
            return True
        time.sleep(storage.poll_interval / 10)
    return False


def _ended_since(row: ThreadRow, run_id: str) -> bool:
    """Whether the run that was under way in `row` has given way to another."""
    head = read_head(row.head)
    return head is not None and head.state == "running" and head.run_id != run_id


def _cancel_turn(storage: Storage, row: ThreadRow) -> bool:
    store = storage.store
    now = store.thread(row.thread_id)
    if now is None or status_of(now).state not in ("suspended", "interrupted"):
        return False
    try:
        claim = store.claim(row.thread_id, row.tenant_id, storage.lease, create=False)
    except (ThreadBusyError, ThreadNotFoundError):
        return False
    feed = Feed(on_stall=lambda: None)
    try:
        head = read_head(claim.thread.head)
        if head is None or head.state not in ("running", "suspended"):
            release(store, claim)
            return False
        # An interrupted run gets the end that it lacks. A suspended one has had its own.
        head = replace(
            head, run_id=head.run_id if head.state == "running" else new_id(), pending=()
        )
        contents = read_contents(store, claim.thread)
        journal = ThreadJournal(feed, store, claim, head, contents, new=False)
    except BaseException:
        release(store, claim)
        raise
    storage.followers.run_began(claim.thread, feed)
    try:
        journal.close(RunCancelled(agent_id=head.agent_id, run_id=head.run_id), Cancelled(), None)
    finally:
        storage.followers.run_ended(row.thread_id, feed)
    return True
