"""Gathering each run's events, and exporting its spans.

That happens on the subscription's dispatcher thread, or in `ThreadTrace.close`; never in the run.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from agents_sync import events
from agents_sync._log import logger
from agents_sync.checks import UserScope
from agents_sync.errors import AgentsError, GuardrailError, ThreadNotFoundError
from agents_sync.events import DurableEvent, Event, EventHandlers
from agents_sync.runtime import Runtime
from agents_sync.sessions import Session
from agents_sync.tracing.content import content_attributes, stored_turn
from agents_sync.tracing.tree import Node, tree_of

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ImportError("Tracing needs opentelemetry-api, which the otel extra installs.") from error

OUT = TypeVar("OUT")
Log = Sequence[DurableEvent]


_CAPACITY = 2**20  # Tokens are not queued, so a slow exporter needs little memory.
_ENDINGS: dict[type[Event], str] = {
    events.RunCompleted: "completed",
    events.RunSuspended: "suspended",
    events.RunFailed: "failed",
    events.RunCancelled: "cancelled",
    events.RunTimedOut: "timed_out",
    events.Completed: "completed",
    events.Suspended: "suspended",
    events.Failed: "failed",
    events.Cancelled: "cancelled",
    events.Disconnected: "unknown",
}
_WANTED = (
    *_ENDINGS,
    events.RunStarted,
    events.RunResumed,
    events.RunRecovered,
    events.ModelCallCompleted,
    events.ToolExecuted,
    events.SubagentEnded,
    events.TaskFailed,
    events.HandedOff,
    events.GuardrailBlocked,
)


def _listener(handle: Callable[[Event], None]) -> EventHandlers[None]:
    """A listener for only the events that spans need, so that no token is queued for it."""
    handlers: EventHandlers[None] = EventHandlers()
    for kind in _WANTED:
        handlers = handlers.on(kind, handle)
    return handlers


class _Exporter:
    """Turns a run's events into spans. Their parent is the span that is current at its creation."""

    def __init__(self, provider: trace.TracerProvider | None, thread_id: str | None) -> None:
        self._tracer = trace.get_tracer("agents_sync", tracer_provider=provider)
        self._parent = context.get_current()
        self._thread_id = thread_id

    def export(
        self, log: Log, ending: Event | str, content: Callable[[], dict[str, str]] | None
    ) -> None:
        """Export one run. This never raises.

        `ending` is the event that ended the run or, if there is none, the name of its outcome.
        """
        if not log:
            return
        try:
            root = tree_of(log, next((each for each in log if not each.path), log[0]).agent_id)
            if isinstance(ending, events.Outcome):
                root.cover(root.start, time.time())
            root.error_type = _error_type(ending)
            root.attributes["agents_sync.run_id"] = log[0].run_id
            root.attributes["agents_sync.outcome"] = (
                ending if isinstance(ending, str) else _ENDINGS[type(ending)]
            )
            if content:
                with suppress(AgentsError):  # The store has closed, or the thread is gone.
                    root.attributes |= content()
            self._emit(root, self._parent)
        except Exception:
            logger.exception("Run %s could not be traced", log[0].run_id)

    def _emit(self, node: Node, parent: context.Context) -> None:
        attributes: dict[str, Any] = {
            **node.attributes,
            "gen_ai.conversation.id": self._thread_id,
            "error.type": node.error_type,
        }
        span = self._tracer.start_span(
            f"{node.operation} {node.subject}".strip(),
            parent,
            trace.SpanKind.CLIENT if node.operation == "chat" else trace.SpanKind.INTERNAL,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=_nanoseconds(node.start),
        )
        try:
            if node.error_type:
                span.set_status(trace.StatusCode.ERROR)
            for name, moment, facts in node.moments:
                span.add_event(name, facts, _nanoseconds(moment))
            for child in node.children:
                self._emit(child, trace.set_span_in_context(span, parent))
        finally:
            span.end(_nanoseconds(node.end))


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _error_type(ending: Event | str) -> str | None:
    match ending:
        case events.RunFailed(error_type=name):
            return name
        case events.Failed(cause=cause):
            return type(cause).__name__
        case events.RunTimedOut():
            return "DeadlineExceededError"
        case "interrupted":
            return "interrupted"
    return None


