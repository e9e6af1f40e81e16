"""What a browser may see. An event or a field that is not named here stays on the server."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from agents_sync import events
from agents_sync.errors import ConfigurationError, ProviderError, for_visitor
from agents_sync.events import DurableEvent, Event, EventType, Pending, RunEvent
from agents_sync.model import Source
from agents_sync.model.web_search import SEARCH_NAME

# A web address with no user or password, or a path on this site. Browsers read "\" as "/".
_SAFE_URL = re.compile(r"https?://[^/\\?#@]+([/?#].*)?|/(?![/\\]).*", re.IGNORECASE)

_TEXT = ("task_id", "attempt", "text")
_WRITING = (events.ModelCallStarted, events.Token, events.ThinkingDelta)
_CALL = ("task_id", "call_id", "tool_name")
_FIELDS: dict[type, tuple[str, ...]] = {
    events.SkillStarted: ("skill_name",),
    events.SkillCompleted: ("skill_name",),
    events.ModelCallStarted: ("task_id", "attempt"),
    events.Token: _TEXT,
    events.ThinkingDelta: _TEXT,
    events.ToolCallStarted: _CALL,
    events.ToolCallReady: _CALL,
    events.ToolCallFinished: (*_CALL, "is_error"),
    events.WebSearchStarted: ("task_id", "search_id"),
    events.WebSearchFinished: ("task_id", "search_id"),
    events.SubagentStarted: ("task_id", "child"),
    events.UserProgress: ("payload",),
    events.RunQueued: (),
    events.RunStarted: (),
    events.RunResumed: (),
    events.RunRecovered: (),
    events.ModelCallCompleted: ("task_id", "tool_calls"),
    events.ToolExecuted: (*_CALL, "outcome"),
    events.Steered: ("message_id",),
    events.MessageAppended: ("message_id",),
    events.HandedOff: ("source", "target"),
    events.GuardrailBlocked: ("phase",),
    events.SubagentEnded: ("task_id", "child", "status"),
    events.TaskFailed: ("task_id", "error_type"),
    events.RunCompleted: (),
    events.RunSuspended: (),
    events.RunFailed: ("error_type",),
    events.RunCancelled: (),
    events.RunTimedOut: (),
    events.UserEvent: ("payload",),
    events.Completed: ("finish_reason",),
    events.Failed: (),
    events.Suspended: (),
    events.Cancelled: ("cancel_reason",),  # Its partial text may be one that was withheld.
    events.LiveGap: ("dropped",),
    events.Disconnected: ("reason",),
}


@dataclass(frozen=True, kw_only=True)
class Reveal:
    """What the browser gets beyond the answer's text and the names of the tools that it calls.

    `arguments` and `results` are tools' names, or `True` for every tool. `events` are your own
    event types, or their names. `thinking` is the model's reasoning, which may quote the prompt.
    `partial` adds frames with a typed answer as far as it has come. `members` adds the text of
    a composition's members that do not give the answer.

    An approval shows the arguments that middleware set only if `arguments` lists its tool by name.
    """

    arguments: bool | Collection[str] = False
    results: bool | Collection[str] = False
    events: Collection[EventType[Any] | str] = ()
    thinking: bool = False
    partial: bool = False
    members: bool = False

    def __post_init__(self) -> None:
        for keyword in ("arguments", "results", "events"):
            given = getattr(self, keyword)
            if keyword == "events" or not isinstance(given, bool):
                object.__setattr__(self, keyword, _names(keyword, given))


def _names(keyword: str, given: object) -> frozenset[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = [each.name if isinstance(each, EventType) else each for each in given]
        if all(isinstance(name, str) for name in names):
            return frozenset(names)
    raise ConfigurationError(f"Reveal({keyword}=) takes a list of names, not {given!r}.")


def covers(tools: bool | Collection[str], name: str | None) -> bool:
    return tools if isinstance(tools, bool) else name in tools


def event_json(event: Event, reveal: Reveal) -> dict[str, Any] | None:
    """An event as the browser gets it, if it does."""
    fields = _FIELDS.get(type(event))
    if fields is None:
        return None
    data: dict[str, Any] = {"type": event.name, "version": event.version}
    if isinstance(event, RunEvent):
        data.update(agent_id=event.agent_id, run_id=event.run_id, path=event.path)
    if isinstance(event, DurableEvent):
        data.update(seq=event.seq, time=event.time)
    for field in fields:
        data[field] = getattr(event, field)

    if isinstance(event, _WRITING) and not event.is_answer:
        if not reveal.members:
            return None
        data["is_answer"] = False

    match event:
        case events.ThinkingDelta() if not reveal.thinking:
            return None
        case events.Token(is_prompt=True) | events.ThinkingDelta(is_prompt=True):
            return None
        case events.Steered(hidden=True) | events.MessageAppended(hidden=True):
            return None
        case events.UserEvent() | events.UserProgress():
            return data if event.name in reveal.events else None
        case events.ModelCallStarted() if reveal.partial and event.answer_format:
            data["typed"] = True
        # An approver's edit is not for the customer. The history too has the model's arguments.
        case events.ToolCallReady(edited=False) if covers(reveal.arguments, event.tool_name):
            data["arguments"] = event.arguments
        # The result of a call that failed is, as a rule, an exception's message.
        case events.ToolCallFinished(is_error=False) if covers(reveal.results, event.tool_name):
            data["result"] = event.result
        case events.WebSearchStarted() | events.WebSearchFinished():
            if covers(reveal.arguments, SEARCH_NAME):
                data["query"] = event.query
        case events.LiveGap(dropped=0):  # Nobody could count them.
            data["dropped"] = None
        case events.Completed():
            data["output"] = event.to_dict()["output"]
            if event.sources:
                data["sources"] = list(map(source_json, event.sources))
        case events.Failed():
            data["error_type"] = type(event.cause).__name__
            data.update(for_visitor(event.cause))
            if isinstance(event.cause, ProviderError) and event.cause.kind:
                data["error_kind"] = event.cause.kind
        case events.Suspended():
            data["pending"] = [pending_json(item, reveal) for item in event.pending]
    return data


def source_json(source: Source) -> dict[str, Any]:
    """A cited source as the browser gets it: without its text, and with only a safe URL."""
    url = (source.url or "").replace(" ", "%20")
    safe_url = url if url.isprintable() and _SAFE_URL.fullmatch(url) else None
    return {"title": source.title, "url": safe_url, "number": source.number}


def pending_json(item: Pending, reveal: Reveal, may_answer: bool | None = None) -> dict[str, Any]:
    """A pending item as the browser gets it. `may_answer` is `None` if everyone may."""
    fields = ("id", "kind", "agent_id", "call_id", "tool_name")
    data = {field: getattr(item, field) for field in fields}
    if item.kind == "question":
        data["question"] = item.question
    if item.kind == "approval" or covers(reveal.arguments, item.tool_name):
        is_named = reveal.arguments is not True and covers(reveal.arguments, item.tool_name)
        decides = item.kind == "approval" and may_answer is not False
        hidden = {*(() if is_named else item.added), *(() if decides else item.edited)}
        data["arguments"] = {k: value for k, value in item.arguments.items() if k not in hidden}
    if item.may_have_run:
        data["may_have_run"] = True
    if may_answer is not None:
        data["may_answer"] = may_answer
    return data
