"""An approval is for the arguments that were shown. If they differ now, it is asked for again."""

import dataclasses
import json
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from agents_sync.agent.tools.define import Tool
from agents_sync.agent.tools.parameters import loosely_parsed
from agents_sync.codec import to_text
from agents_sync.codec.results import ADDRESS
from agents_sync.kernel.answers import Answer
from agents_sync.kernel.scope import Scope

# An answer with `by=` may come from someone other than the user. The model is not told the name.
_REJECTED_BY_APPROVER = "The approver rejected this call."
_REJECTED = "The user rejected this call."


class Approval:
    """What people have said about one tool call. `written` is the model's text for its arguments.

    Each time that the call waits for approval is a round, with a pending item of its own.
    """

    def __init__(self, scope: Scope, written: str) -> None:
        self._scope = scope
        scope.approved_by = None  # An approval of an enclosing call is not one of this call.
        item = scope.in_task().waited_for
        rounds = takewhile(bool, (scope.answer(_slot(n)) for n in count())) if item else ()
        answers = [answer for answer in rounds if answer]
        edits = [answer for answer in answers if answer.kind == "edit"]
        self._rounds = len(answers)
        self._written = written
        self._given: dict[str, Any] = {}
        self._shown: dict[str, Any] = (item and item.arguments) or {}
        #: The values that an edit approves although nobody was shown them, each as JSON text.
        self._edited: dict[str, str | None] = {}
        self.answer: Answer | None = answers[-1] if answers else None
        #: The latest edit, whose arguments replace the model's in later rounds too.
        self._edit = edits[-1] if edits else None
        self.text = json.dumps(self._edit.value) if self._edit else written

    def rejection(self) -> str | None:
        """What the model is told, if the call has been rejected."""
        if self.answer is None or self.answer.kind != "reject":
            return None
        rejected = _REJECTED_BY_APPROVER if self.answer.by else _REJECTED
        return f"{rejected} {self.answer.value or ''}".strip()

    def note(self) -> str:
        """The reply keeps the model's own arguments, so the result says what really ran."""
        if self._edit is None:
            return ""
        who = "approver" if self._edit.by else "user"
        return f"The {who} changed this call's arguments to {to_text(self._edit.value)}."

    def arguments(self, tool: Tool) -> dict[str, Any]:
        """The call's arguments, before any middleware. Raises `ValueError` if they do not fit."""
        arguments = tool.arguments.parse(self.text)
        if self.answer is None:
            self._given = as_shown(arguments) if tool.gated else {}
            return arguments
        typed = self.answer.value if self.answer.kind == "edit" else {}
        # A default such as a new id or the time differs on each reading. The one shown is kept.
        varying = _differing(arguments, tool.arguments.parse(self.text)) - typed.keys()
        if kept := {name: self._shown[name] for name in varying & self._shown.keys()}:
            with suppress(ValueError):
                restored = tool.arguments.parse(json.dumps(loosely_parsed(self.text) | kept))
                arguments |= {name: restored[name] for name in kept}
        if self.answer.kind == "edit":
            self._edited = self._changed_by_edit(tool, typed, _comparable(arguments))
        self._given = as_shown(arguments)
        return arguments

    def _changed_by_edit(
        self, tool: Tool, typed: dict[str, Any], values: dict[str, str]
    ) -> dict[str, str | None]:
        """An edit approves the arguments it names, and those that middleware had not changed."""
        names = set(typed)
        with suppress(ValueError):
            original = tool.arguments.parse(self._written)
            names |= original.keys() - _differing(original, self._shown)
        return {name: values.get(name) for name in names}

    def require(self, arguments: dict[str, Any]) -> None:
        """Return if these very arguments have been approved. Otherwise suspend the task."""
        shown, task = as_shown(arguments), self._scope.in_task()
        now = _comparable(shown)
        unseen = [
            name
            for name in _differing(shown, self._shown)
            if name not in self._edited or self._edited[name] != now.get(name)
        ]
        added = tuple(sorted(_differing(shown, self._given) & shown.keys()))
        if self.answer is None or unseen:
            raise self._scope.suspension(
                _slot(self._rounds), "approval", arguments=shown, added=added
            )
        self._scope.approved_by = self.answer.by
        # If the tool now asks a question, that pending item carries what was approved.
        task.call = {**task.call, "arguments": shown, "added": added}


def _slot(round: int) -> str:
    return f"approval-{round}" if round else "approval"


def _differing(ours: dict[str, Any], theirs: dict[str, Any]) -> set[str]:
    return {name for name, _ in _comparable(ours).items() ^ _comparable(theirs).items()}


def _comparable(arguments: dict[str, Any]) -> dict[str, str]:
    """Each argument as JSON, in which 1 is not true, and the order of keys does not count."""
    return {name: json.dumps(each, sort_keys=True) for name, each in as_shown(arguments).items()}


def as_shown(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as data for whoever approves them. It is the same in every process."""
    shown: dict[str, Any] = json.loads(to_text(_stable(arguments)), parse_constant=str)
    return shown


def _stable(value: Any) -> Any:
    """The value without what differs between processes: the order of sets, and addresses."""
    if isinstance(value, str):
        return value
    if isinstance(value, set | frozenset):
        return sorted(map(_stable, value), key=to_text)
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, dict):
        return {key: _stable(item) for key, item in value.items()}
    if serializer := getattr(type(value), "__pydantic_serializer__", None):
        return _stable(serializer.to_python(value, by_alias=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _stable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return ADDRESS.sub("", text) if ADDRESS.search(text := to_text(value)) else value
