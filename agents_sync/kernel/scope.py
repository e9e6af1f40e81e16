"""`Scope`: a position in a run, and the one place where work is keyed, replayed and committed.

A scope is the `RunContext` that the runtime hands out. Each member and each task gets a copy of its
caller's scope, with a longer `prefix`. A task's key is that prefix, so it is the same in every run
of a turn.

`perform` is durable execution: it returns a task's stored result if there is one, and otherwise
does the work and commits the result together with the task's events and messages.
"""

import hashlib
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

from agents_sync import events
from agents_sync._concurrency.workers import Quota, calling_scope
from agents_sync.checks import check_expiry, own_copy
from agents_sync.codec import Record, Storable, codec_for
from agents_sync.errors import GuardrailError, InputError, UsageError
from agents_sync.events import DurableEvent, LiveEvent, Nested, Pending, UserEvent
from agents_sync.events.event_type import plain_data, user_fields
from agents_sync.frozen import copy_with
from agents_sync.kernel.answers import Answer, NoReplyError, Suspension
from agents_sync.kernel.context import Member, RunContext
from agents_sync.kernel.journal import ANSWER, INPUT_TASK, Journal, Path, answer_key
from agents_sync.kernel.parallel import MAX_WORKERS, on_workers
from agents_sync.kernel.run import Run
from agents_sync.model import CancelToken, File, Message, ModelClient
from agents_sync.model.history import NO_HISTORY, Cut, History
from agents_sync.model.turns import Draft

T = TypeVar("T")
IN = TypeVar("IN")
OUT = TypeVar("OUT")

_PENDING = Record(Pending)


@dataclass(eq=False, repr=False)
class Task:
    """What one execution of a task has gathered, to be committed with its result."""

    key: str
    id: str
    events: list[DurableEvent] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    cuts: Mapping[str, Cut] | None = None
    #: The item that an earlier execution suspended for. It has been answered since.
    waited_for: Pending | None = None
    questions: int = 0
    waits_for: Pending | None = None
    #: If this task is a tool call: the fields with which a `Pending` describes that call.
    call: dict[str, Any] = field(default_factory=dict)
    #: If this task is a model call: the provider, model and server of its latest attempt.
    destination: Mapping[str, Any] | None = None
    #: Weak references to the replies that its code has streamed through `ctx.accounted`.
    streams: list[Callable[[], Generator[Any, None, None] | None]] = field(default_factory=list)

    def close_streams(self) -> None:
        """End the calls of a failed task. Its error's traceback would keep them open."""
        for reference in self.streams:
            if stream := reference():
                with suppress(ValueError):  # Another thread is reading it.
                    stream.close()

    def own_events(self) -> list[DurableEvent]:
        """The events to keep even if the task does not finish, such as those for tokens spent."""
        return [event for event in self.events if not isinstance(event, UserEvent)]


class SkillSpan:
    """A block between `SkillStarted` and `SkillCompleted`.

    In a replay it opens only when new work begins, so finished skills send no events.
    """

    def __init__(self, announce: Callable[[], object], outer: "SkillSpan | None") -> None:
        self._announce = announce
        self.outer = outer
        self.opened = self.replayed = False
        # Guards `opened`. It is held while `SkillStarted` is sent, so that no parallel member's
        # event can overtake that. An inner span's lock is taken before an outer span's.
        self._lock = threading.RLock()

    def open(self) -> None:
        """Announce this block and those around it, outermost first, each once."""
        with self._lock:
            if not self.opened:
                if self.outer:
                    self.outer.open()
                self._announce()
                self.opened = True


