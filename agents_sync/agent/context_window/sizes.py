"""How large messages are, and smaller forms of them. Sizes are estimates, in tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from agents_sync.model import File, Message, Part, Text, ToolResult
from agents_sync.model.history import Cut
from agents_sync.model.messages import files_in
from agents_sync.model.sizes import search_tokens, text_tokens, tokens
from agents_sync.model.turns import mark_refused

_NOTE_TOKENS = 20
_REFUSED_RESULT = "[The tool ran, but the provider refused to read its result.]"


class Turn(NamedTuple):
    """Where an earlier turn is in the history, and its size as it would be sent."""

    start: int
    stop: int
    tokens: int
    tokens_without_files: int

    def size(self, cut: Cut) -> int:
        return self.tokens if self.start >= cut.files_from else self.tokens_without_files


def measured(messages: Sequence[Message], start: int = 0) -> list[Turn]:
    """The turns of `messages`, the first of which has the index `start` in the history."""
    turns = []
    for turn in turns_of(messages):
        sent = without_refused(turn)
        turns.append(Turn(start, start + len(turn), tokens(sent), tokens(map(without_files, sent))))
        start += len(turn)
    return turns


def cut_within(turns: Sequence[Turn], cut: Cut, room: int) -> Cut:
    """Move the cut until `turns` fit in `room`. Old files are left out first, then old turns."""
    excess = sum([turn.size(cut) for turn in turns]) - room
    for turn in turns:
        if excess > 0 and turn.size(cut) > turn.tokens_without_files:
            excess -= turn.size(cut) - turn.tokens_without_files
            cut = replace(cut, files_from=turn.stop)
    for turn in turns:
        if excess > 0:
            excess -= turn.size(cut)
            cut = replace(cut, start=turn.stop)
    return cut


def as_cut(messages: Sequence[Message], cut: Cut) -> list[Message]:
    """Remove the files that `cut` leaves out. `messages` is the history from `cut.start` on."""
    old = max(cut.files_from - cut.start, 0)
    return [*map(without_files, messages[:old]), *messages[old:]]


def turns_of(messages: Sequence[Message]) -> list[Sequence[Message]]:
    """The messages, split before each query. No call is parted from its result."""
    starts = [index for index, each in enumerate(messages) if each.role == "user" or not index]
    return [messages[start:stop] for start, stop in pairwise([*starts, len(messages)])]


def shortened(text: str, limit: int) -> str:
    """The text within about `limit` tokens. If it is cut, its start and its end are kept."""
    size = text_tokens(text)
    if size <= limit:
        return text
    keep = len(text) * max(limit - _NOTE_TOKENS, 0) // size
    start, end = text[: keep - keep // 4], text[len(text) - keep // 4 :]
    return f"{start}\n[{len(text) - keep} characters were left out here, to save room.]\n{end}"


def with_short_results(message: Message, limit: int) -> Message:
    """A tool's message with the text of its result within `limit` tokens."""
    if message.role != "tool":
        return message
    results = [
        replace(r, content=shortened(r.content, limit), is_json=False) for r in message.tool_results
    ]
    return replace(message, content=tuple(results))


def without_files(message: Message) -> Message:
    """The message with a note in place of each file, and without the pages that it searched."""
    if message.role == "assistant" and any(map(search_tokens, message.content)):
        kept = [part for part in message.content if not search_tokens(part)]
        return replace(message, content=tuple(kept))
    if not files_in(message):
        return message
    parts: list[Part] = []
    for part in message.content:
        if isinstance(part, ToolResult):
            content = "".join([part.content, *map(_note, part.files)])
            parts.append(replace(part, content=content, files=(), is_json=False))
        else:
            parts.append(Text(_note(part)) if isinstance(part, File) else part)
    return replace(message, content=tuple(parts))


def _note(file: File) -> str:
    return f"\n[The file {file.name or file.media_type!r} was left out here.]"


def without_refused(messages: Sequence[Message]) -> list[Message]:
    """Leave out the queries that a provider has refused. A refused tool result becomes a note."""
    return [
        _without_result(each) if each.refused else each
        for each in messages
        if not each.refused or each.role == "tool"
    ]


def without_unanswered(messages: Sequence[Message]) -> list[Message]:
    """Leave out queries and tool results that never got a reply. The provider may reject them."""
    return [each for turn in turns_of(messages) for each in without_refused(mark_refused(turn))]


def _without_result(message: Message) -> Message:
    results = [
        replace(each, content=_REFUSED_RESULT, files=(), is_json=False)
        for each in message.tool_results
    ]
    return replace(message, content=tuple(results), refused=False)
