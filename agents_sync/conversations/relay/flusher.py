"""Sends the live events of all of a runtime's runs to Redis, in one call every 25 to 50 ms.

Its one thread lives while there is a run, or something left to send. It takes the events from each
run's tape, so a run does nothing for the relay, and never waits for Redis.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.workers import Background
from agents_sync.conversations.relay.entries import ENDED_SECONDS, RUNNING_SECONDS, Encoder
from agents_sync.conversations.relay.outage import Outage
from agents_sync.streaming.broadcaster import Broadcaster

if TYPE_CHECKING:
    from agents_sync.conversations.relay.streams import Streams

# Each run's entry costs more than its tokens do, here and in each follower, which it wakes. So the
# time between two flushes grows with the number of runs, and more tokens share an entry.
_SECONDS_PER_RUN = 0.0003
_LEAST_SECONDS, _MOST_SECONDS = 0.025, 0.05

# One call carries about this much at most, since Redis serves nobody else while it stores it.
_CALL_BYTES = 2**20
_RENEW_SECONDS = 10.0
_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class _Source:
    incarnation: str
    fence: int
    broadcaster: Broadcaster
    encoder: Encoder = field(default_factory=Encoder)
    #: How many of the run's live events Redis has, and the latest `seq` that it has.
    sent: tuple[int, int] = (0, 0)
    renew_at: float = 0.0
    ended: bool = False


class Flusher:
    """The writing side of the relay, for all of one runtime's runs."""

    def __init__(self, streams: "Streams") -> None:
        self._streams = streams
        self._outage = Outage("write to")
        self._thread = Background("relay-flush", self._step)
        # Guards all below. A flush takes the waiters and the work in one hold, so it answers only
        # those whose work it has seen.
        self._lock = threading.RLock()
        self._sources: dict[str, _Source] = {}
        self._erasures: dict[str, tuple[int, float]] = {}  # a fence, and when to give up
        self._waiters: list[Latch] = []
        self._closed = False

    def add(self, incarnation: str, fence: int, run_id: str, broadcaster: Broadcaster) -> None:
        with self._lock:
            self._sources[run_id] = _Source(incarnation, fence, broadcaster)
        self._start()

    def finish(self, run_id: str, erase: bool) -> None:
        if source := self._sources.get(run_id):
            if erase:
                self.erase([source.incarnation], source.fence)
            source.ended = True
            self._start()

    def erase(self, incarnations: Iterable[str], fence: int) -> None:
        until = time.monotonic() + RUNNING_SECONDS  # By then the text has expired.
        with self._lock:
            for each in incarnations:
                self._erasures[each] = (max(fence, self._erasures.get(each, (0,))[0]), until)
        self._start()

    def flush(self, seconds: float) -> None:
        """Wait up to `seconds` for what there is now to be sent, unless Redis is failing."""
        done = Latch()
        with self._lock:
            if self._outage.active or not (self._sources or self._erasures):
                return
            self._waiters.append(done)
        self._thread.wake()
        done.wait(seconds)

    def close(self) -> None:
        """From now on, an erasure that fails is not tried again."""
        self._closed = True

    def _start(self) -> None:
        with suppress(RuntimeError):  # With no thread to spare, the run matters more.
            self._thread.start()

    def _step(self) -> float | None:
        began = time.monotonic()
        with self._lock:
            sources, erasures = self._sources.copy(), self._erasures.copy()
            waiters, self._waiters = self._waiters, []
        # Read before the tapes are, so that an ended run's entry has all of its events.
        ended = {run_id for run_id, source in sources.items() if source.ended}
        try:
            self._send(sources, ended, erasures)
        except Exception as error:
            self._outage.begin(error)
            self._streams.disconnect()  # After a failover, the connection may lead to a replica.
            erasures = {key: e for key, e in erasures.items() if self._closed or e[1] < began}
        with self._lock:
            for run_id in ended:  # Also after a failure: its followers have had a gap by now.
                del self._sources[run_id]
            for key, erasure in erasures.items():
                if self._erasures[key] == erasure:
                    del self._erasures[key]
            busy = self._sources or self._erasures or self._waiters
        for waiter in waiters:
            waiter.set()
        if not busy:
            if self._closed:
                self._streams.disconnect()
            return None
        if self._outage.active:
            return _RETRY_SECONDS
        interval = min(max(len(sources) * _SECONDS_PER_RUN, _LEAST_SECONDS), _MOST_SECONDS)
        return began + interval - time.monotonic()

    def _send(
        self, sources: dict[str, _Source], ended: set[str], erasures: dict[str, tuple[int, float]]
    ) -> None:
        if erasures:
            self._streams.erase({key: fence for key, (fence, _) in erasures.items()})
            self._outage.end()
        entries, reached, size, clock = [], [], 0, time.monotonic()
        for run_id, source in sources.items():
            groups, seq = source.broadcaster.recorded(source.sent[0])
            if groups or seq != source.sent[1] or (seq and run_id in ended):
                life = ENDED_SECONDS if run_id in ended else 0
                if not life and clock >= source.renew_at:
                    life, source.renew_at = RUNNING_SECONDS, clock + _RENEW_SECONDS
                entry = source.encoder.entry(seq, groups)
                entries.append((source.incarnation, run_id, source.fence, life, entry))
                reached.append((source, (groups[-1].stop if groups else source.sent[0], seq)))
                if (size := size + len(entry)) >= _CALL_BYTES:
                    self._write(entries, reached)
                    entries, reached, size = [], [], 0
        if entries:
            self._write(entries, reached)

    def _write(
        self,
        entries: list[tuple[str, str, int, int, str]],
        reached: list[tuple[_Source, tuple[int, int]]],
    ) -> None:
        self._streams.write(entries)
        self._outage.end()
        for source, sent in reached:
            source.sent = sent
