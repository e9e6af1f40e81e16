"""Replaying a turn for a browser that joins it, or comes back to it with a cursor."""

from functools import partial

from agents_sync.conversations.claims import Lease
from agents_sync.conversations.followers import TurnFollower
from agents_sync.conversations.records import latest, read_events
from agents_sync.conversations.states import Head, is_held, phase
from agents_sync.conversations.storage import Storage
from agents_sync.events import RunEnded
from agents_sync.store.base import Store, ThreadRow
from agents_sync.streaming.playback import Playback, PlaybackMailbox
from agents_sync.streaming.tape import Cursor, Tape
from agents_sync.streaming.tape_cache import kept_tapes

_PAGE = 32


def play(
    storage: Storage, row: ThreadRow, cursor: Cursor | None, turn: Head | None
) -> Playback | None:
    """Replay what follows `cursor`, or else the whole of `turn`, or else the latest run.

    Blocks on the store. Returns `None` if there is nothing to send.
    """
    store, head = storage.store, latest(row)
    if cursor and cursor.seq and not _is_in_log(store, row, cursor):
        cursor = None
    if cursor and cursor.seq:
        seq = cursor.seq
    else:
        seq = turn.seq_before_turn if turn else _before_latest_run(store, row)
    has_all = cursor is not None and cursor.live is None and cursor.seq == row.last_seq
    was_rewound = head is None or 0 < head.last_seq < row.last_seq
    if not is_held(row) and (has_all or (was_rewound and not turn)):
        return None
    playback = Playback(seq, cursor, relayed=storage.relay is not None)
    request_id = turn.key if turn and turn.request_id else None
    follower = PlayingFollower(
        store,
        storage.feed,
        row.thread_id,
        (row.tenant_id, row.user_id),
        playback.mailbox,
        request_id,
    )
    follower.incarnation = row.incarnation
    playback.on_close = partial(storage.subscriptions.remove, follower)
    storage.subscriptions.add(follower)
    return playback


def _is_in_log(store: Store, row: ThreadRow, cursor: Cursor) -> bool:
    """False for a cursor from another conversation, or from a deleted one with the same id."""
    found = read_events(store, row.incarnation, cursor.seq - 1, min(cursor.seq, row.last_seq))
    return any(event.run_id == cursor.run_id for event in found)


def _before_latest_run(store: Store, row: ThreadRow) -> int:
    count = _PAGE
    while True:
        after = max(row.last_seq - count, 0)
        tail = list(read_events(store, row.incarnation, after, row.last_seq))
        if is_held(row) and tail and isinstance(tail[-1], RunEnded):
            return row.last_seq  # The latest run has yet to commit anything.
        earlier = [event.seq for event in tail if event.run_id != tail[-1].run_id]
        if earlier or not after:
            return max(earlier, default=0)
        count *= 4


class PlayingFollower(TurnFollower):
    """Fills a `Playback`, which is handed the tape of any run that this process has."""

    mailbox: PlaybackMailbox
    _handed_over = ""

    def _keys(self) -> list[str]:
        return [self._request_id] if self._request_id else []  # It is given the exact key.

    def _waits(self, row: ThreadRow) -> bool:
        """A browser does not wait behind a turn that needs a person, who may be its own user."""
        return super()._waits(row) and phase(row) not in ("suspended", "interrupted", "shut_down")

    def _begins_after(self, turn: Head) -> int:
        # A reader who names no turn may have left off in an earlier one, and misses none of it.
        return turn.seq_before_turn if self._request_id else 0

    def _join(self, turn: Head, local: Lease) -> None:
        if tape := local.holder.broadcaster.tape:
            # A worker's turn may go on after this run, so its outcome is read from the store.
            self._hand_over(local.holder.id, tape, is_last=not turn.queued_as)

    def _replay(self, turn: Head) -> None:
        if found := kept_tapes.find(turn.run_id):
            _, tape = found
            self._put_log(turn, tape.seq_before_run)
            self._hand_over(turn.run_id, tape, is_last=False)

    def _hand_over(self, run_id: str, tape: Tape, *, is_last: bool) -> None:
        if self._handed_over != run_id:
            self._handed_over = run_id
            put_tape = partial(self.mailbox.put_tape, run_id, tape, is_last=is_last)
            self._feed.hand_over(run_id, put_tape)
