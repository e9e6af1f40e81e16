"""The task seam: the one place where work is keyed, replayed, committed and given its events."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from agents_sync import events
from agents_sync.codec import Record, Storable, codec_for, jsonable
from agents_sync.errors import InputError, UsageError
from agents_sync.events import DurableEvent, LiveEvent, Nested, Pending
from agents_sync.events.event_type import check_identity
from agents_sync.model import CancelToken, Message, ModelClient
from agents_sync.runtime.accounting import Accounted
from agents_sync.runtime.admission import ANSWER, INPUT_TASK, answer_key
from agents_sync.runtime.answers import Answer, Suspension
from agents_sync.runtime.bracket import Bracket
from agents_sync.runtime.context import RunContext
from agents_sync.runtime.fan_out import fan_out
from agents_sync.runtime.job import Member
from agents_sync.runtime.journal import Path
from agents_sync.runtime.task import Task

if TYPE_CHECKING:
    from agents_sync.runtime.run import Run

T = TypeVar("T")
IN = TypeVar("IN")
OUT = TypeVar("OUT")

_PENDING = Record(Pending)


@dataclass(eq=False, repr=False)
class Scope(RunContext):
    """A place in a run. Its tasks' keys begin with `prefix`."""

    owner: "Run"
    token: CancelToken
    agent_id: str
    path: Path = ()
    prefix: Path = ()
    current: Task | None = None
    history: tuple[Message, ...] = ()
    #: Whether what is said here goes into the turn's messages.
    speaks: bool = False
    prompt: str | None = None
    #: For each subagent that this is within, innermost first: its parent's scope and its name.
    parents: tuple[tuple["Scope", str], ...] = ()
    #: For each agent that has delegated on the way here, outermost first: its check on how many
    #: levels lie below it.
    depth_checks: tuple[Callable[[int], None], ...] = ()
    bracket: Bracket | None = None
    #: How many members, and tasks of each name, have begun here.
    begun: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"RunContext(agent_id={self.agent_id!r}, run_id={self.run_id!r}, path={self.path})"

    @property
    def context(self) -> Any:
        return self.owner.job.context

    @property
    def run_id(self) -> str:
        return self.owner.id

    @property
    def thread_id(self) -> str | None:
        return self.owner.job.thread_id

    @property
    def tenant_id(self) -> str | None:
        return self.owner.job.tenant_id

    @property
    def cancelled(self) -> bool:
        return self.token.cancelled

    @property
    def idempotency_key(self) -> str:
        return f"{self.owner.journal.turn_id}:{'/'.join(self.prefix)}"

    @property
    def usage(self) -> events.Usage | None:
        return self.owner.journal.usage(self.path)

    @property
    def depth(self) -> int:
        return len(self.depth_checks)

    def sleep(self, seconds: float) -> None:
        self.token.sleep(seconds)

    def accounted(self, client: ModelClient) -> ModelClient:
        return Accounted(self, client)

    # Events

    def send(self, kind: Callable[..., LiveEvent], /, **fields: Any) -> None:
        self.publish(kind(agent_id=self.agent_id, run_id=self.owner.id, path=self.path, **fields))

    def publish(self, event: LiveEvent) -> None:
        if self.bracket and not self.bracket.opened:
            self.bracket.open()
        for parent, child in self.parents:
            where = {"agent_id": parent.agent_id, "run_id": self.owner.id, "path": parent.path}
            event = Nested(child=child, event=event, **where)  # type: ignore[arg-type]
        self.owner.feed.send_live(event, self.token)

    def record(self, kind: Callable[..., DurableEvent], /, **fields: Any) -> None:
        """Add a durable event to the current task or, outside one, commit it now."""
        event = kind(
            agent_id=self.agent_id, run_id=self.owner.id, path=self.path, time=time.time(), **fields
        )
        if self.current:
            self.current.events.append(event)
        else:
            self.owner.commit([event], {})

    def emit(self, name: str, version: int, payload: object) -> None:
        self.in_task("emit a durable event")
        self.record(events.UserEvent, **_user_fields(name, version, payload))

    def progress(self, name: str, version: int, payload: object) -> None:
        self.send(events.UserProgress, **_user_fields(name, version, payload))

    @contextmanager
    def skill(self, name: str) -> Iterator[None]:
        outside = replace(self)
        bracket = self.bracket = Bracket(
            lambda: outside.send(
                events.SkillStarted, skill_name=name, effective_prompt=self.prompt
            ),
            outside.bracket,
        )
        try:
            if self.owner.job.kind == "new":
                bracket.open()
            yield
            if bracket.opened or not bracket.replayed:
                self.send(events.SkillCompleted, skill_name=name, usage=self.usage)
        finally:
            self.bracket = outside.bracket

    # Tasks

    def in_task(self, action: str = "do this") -> Task:
        if self.current is None:
            raise UsageError(
                f"Only a task can {action}, since other code runs again on every replay. "
                "Do it in a tool, a code skill, a graph node or ctx.task()."
            )
        return self.current

    def say(self, message: Message) -> None:
        if self.speaks:
            self.in_task().said.append(message)

    @contextmanager
    def user_code(self) -> Iterator[None]:
        """Marks code that cannot be interrupted, for which a stopped session does not wait."""
        marker = object()
        self.owner.in_user_code.add(marker)
        try:
            yield
        finally:
            self.owner.in_user_code.discard(marker)

    @contextmanager
    def rewinding(self) -> Iterator[None]:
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

    def perform(self, name: str, work: Callable[["Scope"], T], codec: Storable[T]) -> T:
        """Run a task and commit it, unless it has been committed before."""
        position = self._position(name)
        prefix = (*self.prefix, f"{name}#{position}" if position else name)
        task = Task("/".join(prefix))
        journal = self.owner.journal
        if found := journal.recall(task.key, codec):
            if self.bracket:
                self.bracket.note_replay()
            return found[0]
        waiting = journal.recall(f"{task.key}?", _PENDING)
        if waiting and not journal.recall(answer_key(waiting[0].id), ANSWER):
            raise Suspension(waiting)
        task.resumed = bool(waiting)
        if task.key != INPUT_TASK:  # stored even if cancelled, or there is nothing to recover
            self.token.check()
        if self.bracket:
            self.bracket.open()
        scope = replace(self, prefix=prefix, current=task, prompt=None, begun={})
        began = time.monotonic()
        try:
            entry = journal.entry(work(scope), codec, task.said)
        except Suspension:
            item = task.waits_for
            entries = {f"{task.key}?": journal.entry(item, _PENDING)} if item else {}
            self.owner.commit(task.own_events(), entries)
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
        self.owner.commit(list(task.events), {task.key: entry})
        value: T = entry.value
        return value

    # Suspension

    def _pending_id(self, slot: str) -> str:
        key = f"{self.owner.journal.turn_id}:{self.in_task('wait for an answer').key}?{slot}"
        return hashlib.sha256(key.encode()).hexdigest()[:16]

    def answer(self, slot: str) -> Answer | None:
        """What was said to the current task when it suspended at `slot`."""
        found = self.owner.journal.recall(answer_key(self._pending_id(slot)), ANSWER)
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
        if answer := self.answer(str(task.questions)):
            return answer.value
        raise self.suspension(str(task.questions), "question", question=_data("question", question))

    # Members

    def place(self, name: str, *, history: bool = False) -> "Scope":
        """The scope of the next member to run here."""
        path = (*self.prefix, str(self._position("")))
        return replace(
            self,
            agent_id=name,
            path=path,
            prefix=path,
            current=None,
            history=self.history if history else (),
            speaks=False,
            begun={},
        )

    def enter(self, member: Member[Any, OUT], input: object) -> OUT:
        """Run a member in this scope, which is its own, checking both of its boundaries."""
        self.token.check()
        value = member._receive(input)
        if member._screens:
            value = self.perform(
                INPUT_TASK, lambda task: member._screen(task, value), member._input
            )
        return member._deliver(member.run(self, value))

    def run(
        self,
        member: Member[IN, OUT],
        input: IN,
        *,
        history: bool = False,
        prompt: str | None = None,
    ) -> OUT:
        scope = self.place(member.name, history=history)
        scope.prompt = self.prompt if prompt is None else prompt
        return scope.enter(member, input)

    def run_all(
        self, members: Sequence[tuple[Member[Any, OUT], Any]], *, history: bool = False
    ) -> list[OUT]:
        def job(member: Member[Any, OUT], input: object) -> Callable[[CancelToken], OUT]:
            scope = self.place(member.name, history=history)
            return lambda token: replace(scope, token=token).enter(member, input)

        return fan_out(self.owner, self.token, [job(*pair) for pair in members])


def _data(what: str, value: object) -> Any:
    try:
        return jsonable(value)
    except ValueError as error:
        raise InputError(f"The {what} has no JSON form: {error}") from error


def _user_fields(name: str, version: int, payload: object) -> dict[str, Any]:
    check_identity(name, version)
    return {"name": name, "version": version, "payload": _data(f"payload of {name!r}", payload)}
