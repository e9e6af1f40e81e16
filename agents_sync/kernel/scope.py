"""Tasks: the one place where work is keyed, replayed and committed.

`Scope` is the `RunContext` that the runtime hands out. Its methods are also all that agents and
operators may know of a run.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from agents_sync import events
from agents_sync._concurrency.workers import calling_scope
from agents_sync.codec import Codec, Record, Storable, codec_for
from agents_sync.conversations.admission import ANSWER, answer_key
from agents_sync.conversations.journal import INPUT_TASK
from agents_sync.errors import UsageError
from agents_sync.events import Pending
from agents_sync.frozen import copy_with
from agents_sync.kernel.answers import Answer, Suspension
from agents_sync.kernel.context import Member, RunContext
from agents_sync.kernel.history import NO_HISTORY, History
from agents_sync.kernel.journal import Draft
from agents_sync.kernel.parallel import MAX_WORKERS, on_workers, run_parallel
from agents_sync.kernel.place import Place, plain_data
from agents_sync.kernel.task import Task
from agents_sync.model import CancelToken, File, Message

T = TypeVar("T")
IN = TypeVar("IN")
OUT = TypeVar("OUT")

_PENDING = Record(Pending)


@dataclass(eq=False, repr=False)
class Scope(Place):
    history: History = NO_HISTORY
    attachments: tuple[File, ...] = ()
    approved_by: str | None = None
    #: Whether the messages made here go into the conversation. Only the outermost agent's do.
    writes_history: bool = False
    #: Whether output guardrails, here or further out, have yet to see the text written here.
    guarded: bool = False
    #: For each agent that has delegated on the way here, outermost first: its check on how many
    #: levels lie below it.
    depth_checks: tuple[Callable[[int], None], ...] = ()
    #: How many members, and tasks of each name, have begun here.
    begun: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def of(ctx: RunContext) -> "Scope":
        if not isinstance(ctx, Scope):
            raise UsageError("Only the runtime calls `run`. Use invoke(), or ctx.run(member, ...).")
        return ctx

    @property
    def depth(self) -> int:
        return len(self.depth_checks)

    @property
    def outermost(self) -> Member[Any, Any]:
        """The runnable that the caller invoked."""
        return self._run.request.member

    def may_answer_with(self, output: Codec[Any]) -> bool:
        """Whether a value of this type that is written here can be a draft of the run's answer."""
        return not self.depth and output.form == self.outermost._output.form

    def call(self, work: Callable[["Scope"], T]) -> T:
        """Call `work` with this scope, which is then the caller of any run that it starts."""
        reset = calling_scope.set(self)
        try:
            return work(self)
        finally:
            calling_scope.reset(reset)

    # Tasks

    def add_message(self, message: Message) -> None:
        if self.writes_history:
            self.in_task().messages.append(message)

    def note_not_run(self, call_id: str) -> None:
        """Record that a call is suspending before it has begun, in case the turn is withdrawn."""
        if self.writes_history:
            self._run.journal.not_run.append(call_id)

    def show_draft(self, pieces: list[str]) -> None:
        """`pieces` is a model call's text so far. The caller goes on appending to it."""
        if not self.parents and not self.writes_prompt:
            task = self.in_task().key if self.writes_history else None
            self._run.journal.draft = Draft(pieces, not (self.guarded or self.depth), task)

    def read_file(self, record: Mapping[str, Any]) -> File:
        """A file of a task's stored result."""
        return self._run.journal.read_file(record)

    @contextmanager
    def retryable(self) -> Iterator[None]:
        """If the block fails, doing it again replays the tasks that it finished."""
        begun = dict(self.begun)
        try:
            yield
        except Exception:
            self.begun.clear()
            self.begun.update(begun)
            raise

    def _position(self, name: str) -> int:
        position = self.begun.get(name, 0)
        self.begun[name] = position + 1
        return position

    def task(self, name: str, work: Callable[[RunContext], T], result_type: Any) -> T:
        if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w.-]{0,99}", name):
            raise UsageError(f"A task's name is a word such as 'fetch-page', not {name!r}.")

        def guarded(scope: Scope) -> T:
            with scope.user_code():
                return work(scope)

        codec: Storable[T] = codec_for(result_type)
        return self.perform(name, guarded, codec)

    def recall(self, name: str, codec: Storable[T]) -> tuple[T] | None:
        """The result that was committed here under `name`, in a tuple, if there is one."""
        found = self._run.journal.recall("/".join((*self.prefix, name)), codec)
        if found and self.span:
            self.span.note_replay()
        return found

    def remember(self, name: str, value: T, codec: Storable[T]) -> None:
        """Commit a value for `recall`, with no task around it."""
        result = self._run.journal.result(value, codec)
        self._run.commit([], {"/".join((*self.prefix, name)): result})

    def perform(self, name: str, work: Callable[["Scope"], T], codec: Storable[T]) -> T:
        """Run a task and commit it, unless it has been committed before."""
        if position := self._position(name):
            name = f"{name}#{position}"
        if found := self.recall(name, codec):
            return found[0]
        prefix, journal = (*self.prefix, name), self._run.journal
        task = Task("/".join(prefix))
        waiting = journal.recall(f"{task.key}?", _PENDING)
        if waiting and not journal.recall(answer_key(waiting[0].id), ANSWER):
            raise Suspension(waiting)
        task.waited_for = waiting[0] if waiting else None
        if task.key != INPUT_TASK:  # Even a cancelled turn stores its input, to be recoverable.
            self.token.check()
        if self.span:
            self.span.open()
        scope = copy_with(self, prefix=prefix, current=task, prompt=None, begun={})
        began = time.monotonic()
        try:
            result = journal.result(scope.call(work), codec, task.messages)
            if task.cuts:
                result = copy_with(result, cuts=task.cuts)
        except Suspension:
            item = task.waits_for
            results = {f"{task.key}?": journal.result(item, _PENDING)} if item else {}
            self._run.commit(task.own_events(), results)
            raise
        except BaseException as error:
            if isinstance(error, Exception) and not journal.is_block(error):
                scope.record(
                    events.TaskFailed,
                    task_id=task.id,
                    task=task.key,
                    error_type=type(error).__name__,
                    tool_name=task.call.get("tool_name"),
                    duration=time.monotonic() - began,
                )
            journal.defer(task.own_events())
            raise
        self._run.commit(list(task.events), {task.key: result})
        value: T = result.value
        return value

    # Suspension

    def _pending_id(self, slot: str) -> str:
        key = f"{self._run.journal.turn_id}:{self.in_task('wait for an answer').key}?{slot}"
        return hashlib.sha256(key.encode()).hexdigest()[:16]

    def answer(self, slot: str) -> Answer | None:
        """The answer that the current task got when it suspended at `slot`."""
        found = self._run.journal.recall(answer_key(self._pending_id(slot)), ANSWER)
        return found[0] if found else None

    def suspension(
        self, slot: str, kind: Literal["approval", "question"], **fields: Any
    ) -> Suspension:
        task = self.in_task()
        where = {"id": self._pending_id(slot), "agent_id": self.agent_id, "path": self.path}
        task.waits_for = Pending(kind=kind, **{**where, **task.call, **fields})
        return Suspension([task.waits_for])

    def ask(self, question: object) -> Any:
        task = self.in_task("ask")
        task.questions += 1
        slot = str(task.questions)
        if answer := self.answer(slot):
            return answer.value
        raise self.suspension(slot, "question", question=plain_data("question", question))

    # Workers

    def _job(self, work: Callable[["Scope"], T]) -> Callable[[CancelToken], T]:
        return lambda token: copy_with(self, token=token).call(work)

    def in_parallel(
        self, works: Sequence[Callable[["Scope"], T]], limit: int = MAX_WORKERS
    ) -> list[T]:
        """Call each with a copy of this scope, `limit` at a time. A failure cancels the rest."""
        return run_parallel(self._run, self.token, list(map(self._job, works)), limit)

    def on_worker(self, work: Callable[["Scope"], T], timeout: float | None = None) -> T:
        """Call `work` on a worker. After `timeout`, cancel it and raise `WorkersTimedOut`."""
        return on_workers(self._run, self.token, [self._job(work)], timeout=timeout)[0]

    # Members

    def child(self, name: str, *, history: bool = False) -> "Scope":
        """The scope of the next member to run here."""
        path = (*self.prefix, str(self._position("")))
        return copy_with(
            self,
            agent_id=name,
            path=path,
            prefix=path,
            current=None,
            history=self.history if history else NO_HISTORY,
            attachments=self.attachments if history else (),
            writes_history=False,
            begun={},
        )

    def enter(self, member: Member[Any, OUT], input: object) -> OUT:
        """Run a member in this scope, which is its own, checking its input and its output."""
        self.token.check()
        value = member._receive(input)
        if member._guards_input:
            guard = partial(member._guard_input, value=value)
            value = self.perform(INPUT_TASK, guard, member._input)
        return member._deliver(self.call(lambda scope: member.run(scope, value)))

    def run(
        self,
        member: Member[IN, OUT],
        input: IN,
        *,
        history: bool = False,
        prompt: str | None = None,
    ) -> OUT:
        scope = self.child(member.name, history=history)
        scope.prompt = self.prompt if prompt is None else prompt
        return scope.enter(member, input)

    def run_all(
        self, members: Sequence[tuple[Member[Any, OUT], Any]], *, history: bool = False
    ) -> list[OUT]:
        def job(member: Member[Any, OUT], input: object) -> Callable[[CancelToken], OUT]:
            child = self.child(member.name, history=history)
            return child._job(lambda scope: scope.enter(member, input))

        return run_parallel(self._run, self.token, [job(*pair) for pair in members])