@dataclass(eq=False, repr=False)
class Scope(RunContext):
    """The agent and the task that are running at one position, and what they inherit."""

    _run: Run
    token: CancelToken
    agent_id: str
    path: Path = ()
    #: The start of the key of every task that begins here.
    prefix: Path = ()
    current: Task | None = None
    #: How many members, and tasks of each name, have begun here.
    begun: dict[str, int] = field(default_factory=dict)
    span: SkillSpan | None = None
    quota: Quota | None = None
    approved_by: str | None = None
    #: Each raises if a budget, here or further out, allows no further model call.
    cost_checks: tuple[Callable[[], None], ...] = ()
    #: Whether a budget, here or further out, limits tokens or cost.
    budgeted: bool = False

    # What the agent here reads.
    history: History = NO_HISTORY
    attachments: tuple[File, ...] = ()
    #: The prompt that a `wrap` gives the agents here, in place of their own.
    prompt: str | None = None

    # Where the text that it writes goes.
    #: Whether its messages go into the conversation. Only the outermost agent's do.
    writes_history: bool = False
    #: Whether its output is the run's output, so that its text belongs in views of the answer.
    answering: bool = True
    #: Whether its text is the prompt for another agent.
    writes_prompt: bool = False
    #: Whether output guardrails, here or further out, have yet to see its text.
    guarded: bool = False

    # The agents that have delegated on the way here.
    #: For each subagent that this is within, innermost first: its parent's scope and its name.
    parents: tuple[tuple["Scope", str], ...] = ()
    #: For each delegating agent, outermost first: its check on how many levels lie below it.
    depth_checks: tuple[Callable[[int], None], ...] = ()

    def __repr__(self) -> str:
        return f"RunContext(agent_id={self.agent_id!r}, run_id={self.run_id!r}, path={self.path})"

    @property
    def context(self) -> Any:
        return self._run.request.context

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def thread_id(self) -> str | None:
        return self._run.request.thread_id

    @property
    def tenant_id(self) -> str | None:
        return self._run.request.tenant_id

    @property
    def user_id(self) -> str | None:
        return self._run.request.user

    @property
    def about(self) -> str | None:
        return self._run.request.about

    @property
    def idempotency_key(self) -> str:
        return f"{self._run.journal.turn_id}:{'/'.join(self.prefix)}"

    @staticmethod
    def of(ctx: RunContext) -> "Scope":
        if not isinstance(ctx, Scope):
            raise UsageError("Only the runtime calls `run`. Use invoke(), or ctx.run(member, ...).")
        return ctx

    @property
    def journal(self) -> Journal:
        return self._run.journal

    @property
    def outermost(self) -> Member[Any, Any]:
        """The runnable that the caller invoked."""
        return self._run.request.member

    def call(self, work: Callable[["Scope"], T]) -> T:
        """Call `work` with this scope, which is then the caller of any run that it starts."""
        reset = calling_scope.set(self)
        try:
            return work(self)
        finally:
            calling_scope.reset(reset)

    # Tasks

    def perform(self, name: str, work: Callable[["Scope"], T], codec: Storable[T]) -> T:
        """Run a task and commit it, unless it has been committed before."""
        if position := self._position(name):
            name = f"{name}#{position}"
        if found := self.recall(name, codec):
            return found[0]
        prefix, journal = (*self.prefix, name), self._run.journal
        task = Task("/".join(prefix), journal.next_id())
        waiting = journal.recall(f"{task.key}?", _PENDING)
        if waiting and not journal.recall(answer_key(waiting[0].id), ANSWER):
            raise Suspension(waiting)
        task.waited_for = waiting[0] if waiting else None
        if task.key != INPUT_TASK:  # Even a cancelled turn stores its input, to be recoverable.
            self.token.check()
        if self.span:
            self.span.open()
        scope = copy_with(self, prefix=prefix, current=task, prompt=None, begun={})
        began, caller = time.monotonic(), calling_scope.set(scope)
        try:
            result = journal.result(work(scope), codec, task.messages)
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
                    **task.destination or {},
                )
            journal.defer(task.own_events())
            task.close_streams()
            raise
        finally:
            calling_scope.reset(caller)
        self._run.commit(list(task.events), {task.key: result})
        value: T = result.value
        return value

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
        span = self.span if found else None
        while span:
            span.replayed, span = True, span.outer
        return found

    def has_finished(self, name: str) -> bool:
        """Whether the next task of this name has been committed already."""
        name = f"{name}#{position}" if (position := self.begun.get(name)) else name
        return self._run.journal.has("/".join((*self.prefix, name)))

    def remember(self, name: str, value: T, codec: Storable[T]) -> None:
        """Commit a value for `recall`, with no task around it."""
        result = self._run.journal.result(value, codec)
        self._run.commit([], {"/".join((*self.prefix, name)): result})

    def _position(self, name: str) -> int:
        position = self.begun.get(name, 0)
        self.begun[name] = position + 1
        return position

    def in_task(self, action: str = "do this") -> Task:
        if self.current is None:
            raise UsageError(
                f"Only a task can {action}, since other code runs again on every replay. "
                "Do it in a tool, a code skill, a graph node or ctx.task()."
            )
        return self.current

    # The turn's messages

    def add_message(self, message: Message) -> None:
        if self.writes_history:
            self.in_task().messages.append(message)

    def show_draft(self, pieces: list[str]) -> None:
        """Keep `pieces` as the partial answer, in case the run stops. The caller appends to it."""
        if self.answering:
            task = self.in_task().key if self.writes_history else None
            self._run.journal.draft = Draft(pieces, not self.guarded, task)

    # Suspension

    def _pending_id(self, slot: str) -> str:
        key = f"{self._run.journal.turn_id}:{self.in_task('wait for an answer').key}?{slot}"
        return hashlib.sha256(key.encode()).hexdigest()[:16]

    def answer(self, slot: str) -> Answer | None:
        """The answer that the current task got when it suspended at `slot`."""
        found = self._run.journal.recall(answer_key(self._pending_id(slot)), ANSWER)
        return found[0] if found else None

    def suspension(
        self,
        slot: str,
        kind: Literal["approval", "question"],
        expires: timedelta | None,
        **fields: Any,
    ) -> Suspension:
        task = self.in_task()
        where = {"id": self._pending_id(slot), "agent_id": self.agent_id, "path": self.path}
        fields["expires_at"] = time.time() + expires.total_seconds() if expires else None
        task.waits_for = Pending(kind=kind, **{**where, **task.call, **fields})
        return Suspension([task.waits_for])

    def ask(self, question: object, *, expires: timedelta | None = None) -> Any:
        check_expiry(expires, InputError)
        task = self.in_task("ask")
        task.questions += 1
        slot = str(task.questions)
        if answer := self.answer(slot):
            if answer.kind == "expire":
                raise NoReplyError("Nobody answered the question in time.")
            return answer.value
        raise self.suspension(slot, "question", expires, question=plain_data("question", question))

    # Members and workers

    def child(self, name: str, *, history: bool = False, answers: bool = False) -> "Scope":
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
            # A member's text would get round the guardrails that have yet to see this output.
            answering=answers and self.answering and not self.guarded,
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
        answers: bool = False,
    ) -> OUT:
        scope = self.child(member.name, history=history, answers=answers)
        scope.prompt = self.prompt if prompt is None else prompt
        return scope.enter(member, input)

    def run_all(
        self, members: Sequence[tuple[Member[Any, OUT], Any]], *, history: bool = False
    ) -> list[OUT]:
        def work(member: Member[Any, OUT], input: object) -> Callable[[Scope], OUT]:
            child, own = self.child(member.name, history=history), own_copy(input)
            return lambda job: copy_with(child, token=job.token, quota=job.quota).enter(member, own)

        return self.in_parallel([work(*pair) for pair in members])

    def in_parallel(
        self, works: Sequence[Callable[["Scope"], T]], limit: int = MAX_WORKERS
    ) -> list[T]:
        """Call each function with a copy of this scope, in parallel. A failure cancels the rest.

        At most `limit` jobs run at once, counting those that they start in turn. One job can always
        run, since it takes the place of the caller, which only waits.
        """
        quota = Quota(limit - 1, self.quota)
        scope = copy_with(self, quota=quota)
        if len(works) < 2:
            return [works[0](scope)] if works else []
        with quota.slots(len(works) - 1) as more:
            return on_workers(self._run, self.token, list(map(scope._job, works)), 1 + more)

    def on_worker(self, work: Callable[["Scope"], T], timeout: float | None = None) -> T:
        """Call `work` on a worker. After `timeout`, cancel it and raise `WorkersTimedOut`."""
        return on_workers(self._run, self.token, [self._job(work)], timeout=timeout)[0]

    def _job(self, work: Callable[["Scope"], T]) -> Callable[[CancelToken], T]:
        return lambda token: copy_with(self, token=token).call(work)

    # Stopping

    @property
    def cancelled(self) -> bool:
        return self.token.cancelled

    def sleep(self, seconds: float) -> None:
        self.token.sleep(seconds)

    def on_cancel(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        return self.token.on_cancel(callback)

    def fail_run(self, error: BaseException) -> None:
        """Fail the whole run, past any error handler. Any thread may call this."""
        self._run.fail(error)

    def note_block(self, error: GuardrailError) -> None:
        """Mark `error` as this run's own guardrail's. Unless it is caught, the turn is erased."""
        self._run.journal.blocks.append(error)

    def is_block(self, error: BaseException) -> bool:
        return self._run.journal.is_block(error)

    @contextmanager
    def user_code(self) -> Iterator[None]:
        """Mark code that cannot be interrupted, for which a stopped session does not wait."""
        marker = object()
        self._run.in_user_code.add(marker)
        try:
            yield
        finally:
            self._run.in_user_code.discard(marker)

    # Events

    def send(self, kind: Callable[..., LiveEvent], /, **fields: Any) -> None:
        self.publish(kind(agent_id=self.agent_id, run_id=self._run.id, path=self.path, **fields))

    def publish(self, event: LiveEvent) -> None:
        if self.span and not self.span.opened:
            self.span.open()
        for parent, child in self.parents:
            where = {"agent_id": parent.agent_id, "run_id": self._run.id, "path": parent.path}
            event = Nested(child=child, event=event, **where)  # type: ignore[arg-type]
        self._run.broadcaster.send_live(event, self.token)

    def durable(self, kind: Callable[..., DurableEvent], /, **fields: Any) -> DurableEvent:
        return kind(
            agent_id=self.agent_id, run_id=self._run.id, path=self.path, time=time.time(), **fields
        )

    def record(self, kind: Callable[..., DurableEvent], /, **fields: Any) -> None:
        """Add a durable event to the current task or, outside one, commit it now."""
        event = self.durable(kind, **fields)
        if self.current:
            self.current.events.append(event)
        else:
            self._run.commit([event], {})

    def emit(self, name: str, version: int, payload: object) -> None:
        self.in_task("emit a durable event")
        self.record(UserEvent, **user_fields(name, version, payload))

    def progress(self, name: str, version: int, payload: object) -> None:
        self.send(events.UserProgress, **user_fields(name, version, payload))

    @contextmanager
    def skill(self, name: str) -> Iterator[None]:
        outside = copy_with(self)
        span = self.span = SkillSpan(
            lambda: outside.send(
                events.SkillStarted, skill_name=name, effective_prompt=self.prompt
            ),
            outside.span,
        )
        try:
            if self._run.request.kind == "new":
                span.open()
            yield
            if span.opened or not span.replayed:
                self.send(events.SkillCompleted, skill_name=name, usage=self.usage)
        finally:
            self.span = outside.span

    # Model calls

    @property
    def usage(self) -> events.Usage | None:
        return self._run.journal.spent.usage(self.path)

    @property
    def middleware(self) -> tuple[Any, ...]:
        """The runtime's, which goes around every agent's own."""
        return self._run.registry.policy.middleware

    def accounted(self, client: ModelClient) -> ModelClient:
        return self._run.registry.policy.accounted(self, client)
