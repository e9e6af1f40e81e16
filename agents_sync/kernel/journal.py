"""A turn's task results and durable events: committed together, then published."""

import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from agents_sync.codec import Record, Storable
from agents_sync.errors import GuardrailError
from agents_sync.events import (
    Completed,
    DurableEvent,
    Outcome,
    RunOpened,
    RunRecovered,
    RunResumed,
    RunStarted,
)
from agents_sync.events.durable import Spent, last_event
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel.answers import Answer
from agents_sync.kernel.request import RequestKind
from agents_sync.model import File, Message
from agents_sync.model.cancel import Interrupted
from agents_sync.model.history import NO_HISTORY, Cut, History
from agents_sync.model.turns import Draft, Ending, well_formed
from agents_sync.streaming.broadcaster import Broadcaster

T = TypeVar("T")
Path = tuple[str, ...]

#: The key of the task that guards and stores a runnable's input.
INPUT_TASK = "input"
ANSWER = Record(Answer)

_FIRST_EVENTS = {"new": RunStarted, "resume": RunResumed, "recover": RunRecovered}


def answer_key(pending_id: str) -> str:
    """The key under which the answer to a pending item is committed."""
    return f"!{pending_id}"


def new_id() -> str:
    return os.urandom(12).hex()


@frozen()
class TaskResult:
    """A task's result, its stored form, and what it adds to the conversation."""

    value: Any
    stored: Any = None
    messages: Sequence[Message] = ()
    #: The history's cuts that the task has moved, by their keys.
    cuts: Mapping[str, Cut] | None = None


class Commit(NamedTuple):
    events: Sequence[DurableEvent]
    results: Mapping[str, TaskResult]
    #: The deferred events that this commit includes, as they were before numbering.
    deferred: Sequence[DurableEvent]


