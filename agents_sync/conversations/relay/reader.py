"""Reads the streams of all of a runtime's followers from Redis, in one call every 20 ms.

Its one thread lives while anyone follows a run of another process.
"""

import math
import threading
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from agents_sync._concurrency.workers import Background
from agents_sync._log import logger
from agents_sync.conversations.relay.entries import decode
from agents_sync.conversations.relay.merging import MergingFeed, Reading
from agents_sync.conversations.relay.outage import Outage
from agents_sync.errors import InputError
from agents_sync.streaming.tape import Group

if TYPE_CHECKING:
    from agents_sync.conversations.relay.streams import Streams

READ_SECONDS = 0.02

_RETRY_SECONDS = 0.1


class Reader:
    def __init__(self, streams: "Streams") -> None:
        self._streams = streams
        self._outage = Outage("read from")
        self._thread = Background("relay-read", self._step)
        # Guards _feeds. A feed sets its `reading` before it is added, and is removed only if it
        # has none in the same hold, so no feed waits unread.
        self._lock = threading.RLock()
        self._feeds: set[MergingFeed] = set()
        self._closed = False

    def want(self, feed: MergingFeed) -> None:
        with self._lock:
            self._feeds.add(feed)
        self._thread.start()

    def close(self) -> None:
        self._closed = True

    def _step(self) -> float | None:
        began = time.monotonic()
        runs: dict[tuple[str, str], list[tuple[MergingFeed, Reading]]] = defaultdict(list)
        with self._lock:
            for feed in self._feeds.copy():
                if (reading := feed.reading) and not feed.mailbox.closed:
                    runs[reading.run].append((feed, reading))
                else:
                    self._feeds.remove(feed)
        if not runs:
            if self._closed:
                self._streams.disconnect()
            return None
        # Followers of one run share a read. Each skips the events that it has had.
        cursors = {run: _earliest({r.cursor for _, r in each}) for run, each in runs.items()}
        try:
            found, read_at = self._streams.read(cursors), began
            self._outage.end()
        except Exception as error:
            found, read_at = {}, math.inf
            self._outage.begin(error)
        for run, followers in runs.items():
            cursor, entries = found.get(run, (cursors[run], []))
            seq, groups = _decoded(entries)
            for feed, reading in followers:
                reading.cursor = cursor
                feed.received(reading, seq, groups, read_at)
        return _RETRY_SECONDS if self._outage.active else began + READ_SECONDS - time.monotonic()


def _earliest(cursors: set[str]) -> str:
    if len(cursors) == 1:
        return cursors.pop()
    return min(cursors, key=lambda cursor: list(map(int, cursor.split("-"))))


def _decoded(entries: list[str]) -> tuple[int, list[Group]]:
    last_seq, groups = 0, []
    for entry in entries:
        try:
            seq, more = decode(entry)
        except (InputError, ValueError, TypeError) as error:
            logger.warning("The relay skipped an entry that it cannot read: %s", type(error))
        else:
            last_seq = max(last_seq, seq)
            groups += more
    return last_seq, groups
