"""The frames of a thread up to its latest turn's outcome, wherever that turn runs.

They come from the run's window if this process has it, and otherwise from `Runtime.follow`.
"""

from collections.abc import Iterable, Sequence

from agents_sync import events
from agents_sync._log import logger
from agents_sync.conversations.records import Head, read_head
from agents_sync.events import Disconnected, DurableEvent, Event, LiveGap, Outcome, RunEvent
from agents_sync.store.base import ThreadRow
from agents_sync.web.reveal import Reveal, Revealer, frame_of, log_frames
from agents_sync.web.sse.body import Source, Wake
from agents_sync.web.sse.frames import Cursor, Frame, Json, gap
from agents_sync.web.sse.watchers import Watcher
from agents_sync.web.sse.window import Access, Reader, Window, windows
from agents_sync.web.threads import Thread

_PAGE = 32


def follow(
    thread: Thread, cursor: Cursor | None, turn: Head | None, reveal: Reveal, grace: float | None
) -> Source | None:
    """All that follows `cursor`, or else the whole of `turn`, or else the latest run.

    Blocks on the store, and raises unless the thread is there and is the tenant's.
    """
    row = thread.row()
    head = read_head(row.head)
    if cursor and _is_in_log(thread, cursor, row):
        seq = cursor.seq
    else:
        # An id from before its run's first commit is known only to that run's window.
        cursor = cursor._replace(live=None) if cursor and not cursor.seq else None
        seq = turn.seq_before_turn if turn else _before_latest_run(thread, row)
    has_all = cursor is not None and cursor.position is None and seq == row.last_seq
    was_rewound = head is None or head.state == "new" or 0 < head.last_seq < row.last_seq
    if not row.held and (has_all or (was_rewound and not turn)):
        return None

    access = Access(thread.id, thread.tenant_id, reveal)
    is_latest = turn is None or (head is not None and head.turn_id == turn.turn_id)
    window = _latest_window(row, access) if is_latest else None
    if window and _fits(cursor, window):
        earlier = [event for event in thread.events(row, seq) if event.run_id != window.run_id]
        frames = log_frames(earlier, reveal)
        return Reader(window, cursor, [*frames, gap(None)] if frames else [])
    watcher = Watcher(thread.store, row.incarnation, grace)
    return Follower(thread, access, cursor, seq, turn.request_id if turn else None, watcher)


def _fits(cursor: Cursor | None, window: Window) -> bool:
    """Whether the window can resume from `cursor`. Only `Runtime.follow` can from a relay's."""
    is_counted = cursor is not None and cursor.position == 0 and cursor.live is not None
    return not (cursor and is_counted and cursor.run_id == window.run_id)


def _is_in_log(thread: Thread, cursor: Cursor, row: ThreadRow) -> bool:
    """False for an id from another thread, or from a deleted one of this name."""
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
        self,
        thread: Thread,
        access: Access,
        cursor: Cursor | None,
        seq: int,
        request_id: str | None,
        watcher: Watcher,
    ) -> None:
        """Blocks on the store."""
        self._access = access
        self._cursor = cursor
        self._watcher = watcher
        self._revealer = Revealer(access.reveal)
        self._reader: Reader | None = None
        self._over = False
        self._has_relay = thread.has_relay
        self._seq = seq
        #: The live events since `_seq`: how many have come, and how many the browser has already.
        self._live: int | None = 0
        self._had = cursor.live if cursor and cursor.seq and cursor.position is not None else 0
        # Without a relay, the live events of another process's run never come.
        self._gap_is_due = not self._has_relay or self._had is None
        self._turn = thread.follow(seq, request_id)

        row = thread.row()
        head = read_head(row.head)
        is_starting = head is None or (row.held and head.state != "running")
        # A run that had ended by now was passed over by `follow`, even if it has a window.
        self._windowless = {event.run_id for event in thread.events(row, seq)}
        if head and row.held and not is_starting:
            self._windowless.discard(head.run_id)
        # A browser may have left off in an earlier turn than the one that is followed.
        before_turn = head.seq_before_turn if head and not is_starting else row.last_seq
        self._earlier: Sequence[Event] = () if request_id else thread.events(row, seq, before_turn)

    @property
    def over(self) -> bool:
        return self._over or bool(self._reader and self._reader.over)

    @property
    def max_wait(self) -> float:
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
            shown = self._revealer.read(event)
            if isinstance(event, Outcome | Disconnected):
                return [*frames, *self._last_frames(event, shown[0])]
            if self._advance(event):
                cursor = self._cursor_at(event)
                frames += [Frame(data, cursor) for data in shown]
        return frames

    def _advance(self, event: Event) -> bool:
        """Count an event, and return whether the browser lacks it."""
        if isinstance(event, DurableEvent):
            self._seq, self._had = event.seq, 0
            if not isinstance(event, events.RunStarted):  # A tape puts earlier ones after that.
                self._live = 0
        elif isinstance(event, LiveGap):
            self._live, self._had = None, None if self._had != 0 else 0
        elif self._had is None:
            return False  # The browser may have it, and text must never come twice.
        elif self._live is not None:
            self._live += 1
            if self._live <= self._had:
                return False
            self._had = 0
        return True

    def _cursor_at(self, event: Event) -> Cursor | None:
        if not isinstance(event, RunEvent) or not event.run_id:
            return None
        return Cursor(event.run_id, self._seq, 0, self._live if self._has_relay else None)

    def _last_frames(self, event: Outcome | Disconnected, data: Json) -> list[Frame]:
        self.close()
        if isinstance(event, Outcome):
            cursor = Cursor(event.run_id, self._seq, None) if event.run_id else None
            return [*self._gap(), frame_of(data, cursor, event)]
        if event.error:
            logger.error("Following thread %r failed", self._access.thread_id, exc_info=event.error)
        return [Frame(data)]

    def _hand_over(self, run_id: str) -> bool:
        """Whether that run has a window here. If so, the rest is read from it."""
        if run_id in self._windowless:
            return False
        window = windows.find(run_id, self._access)
        if window is None or not _fits(self._cursor, window):
            self._windowless.add(run_id)
            return False
        self._reader = Reader(window, self._cursor)
        self._turn.close()
        if self._over:  # It was closed meanwhile, from another thread.
            self._reader.close()
        return True

    def _gap(self) -> list[Frame]:
        """Live frames are missing. The browser is told so once."""
        is_due, self._gap_is_due = self._gap_is_due, False
        return [gap(None)] if is_due else []
