"""Threads and turns as the web layer sees them. Only this module reads private attributes."""

import json
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from agents_sync.agent.agent import Agent
from agents_sync.agent.tools.approval import as_shown
from agents_sync.compose.runnable import Runnable
from agents_sync.compose.structure import walk
from agents_sync.conversations.playing import play
from agents_sync.conversations.records import Head, read_events, read_head
from agents_sync.errors import AnswerError, ThreadStateError
from agents_sync.events import DurableEvent, Event, Outcome, Pending
from agents_sync.model import Message
from agents_sync.runtime import Runtime
from agents_sync.store.base import Store, ThreadRow
from agents_sync.streaming import Cursor, Playback, Recording, Wake
from agents_sync.streaming.session import Session
from agents_sync.streaming.stream import Stream
from agents_sync.web.sse.frames import Json

_FIRST_COMMIT_SECONDS = 5.0


def store_of(runtime: Runtime) -> Store:
    """Raises `ConfigurationError` if it has none."""
    return runtime._storage.store


class FollowedTurn:
    """What `Runtime.follow` gives, read without blocking, since a response sends heartbeats."""

    def __init__(self, stream: Stream[Any]) -> None:
        self._mailbox = stream._mailbox
        self.close = stream.close

    def take(self, wake: Wake) -> list[Event]:
        """All the events that are ready. If there is none, `wake` is called when there is."""
        events: list[Event] = []
        while not self._mailbox.over and (ready := self._mailbox.poll(lambda _: wake())):
            events += ready
        return events


@dataclass(frozen=True)
class Thread:
    """A stored thread, as one tenant sees it. Its methods block on the store."""

    runtime: Runtime
    id: str
    tenant_id: str | None

    @classmethod
    def of(cls, run: Recording) -> Self | None:
        request: Any = run.request
        thread_id, tenant_id = request.thread_id, request.tenant_id
        return cls(request.member.runtime, thread_id, tenant_id) if thread_id else None

    def play(self, cursor: Cursor | None, turn: Head | None) -> Playback | None:
        return play(self.runtime._storage, self.row(), cursor, turn)

    def mark_watched(self, seconds: float) -> None:
        self.store.mark_watched(self.row().incarnation, seconds)

    def is_watched(self) -> bool:
        row = self.store.thread(self.id)
        return row is not None and row.watched

    @property
    def store(self) -> Store:
        return store_of(self.runtime)

    @property
    def has_relay(self) -> bool:
        return self.runtime._storage.relay is not None

    def row(self) -> ThreadRow:
        return self.runtime._get(self.id, self.tenant_id)

    def turn(self, request_id: str) -> Head | None:
        """The turn that a request began, if the thread is there and has one."""
        row = self.runtime._find(self.id, self.tenant_id)
        return read_head(self.store.request(row.incarnation, request_id)) if row else None

    def history(self) -> list[Message]:
        """A file's bytes are read only when they are used."""
        return self.runtime._history(self.id, self.tenant_id)

    def rewind(self, keep_turns: int) -> None:
        """Remove all later turns. If there are none, the thread may be busy or missing."""
        if [message.role for message in self.history()].count("user") > keep_turns:
            self.runtime._rewind(self.id, self.tenant_id, lambda count: count - keep_turns)

    def events(self, row: ThreadRow, after_seq: int, up_to: float = math.inf) -> list[DurableEvent]:
        """Part of the log, as far as it went when `row` was read."""
        return list(read_events(self.store, row.incarnation, after_seq, min(up_to, row.last_seq)))

    def follow(self, after_seq: int, request_id: str | None = None) -> FollowedTurn:
        follow, tenant_id = self.runtime.follow, self.tenant_id
        return FollowedTurn(follow(self.id, request_id, tenant_id=tenant_id, after_seq=after_seq))

    def turns(self) -> list[Head]:
        """The heads of all its turns, in order."""
        row = self.runtime._find(self.id, self.tenant_id)
        texts = [*self.store.requests(row.incarnation).values(), row.head] if row else []
        heads = {head.turn_id: head for head in map(read_head, texts) if head}
        found = [head for head in heads.values() if head.state != "new"]
        return sorted(found, key=lambda head: head.seq_before_turn)

    def latest_turn(self) -> Head | None:
        """If a run has claimed the thread but not yet committed, this waits for its commit."""
        row = self.runtime._find(self.id, self.tenant_id)
        head = read_head(row.head) if row else None
        if row and row.held and not (head and head.state in ("running", "queued")):
            self._wait_for_commit(row)
            return read_head(self.row().head)
        return head

    def is_under_way(self, turn: Head) -> bool:
        """Whether a run has the turn, or a worker will run it."""
        row = self.row()
        head = read_head(row.head)
        if head is None or head.turn_id != turn.turn_id:
            return False
        return (row.held and head.state == "running") or bool(head.queued_as and head.is_unfinished)

    def has_taken(self, request_id: str) -> bool:
        """Whether the latest turn is that request's, and needs no new run."""
        head = self.latest_turn()
        if head is None or head.request_id != request_id:
            return False
        if self.is_under_way(head):
            return True
        return not (self.row().held or ((turn := self.turn(request_id)) and turn.can_continue))

    def _wait_for_commit(self, row: ThreadRow) -> None:
        ready, limit = threading.Event(), time.monotonic() + _FIRST_COMMIT_SECONDS
        try:
            turn = self.follow(row.last_seq)
        except ThreadStateError:  # The run has gone, and stored nothing.
            return
        while not any(isinstance(each, DurableEvent | Outcome) for each in turn.take(ready.set)):
            if not ready.wait(limit - time.monotonic()):
                break
            ready.clear()
        turn.close()


def turn_session(
    agent: Runnable[Any, Any], input: object, keep_turns: int | None, options: Json
) -> Session[Any]:
    """`agent.session`, for a turn that replaces those after `keep_turns`."""
    session = agent.session(input, **options)
    session._run.request = replace(session._run.request, keep_turns=keep_turns)
    return session


def submit_turn(
    agent: Runnable[Any, Any], input: object, keep_turns: int | None, options: Json
) -> None:
    """The same for `agent.submit`. The `options` must have a `request_id`."""
    agent._submit("new", input=input, keep_turns=keep_turns, options=options)


def edited(outermost: Runnable[Any, Any], item: Pending, arguments: object) -> list[Pending]:
    """`item` with the arguments that an edit gives its tool: converted, and with their defaults.

    There is one for each tool that the item may mean. Raises `AnswerError` if the edit fits none.
    """
    if not isinstance(arguments, dict):
        raise AnswerError("An edit's arguments must be an object.")
    outermost._check_edit(item, arguments)
    readings = []
    for agent in walk(outermost):
        for tool in agent._tools_for(item) if isinstance(agent, Agent) else ():
            with suppress(ValueError):
                readings.append(as_shown(tool.arguments.parse(json.dumps(arguments))))
    return [replace(item, arguments=each) for each in readings or [arguments]]


def submit_recovery(agent: Runnable[Any, Any], thread: Thread, timeout: float | None) -> None:
    agent._submit_recovery(thread.id, tenant_id=thread.tenant_id, timeout=timeout)


def holding_output(outermost: Runnable[Any, Any]) -> frozenset[str]:
    """The agents that show no text but a checked answer. A handoff passes that rule on."""
    agents = [each for each in walk(outermost) if isinstance(each, Agent)]
    return frozenset(each.name for agent in agents if agent._hold_output for each in walk(agent))
