"""Sending a plainer or shorter request after a refusal, so that no message breaks a conversation.

Servers word their refusals in countless ways, so this does not depend on recognising one. If a
request is called bad for an unknown reason, other forms of it are tried, those that lose least
first:

1. Without the earlier queries and tool results that never got a reply.
2. Without the model's reasoning, and the signatures that providers attach to it.
3. Without files, apart from the query's own.
4. Unchanged, in case the fault was a passing one.
5. Shorter each time, until there is no less to send. A known overflow starts here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from agents_sync._log import logger
from agents_sync.agent.context_window import sizes
from agents_sync.agent.model_call import ReplyFilteredError
from agents_sync.errors import ProviderError
from agents_sync.events import HistoryCompacted
from agents_sync.kernel.scope import Scope
from agents_sync.model import LlmResponse, Message, Thinking
from agents_sync.model.history import Cut
from agents_sync.model.sizes import text_tokens, tokens

#: A refused request is cut to this many tokens at most, so that a huge one shrinks in few steps.
_LARGEST_LIMIT = 400_000
#: No text is cut to fewer tokens than this.
_SHORTEST_TEXT = 100
#: Each time that the earlier turns are filtered, one in this many of them is tried next.
_FILTERED_SHARE = 4
#: A conversation remembers a refused size for this many messages, since the size is an estimate
#: and a server's limit can be raised.
_REMEMBERED_FOR = 100


def is_unexplained(error: ProviderError) -> bool:
    """Whether the provider called the request bad, for a reason that was not recognised."""
    return error.kind is None and error.status in (400, 413, 415, 422) and not error.retryable


def is_filtered(error: ProviderError) -> bool:
    """Whether a content filter stopped the request, and not the reply."""
    return error.kind == "content_filter" and not isinstance(error, ReplyFilteredError)


class Resender:
    """Sends one agent's requests in one turn. A change that gets one accepted is kept for all."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._history = history
        #: Makes each message but the query plainer, if that has been found to help.
        self._form: Callable[[Message], Message] | None = None
        #: The size that requests are cut to, once one has been too large.
        self._limit: int | None = None
        #: Whether the provider has taken the history, and so is not refusing what it says.
        self._accepted = False

    def call(
        self,
        task: Scope,
        model: str,
        turn: Sequence[Message],
        send: Callable[[tuple[Message, ...]], LlmResponse],
    ) -> LlmResponse:
        """Send the history and this `turn`. The error is raised once there is no less to send."""
        key = f"{task.agent_id} refused by {model}"
        too_large = self._recall_limit(task, key, turn)
        plainer, refused_size = self._plainer_forms(turn), 0
        while True:
            request = self._request(turn)
            try:
                response = send(request)
                break
            except ProviderError as error:
                if is_filtered(error) and self._leave_out_filtered():
                    continue
                if is_unexplained(error) and next(plainer, False):
                    logger.warning("A request was refused, so it is sent again: %s", error)
                    continue
                if not (is_unexplained(error) or error.kind == "context_overflow"):
                    raise
                size = tokens(request)
                # If halving did not help, size may not be the cause. Quartering finds out sooner.
                self._limit = self._lower_limit(size, 4 if refused_size and not error.kind else 2)
                if tokens(self._request(turn)) >= size:
                    raise
                too_large, refused_size = too_large or size, size
        self._accepted = True
        if refused_size and task.thread_id and (task.writes_history or task.history.length):
            task.in_task().cuts = {key: Cut(task.history.length, refused_size=refused_size)}
        if too_large:
            task.record(
                HistoryCompacted,
                reason="overflow",
                left_out=len(self._history) + len(turn) - len(request),
                tokens_before=too_large,
                tokens_after=tokens(request),
            )
        return response

    def _recall_limit(self, task: Scope, key: str, turn: Sequence[Message]) -> int:
        """Set the limit if an earlier turn's request of this size was refused. Returns the size."""
        earlier = task.history.cuts.get(key)
        if not earlier or self._limit or task.history.length > earlier.start + _REMEMBERED_FOR:
            return 0
        if (size := tokens(self._request(turn))) < earlier.refused_size:
            return 0
        self._limit = self._lower_limit(earlier.refused_size, 2)
        return size

    def _lower_limit(self, refused_size: int, divisor: int) -> int:
        return min(min(refused_size, self._limit or refused_size) // divisor, _LARGEST_LIMIT)

    def _plainer_forms(self, turn: Sequence[Message]) -> Iterator[bool]:
        """Take steps 1 to 4, and yield after each that gives a request worth sending."""
        before = self._history
        if not self._accepted:
            self._history = sizes.without_unanswered(before)
        if differed := self._history != before:
            yield True
        # Some servers demand the current turn's reasoning, so only earlier turns lose it for good.
        if any(map(_has_reasoning, self._history)):
            self._history, differed = list(map(_without_reasoning, self._history)), True
            yield True
        working = self._form
        for form in (_without_reasoning, sizes.without_files):
            others = [*self._history, *turn[1:]]
            if form is not working and any(form(each) is not each for each in others):
                self._form, differed = form, True
                yield True
                self._form = working
        if not differed and len(self._history) + len(turn) > 1:
            yield True

    def _leave_out_filtered(self) -> bool:
        """Leave out what a filter may have stopped of the earlier turns. Returns whether it did.

        Even an answered turn may be filtered: code may have answered it, or another provider.
        """
        before = list(self._history)
        if self._accepted or not before:
            return False
        self._history = sizes.without_unanswered(before)
        if self._history == before:
            turns = sizes.turns_of(before)
            left_out = len(turns) - len(turns) // _FILTERED_SHARE
            logger.warning("A request was filtered. The next leaves out %d more turns", left_out)
            self._history = list(chain.from_iterable(turns[left_out:]))
        return True

    def _request(self, turn: Sequence[Message]) -> tuple[Message, ...]:
        history = self._history
        if form := self._form:
            history, turn = list(map(form, history)), [turn[0], *map(form, turn[1:])]
        return (*history, *turn) if self._limit is None else _fitted(history, turn, self._limit)


def _has_reasoning(message: Message) -> bool:
    return any(
        isinstance(part, Thinking) or getattr(part, "provider_data", None)
        for part in message.content
    )


def _without_reasoning(message: Message) -> Message:
    """The message with nothing that is tied to the model or the key that wrote it."""
    if not _has_reasoning(message):
        return message
    parts = [
        replace(part, provider_data=None) if hasattr(part, "provider_data") else part  # type: ignore[arg-type]
        for part in message.content
        if not isinstance(part, Thinking)
    ]
    return replace(message, content=tuple(parts))


def _fitted(history: Sequence[Message], turn: Sequence[Message], limit: int) -> tuple[Message, ...]:
    """The history and the turn, within `limit` as far as may be. The query stays whole.

    Long tool results are shortened first, each to no less than a tenth of the limit. If leaving
    out earlier turns would not be enough either, the turn's own results are cut further.
    """
    least = max(limit // 10, _SHORTEST_TEXT)
    both = _with_smaller_results([*history, *turn], limit, least)
    history, turn = both[: len(history)], both[len(history) :]
    if tokens(turn) > limit:
        turn = [turn[0], *map(sizes.without_files, turn[1:])]
        turn = _with_smaller_results(turn, limit, _SHORTEST_TEXT)
    room = limit - tokens(turn)
    history = [each for old in sizes.turns_of(history) for each in _able_to_fit(old, room)]
    cut = sizes.cut_within(sizes.measured(history), Cut(), room)
    return (*sizes.as_cut(history[cut.start :], cut), *turn)


def _able_to_fit(turn: Sequence[Message], room: int) -> Sequence[Message]:
    """Drop a turn that is too large by itself, or cutting past it would drop all earlier ones."""
    return turn if tokens(map(sizes.without_files, turn)) <= room else ()


def _with_smaller_results(messages: Sequence[Message], limit: int, least: int) -> list[Message]:
    """Cut the largest tool results to one size, no less than `least`, so as to fit in `limit`."""
    results = [result for message in messages for result in message.tool_results]
    largest_first = sorted([text_tokens(each.content) for each in results], reverse=True)
    excess, total, cap = tokens(messages) - limit, 0, limit
    for count, size in enumerate(largest_first, 1):
        total += size
        cap = (total - excess) // count
        if count == len(largest_first) or cap >= largest_first[count]:
            break
    return [sizes.with_short_results(each, max(cap, least)) for each in messages]
