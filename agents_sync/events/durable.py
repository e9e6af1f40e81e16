"""Events that make up a thread's log. Apart from `UserEvent`, none holds content."""

from collections.abc import Iterable
from typing import Any, Literal

from agents_sync.codec.plain import omitted_if
from agents_sync.errors import ProviderError
from agents_sync.events.base import DurableEvent, Outcome
from agents_sync.events.outcomes import Cancelled, Completed, Failed, Suspended
from agents_sync.events.usage import Usage
from agents_sync.frozen import frozen

ToolOutcome = Literal["succeeded", "errored", "denied", "rejected", "needs_approval", "asked"]


@frozen(kw_only=True)
class RunOpened(DurableEvent):
    """The first event of a run. It names the run's conversation, tenant and user."""

    thread_id: str | None = omitted_if(None)
    tenant_id: str | None = omitted_if(None)
    user_id: str | None = omitted_if(None)
    about: str | None = omitted_if(None)


@frozen(kw_only=True)
class RunQueued(RunOpened):
    """A turn, or its answers, were stored for a worker. That worker's run has another `run_id`."""

    name = "agent.run_queued"


@frozen(kw_only=True)
class RunStarted(RunOpened):
    """A run began a new turn."""

    name = "agent.run_started"


@frozen(kw_only=True)
class RunResumed(RunOpened):
    """A run began, to continue a suspended turn with its answers."""

    name = "agent.run_resumed"


@frozen(kw_only=True)
class RunRecovered(RunOpened):
    """A run began, to continue a turn that failed, was cancelled or crashed."""

    name = "agent.run_recovered"


@frozen(kw_only=True)
class ModelCallCompleted(DurableEvent):
    """A model call returned a reply.

    `attempts` is 0 when middleware answered by itself, and for a hook's own call.

    If an agent that a tool invoked made the call, `inner_run_id` names that agent's run.
    """

    name = "agent.model_call_completed"
    task_id: str = ""
    provider: str = ""
    model: str
    attempts: int
    tool_calls: int
    duration: float = 0.0
    usage: Usage | None = None
    estimated_cost: float | None = None
    #: What a budget counts in place of `usage`, if the provider reported none.
    estimated_usage: Usage | None = omitted_if(None)
    inner_run_id: str | None = omitted_if(None)
    finish_reason: str = omitted_if("")
    server: str = omitted_if("")
    port: int | None = omitted_if(None)
    streamed: bool = omitted_if(False)
    #: What the server says of its reply: the id, and the model that wrote it.
    response_id: str = omitted_if("")
    response_model: str = omitted_if("")


@frozen(kw_only=True)
class ToolExecuted(DurableEvent):
    """A tool call was handled, and `outcome` says how.

    `task` is the task's key. The `path` of a subagent that it ran begins with it.
    """

    name = "agent.tool_executed"
    task_id: str = ""
    task: str = ""
    call_id: str
    tool_name: str
    duration: float
    outcome: ToolOutcome
    answered_by: str | None = omitted_if(None)


@frozen(kw_only=True)
class HistoryCompacted(DurableEvent):
    """An agent sends less than the whole history, by its policy or after an overflow.

    `left_out` counts the oldest messages that it no longer sends. Sizes are estimates.
    """

    name = "agent.history_compacted"
    reason: Literal["policy", "overflow"]
    left_out: int
    summarized: bool = False
    tokens_before: int
    tokens_after: int


@frozen(kw_only=True)
class ThreadRewound(DurableEvent):
    """The last `turns` were taken out of the history. This event belongs to no run."""

    name = "agent.thread_rewound"
    turns: int


@frozen(kw_only=True)
class Steered(DurableEvent):
    """The agent read a message that came while it was answering."""

    name = "agent.steered"
    message_id: str
    hidden: bool = False


@frozen(kw_only=True)
class MessageAppended(DurableEvent):
    """A message was added to the history with no model call. This event belongs to no run."""

    name = "agent.message_appended"
    message_id: str
    hidden: bool = False


