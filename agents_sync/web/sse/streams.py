"""From a session to a response: start it, or find the run that the browser already began."""

import math
import secrets
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from agents_sync._concurrency.workers import WorkerContext, worker_context
from agents_sync._log import logger
from agents_sync.conversations import Conversation, Head
from agents_sync.errors import (
    ConfigurationError,
    GuardrailError,
    LimitExceededError,
    ThreadBusyError,
)
from agents_sync.events import Failed, Outcome
from agents_sync.runtime import conversation_of
from agents_sync.sessions import Recording, Session
from agents_sync.streaming import Cursor, Playback, kept_tapes
from agents_sync.web.replies import NO_CONTENT, Refusal, Reply
from agents_sync.web.reveal import Reveal
from agents_sync.web.sse.body import Body
from agents_sync.web.sse.frames import Encoder, parse_id
from agents_sync.web.sse.grace import Grace, Watcher
from agents_sync.web.sse.slots import Slots
from agents_sync.web.sse.source import FrameSource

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


@dataclass(frozen=True)
class Visit:
    """What a stream needs to know of its request."""

    method: str
    last_event_id: str | None
    worker_context: WorkerContext


@dataclass(frozen=True)
class Streams:
    """Makes the streams of one view or one set of routes.

    Its methods block on the store. Where they give no source, there is nothing to send.
    """

    heartbeat: float
    grace: float | None
    reveal: Reveal
    #: Whether a response that follows another process's run tells that process so.
    marks: bool = True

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
        run, cursor = Recording(session), parse_id(visit.last_event_id)
        if visit.method == "HEAD":
            return Reply(200, headers=HEADERS)
        if cursor is None:
            source = self.start(session, visit)
        elif conversation := _conversation_of(run):
            source = self.reconnect(conversation, cursor)
        else:
            source = self._rejoin(run, cursor)
        return self.reply(source, Encoder())

    def start(
        self, session: Session[Any], visit: Visit, slots: Slots | None = None
    ) -> FrameSource | None:
        """The frames of a new run, or of the run that has the same request."""
        run = Recording(session)
        conversation, request_id = _conversation_of(run), run.request_id
        try:
            with slots.starting(run) if slots else nullcontext():
                return self._start(run, conversation, visit)
        except (ThreadBusyError, Refusal):
            if conversation and request_id and conversation.has_taken(request_id):
                return self.follow(conversation)
            raise

    def start_unwatched(self, session: Session[Any], visit: Visit, slots: Slots) -> None:
        """Start a run that has no response of its own. Browsers may follow it, but need not."""
        run = Recording(session)
        with slots.starting(run):
            replace(self, grace=None)._start(run, _conversation_of(run), visit).close()

    def follow(
        self, conversation: Conversation, cursor: Cursor | None = None, *, turn: Head | None = None
    ) -> FrameSource | None:
        """All that follows `cursor`, or else the whole of `turn`, or else the latest run."""
        playback = conversation.play(self._rewound(cursor), turn)
        if playback is None:
            return None
        # The run's own routes may have a grace, even if these have none.
        seconds = GRACE_SECONDS if self.grace is None else self.grace
        watcher = Watcher(conversation, seconds if self.marks else None)
        return FrameSource(playback, self.reveal, watcher, had=cursor)

    def reconnect(self, conversation: Conversation, cursor: Cursor) -> FrameSource | None:
        """Resume a request that began a run. After that run's outcome, there is nothing to send."""
        return None if cursor.live is None else self.follow(conversation, cursor)

    def reply(
        self,
        source: FrameSource | None,
        encoder: Encoder,
        headers: Mapping[str, str] = HEADERS,
    ) -> Reply:
        if source is None:
            return NO_CONTENT  # At this status, EventSource stops reconnecting.
        return Reply(200, Body(source, encoder, self.heartbeat), headers)

    def _start(
        self, run: Recording, conversation: Conversation | None, visit: Visit
    ) -> FrameSource:
        grace = Grace(run.run_id, conversation, self.grace, run.abandon)
        try:
            with worker_context(visit.worker_context):
                run.start(_log_failure)
        except BaseException:
            grace.end()
            raise
        # A run's id is in logs and traces, so rejoining a run that is not stored needs a secret.
        secret = None if conversation else secrets.token_hex(16)
        kept_tapes.add(self._key(run, secret) if secret else run.run_id, run.run_id, run.tape)
        run.tape.on_end(lambda outcome: grace.end())
        grace.begin()
        watcher = Watcher(None, None, grace)
        return FrameSource(Playback.of(run.run_id, run.tape), self.reveal, watcher, secret)

    def _rejoin(self, run: Recording, cursor: Cursor) -> FrameSource | None:
        """Resume a run that is not stored. The ids of its frames begin with a secret."""
        if cursor.live is None:
            return None
        secret = cursor.run_id
        if not (found := kept_tapes.find(self._key(run, secret))):
            advice = "That run is gone, or is in another process. Ask again."
            raise Refusal(404, "not_found", advice)
        run_id, tape = found
        playback = Playback.of(run_id, tape, self._rewound(cursor._replace(run_id=run_id)))
        return FrameSource(playback, self.reveal, Watcher(None, None), secret, had=cursor)

    def _key(self, run: Recording, secret: str) -> Hashable:
        """The key of an unstored run's tape. A view with another owner or `Reveal` gets another."""
        return secret, run.request.tenant_id, run.request.user_id, self.reveal

    def _rewound(self, cursor: Cursor | None) -> Cursor | None:
        """With `Reveal(partial=True)`, go back to the model call's start to rebuild its draft."""
        return cursor._replace(live=0) if cursor and cursor.live and self.reveal.partial else cursor


def _conversation_of(run: Recording) -> Conversation | None:
    request: Any = run.request
    if request.thread_id is None:
        return None
    runtime = request.member.runtime
    return conversation_of(runtime, request.thread_id, request.tenant_id, request.user_id)


def _log_failure(outcome: Outcome) -> None:
    expected = GuardrailError | LimitExceededError
    if isinstance(outcome, Failed) and not isinstance(outcome.cause, expected):
        logger.error("Run %s failed", outcome.run_id, exc_info=outcome.cause)


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and type(value) is not bool and 0 <= value < math.inf
