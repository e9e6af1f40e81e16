"""Sending less when a provider refuses a request, so that no message can break a conversation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from agents_sync._concurrency.workers import logger
from agents_sync.agent.context_window import sizes
from agents_sync.agent.model_call import Refusal
from agents_sync.errors import ProviderError
from agents_sync.events import HistoryCompacted
from agents_sync.kernel.scope import Scope
from agents_sync.model import LlmResponse, Message
from agents_sync.model.messages import files_in
from agents_sync.model.turns import mark_refused

_LEFT_OUT = "[The tool ran, but the provider refused to read its result.]"

# After an overflow, results are first cut to no less than a tenth of the request that is aimed
# at. If leaving out earlier turns is not enough either, they are cut down to this many tokens.
_SHORTEST_RESULT = 100
# Each time that the earlier turns are filtered, one in this many of them is tried next.
_FILTERED_SHARE = 4


def without_refused(messages: Sequence[Message]) -> list[Message]:
    """Leave out the queries that a provider has refused, and put a note for such tool results."""
    return [
        _without_result(each) if each.refused else each
        for each in messages
        if not each.refused or each.role == "tool"
    ]


def without_unanswered(messages: Sequence[Message]) -> list[Message]:
    """The same for what no reply followed: its turn may have ended before it was judged."""
    return [
        each for turn in sizes.turns_of(messages) for each in without_refused(mark_refused(turn))
    ]


def is_about_content(error: ProviderError) -> bool:
    """Whether the provider may have refused the request, and not the reply, for what is in it."""
    if error.kind is None:
        return error.status in (400, 415, 422)
    return error.kind == "content_filter" and not isinstance(error, Refusal)


def _without_result(message: Message) -> Message:
    results = [replace(each, content=_LEFT_OUT, files=()) for each in message.tool_results]
    return replace(message, content=tuple(results), refused=False)


class Resender:
    """Serves one agent's model calls in one turn. What a refusal teaches it holds for the rest."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._history = history
        #: The size that requests are cut to, once one has overflowed.
        self._limit: int | None = None
        #: Whether the provider has taken the history, and so is not refusing that.
        self._accepted = False

    def call(
        self,
        task: Scope,
        turn: Sequence[Message],
        send: Callable[[tuple[Message, ...]], LlmResponse],
    ) -> LlmResponse:
        """Send the history and this `turn`. The error is raised once there is no less to send."""
        overflowed_at = 0
        history, messages = self._fitted(turn)
        while True:
            try:
                response = send((*history, *messages))
                break
            except ProviderError as error:
                if error.kind == "context_overflow":
                    size = sizes.tokens([*history, *messages])
                    overflowed_at = overflowed_at or size
                    if not self._lower_limit(turn, size):
                        raise
                elif not self._leave_out_suspects(error):
                    raise
            history, messages = self._fitted(turn)
        self._accepted = True
        if overflowed_at:
            task.record(
                HistoryCompacted,
                reason="overflow",
                left_out=len(self._history) - len(history),
                tokens_before=overflowed_at,
                tokens_after=sizes.tokens([*history, *messages]),
            )
        return response

    def _lower_limit(self, turn: Sequence[Message], size: int) -> bool:
        """Aim at half of `size`, or less. Returns whether that makes the request smaller."""
        self._limit = min(size, self._limit or size) // 2
        history, messages = self._fitted(turn)
        return self._limit > 0 and sizes.tokens([*history, *messages]) < size

    def _leave_out_suspects(self, error: ProviderError) -> bool:
        """Leave out what may have been refused of the earlier turns. Returns whether there is any.

        Even an answered turn may be filtered: code may have answered it, or another provider.
        """
        if self._accepted or not is_about_content(error):
            return False
        before = list(self._history)
        self._history = without_unanswered(before)
        if error.kind and before and self._history == before:
            turns = sizes.turns_of(before)
            left_out = len(turns) - len(turns) // _FILTERED_SHARE
            logger.warning("A request was filtered. The next leaves out %d more turns", left_out)
            self._history = list(chain.from_iterable(turns[left_out:]))
        return self._history != before

    def _fitted(self, turn: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
        """The history and the turn, within the limit as far as may be. The query stays whole."""
        limit, history = self._limit, self._history
        if limit is None:
            return history, turn
        both = _with_smaller_results([*history, *turn], limit, max(limit // 10, _SHORTEST_RESULT))
        history, turn = both[: len(history)], both[len(history) :]
        if sizes.tokens(turn) > limit:
            query, *rest = turn
            turn = [query, *map(sizes.without_files, rest)]
            turn = _with_smaller_results(turn, limit, _SHORTEST_RESULT)
        return _latest_within(history, limit - sizes.tokens(turn)), turn


def _latest_within(history: Sequence[Message], room: int) -> list[Message]:
    """Leave out the oldest files, then any turn that could never fit, then the oldest turns."""
    turns, excess = sizes.turns_of(history), sizes.tokens(history) - room
    for index, turn in enumerate(turns):
        if excess > 0 and any(map(files_in, turn)):
            turns[index] = list(map(sizes.without_files, turn))
            excess -= sizes.tokens(turn) - sizes.tokens(turns[index])
    kept: list[Sequence[Message]] = []
    left = room
    for turn in reversed(turns):
        if (size := sizes.tokens(turn)) > room:
            continue
        if (left := left - size) < 0:
            break
        kept.append(turn)
    return list(chain.from_iterable(reversed(kept)))


def _with_smaller_results(messages: Sequence[Message], limit: int, least: int) -> list[Message]:
    """Cut the largest tool results to one size, no less than `least`, so as to fit in `limit`."""
    results = [result for message in messages for result in message.tool_results]
    largest_first = sorted([sizes.text_tokens(each.content) for each in results], reverse=True)
    excess, total, cap = sizes.tokens(messages) - limit, 0, limit
    for count, size in enumerate(largest_first, 1):
        total += size
        cap = (total - excess) // count
        if count == len(largest_first) or cap >= largest_first[count]:
            break
    return [sizes.with_short_results(each, max(cap, least)) for each in messages]
