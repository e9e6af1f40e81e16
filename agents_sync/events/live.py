"""Events that show a run as it happens."""

from typing import Any, Literal

from agents_sync.codec.plain import omitted_if
from agents_sync.events.base import Event, LiveEvent
from agents_sync.events.usage import Usage
from agents_sync.frozen import frozen

#: How a tool call ended. "not_run" is a call that was withdrawn before it began, and "unfinished"
#: one that has no result although it may have had its effect.
ResultOutcome = Literal["succeeded", "errored", "denied", "rejected", "not_run", "unfinished"]

AnswerFormat = Literal["json", "boxed"]


@frozen(kw_only=True)
class SkillStarted(LiveEvent):
    """A skill, or an operator's own part, began. `effective_prompt` is set only under `wrap`."""

    name = "agent.skill_started"
    skill_name: str
    effective_prompt: str | None = None


@frozen(kw_only=True)
class SkillCompleted(LiveEvent):
    """A skill, or an operator's own part, finished.

    `usage` is that of the turn's model calls so far, at or under this `path`.
    """

    name = "agent.skill_completed"
    skill_name: str
    usage: Usage | None = None


@frozen(kw_only=True)
class ModelCallStarted(LiveEvent):
    """An attempt at a model call is about to begin.

    A later `attempt` under the same `task_id` replaces the text of the earlier ones.

    `answer_format` is set if the call's text is JSON of the run's own output type. A "boxed"
    answer is inside `{"value": ...}`.
    """

    name = "agent.model_call_started"
    task_id: str = ""
    attempt: int = 1
    answer_format: AnswerFormat | None = omitted_if(None)
    is_answer: bool = omitted_if(True)


@frozen(kw_only=True)
class Token(LiveEvent):
    """A piece of the model's text, as the provider sent it.

    `is_answer` says that it comes from the member that gives the run's answer, and not from one
    such as a pipeline's earlier step. In `a.wrap(b)`, a's text is b's prompt, so it `is_prompt`.
    """

    name = "agent.token"
    task_id: str = ""
    skill_name: str = ""
    text: str
    attempt: int = 1
    is_prompt: bool = omitted_if(False)
    is_answer: bool = omitted_if(True)


@frozen(kw_only=True)
class ThinkingDelta(LiveEvent):
    """A piece of the model's reasoning, as the provider sent it."""

    name = "agent.thinking_delta"
    task_id: str = ""
    skill_name: str = ""
    text: str
    attempt: int = 1
    is_prompt: bool = omitted_if(False)
    is_answer: bool = omitted_if(True)


@frozen(kw_only=True)
class ToolCallStarted(LiveEvent):
    """The model began to write a tool call."""

    name = "agent.tool_call_started"
    task_id: str = ""
    skill_name: str = ""
    call_id: str
    tool_name: str


@frozen(kw_only=True)
class ToolCallArgumentsDelta(LiveEvent):
    """A piece of the JSON text of a tool call's arguments."""

    name = "agent.tool_call_arguments_delta"
    task_id: str = ""
    call_id: str
    delta_json: str


@frozen(kw_only=True)
class ToolCallReady(LiveEvent):
    """The arguments are valid. Middleware and approval come next.

    `edited` says that they come from an approver's edit, and not from the model.
    """

    name = "agent.tool_call_ready"
    task_id: str = ""
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    edited: bool = omitted_if(False)


@frozen(kw_only=True)
class ToolCallFinished(LiveEvent):
    """A tool call has its result.

    `result` is the returned value as JSON data or, if `is_error`, what the model is told.
    `outcome` is that of the call's `ToolResult` in the history.
    """

    name = "agent.tool_call_finished"
    task_id: str = ""
    call_id: str
    tool_name: str
    arguments: dict[str, Any]
    result: Any
    is_error: bool = False
    outcome: ResultOutcome = "succeeded"


@frozen(kw_only=True)
class WebSearchStarted(LiveEvent):
    """The provider began a web search. `query` is empty if the provider gives it only later."""

    name = "agent.web_search_started"
    task_id: str = ""
    search_id: str
    query: str = ""


@frozen(kw_only=True)
class WebSearchFinished(LiveEvent):
    """A web search has ended, perhaps in the model call after the one that began it.

    `urls` are the pages that it found, if the provider lists them. `error_code` is the provider's
    code for a failure.
    """

    name = "agent.web_search_finished"
    task_id: str = ""
    search_id: str
    query: str = ""
    urls: tuple[str, ...] = ()
    error_code: str = ""


@frozen(kw_only=True)
class SubagentStarted(LiveEvent):
    """The subagent `child` began to work."""

    name = "agent.subagent_started"
    task_id: str = ""
    child: str


@frozen(kw_only=True)
class Nested(LiveEvent):
    """A subagent's live event, for consumers that ask with `nested=True`."""

    name = "agent.nested"
    child: str
    event: Event


@frozen(kw_only=True)
class UserProgress(LiveEvent):
    """A user's own live event."""

    name: str
    version: int
    payload: Any