class Journal:
    """What a run has finished. The run calls `open`, then `commit` for each task, then `close`.

    This class keeps it in memory. `conversations.journal.StoredJournal` adds a store.
    """

    _broadcaster: Broadcaster

    def __init__(self) -> None:
        self.turn_id = new_id()
        self._ids = itertools.count(int(new_id(), 16) >> 1)
        self.history = NO_HISTORY
        #: What this run's own guardrails raised. Another run's block is an error like any other.
        self.blocks: list[GuardrailError] = []
        #: The block that nothing caught. It erases the turn, even if the run was stopped meanwhile.
        self.blocked_by: GuardrailError | None = None
        #: The turn's first messages, if they existed before the run did. Only the outermost
        #: agent's guardrails have seen them.
        self.given: Sequence[Message] = ()
        self.draft = Draft()
        self.answer: TaskResult | None = None
        self.finish_reason = "stop"
        #: The ids of the tool calls that this run has suspended before they began.
        self.not_run: list[str] = []
        self._agent_id = self._run_id = ""
        # Guards all below. It is the run's own, and is held across the write, so that events are
        # numbered, committed and published in one order however many workers commit.
        self._lock = threading.RLock()
        self._seq = 0
        self._closed = False
        self._deferred: list[DurableEvent] = []
        self._in_doubt: Commit | None = None
        self._results: dict[str, Any] = {}
        self.spent = Spent()
        self.messages: list[Message] = []
        self.ending = Ending()

    def next_id(self) -> str:
        """Return an id for one of the run's tasks or messages. Any thread may call this.

        They count up from a random number. `new_id` gives up the GIL, which in the middle of a turn
        costs two switches of thread.
        """
        return f"{next(self._ids):024x}"

    def attach(self, run: Any) -> None:
        self._agent_id, self._run_id = run.request.member.name, run.id
        self._broadcaster = run.broadcaster

    def open(self, run: Any) -> Outcome | None:
        """Admit the `Run`'s request, or raise. A repeated request gives its first outcome."""
        self.attach(run)
        earlier_outcome = self._open(run)
        if earlier_outcome is None:
            request = run.request
            opened = copy_with(
                self._first_event(request.kind),
                thread_id=request.thread_id,
                tenant_id=request.tenant_id,
                user_id=request.user,
                about=request.about,
            )
            self.defer([self._stamp(opened)])
        return earlier_outcome

    def _open(self, run: Any) -> Outcome | None:
        run.request = run.request.validated()
        self.history = History(well_formed(run.request.history or ()))
        return None

    def limit_waits(self, run: Any) -> AbstractContextManager[None]:
        """Return the block in which the run uses its journal. A subclass limits its waits there."""
        return nullcontext()

    def before_executing(self, run: Any) -> None:
        """Do what must come before the run's own code, on the thread that will execute it."""

    def result(self, value: T, codec: Storable[T], messages: Sequence[Message] = ()) -> TaskResult:
        return TaskResult(value, messages=messages)

    def has(self, key: str) -> bool:
        return key in self._results

    def finished(self) -> list[str]:
        """The keys of the finished tasks."""
        return list(self._results)

    def recall(self, key: str, codec: Storable[T]) -> tuple[T] | None:
        """Return a finished task's result in a tuple, since the result may itself be `None`."""
        return (self._results[key],) if key in self._results else None

    def read_file(self, record: Mapping[str, Any]) -> File:
        raise NotImplementedError("Only a stored turn has records.")

    def kept_messages(self) -> tuple[Message, ...]:
        """The turn's messages so far, as they would go into a history."""
        return copy_with(self.ending, not_run=self.not_run).applied_to(self.messages)

    def is_block(self, error: BaseException) -> bool:
        return any(error is block for block in self.blocks)

    def defer(self, events: Sequence[DurableEvent]) -> None:
        """Add these events to the next commit, so that they are stored only if it succeeds."""
        with self._lock:
            self.spent.add(events)
            self._deferred += events

    def commit(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        with self._lock:
            if self._closed:
                raise Interrupted
            self.spent.add(events)
            commit = self._begin(events, results)
            self._write(commit)
            self._apply(commit)

    def close(self, outcome: Outcome | None, *, timed_out: bool = False) -> None:
        """Make the last commit, unless it has been made. With no `outcome`, write nothing."""
        with self._lock:
            was_open, self._closed = not self._closed, True
            if was_open and outcome:
                commit = self._begin([*map(self._stamp, self._last_events(outcome, timed_out))], {})
                self._note_ending(outcome)
                self._write_last(commit.events, outcome)
                self._apply(commit)

    def _stamp(self, event: DurableEvent) -> DurableEvent:
        return copy_with(event, agent_id=self._agent_id, run_id=self._run_id)

    def _first_event(self, kind: RequestKind) -> RunOpened:
        return _FIRST_EVENTS[kind]()

    def _last_events(self, outcome: Outcome, timed_out: bool) -> Sequence[DurableEvent]:
        return [last_event(outcome, timed_out)]

    def _note_ending(self, outcome: Outcome) -> None:
        """Note what the ending adds to the turn's messages. A blocked turn keeps none."""
        if self.blocked_by:
            self.messages = []
        elif isinstance(outcome, Completed) and self.answer:
            self.messages += self.answer.messages
        else:
            self.ending = self.draft.ending(outcome, finished=self._results)

    def _begin(self, events: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> Commit:
        """Number a commit's events. If the previous commit raised, first see if it was written."""
        if doubt := self._in_doubt:
            if self._was_written(doubt.events):
                self._apply(doubt)
            else:
                self._in_doubt = None
        now = time.time()
        numbered = [
            copy_with(event, seq=seq, time=event.time or now)
            for seq, event in enumerate([*self._deferred, *events], self._seq + 1)
        ]
        self._in_doubt = Commit(numbered, results, tuple(self._deferred))
        return self._in_doubt

    def _apply(self, commit: Commit) -> None:
        """Take in a commit that has been written, and publish its events. This can be repeated."""
        if commit.events:
            self._seq = commit.events[-1].seq
        written = set(map(id, commit.deferred))
        self._deferred = [event for event in self._deferred if id(event) not in written]
        for key, result in commit.results.items():
            if result.cuts:
                self.history.cuts = {**self.history.cuts, **result.cuts}
            if key not in self._results:
                self.messages += result.messages
            self._results[key] = result.value
        self._in_doubt = None
        self._broadcaster.send_durable(commit.events)

    def _was_written(self, events: Sequence[DurableEvent]) -> bool:
        return False

    def _write(self, commit: Commit) -> None:
        """Make a task's commit durable. This class keeps it only in memory."""

    def _write_last(self, events: Sequence[DurableEvent], outcome: Outcome) -> None:
        """Make the run's last commit durable. This class keeps it only in memory."""
