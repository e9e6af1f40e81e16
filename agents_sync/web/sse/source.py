"""One response's playback, as the frames that its browser may see."""

from collections.abc import Iterable, Iterator

from agents_sync._log import logger
from agents_sync.events import (
    Disconnected,
    DurableEvent,
    Event,
    Failed,
    Outcome,
    RunEvent,
    Suspended,
)
from agents_sync.streaming import Cursor, Drafts, Group, Playback, Wake
from agents_sync.web.reveal import Reveal, event_json
from agents_sync.web.sse.frames import Frame, Json
from agents_sync.web.sse.grace import Watcher


class FrameSource:
    """Gives a response its frames. Nothing here blocks, and any thread may call `close`.

    If there is a `secret`, it takes the place of the run's id in the frames' ids. The browser
    already has the live events up to `had`, which are read only to rebuild a typed answer's draft.
    """

    def __init__(
        self,
        playback: Playback,
        reveal: Reveal,
        watcher: Watcher,
        secret: str | None = None,
        had: Cursor | None = None,
    ) -> None:
        self._playback = playback
        self._reveal = reveal
        self._watcher = watcher
        self._secret = secret
        self._had = had if reveal.partial else None
        self._drafts = Drafts(is_text=False) if reveal.partial else None
        self._series: tuple[Event | None, Json | None] = (None, None)
        #: The most seconds that may pass between two calls of `take`.
        self.max_wait = watcher.interval

    @property
    def over(self) -> bool:
        return self._playback.over

    def close(self) -> None:
        self._playback.close()
        self._watcher.leave()

    def take(self, wake: Wake) -> list[Frame] | None:
        """The next few frames, if any. `wake` is called, now or later, if there may be more."""
        entries = self._playback.take(wake)
        self._watcher.watch(self._playback.local_run)
        frames: list[Frame] = []
        for item, cursor in entries:
            if self._secret:
                cursor = cursor._replace(run_id=self._secret)
            if not isinstance(item, Group):
                frames += self._frames_of(item, cursor)
            elif self._drafts or item.texts is None:
                frames += self._one_by_one(item, cursor)
            else:
                if item.event is not self._series[0]:
                    self._series = (item.event, event_json(item.event, self._reveal))
                if data := self._series[1]:
                    frames.append(Frame(data, cursor, item.texts))
        return frames if entries else None

    def _one_by_one(self, group: Group, cursor: Cursor) -> Iterator[Frame]:
        had = self._had.live if self._had and self._had.run_id == cursor.run_id else 0
        for live, event in enumerate(group, group.start + 1):
            shown = [event_json(event, self._reveal)]
            if self._drafts:
                partial = {"type": "agent.partial_output", "version": 1, "run_id": event.run_id}
                shown += [{**partial, "output": draft} for draft in self._drafts.read(event)]
            if live > (had or 0):
                yield from [Frame(data, cursor._replace(live=live)) for data in shown if data]

    def _frames_of(self, event: Event, cursor: Cursor) -> list[Frame]:
        if isinstance(event, Disconnected) and event.error:
            logger.error("Following a conversation failed", exc_info=event.error)
        try:
            data = event_json(event, self._reveal)
        except Exception as error:
            if not isinstance(event, Outcome):
                raise
            # The output has no JSON form, but the stream must still end.
            logger.error("Run %s failed", event.run_id, exc_info=error)
            data = event_json(Failed(cause=error, run_id=event.run_id), self._reveal)
        has_id = isinstance(event, RunEvent) and event.run_id
        pending = event.pending if isinstance(event, Suspended) else ()
        return [Frame(data, cursor if has_id else None, pending=pending)] if data else []


def log_frames(log: Iterable[DurableEvent], reveal: Reveal) -> list[Frame]:
    return [Frame(data) for event in log if (data := event_json(event, reveal))]
