"""A person's approval of one tool call.

Two rules hold. An approval is for the arguments that were shown: if they differ when the tool is
about to run, it is asked for again. And an approval is for one run: the call's task records that
it has begun, and if it finds that record when it starts again, it asks again.
"""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from typing import Any

from agents_sync.agent.tools.arguments import loosely_parsed
from agents_sync.agent.tools.define import Tool
from agents_sync.agent.tools.results import ADDRESS
from agents_sync.codec import codec_for, to_text
from agents_sync.kernel.answers import Answer, Suspension
from agents_sync.kernel.scope import Scope

#: The key that stores the latest round in which the tool began to run, and did not suspend.
_BEGAN = "began!"


class Approval:
    """What people have said about one tool call. `written` is the model's text for its arguments.

    Each time that the call waits for approval is a round, with a pending item of its own.
    """

    def __init__(self, scope: Scope, written: str) -> None:
        self._scope = scope
        item = scope.in_task().waited_for
        rounds = takewhile(bool, (scope.answer(_slot(n)) for n in count())) if item else ()
        answers = [answer for answer in rounds if answer]
        edits = [answer for answer in answers if answer.kind == "edit"]
        self._rounds = len(answers)
        self._written = written
        self._shown: dict[str, Any] = (item and item.arguments) or {}
        #: The arguments before any middleware, as they would be shown.
        self._given: dict[str, Any] = {}
        #: The values that an edit approves although nobody was shown them, each as JSON text.
        self._edited: dict[str, str | None] = {}
        self.answer: Answer | None = answers[-1] if answers else None
        #: The latest edit, whose arguments replace the model's in later rounds too.
        self._edit = edits[-1] if edits else None
        self.text = json.dumps(self._edit.value) if self._edit else written
        began = scope.recall(_BEGAN, codec_for(int)) if answers else None
        self._began: int = began[0] if began else 0
        #: Whether an earlier execution of the call was interrupted while the tool ran.
        self.was_interrupted = bool(self._began)

    def rejection(self) -> str | None:
        """What the model is told, if the call has been rejected."""
        if self.answer and self.answer.kind == "expire":
            return "Nobody approved this call in time, so it was rejected."
        if self.answer is None or self.answer.kind != "reject":
            return None
        return f"The {_who(self.answer)} rejected this call. {self.answer.value or ''}".strip()

    def edit_note(self) -> str:
        """What the model is told of an edit, since its reply keeps its own arguments."""
        if (edit := self._edit) is None:
            return ""
        return f"The {_who(edit)} changed this call's arguments to {to_text(edit.value)}."

    def arguments(self, tool: Tool) -> dict[str, Any]:
        """The call's arguments, before any middleware. Raises `ValueError` if they do not fit."""
        arguments = tool.arguments.parse(self.text)
        if self.answer:
            typed = self.answer.value if self.answer.kind == "edit" else {}
            arguments |= self._shown_defaults(tool, arguments, typed)
            if self.answer.kind == "edit":
                self._edited = self._changed_by_edit(tool, typed, _comparable(arguments))
        self._given = as_shown(arguments)
        return arguments

    def _shown_defaults(
        self, tool: Tool, arguments: dict[str, Any], typed: dict[str, Any]
    ) -> dict[str, Any]:
        """The values that were shown for defaults that differ each time, such as a new id."""
        varying = _differing(arguments, tool.arguments.parse(self.text)) - typed.keys()
        if kept := {name: self._shown[name] for name in varying & self._shown.keys()}:
            with suppress(ValueError):
                restored = tool.arguments.parse(json.dumps(loosely_parsed(self.text) | kept))
                return {name: restored[name] for name in kept}
        return {}

    def _changed_by_edit(
        self, tool: Tool, typed: dict[str, Any], values: dict[str, str]
    ) -> dict[str, str | None]:
        """An edit approves the arguments it names, and those that middleware had not changed."""
        names = set(typed)
        with suppress(ValueError):
            original = tool.arguments.parse(self._written)
            names |= original.keys() - _differing(original, self._shown)
        return {name: values.get(name) for name in names}

    @contextmanager
    def one_run(self, tool: Tool, arguments: dict[str, Any]) -> Iterator[None]:
        """Use up the approval of exactly these arguments in the block. With none, suspend."""
        scope, shown = self._scope, as_shown(arguments)
        item = {"arguments": shown, **self._not_the_models(shown)}
        if self.answer is None or self._has_unseen(shown) or self._began == self._rounds:
            slot, may_have_run = _slot(self._rounds), bool(self._began)
            raise scope.suspension(
                slot, "approval", tool.expires, may_have_run=may_have_run, **item
            )
        scope.approved_by = self.answer.by
        # If the tool now asks a question, that pending item carries what was approved.
        scope.in_task().call = {**scope.in_task().call, **item}
        if tool.idempotent:
            yield
            return
        scope.token.check()
        earlier = self._began
        self._set_began(self._rounds)
        try:
            yield
        except Suspension:  # The tool has paused where it chose to, and expects to start again.
            self._set_began(earlier)
            raise

    def _set_began(self, round: int) -> None:
        self._scope.remember(_BEGAN, round, codec_for(int))
        self._began = round

    def _has_unseen(self, shown: dict[str, Any]) -> bool:
        """Whether any of these values was neither shown to the approver nor typed by them."""
        now = _comparable(shown)
        return any(
            name not in self._edited or self._edited[name] != now.get(name)
            for name in _differing(shown, self._shown)
        )

    def _not_the_models(self, shown: dict[str, Any]) -> dict[str, tuple[str, ...]]:
        """The names of the arguments that middleware set, and of those that an edit did."""
        added = _differing(shown, self._given)
        edited = _differing(self._edit.value, loosely_parsed(self._written)) if self._edit else ()
        return {
            "added": tuple([name for name in shown if name in added]),
            "edited": tuple([name for name in shown if name in edited]),
        }


def _who(answer: Answer) -> str:
    """What the model calls the person who answered. It is never told the name in `by=`."""
    return "approver" if answer.by else "user"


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
        plain = serializer.to_python(value, by_alias=True)
        return value if type(plain) is type(value) else _stable(plain)  # A secret stays itself.
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _stable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return ADDRESS.sub("", text) if ADDRESS.search(text := to_text(value)) else value
