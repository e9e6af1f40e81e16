"""From a session to a response: start it, or find the run that the browser already began."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents_sync._concurrency.workers import WorkerContext, worker_context
from agents_sync._log import logger
from agents_sync.conversations.records import Head
from agents_sync.errors import ConfigurationError, GuardrailError, ThreadBusyError
from agents_sync.events import Disconnected, DurableEvent, Event, Failed, Outcome
from agents_sync.streaming.session import Session
from agents_sync.web.replies import Refusal, Reply
from agents_sync.web.reveal import Reveal, Revealer, event_json, frame_of
from agents_sync.web.sse.body import Body, Source
from agents_sync.web.sse.follower import follow
from agents_sync.web.sse.frames import Cursor, Encoder
from agents_sync.web.sse.grace import Grace
from agents_sync.web.sse.watchers import is_watched
from agents_sync.web.sse.window import Access, Reader, Window, windows
from agents_sync.web.threads import Thread, Turn, abandon

HEARTBEAT_SECONDS = 5.0
GRACE_SECONDS = 15.0
DEFAULT_REVEAL = Reveal()

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store, no-transform",
    # Compressing middleware would hold frames back, and leaves alone what names an encoding.
    "Content-Encoding": "identity",
    "X-Accel-Buffering": "no",
    "X-Content-Type-Options": "nosniff",
}
# The one status at which EventSource stops reconnecting without a fuss.
_NOTHING_TO_SEND = Reply(204, headers={"Cache-Control": "no-store"})


@dataclass(frozen=True)
class Visit:
    """What a stream needs to know of its request."""

    method: str
    last_event_id: str | None
    worker_context: WorkerContext


@dataclass(frozen=True)
class Streams:
    """Its methods block on the store. Where they give no source, there is nothing to send."""

    heartbeat: float
    grace: float | None
    reveal: Reveal

    def __post_init__(self) -> None:
        if not _is_seconds(self.heartbeat) or not self.heartbeat:
            raise ConfigurationError(
                f"heartbeat is a positive number of seconds, not {self.heartbeat!r}."
            )
        if self.grace is not None and not _is_seconds(self.grace):
            raise ConfigurationError(
                f"grace is a number of seconds, or None never to cancel; not {self.grace!r}."
            )
        if not isinstance(self.reveal, Reveal):
            raise ConfigurationError(
                f"reveal is a Reveal, such as Reveal(arguments=True), not {self.reveal!r}."
            )

    def run(self, session: Session[Any], visit: Visit) -> Reply:
        """Start the session, unless the request reconnects to an earlier run."""
        if not isinstance(session, Session):
            raise ConfigurationError(
                f"Give a session, as from agent.session(query), not a {type(session).__name__}."
            )
        turn, cursor = Turn.of(session), Cursor.parse(visit.last_event_id)
        if visit.method == "HEAD":
            return Reply(200, headers=HEADERS)
        if cursor is None:
            return self.reply(self.start(session, visit), Encoder())
        if turn.thread:
            return self.reply(self.reconnect(turn.thread, cursor), Encoder())
        if cursor.position is None:
            return _NOTHING_TO_SEND
        if window := windows.find(cursor.run_id, self._access(turn)):
            return self.reply(Reader(window, cursor), Encoder())
        raise Refusal(404, "not_found", "That run is gone, or is in another process. Ask again.")

    def start(
        self, session: Session[Any], visit: Visit, slots: threading.Semaphore | None = None
    ) -> Source | None:
        """The frames of a new run, or of the run that has the same request.

        The run takes one of the `slots` until it has an outcome.
        """
        turn = Turn.of(session)
        try:
            return Reader(self._start(session, turn, visit, slots))
        except (ThreadBusyError, Refusal):
            if turn.thread and turn.request_id and turn.thread.has_taken(turn.request_id):
                return self.follow(turn.thread)
            raise

    def follow(
        self, thread: Thread, cursor: Cursor | None = None, *, turn: Head | None = None
    ) -> Source | None:
        return follow(thread, cursor, turn, self.reveal, self.grace)

    def reconnect(self, thread: Thread, cursor: Cursor) -> Source | None:
        """For a request that began a run. After that run's outcome, there is nothing to send."""
        return None if cursor.position is None else self.follow(thread, cursor)

    def reply(
        self,
        source: Source | None,
        encoder: Encoder,
        headers: Mapping[str, str] = HEADERS,
    ) -> Reply:
        if source is None:
            return _NOTHING_TO_SEND
        return Reply(200, Body(source, encoder, self.heartbeat), headers)

    def _access(self, turn: Turn) -> Access:
        return Access(turn.thread.id if turn.thread else None, turn.tenant_id, self.reveal)

    def _start(
        self, session: Session[Any], turn: Turn, visit: Visit, slots: threading.Semaphore | None
    ) -> Window:
        thread = turn.thread
        watched_elsewhere = (
            partial(is_watched, thread.store, thread.id) if thread else lambda: False
        )
        grace = Grace(self.grace, partial(abandon, session), watched_elsewhere)
        window = Window(session.run_id, self._access(turn), grace)
        if slots and not slots.acquire(blocking=False):
            advice = "The server is at its limit of runs. Try again shortly."
            raise Refusal(429, "too_many_runs", advice, {"Retry-After": "1"})
        # A start that fails late has also given its listener an outcome, so either frees the slot.
        release = _once(slots.release if slots else lambda: None)
        windows.add(window)
        try:
            with worker_context(visit.worker_context):
                # The listener only appends to the window, so blocking on it costs the run nothing.
                session.start(_Recorder(window, release), overflow="block")
        except BaseException:
            windows.discard(window)
            release()
            raise
        grace.begin()
        return window


class _Recorder:
    """The run's listener, which fills its window."""

    def __init__(self, window: Window, release: Callable[[], None]) -> None:
        self._window = window
        self._release = release
        self._revealer = Revealer(window.access.reveal)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Outcome | Disconnected):
            self._end(event)
        else:
            seq = event.seq if isinstance(event, DurableEvent) else None
            self._window.add(self._revealer.read(event), seq)

    def _end(self, event: Outcome | Disconnected) -> None:
        window, reveal = self._window, self._window.access.reveal
        try:
            data = event_json(event, reveal)
        except Exception as error:  # The output has no JSON form, but the stream must still end.
            event = Failed(cause=error, run_id=window.run_id)
            data = event_json(event, reveal)
        cursor = Cursor(window.run_id, window.seq, None) if isinstance(event, Outcome) else None
        cause = event.cause if isinstance(event, Failed) else None
        if isinstance(cause, GuardrailError) or cursor is None:
            windows.discard(window)  # Its text is blocked, or is not the whole run's.
        elif cause is not None:
            logger.error("Run %s failed", window.run_id, exc_info=cause)
        self._release()  # First, so that the browser's next request finds the slot free.
        window.grace.end()
        window.end(frame_of(data or {}, cursor, event))
        windows.retire(window)


def _once(action: Callable[[], object]) -> Callable[[], None]:
    unused = threading.Lock()

    def call() -> None:
        if unused.acquire(blocking=False):
            action()

    return call


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and type(value) is not bool and 0 <= value < math.inf
