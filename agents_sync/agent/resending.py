"""Sending less when a provider refuses a request, so that no message can break a conversation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from agents_sync.agent import sizes
from agents_sync.agent.model_call import Refusal
from agents_sync.errors import ProviderError
from agents_sync.events import HistoryCompacted
from agents_sync.model import LlmResponse, Message
from agents_sync.model.messages import files_in, mark_refused
from agents_sync.runtime.execution.scope import Scope

_LEFT_OUT = "[The tool ran, but the provider refused to read its result.]"

# After an overflow, results are first cut to no less than a tenth of the request that is aimed
# at. If leaving out earlier turns is not enough either, they are cut down to this many tokens.
_SHORTEST_RESULT = 100


def without_refused(messages: Sequence[Message]) -> list[Message]:
    """Leave out the queries that a provider has refused, and put a note for such tool results."""
    return [
        _without_result(each) if each.refused else each
        for each in messages
        if not each.refused or each.role == "tool"
    ]


def _without_result(message: Message) -> Message:
    results = [replace(each, content=_LEFT_OUT, files=()) for each in message.tool_results]
    return replace(message, content=tuple(results), refused=False)


class Resender:
    """Serves one agent's model calls in one turn. What a refusal teaches it holds for the rest."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._history = history
        #: The size that requests are cut to, once one has overflowed.
        self._limit: int | None = None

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
                elif not (_is_about_content(error) and self._leave_out_unanswered()):
                    raise
            history, messages = self._fitted(turn)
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

    def _leave_out_unanswered(self) -> bool:
        """An earlier turn may have ended before the provider had judged its last messages."""
        turns = map(mark_refused, sizes.turns_of(self._history))
        marked = [message for turn in turns for message in turn]
        before, self._history = list(self._history), without_refused(marked)
        return self._history != before

    def _fitted(self, turn: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
        """The history and the turn, within the limit as far as may be. The query stays whole."""
        limit, history = self._limit, self._history
        if limit is None:
            return history, turn
        both = _with_smaller_results([*history, *turn], limit, max(limit // 10, _SHORTEST_RESULT))
        earlier, turn = sizes.turns_of(both[: len(history)]), both[len(history) :]
        excess = sizes.tokens(both) - limit
        for index, messages in enumerate(earlier):
            if excess > 0 and any(map(files_in, messages)):
                earlier[index] = list(map(sizes.without_files, messages))
                excess -= sizes.tokens(messages) - sizes.tokens(earlier[index])
        while excess > 0 and earlier:
            excess -= sizes.tokens(earlier.pop(0))
        if excess > 0:
            query, *rest = turn
            turn = [query, *map(sizes.without_files, rest)]
            turn = _with_smaller_results(turn, limit, _SHORTEST_RESULT)
        return [message for messages in earlier for message in messages], turn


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


def _is_about_content(error: ProviderError) -> bool:
    """Whether the provider may have refused the request, and not the reply, for what is in it."""
    if error.kind is None:
        return error.status in (400, 415, 422)
    return error.kind == "content_filter" and not isinstance(error, Refusal)
