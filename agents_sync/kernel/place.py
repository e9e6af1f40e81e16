"""A position in a run: the agent that is running there, and the events that it sends."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents_sync import events
from agents_sync._log import logger
from agents_sync.codec import jsonable
from agents_sync.errors import GuardrailError, InputError, UsageError
from agents_sync.events import DurableEvent, LiveEvent, Nested
from agents_sync.events.event_type import check_identity
from agents_sync.frozen import copy_with
from agents_sync.hooks.accounting import AccountedClient
from agents_sync.hooks.middleware import Middleware
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.journal import Path
from agents_sync.kernel.run import Run, callers
from agents_sync.kernel.skill_span import SkillSpan
from agents_sync.kernel.task import Task
from agents_sync.model import CancelToken, LlmResponse, ModelClient


@dataclass(eq=False, repr=False)
class Place(RunContext):
    """The part of `Scope` that sends events. Its tasks' keys begin with `prefix`."""

    _run: Run
    token: CancelToken
    agent_id: str
    path: Path = ()
    prefix: Path = ()
    current: Task | None = None
    #: The prompt that a `wrap` gives the agents here, in place of their own.
    prompt: str | None = None
    #: Whether the text written here is the prompt for another agent, and so no part of the answer.
    writes_prompt: bool = False
    #: For each subagent that this is within, innermost first: its parent's place and its name.
    parents: tuple[tuple["Place", str], ...] = ()
    span: SkillSpan | None = None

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
    def idempotency_key(self) -> str:
        return f"{self._run.journal.turn_id}:{'/'.join(self.prefix)}"

    def in_task(self, action: str = "do this") -> Task:
        if self.current is None:
            raise UsageError(
                f"Only a task can {action}, since other code runs again on every replay. "
                "Do it in a tool, a code skill, a graph node or ctx.task()."
            )
        return self.current

    # Stopping

    @property
    def cancelled(self) -> bool:
        return self.token.cancelled

    def sleep(self, seconds: float) -> None:
        self.token.sleep(seconds)

    def on_cancel(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        def guarded() -> None:
            try:
                callback()
            except Exception:  # The token's other callbacks close the run's sockets.
                logger.exception("An on_cancel callback raised")

        return self.token.on_cancel(guarded)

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

    def _durable(self, kind: Callable[..., DurableEvent], /, **fields: Any) -> DurableEvent:
        return kind(
            agent_id=self.agent_id, run_id=self._run.id, path=self.path, time=time.time(), **fields
        )

    def record(self, kind: Callable[..., DurableEvent], /, **fields: Any) -> None:
        """Add a durable event to the current task or, outside one, commit it now."""
        event = self._durable(kind, **fields)
        if self.current:
            self.current.events.append(event)
        else:
            self._run.commit([event], {})

    def emit(self, name: str, version: int, payload: object) -> None:
        self.in_task("emit a durable event")
        self.record(events.UserEvent, **_user_fields(name, version, payload))

    def progress(self, name: str, version: int, payload: object) -> None:
        self.send(events.UserProgress, **_user_fields(name, version, payload))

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

    def set_finish_reason(self, reason: str) -> None:
        self._run.journal.finish_reason = reason

    @property
    def usage(self) -> events.Usage | None:
        return self._run.journal.usage(self.path)

    @property
    def middleware(self) -> tuple[Middleware, ...]:
        """The runtime's, which goes around every agent's own."""
        return self._run.registry.policy.middleware

    def accounted(self, client: ModelClient) -> ModelClient:
        return AccountedClient(client, self, self.token, self.account, self.middleware)

    def account(
        self, client: ModelClient, response: LlmResponse, attempts: int, began: float
    ) -> None:
        """Count a model call in this run, and in those whose tools started it.

        `began` is by `time.monotonic()`.
        """
        usage = response.usage
        call = partial(
            events.ModelCallCompleted,
            model=client.model or type(client).__name__,
            provider=client.provider,
            attempts=attempts,
            tool_calls=len(response.message.tool_calls),
            duration=time.monotonic() - began,
            usage=usage,
            estimated_cost=client.price.of(usage) if client.price and usage else None,
            finish_reason=response.finish_reason,
            server=client.server,
            response_id=response.id,
            response_model=response.model,
        )
        self.record(call, task_id=self._task_id)
        billed = self.thread_id is not None
        for outer in callers(self._run.caller):
            if not outer._run.inherited:
                event = outer._durable(call, task_id=outer._task_id, inner_run_id=self.run_id)
                outer._run.journal.defer([event], billed=billed)
                billed |= outer.thread_id is not None

    @property
    def _task_id(self) -> str:
        return self.current.id if self.current else ""


def plain_data(what: str, value: object) -> Any:
    try:
        return jsonable(value)
    except ValueError as error:
        raise InputError(f"The {what} has no JSON form: {error}") from error


def _user_fields(name: str, version: int, payload: object) -> dict[str, Any]:
    check_identity(name, version)
    data = plain_data(f"payload of {name!r}", payload)
    return {"name": name, "version": version, "payload": data}
