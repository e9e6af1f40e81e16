"""The frames of a thread up to its latest turn's outcome, wherever that turn runs.

They come from the run's window if this process has it, and otherwise from `Runtime.follow`.
"""

from collections.abc import Iterable, Sequence

from agents_sync import events
from agents_sync.events import Disconnected, DurableEvent, Event, Outcome, RunEvent
from agents_sync.runtime.concurrency.workers import logger
from agents_sync.runtime.persistence.records import read_head
from agents_sync.store.base import ThreadRow
from agents_sync.web.body import Source, Wake
from agents_sync.web.frames import Cursor, Frame, gap
from agents_sync.web.reveal import Reveal, Revealer, log_frames
from agents_sync.web.threads import Thread
from agents_sync.web.watchers import Watcher
from agents_sync.web.window import Access, Reader, Window, windows

_PAGE = 32


def follow(
    thread: Thread,
    cursor: Cursor | None,
    reveal: Reveal,
    grace: float | None,
    *,
    whole_turn: bool = False,
) -> Source | None:
    """All that follows `cursor`, or else the latest run or turn. `None` if that is nothing.

    Blocks on the store, and raises unless the thread is there and is the tenant's.
    """
    row = thread.row()
    head = read_head(row.head)
    if cursor and _is_in_log(thread, cursor, row):
        seq = cursor.seq
    else:
        # An id from before its run's first commit is known only to that run's window.
        cursor = cursor if cursor and not cursor.seq else None
        seq = head.seq_before_turn if head and whole_turn else _before_latest_run(thread, row)
    has_all = cursor is not None and cursor.position is None and seq == row.last_seq
    if not row.held and (has_all or not row.last_seq):
        return None

    access = Access(thread.id, thread.tenant_id, reveal)
    if window := _latest_window(row, access):
        earlier = [event for event in thread.events(row, seq) if event.run_id != window.run_id]
        frames = log_frames(earlier, reveal)
        return Reader(window, cursor, [*frames, gap(None)] if frames else [])
    watcher = Watcher(thread.store, row.incarnation, grace)
    return Follower(thread, access, cursor, seq, watcher)


def _is_in_log(thread: Thread, cursor: Cursor, row: ThreadRow) -> bool:
    """An id from another thread, or from a deleted one of this name, counts for nothing."""
    found = thread.events(row, cursor.seq - 1, cursor.seq) if cursor.seq else []
    return bool(found) and found[0].run_id == cursor.run_id


def _before_latest_run(thread: Thread, row: ThreadRow) -> int:
    count = _PAGE
    while True:
        after = max(row.last_seq - count, 0)
        tail = thread.events(row, after)
        if row.held and tail and isinstance(tail[-1], events.RunEnded):
            return row.last_seq  # The latest run has yet to commit anything.
        earlier = [event.seq for event in tail if event.run_id != tail[-1].run_id]
        if earlier or not after:
            return max(earlier, default=0)
        count *= 4


def _latest_window(row: ThreadRow, access: Access) -> Window | None:
    """The latest run's, unless it has ended and the thread has moved on since."""
    head = read_head(row.head)
    if head is None or (window := windows.find(head.run_id, access)) is None:
        return None
    if row.held and head.state != "running":
        return None  # The next run holds the thread.
    if window.ended and (head.state == "running" or window.seq != row.last_seq):
        # It may have ended since `row` was read. If not, only the store knows the rest.
        return window if window.seq > row.last_seq else None
    return window


class Follower:
    """Follows a turn after `seq`. If a run of it begins in this process, its window takes over."""

    def __init__(
        self, thread: Thread, access: Access, cursor: Cursor | None, seq: int, watcher: Watcher
    ) -> None:
        """Blocks on the store."""
        self._access = access
        self._cursor = cursor
        self._seq = seq
        self._watcher = watcher
        self._revealer = Revealer(access.reveal)
        self._reader: Reader | None = None
        self._over = False
        self._owes_gap = True
        self._turn = thread.follow(seq)

        row = thread.row()
        head = read_head(row.head)
        is_starting = head is None or (row.held and head.state != "running")
        # A run that had ended by now was passed over by `follow`, even if it has a window.
        self._windowless = {event.run_id for event in thread.events(row, seq)}
        if head and row.held and not is_starting:
            self._windowless.discard(head.run_id)
        # A browser may have left off in an earlier turn than the one that is followed.
        before_turn = head.seq_before_turn if head and not is_starting else row.last_seq
        self._earlier: Sequence[Event] = thread.events(row, seq, before_turn)

    @property
    def over(self) -> bool:
        return self._over or bool(self._reader and self._reader.over)

    @property
    def patience(self) -> float:
        return self._watcher.interval

    def close(self) -> None:
        self._over = True
        self._turn.close()
        if self._reader:
            self._reader.close()

    def take(self, wake: Wake) -> list[Frame]:
        if self._reader:
            return self._reader.take(wake)
        earlier, self._earlier = self._earlier, ()
        frames = self._frames([*earlier, *self._turn.take(wake)])
        if not self._reader and not self._over:
            self._watcher.renew()
            frames += self._gap() if frames or self._cursor else []
        return frames + self._reader.take(wake) if self._reader else frames

    def _frames(self, news: Iterable[Event]) -> list[Frame]:
        frames: list[Frame] = []
        for event in news:
            if isinstance(event, DurableEvent) and event.seq <= self._seq:
                continue
            if isinstance(event, RunEvent) and self._hand_over(event.run_id):
                return frames + self._gap() if frames else frames
            if isinstance(event, DurableEvent):
                self._seq = event.seq
            cursor = Cursor(event.run_id, self._seq, 0) if isinstance(event, RunEvent) else None
            if isinstance(event, Outcome):
                frames += self._gap()
                cursor = Cursor(event.run_id, self._seq, None) if event.run_id else None
            elif isinstance(event, Disconnected) and event.error:
                logger.error("Lost thread %r", self._access.thread_id, exc_info=event.error)
            frames += [Frame(data, cursor) for data in self._revealer.read(event)]
            if isinstance(event, Outcome | Disconnected):
                self.close()
        return frames

    def _hand_over(self, run_id: str) -> bool:
        """Whether that run has a window here. If so, the rest is read from it."""
        if run_id in self._windowless:
            return False
        if (window := windows.find(run_id, self._access)) is None:
            self._windowless.add(run_id)
            return False
        self._reader = Reader(window, self._cursor)
        self._turn.close()
        if self._over:  # It was closed meanwhile, from another thread.
            self._reader.close()
        return True

    def _gap(self) -> list[Frame]:
        """Live frames are missing. The browser is told so once."""
        owed, self._owes_gap = self._owes_gap, False
        return [gap(None)] if owed else []
