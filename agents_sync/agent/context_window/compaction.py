"""Keeping what is sent of a long conversation within a limit. The history itself never changes.

An agent sends the earlier turns from a cut on. When they outgrow the limit, the cut moves so far
that they take half of it. So it moves seldom, and a provider's prompt cache keeps working.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from agents_sync.agent.context_window import sizes
from agents_sync.agent.context_window.resending import without_refused
from agents_sync.agent.models import Model
from agents_sync.checks import check_limit
from agents_sync.codec import Record
from agents_sync.conversations.files import loaded
from agents_sync.events import HistoryCompacted
from agents_sync.frozen import frozen
from agents_sync.kernel.history import Cut
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message

# The shares of the limit that a summary, and an earlier turn's tool result, may take.
_SUMMARY_SHARE = _RESULT_SHARE = 4
#: A history that is far over the limit is summarised in this many pieces, back from the cut.
_MAX_SUMMARIES = 8

_CUT = Record(Cut)


@frozen()
class KeepRecent:
    """Send only the latest turns, within `max_tokens`. Older files are left out first."""

    max_tokens: int

    def __post_init__(self) -> None:
        check_limit("max_tokens", self.max_tokens)


@frozen()
class Summarize:
    """Like `KeepRecent`, with a summary in place of the older turns.

    `model` writes the summary. By default it is the agent's own.
    """

    max_tokens: int
    model: Model | None = None

    def __post_init__(self) -> None:
        check_limit("max_tokens", self.max_tokens)


#: Gives a summary of an earlier summary and the messages after it, within a number of tokens.
Summarizer = Callable[[Scope, str, Sequence[Message], int], str]


class _Turn(NamedTuple):
    """Where an earlier turn is in the history, and its size as it would be sent."""

    start: int
    stop: int
    tokens: int
    tokens_without_files: int

    def size(self, cut: Cut) -> int:
        return self.tokens if self.start >= cut.files_from else self.tokens_without_files


@frozen()
class Compactor:
    """Gives the earlier turns as one agent sends them. With no `max_tokens`, it sends all."""

    max_tokens: int | None = None
    summarize: Summarizer | None = None
    #: Gives the name under which the agent's summary is stored.
    summary_key: Callable[[Scope], str] | None = None

    def history(self, scope: Scope) -> list[Message]:
        if self.max_tokens is None or not scope.history.length:
            return list(map(loaded, without_refused(scope.history.since(0))))
        limit = self.max_tokens
        cut = scope.history.cuts.get(self._key(scope), Cut())
        cut = replace(cut, summary=sizes.shortened(cut.summary, limit // _SUMMARY_SHARE))
        for step in self._steps(scope, cut, limit):
            move = partial(self._move, limit, cut, step)
            cut = scope.perform(f"compact-{step.start}-{step.files_from}", move, _CUT)
        return list(map(loaded, self._sent(scope, cut, limit)))

    def _key(self, scope: Scope) -> str:
        """A summary outlives a change of the limit. A plain cut is cheap to work out again."""
        if self.summary_key:
            return self.summary_key(scope)
        return f"{scope.agent_id} within {self.max_tokens}"

    def _sent(self, scope: Scope, cut: Cut, limit: int) -> list[Message]:
        messages = self._messages(scope, cut.start, scope.history.length, limit)
        old = max(cut.files_from - cut.start, 0)
        messages[:old] = map(sizes.without_files, messages[:old])
        if cut.summary:
            messages.insert(
                0, Message.user(f"A summary of our conversation so far:\n{cut.summary}")
            )
        return without_refused(messages)

    def _messages(self, scope: Scope, start: int, stop: int, limit: int) -> list[Message]:
        messages = scope.history.since(start)[: stop - start]
        return [sizes.with_short_results(each, limit // _RESULT_SHARE) for each in messages]

    def _steps(self, scope: Scope, cut: Cut, limit: int) -> list[Cut]:
        """The moves that the cut must make now: one for each summary, or else at most one."""
        room = limit - limit // _SUMMARY_SHARE if self.summarize else limit
        turns = _measured(self._messages(scope, cut.start, scope.history.length, limit), cut.start)
        steps = list(_moves(turns, cut, room))
        return steps[-_MAX_SUMMARIES:] if self.summarize else steps[-1:]

    def _move(self, limit: int, old: Cut, step: Cut, task: Scope) -> Cut:
        """The task that moves the cut, and writes its summary."""
        summary = old.summary
        if self.summarize and step.start > old.start:
            passed = without_refused(self._messages(task, old.start, step.start, limit))
            summary = self.summarize(task, summary, passed, limit // _SUMMARY_SHARE)
        new = replace(step, summary=summary)
        task.in_task().cuts = {self._key(task): new}
        task.record(
            HistoryCompacted,
            reason="policy",
            left_out=new.start,
            summarized=summary != old.summary,
            tokens_before=sizes.tokens(self._sent(task, old, limit)),
            tokens_after=sizes.tokens(self._sent(task, new, limit)),
        )
        return new


def _measured(messages: Sequence[Message], start: int) -> Iterator[_Turn]:
    for turn in sizes.turns_of(messages):
        sent = without_refused(turn)
        bare = sizes.tokens(map(sizes.without_files, sent))
        yield _Turn(start, start + len(turn), sizes.tokens(sent), bare)
        start += len(turn)


def _moves(turns: Iterator[_Turn], cut: Cut, room: int) -> Iterator[Cut]:
    """Each move that the cut would have made, had the limit been checked after every turn.

    So a conversation that is not stored, and cannot keep its cut, gets the same one each time.
    """
    kept: list[_Turn] = []
    size = 0
    for turn in turns:
        kept.append(turn)
        size += turn.size(cut)
        if size > room:
            cut = _moved(kept, cut, room)
            kept = [each for each in kept if each.start >= cut.start]
            size = sum([each.size(cut) for each in kept])
            yield cut


def _moved(turns: Sequence[_Turn], cut: Cut, room: int) -> Cut:
    """Leave out old files, and then old turns. The latest turn stays if it fits by itself."""
    *older, latest = turns
    size = sum([turn.size(cut) for turn in turns])
    for turn in older:
        if size > room // 2 and turn.size(cut) > turn.tokens_without_files:
            size -= turn.size(cut) - turn.tokens_without_files
            cut = replace(cut, files_from=turn.stop)
    for turn in older:
        if size > room // 2:
            size -= turn.size(cut)
            cut = replace(cut, start=turn.stop)
    if size <= room:
        return cut
    if latest.tokens_without_files <= room:
        return replace(cut, files_from=latest.stop)
    return replace(cut, start=latest.stop)
