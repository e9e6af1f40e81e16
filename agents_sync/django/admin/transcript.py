"""A conversation's history as the admin shows it, with each tool call beside its result."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy as _
from markdown_it import MarkdownIt

from agents_sync.django.admin.display import named_values
from agents_sync.django.fields import moment
from agents_sync.events import ToolExecuted
from agents_sync.model import File, Message, ToolCall, ToolResult
from agents_sync.web.reveal import source_json

#: Shown in the page. Any other file is a download, so that a customer's HTML never opens.
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_OUTCOMES = {
    "succeeded": _("Done"),
    "errored": _("Failed"),
    "denied": _("Denied"),
    "rejected": _("Rejected"),
}
_ENDINGS = {
    "failed": _("This turn failed."),
    "stopped": _("This turn was stopped."),
    "cut_off": _("This answer was cut off."),
}
_LONGEST_RESULT = 20_000

# HTML stays text, unsafe links are dropped, and no image is fetched from another site.
_markdown = MarkdownIt("js-default", {"breaks": True}).disable("image")


class Attachment(NamedTuple):
    name: str
    url: str
    is_image: bool


@dataclass
class Call:
    """A tool call. `decision` is set if a person answered it."""

    id: str
    name: str
    arguments: list[tuple[str, str]] = field(default_factory=list)
    time: float = 0.0
    result: ToolResult | None = None
    files: Sequence[Attachment] = ()
    decision: ToolExecuted | None = None

    @property
    def outcome(self) -> str:
        known = self.result or self.decision
        return known.outcome if known else ""

    @property
    def outcome_text(self) -> Any:
        return _OUTCOMES.get(self.outcome, "")

    @property
    def result_text(self) -> str:
        text = self.result.content if self.result else ""
        if self.result and self.result.is_json:
            text = json.dumps(self.result.data, indent=2, ensure_ascii=False)
        return text[:_LONGEST_RESULT] + "…" * (len(text) > _LONGEST_RESULT)

    @property
    def decided_at(self) -> datetime | None:
        return moment(self.decision.time) if self.decision else None


@dataclass
class Entry:
    """One message. `kind` is "user", "application", "agent" or "staff"."""

    kind: str
    message: Message
    files: Sequence[Attachment]
    calls: Sequence[Call]
    ending: Any = None

    @property
    def time(self) -> datetime | None:
        return moment(self.message.time) if self.message.time else None

    @property
    def text(self) -> str:
        text = self.message.text
        return mark_safe(_markdown.render(text)) if self.kind == "agent" and text else text

    @property
    def comment(self) -> str:
        return self.message.rating_comment or ""

    @property
    def sources(self) -> list[tuple[str, str]]:
        """Each title after its number, with its address if that is safe to follow."""
        shown = []
        for each in self.message.sources:
            mark, url = f"[{each.number}] " if each.number else "", source_json(each)["url"] or ""
            shown.append((mark + (each.title or url), url))
        return shown


def entries(history: Iterable[Message], url_of: Callable[[File], str]) -> list[Entry]:
    def attached(files: Iterable[File]) -> list[Attachment]:
        return [
            Attachment(f.name or f.media_type, url_of(f), f.media_type in IMAGES) for f in files
        ]

    shown: list[Entry] = []
    calls: dict[str, Call] = {}  # Some models use an id again, so this has the latest of each.
    for message in history:
        for result in message.tool_results:
            if call := calls.get(result.call_id):
                call.result, call.files = result, attached(result.files)
        if message.role != "tool":
            made = [Call(c.id, c.name, _arguments(c), message.time) for c in message.tool_calls]
            calls |= {call.id: call for call in made}
            shown.append(Entry(_kind(message), message, attached(message.files), made))
        if message.ending and shown:
            shown[-1].ending = _ENDINGS[message.ending]
    return shown


def decisions(shown: Iterable[Entry], events: Iterable[ToolExecuted]) -> list[Call]:
    """Give each answered call its event, and return those calls, the latest first.

    A subagent's call, or one that was rewound, is not in the history. Only its event tells of it.
    """
    calls: dict[tuple[str, str], list[Call]] = {}
    for entry in shown:
        for call in entry.calls:
            calls.setdefault((call.id, call.name), []).append(call)
    decided = []
    for event in events:
        alike = [] if event.path else calls.get((event.call_id, event.tool_name), [])
        earlier = [call for call in alike if call.time <= event.time]
        is_shown = earlier and not earlier[-1].decision
        decided.append(earlier[-1] if is_shown else Call(event.call_id, event.tool_name))
        decided[-1].decision = event
    return decided[::-1]


def _kind(message: Message) -> str:
    if message.role == "user":
        return "application" if message.hidden else "user"
    return "staff" if message.by else "agent"


def _arguments(call: ToolCall) -> list[tuple[str, str]]:
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(call.arguments), dict):
            return named_values(values)
    return named_values({"": call.arguments})
