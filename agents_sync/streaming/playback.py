"""Reading a turn from a cursor, in small pieces and without blocking.

The events of a run in this process are read straight from its tape. Anything else, which is the
stored log, relayed live events and a stored outcome, is put in a mailbox by a follower. The tapes
go through that mailbox too, each as one item, so there is one order.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from agents_sync.events import (
    Disconnected,
    DurableEvent,
    LiveEvent,
    LiveGap,
    Outcome,
    RunQueued,
)
from agents_sync.frozen import frozen
from agents_sync.streaming.listeners import CAPACITY
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy
from agents_sync.streaming.tape import PIECE, Cursor, Entry, Group, Tape, Wake

_POLICY = MailboxPolicy(CAPACITY, None, "drop", lambda event: True)
_UNCOUNTED = LiveGap(dropped=0)


class _RunTape(NamedTuple):
    run_id: str
    tape: Tape
    #: Whether the tape's outcome is the turn's. If not, the follower goes on from the store.
    is_last: bool


@frozen(kw_only=True)
class _Envelope(LiveEvent):
    """Carries groups or a tape through a mailbox, unopened."""

    contents: Sequence[Group | _RunTape]


class PlaybackMailbox(Mailbox):
    """A playback's mailbox."""

    muted = False

    def __init__(self, after_seq: int) -> None:
        super().__init__(_POLICY, None, after_seq)

    def put_groups(self, groups: Sequence[Group], sender: object) -> None:
        if groups:
            self.put_live(_Envelope(contents=groups), self)

    def put_tape(self, run_id: str, tape: Tape, *, is_last: bool) -> None:
        self.put_live(_Envelope(contents=[_RunTape(run_id, tape, is_last)]), self)


class Playback:
    """Gives each event after `cursor` once, up to an outcome or `Disconnected`.

    One thread at a time may `take`, and any thread may `close`. `relayed` says whether the live
    events of other processes' runs come too. If they do not, one `LiveGap` says so.
    """

    def __init__(self, after_seq: int, cursor: Cursor | None, *, relayed: bool) -> None:
        self.mailbox = PlaybackMailbox(after_seq)
        self.on_close: Callable[[], object] = lambda: None
        self.over = False
        run_id, seq, live = cursor or ("", 0, 0)
        self._run_id, self._seq, self._live = run_id, after_seq, live or 0
        self._waiting: deque[Any] = deque()
        self._current: _RunTape | None = None
        self._played = ""  # The latest run that was read from its tape.
        self._may_gap = not relayed
        self._missed_live = bool(seq) and live is not None

    @classmethod
    def of(cls, run_id: str, tape: Tape, cursor: Cursor | None = None) -> Self:
        """A playback of one tape, for which no store is read."""
        playback = cls(cursor.seq if cursor else 0, cursor, relayed=True)
        playback._waiting.append(_RunTape(run_id, tape, is_last=True))
        return playback

    @property
    def local_run(self) -> str | None:
        """The id of the run whose tape is being read."""
        return self._current.run_id if self._current else None

    def close(self) -> None:
        self.over = True
        self.mailbox.leave()
        self.on_close()

    def take(self, wake: Wake) -> list[Entry]:
        """The next few entries. `wake` is called, now or later, if there may be more."""
        entries: list[Entry] = []
        room = PIECE
        while not self.over:
            if current := self._current:
                entries += self._read(current, wake)
                if self._current:
                    return entries
            elif room <= 0:
                break
            elif self._waiting:
                for item, cursor in self._open(self._waiting.popleft(), room):
                    entries.append((item, cursor))
                    room -= item.stop - item.start if type(item) is Group else 1
            elif (events := self.mailbox.poll(lambda _: wake())) is None:
                return entries + self._gap()
            else:
                for event in events:
                    self._waiting += event.contents if type(event) is _Envelope else [event]
        wake()
        return entries

    def _read(self, current: _RunTape, wake: Wake) -> list[Entry]:
        seq = self._seq if self._seq > current.tape.seq_before_run else 0
        entries = current.tape.read(Cursor(current.run_id, seq, self._live), wake)
        if entries and entries[-1][1].live is None:
            if current.is_last:
                self.close()
                return entries
            entries.pop()
            self._current = None
        if entries:
            _, seq, live = entries[-1][1]
            self._seq, self._live = max(seq, self._seq), live or 0
        return entries

    def _open(self, item: Any, room: int) -> list[Entry]:
        """The entries that an item of the mailbox stands for. A group gives up to `room` events."""
        match item:
            case _RunTape():
                self._missed_live &= item.run_id != self._run_id
                gap = self._gap()
                self._enter(item.run_id)
                self._current, self._played = item, item.run_id
                return gap
            case Group():
                self._enter(item.event.run_id)
                if item.stop <= self._live:
                    return []
                group = item.since(self._live, room)
                self._live = group.stop
                if group.stop < item.stop:
                    self._waiting.appendleft(item)
                return [(group, self._cursor())]
            case DurableEvent() if item.seq > self._seq:
                self._missed_live |= item.run_id != self._played and type(item) is not RunQueued
                self._enter(item.run_id)
                self._seq = item.seq
                return [(item, self._cursor())]
            case LiveGap():  # A full mailbox counts envelopes, not events.
                return [(_UNCOUNTED, self._cursor())]
            case Outcome():
                self.close()
                return [*self._gap(), (item, Cursor(item.run_id, self._seq, None))]
            case Disconnected():
                self.close()
                return [(item, self._cursor())]
        return []

    def _enter(self, run_id: str) -> None:
        if run_id != self._run_id:
            self._run_id, self._live = run_id, 0

    def _cursor(self) -> Cursor:
        return Cursor(self._run_id, self._seq, self._live)

    def _gap(self) -> list[Entry]:
        """Return one `LiveGap`, the first time that a run is read from the log and not its tape."""
        if not (self._may_gap and self._missed_live):
            return []
        self._may_gap = False
        return [(_UNCOUNTED, self._cursor())]