def trace_session(
    session: Session[OUT],
    *,
    content: bool = False,
    tracer_provider: trace.TracerProvider | None = None,
) -> Session[OUT]:
    """Trace a session's run under the current span, and return the session. This does not start it.

    The spans have been ended when `session.result()` returns. With `content`, the run's span
    holds the turn's messages, unless a guardrail blocked it.
    """
    exporter = _Exporter(tracer_provider, session.thread_id)
    log: list[DurableEvent] = []

    def handle(event: Event) -> None:
        if isinstance(event, DurableEvent):
            log.append(event)
            return
        blocked = isinstance(event, events.Failed) and isinstance(event.cause, GuardrailError)
        reason = event.finish_reason if isinstance(event, events.Completed) else None
        # A stored run whose tool is stuck has its outcome before its log has an ending.
        ending = log[-1] if log and isinstance(log[-1], events.RunEnded) else event
        messages = partial(content_attributes, session.messages, reason)
        exporter.export(log, ending, messages if content and not blocked else None)

    session.subscribe(_listener(handle), capacity=_CAPACITY)
    return session


class ThreadTrace:
    """What `trace_thread` returns. As a context manager, it is closed on exit."""

    def __init__(
        self,
        runtime: Runtime,
        thread_id: str,
        owner: Mapping[str, Any],
        after_seq: int | None,
        content: bool,
        exporter: _Exporter,
    ) -> None:
        self._runtime, self._thread_id, self._owner = runtime, thread_id, owner
        self._content = content
        self._exporter = exporter
        # Held while an event is handled. `close` reads the rest of the log itself, and `_seen`
        # stops it and the dispatcher from both handling an event. No run ever takes this lock.
        self._lock = threading.RLock()
        self._log: list[DurableEvent] = []
        self._seen = self._last_seq() if after_seq is None else after_seq
        self._closed = False
        self._subscription = runtime.subscribe(
            thread_id, _listener(self._handle), self._seen, capacity=_CAPACITY, **owner
        )

    def _last_seq(self) -> int:
        try:
            return self._runtime.status(self._thread_id, **self._owner).last_seq
        except ThreadNotFoundError:
            return 0

    def _handle(self, event: Event) -> None:
        with self._lock:
            if self._closed:
                return
            if isinstance(event, events.Disconnected):
                why = f"{event.reason} ({event.error})" if event.error else event.reason
                logger.warning("Thread %r is no longer traced: %s", self._thread_id, why)
                self._closed = True
                self._export(event)
            elif isinstance(event, DurableEvent) and event.seq > self._seen:
                self._seen = event.seq
                if self._log and self._log[0].run_id != event.run_id:
                    self._export("interrupted")
                self._log.append(event)
                if isinstance(event, events.RunEnded):
                    self._export(event)

    def _export(self, ending: Event | str) -> None:
        log, self._log = self._log, []

        def content() -> dict[str, str]:
            messages = stored_turn(self._runtime, self._thread_id, self._owner, log)
            # The log says that there is an answer, but not why the model stopped.
            answered = isinstance(ending, events.RunCompleted)
            return content_attributes(messages, "unknown" if answered else None)

        self._exporter.export(log, ending, content if self._content else None)

    def close(self) -> None:
        """Stop following. Blocks until all that has been committed so far is in ended spans."""
        self._subscription.cancel()
        ending = "unknown"
        with suppress(AgentsError):  # The runtime has closed, or the thread is gone.
            state = self._runtime.status(self._thread_id, **self._owner).state
            ending = state if state == "interrupted" else ending
            unread = self._runtime.events(self._thread_id, after_seq=self._seen, **self._owner)
            for event in unread:
                if type(event) in _WANTED:
                    self._handle(event)
        with self._lock:
            self._closed = True
            self._export(ending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def trace_thread(
    runtime: Runtime,
    thread_id: str,
    *,
    tenant_id: str | None = None,
    user_id: UserScope = ...,
    after_seq: int | None = None,
    content: bool = False,
    tracer_provider: trace.TracerProvider | None = None,
) -> ThreadTrace:
    """Trace a stored thread's runs, in whichever process, under the current span, until closed.

    It starts with what is committed next, or after `after_seq`: 0 traces the whole log. The
    thread need not exist yet. Blocks on the store, and raises `TenantMismatchError`.
    """
    exporter = _Exporter(tracer_provider, thread_id)
    return ThreadTrace(
        runtime,
        thread_id,
        {"tenant_id": tenant_id, "user_id": user_id},
        after_seq,
        content,
        exporter,
    )
