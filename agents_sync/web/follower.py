"""Following a thread up to its latest run's outcome, wherever that run is.

If the run's window is in this process, a `Reader` takes over. Until then the frames are made from
the store, which the response's own thread polls: it must anyway, since a crash sends no event.
"""

from collections.abc import Callable

from agents_sync import events
from agents_sync.errors import (
    DeadlineExceededError,
    StoreError,
    TenantMismatchError,
    ThreadNotFoundError,
)
from agents_sync.events import Disconnected, DisconnectReason, DurableEvent, Event, Outcome
from agents_sync.runtime.concurrency.workers import logger
from agents_sync.runtime.persistence.records import Head, read_head
from agents_sync.store.base import ThreadRow
from agents_sync.web.frames import Cursor, frame, gap
from agents_sync.web.marks import Mark
from agents_sync.web.reveal import Json, Reveal, event_json
from agents_sync.web.threads import Thread
from agents_sync.web.window import Access, Reader, Window, windows

_PAGE = 32


class Follower:
    def __init__(
        self, thread: Thread, cursor: Cursor | None, reveal: Reveal, grace: float | None
    ) -> None:
        """Blocks on the store, and raises unless the thread is there and is the tenant's."""
        self._thread = thread
        self._reveal = reveal
        self._reader: Reader | None = None
        self._gap_sent = False

        row = thread.row()
        self._incarnation = row.incarnation
        self._mark = Mark(thread.storage.store, row.incarnation, grace)
        self._cursor = cursor if cursor and self._is_in_log(cursor, row) else None
        # From before its run's first commit, so only that run's window knows it.
        self._early_cursor = cursor if cursor and not cursor.seq else None
        self._seq = self._cursor.seq if self._cursor else self._before_latest_run(row)
        has_all = self._cursor and self._cursor.position is None and self._seq == row.last_seq
        self._over = not row.held and bool(has_all or not row.last_seq)

    def _is_in_log(self, cursor: Cursor, row: ThreadRow) -> bool:
        """An id from another thread, or from a deleted one of this name, counts for nothing."""
        found = self._thread.events(row, cursor.seq - 1)[:1] if cursor.seq else []
        return bool(found) and found[0].run_id == cursor.run_id

    def _before_latest_run(self, row: ThreadRow) -> int:
        count = _PAGE
        while True:
            after = max(row.last_seq - count, 0)
            tail = self._thread.events(row, after)
            if row.held and tail and isinstance(tail[-1], events.RunEnded):
                return row.last_seq  # the latest run has yet to commit anything
            earlier = [event.seq for event in tail if event.run_id != tail[-1].run_id]
            if earlier or not after:
                return max(earlier, default=0)
            count *= 4

    @property
    def over(self) -> bool:
        return self._over or bool(self._reader and self._reader.over)

    @property
    def poll(self) -> float | None:
        return (
            None if self._reader else min(self._thread.storage.poll_interval, self._mark.interval)
        )

    def close(self) -> None:
        self._over = True
        if self._reader:
            self._reader.close()

    def take(self, wake: Callable[[], object]) -> bytes:
        if self._reader:
            return self._reader.take(wake)
        try:
            row = self._thread.row()
            if row.incarnation == self._incarnation:
                return self._advance(row, wake)
        except (ThreadNotFoundError, TenantMismatchError):
            pass
        except StoreError:
            logger.exception("Following thread %r failed in the store", self._thread.id)
            return self._disconnect(DisconnectReason.REPLAY_FAILED)
        self._mark.remove()
        return self._disconnect(DisconnectReason.THREAD_DELETED)

    def _advance(self, row: ThreadRow, wake: Callable[[], object]) -> bytes:
        head = read_head(row.head)
        news = self._thread.events(row, self._seq)
        if window := self._window(row, head):
            reader = Reader(window, self._cursor or self._early_cursor)
            earlier = self._frames([event for event in news if event.run_id != window.run_id])
            chunks = [*earlier, *self._gap()] if earlier else []
            self._reader = reader
            if self._over:  # closed meanwhile, from another thread
                reader.close()
            chunks.append(reader.take(wake))
            self._mark.remove()  # only now is the reader a watcher in its place
            return b"".join(chunks)

        chunks = self._frames(news)
        if news or self._cursor or not row.held:
            chunks += self._gap()
        if row.held:
            self._mark.keep()
        else:
            self._over = True
            self._mark.remove()
            if head:
                chunks.append(frame(self._outcome(row, head), Cursor(head.run_id, self._seq, None)))
        return b"".join(chunks)

    def _window(self, row: ThreadRow, head: Head | None) -> Window | None:
        """The latest run's, unless it has ended and the thread has moved on since."""
        access = Access(self._thread.id, self._thread.tenant_id, self._reveal)
        if head is None or (window := windows.find(head.run_id, access)) is None:
            return None
        if row.held and head.state != "running":
            return None  # the next run holds the thread
        if window.ended and (head.state == "running" or window.seq != row.last_seq):
            # It may have ended since `row` was read. If not, only the store knows the rest.
            return window if window.seq > row.last_seq else None
        return window

    def _frames(self, news: list[DurableEvent]) -> list[bytes]:
        chunks = []
        for event in news:
            self._seq, self._cursor = event.seq, Cursor(event.run_id, event.seq, 0)
            if data := event_json(event, self._reveal):
                chunks.append(frame(data, self._cursor))
        return chunks

    def _gap(self) -> list[bytes]:
        sent, self._gap_sent = self._gap_sent, True
        return [] if sent else [gap(None)]

    def _outcome(self, row: ThreadRow, head: Head) -> Json:
        """No outcome is stored, but all that a browser gets of one is."""
        where: Json = {"agent_id": head.agent_id, "run_id": head.run_id}
        outcome: Outcome
        match self._thread.events(row, row.last_seq - 1):
            case [events.RunCompleted()]:
                output = head.output["value"]
                outcome = events.Completed(output=output, finish_reason=head.finish_reason, **where)
            case [events.RunSuspended()]:
                outcome = events.Suspended(pending=head.pending, **where)
            case [events.RunCancelled()]:
                outcome = events.Cancelled(**where)
            case [events.RunTimedOut()]:
                return self._failed(DeadlineExceededError.__name__, where)
            case [events.RunFailed(error_type=error_type)]:
                return self._failed(error_type, where)
            case _:
                return self._failed("Interrupted", where)
        return self._shown(outcome)

    def _failed(self, error_type: str, where: Json) -> Json:
        return self._shown(events.Failed(cause=Exception(), **where)) | {"error_type": error_type}

    def _disconnect(self, reason: DisconnectReason) -> bytes:
        self._over = True
        return frame(self._shown(Disconnected(last_seq=self._seq, reason=reason)))

    def _shown(self, event: Event) -> Json:
        return event_json(event, self._reveal) or {}