@frozen(kw_only=True)
class HandedOff(DurableEvent):
    """The agent `source` passed the conversation to the agent `target`."""

    name = "agent.handed_off"
    source: str
    target: str


@frozen(kw_only=True)
class GuardrailBlocked(DurableEvent):
    """A guardrail blocked the turn's input or its answer."""

    name = "agent.guardrail_blocked"
    guardrail: str
    phase: Literal["input", "output"]


@frozen(kw_only=True)
class SubagentEnded(DurableEvent):
    """The subagent `child` stopped, and `status` says how."""

    name = "agent.subagent_ended"
    task_id: str = ""
    child: str
    status: Literal["completed", "failed", "suspended", "cancelled"]
    duration: float
    usage: Usage | None = None


@frozen(kw_only=True)
class TaskFailed(DurableEvent):
    """A task, such as a model call or a tool call, raised an exception.

    `task` is the task's key, and `error_type` the name of the exception's class.
    """

    name = "agent.task_failed"
    task_id: str = ""
    task: str
    error_type: str
    tool_name: str | None = None
    duration: float = 0.0
    #: For a model call, where its last attempt went, as on `ModelCallCompleted`.
    provider: str = omitted_if("")
    model: str = omitted_if("")
    server: str = omitted_if("")
    port: int | None = omitted_if(None)
    streamed: bool = omitted_if(False)


class RunEnded(DurableEvent):
    """One of this class's subclasses ends each run, unless the run crashed or lost its claim."""


@frozen(kw_only=True)
class RunCompleted(RunEnded):
    """The run ended with an answer."""

    name = "agent.run_completed"


@frozen(kw_only=True)
class RunSuspended(RunEnded):
    """The run ended, and its turn waits for an approval or a reply."""

    name = "agent.run_suspended"


@frozen(kw_only=True)
class RunFailed(RunEnded):
    """The run ended with an error.

    `error_kind` is the `kind` of a `ProviderError`.
    """

    name = "agent.run_failed"
    error_type: str = ""
    error_kind: str | None = omitted_if(None)


@frozen(kw_only=True)
class RunCancelled(RunEnded):
    """The run was stopped before it had an answer."""

    name = "agent.run_cancelled"


@frozen(kw_only=True)
class RunTimedOut(RunEnded):
    """The run ended because it took longer than its `timeout=`."""

    name = "agent.run_timed_out"


@frozen(kw_only=True)
class UserEvent(DurableEvent):
    """A user's own durable event. Its payload is stored as it is."""

    name: str
    version: int
    payload: Any


_LAST_EVENTS: dict[type, type[DurableEvent]] = {
    Completed: RunCompleted,
    Suspended: RunSuspended,
    Cancelled: RunCancelled,
    Failed: RunTimedOut,
}


def last_event(outcome: Outcome, timed_out: bool) -> DurableEvent:
    """The durable event that ends the log of a run with this outcome."""
    if isinstance(outcome, Failed) and not timed_out:
        kind = outcome.cause.kind if isinstance(outcome.cause, ProviderError) else None
        return RunFailed(error_type=type(outcome.cause).__name__, error_kind=kind)
    return _LAST_EVENTS[type(outcome)]()


class Spent:
    """What a turn's model calls have used and cost, in all and under each member's path."""

    def __init__(self) -> None:
        self._usage: dict[tuple[str, ...], Usage] = {}
        self._costs: dict[tuple[str, ...], float] = {}

    def add(self, events: Iterable[DurableEvent]) -> None:
        for event in events:
            if isinstance(event, ModelCallCompleted) and (
                usage := event.usage or event.estimated_usage
            ):
                for depth in range(len(event.path) + 1):
                    path = event.path[:depth]
                    self._usage[path] = usage + self._usage.get(path)
                    if event.estimated_cost is not None:
                        self._costs[path] = event.estimated_cost + self._costs.get(path, 0)

    def usage(self, path: tuple[str, ...] = ()) -> Usage | None:
        return self._usage.get(path)

    def cost(self, path: tuple[str, ...] = ()) -> float | None:
        """The cost of the calls that have a price."""
        return self._costs.get(path)
