"""Running the messages that wait in inboxes, for routes whose runtime has no queue.

The message is in the store, but its request's `context` is only here. One thread lives while any
message waits, and looks at each one's conversation now and then. Starting a run calls the
application's code, so that gets a short-lived thread.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agents_sync import errors
from agents_sync._concurrency.django_state import capture_locale
from agents_sync._concurrency.workers import Background, spawn
from agents_sync._log import logger
from agents_sync.compose.runnable import Runnable
from agents_sync.conversations import Conversation
from agents_sync.sessions import Session
from agents_sync.web.replies import Refusal
from agents_sync.web.routes.records import visitors_items
from agents_sync.web.sse.slots import Slots
from agents_sync.web.sse.streams import Streams, Visit

# A message behind a running turn is polled often. Behind an approval, which may take days, the
# interval grows.
_OFTEN_SECONDS = 0.1
_RARELY_SECONDS = 30.0
#: A message that could have begun this long ago has lost the process that took it.
ORPHANED_SECONDS = _RARELY_SECONDS + 5


@dataclass(eq=False)
class _Waiting:
    conversation: Conversation
    request_id: str
    make_context: Callable[[], object]
    visit: Visit
    #: How long its turn must have been able to begin, before this process runs it.
    patience: float
    activate_locale: Callable[[], None] = field(default_factory=capture_locale)
    since: float = field(default_factory=time.monotonic)
    due: float = 0.0
    starting: bool = False


class FollowUps:
    """Starts the turns of waiting messages. Each runs to its end, even if no browser watches."""

    def __init__(self, agent: Runnable[Any, Any], streams: Streams, slots: Slots) -> None:
        self._agent = agent
        self._streams = streams
        self._slots = slots
        self._thread = Background("follow-ups", self._step)
        self._lock = threading.Lock()  # Guards _waiting.
        self._waiting: dict[str, dict[str, _Waiting]] = {}

    def add(
        self,
        conversation: Conversation,
        request_id: str,
        make_context: Callable[[], object],
        visit: Visit,
        patience: float = 0.0,
    ) -> None:
        """Run a stored message when its turn comes. If added twice, the lower `patience` wins."""
        visit = Visit("POST", None, visit.worker_context)  # The request itself is not kept.
        with self._lock:
            others = self._waiting.setdefault(conversation.thread_id, {})
            if request_id not in others or patience < others[request_id].patience:
                others[request_id] = _Waiting(
                    conversation, request_id, make_context, visit, patience
                )
        self._thread.start()
        self._thread.wake()

    def notice(self, conversation: Conversation) -> None:
        """Look at a conversation's messages now, since it may have changed."""
        with self._lock:
            waiting = list(self._waiting.get(conversation.thread_id, {}).values())
        for each in waiting:
            each.due = 0.0
            self._thread.wake()

    def _step(self) -> float | None:
        for each in self._everyone():
            if each.due <= time.monotonic() and not self._look_at(each):
                self._remove(each)
        dues = [each.due for each in self._everyone()]
        return max(min(dues) - time.monotonic(), 0) if dues else None

    def _everyone(self) -> list[_Waiting]:
        with self._lock:
            return [each for some in self._waiting.values() for each in some.values()]

    def _look_at(self, waiting: _Waiting) -> bool:
        """Start the message's turn if that comes next, and return whether the message waits."""
        now, request_id = time.monotonic(), waiting.request_id
        # This comes before the read, so that a `notice` during the read is not overwritten.
        waiting.due = now + min(max((now - waiting.since) / 20, _OFTEN_SECONDS), _RARELY_SECONDS)
        try:
            status = waiting.conversation.status()
            is_queued = (status.state, status.request_id) == ("queued", request_id)
            dues = [item.due for item in visitors_items(status) if item.request_id == request_id]
            if not (is_queued or dues):
                return False
            idle = time.time() - max([status.updated_at, *dues])
            if status.state == "running":
                waiting.since, waiting.due = now, min(waiting.due, now + _OFTEN_SECONDS)
            elif not (waiting.starting or (waiting.patience and idle < waiting.patience)):
                run = waiting.conversation.next_run(self._agent, request_id, waiting.make_context)
                if run:
                    waiting.starting = True
                    spawn("follow-up", partial(self._start, waiting, Session(run)))
        except errors.StoreError as error:
            logger.warning("Could not see whether a follow-up may start: %s", error)
        except errors.AgentsError:  # The conversation is gone or moved, or the runtime has closed.
            return False
        return True

    def _start(self, waiting: _Waiting, session: Session[Any]) -> None:
        """Start the turn. If it is refused, the message still waits, and is tried again."""
        try:
            waiting.activate_locale()
            with suppress(Refusal, errors.AgentsError):
                self._streams.start_unwatched(session, waiting.visit, self._slots)
        finally:
            waiting.starting = False

    def _remove(self, waiting: _Waiting) -> None:
        with self._lock:
            others = self._waiting[waiting.conversation.thread_id]
            if others[waiting.request_id] is waiting:
                del others[waiting.request_id]
            if not others:
                del self._waiting[waiting.conversation.thread_id]
