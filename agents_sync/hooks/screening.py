"""What a member or a handoff's target may read of the conversation, given its input guardrails.

The conversation holds each query as the runtime's and the outermost agent's guardrails left it.
Any other agent with input guardrails reads the earlier queries, and the text files, through its
own. So nothing that they remove reaches its model, even from a turn in which it took no part.

A guardrail may be costly, so each query is checked once. A `Cut` records how far the checking has
come and what was rewritten. Rewinding discards a cut that lies beyond the history's end.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agents_sync.codec import Record, codec_for, to_text
from agents_sync.errors import Block
from agents_sync.hooks.callbacks import Guardrail
from agents_sync.hooks.guardrails import apply, file_text, guarded_files, of_text
from agents_sync.kernel.context import Member
from agents_sync.kernel.scope import Scope
from agents_sync.model import File, Message
from agents_sync.model.history import Cut, History

WITHHELD = "[A guardrail withheld this message.]"
#: A cut is read with its conversation's row, so it holds no files and only texts up to this long.
_MAX_KEPT_LENGTH = 2000


def screen_files(scope: Scope, checks: Sequence[Guardrail], input: Any) -> None:
    """Replace the scope's text files with what the guardrails pass. A `Block` blocks the turn."""
    file_checks, files = of_text(checks, input), scope.attachments

    def check_files(task: Scope) -> list[Any]:
        passed = guarded_files(file_checks, task, files)
        return [None if new is old else new.text() for new, old in zip(passed, files, strict=True)]

    if file_checks and any(file.is_text for file in files):
        texts = scope.perform("input-files", check_files, codec_for(list[str | None]))
        scope.attachments = tuple(
            file if text is None else file.with_text(text)
            for file, text in zip(files, texts, strict=True)
        )


def screen_history(
    scope: Scope,
    agent: Member[Any, Any],
    checks: Sequence[Guardrail],
    input: Any,
    unique_name: Callable[[Scope], str],
) -> None:
    """Replace the scope's history with what the agent's guardrails pass of it."""
    if scope.history.length:
        history = _Screened(scope, agent, checks, of_text(checks, input), unique_name(scope))
        history.cut = scope.perform("input-history", history.advance, Record(Cut))
        scope.history = history


class _Screened(History):
    """A view of a scope's history, in which each query has passed one agent's guardrails."""

    def __init__(
        self,
        scope: Scope,
        agent: Member[Any, Any],
        checks: Sequence[Guardrail],
        file_checks: Sequence[Guardrail],
        name: str,
    ) -> None:
        self._scope, self._agent, self._source = scope, agent, scope.history
        self._checks, self._file_checks = checks, file_checks
        self._passed: dict[int, Message] = {}
        self.length = self._source.length
        # What passes depends on the guardrails of the agents that handed off to this one, too.
        outer = f" after {self._source.key}" if isinstance(self._source, _Screened) else ""
        self.key: str = f"{name} guarded by {', '.join(each.name for each in checks)}{outer}"
        self.cut = self.cuts.get(self.key, Cut())

    @property
    def cuts(self) -> Mapping[str, Cut]:  # type: ignore[override]
        return self._source.cuts

    def advance(self, task: Scope) -> Cut:
        """The task that checks the queries which are new to this agent."""
        rewritten = dict(self.cut.rewritten)
        for index, message in enumerate(self._source.since(self.cut.start), self.cut.start):
            if message.role == "user" and (passed := self._check(task, message)) is not message:
                self._passed[index] = passed
                is_small = not passed.files and len(passed.text) <= _MAX_KEPT_LENGTH
                rewritten[str(index)] = passed.text if is_small else None
        cut = Cut(start=self.length, rewritten=rewritten)
        task.in_task().cuts = {self.key: cut}
        return cut

    def since(self, start: int) -> tuple[Message, ...]:
        messages = enumerate(self._source.since(start), start)
        return tuple(self._read(index, message) for index, message in messages)

    def _read(self, index: int, message: Message) -> Message:
        if str(index) not in self.cut.rewritten:
            return message
        if (text := self.cut.rewritten[str(index)]) is not None:
            return _with_content(message, text, ())
        if index not in self._passed:
            self._passed[index] = self._check(self._scope, message)
        return self._passed[index]

    def _check(self, scope: Scope, query: Message) -> Message:
        """Return the query as the guardrails pass it, or a placeholder if they block it."""
        codec, original = self._agent._input, query.text
        try:
            value = original if codec.form is str else codec.parse(original)
        except ValueError:  # The guardrails are for another type, so they cannot check it.
            return _with_content(query, WITHHELD, ())
        before = to_text(value)
        try:
            for guardrail in self._checks:
                value = apply(guardrail, scope, value, codec.validate)
            files = tuple(self._check_file(scope, file) for file in query.files)
        except Block:
            return _with_content(query, WITHHELD, ())
        text = original if to_text(value) == before else to_text(value)
        if text == original and all(a is b for a, b in zip(files, query.files, strict=True)):
            return query
        return _with_content(query, text if text.strip() else WITHHELD, files)

    def _check_file(self, scope: Scope, file: File) -> File:
        for guardrail in self._file_checks if file.is_text else ():
            file = file.with_text(apply(guardrail, scope, file.text(), file_text))
        return file


def _with_content(query: Message, text: str, files: Sequence[File]) -> Message:
    return replace(query, content=Message.user(text, files).content)
