"""Where in a conversation's log a browser begins, when it joins a turn or comes back to one."""

from functools import partial

from agents_sync.conversations.followers import PlayingFollower
from agents_sync.conversations.records import latest, read_events
from agents_sync.conversations.states import Head, is_held
from agents_sync.conversations.storage import Storage
from agents_sync.events import RunEnded
from agents_sync.store.base import Store, ThreadRow
from agents_sync.streaming.playback import Playback
from agents_sync.streaming.tape import Cursor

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
        playback.intake,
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
