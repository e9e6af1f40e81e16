"""Putting a turn's messages in the shape that providers demand, however the turn ended."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import field, replace
from itertools import accumulate

from agents_sync.errors import OutputError, ProviderError
from agents_sync.events import Cancelled, Failed, Outcome
from agents_sync.frozen import copy_with, frozen
from agents_sync.model.citations import by_number, named, numbers_in, sources_in
from agents_sync.model.messages import Message, Text, ToolCall, ToolResult, TurnEnding

_REFUSALS = ("context_overflow", "content_filter")
_TOOL = Message("tool", ())
_NOT_RUN = "The turn ended while this call was waiting. It did not run."
_DECLINED = "The user sent a message in place of approving this call. It did not run."
_HIDDEN = "[This message is from the application. The user did not write it, and cannot see it.]"
_UNFINISHED = "The turn ended before this call had a result. It may or may not have run."


def pair_results(calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> list[ToolResult]:
    """Exactly one result for each call, in call order, as every provider demands.

    A call that has no result gets an error in its place, and a result that has no call is left
    out. Calls that share an id take that id's last results, in order.
    """
    if len(calls) == len(results) == 1 and calls[0].id == results[0].call_id:
        return [results[0]]
    by_id: dict[str, list[ToolResult]] = {}
    for result in results:
        by_id.setdefault(result.call_id, []).append(result)
    wanted = Counter([call.id for call in calls])
    waiting = {call_id: iter(by_id.get(call_id, [])[-n:]) for call_id, n in wanted.items()}
    return [
        next(waiting[call.id], None)
        or ToolResult(call.id, call.name, _UNFINISHED, outcome="unfinished")
        for call in calls
    ]


def with_not_run(
    turn: Sequence[Message], call_ids: Container[str], declined: Container[str]
) -> list[Message]:
    """The turn with a result for each of these calls of its last reply, which never began."""
    calls = next((each.tool_calls for each in reversed(turn) if each.role != "tool"), ())
    results = [
        ToolResult(call.id, call.name, _DECLINED, outcome="rejected")
        if call.id in declined
        else ToolResult(call.id, call.name, _NOT_RUN, outcome="not_run")
        for call in calls
        if call.id in call_ids
    ]
    return [*turn, *[Message("tool", (each,)) for each in results]]


def with_notes(message: Message) -> Message:
    """The message as a model reads it, with a note before a tool's result or a hidden text."""
    if message.hidden:
        text = Text(f"{_HIDDEN}\n{message.text}")
        return replace(message, content=(text, *message.files), hidden=False)
    if message.role == "tool":
        for part in message.content:
            if type(part) is ToolResult and part.note:
                return replace(message, content=tuple(map(_note_first, message.tool_results)))
    return message


def _note_first(result: ToolResult) -> ToolResult:
    return replace(result, content=f"{result.note}\n{result.content}", note="", is_json=False)


def well_formed(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The conversation with each call followed by one "tool" message, as `pair_results` says."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            exchanges.append((message, []))
        elif exchanges:
            exchanges[-1][1].append(message)
    formed = []
    for message, answers in exchanges:
        formed.append(message)
        if calls := message.tool_calls:
            source = {id(result): each for each in answers for result in each.tool_results}
            results = [result for each in answers for result in each.tool_results]
            for result in pair_results(calls, results):
                formed.append(copy_with(source.get(id(result), _TOOL), content=(result,)))
    return tuple(formed)


def mark_refused(turn: Sequence[Message]) -> tuple[Message, ...]:
    """Mark the messages after the turn's last reply as ones that the provider refused."""
    replies = [index for index, message in enumerate(turn) if message.role == "assistant"]
    new = replies[-1] + 1 if replies else 0
    return (*turn[:new], *[replace(message, refused=True) for message in turn[new:]])


@frozen()
class Ending:
    """What the end of a turn changes in its messages, if it did not end with a whole answer."""

    kind: TurnEnding | None = None
    #: The part of an answer that had been written.
    text: str = ""
    #: Whether the provider refused the last model call for what was in it.
    refused: bool = False
    #: The ids of the calls that are known not to have begun, and of those that the user declined.
    not_run: Sequence[str] = ()
    declined: Sequence[str] = ()

    def applied_to(self, turn: Sequence[Message]) -> tuple[Message, ...]:
        """The turn's messages as a history has them."""
        messages = well_formed(with_not_run(turn, self.not_run, self.declined))
        if messages and self.text:
            cited = named(numbers_in(self.text), by_number(sources_in(messages)))
            partial = Message.assistant(self.text)
            messages += (replace(partial, stopped=self.kind == "stopped", sources=cited),)
        # If a call has no result, it was a tool's own request that the provider refused.
        elif self.refused and len(messages) == len(turn):
            messages = mark_refused(messages)
        if messages and self.kind:
            messages = (*messages[:-1], replace(messages[-1], ending=self.kind))
        return tuple(accumulate(messages, _placed_after))


@frozen()
class Draft:
    """The text that the latest model call has shown so far."""

    pieces: list[str] = field(default_factory=list)
    #: Whether the text may go into the history if the run is cancelled.
    keep: bool = False
    #: The key of a task that will put the text in the history by itself, if it finishes.
    task: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def ending(self, outcome: Outcome, finished: Container[str | None]) -> Ending:
        """Return the ending of a run that gave no answer. Text that has been shown is kept.

        `finished` has the keys of the run's finished tasks.
        """
        cause = outcome.cause if isinstance(outcome, Failed) else None
        text = outcome.partial_text if isinstance(outcome, Cancelled) else self.text
        is_kept = self.keep and self.task not in finished and self.text.startswith(text)
        text = text if is_kept and text.strip() else ""
        if isinstance(outcome, Cancelled):
            return Ending("stopped", text)
        if isinstance(cause, ProviderError) and cause.kind in _REFUSALS:
            return Ending("failed", refused=True)
        if isinstance(cause, OutputError):  # An answer that was found unusable is not kept.
            is_cut_off = text and text == cause.partial_text
            return Ending("cut_off", text) if is_cut_off else Ending("failed")
        return Ending("failed", text) if cause else Ending()


def _placed_after(previous: Message, message: Message) -> Message:
    """Give a message that the ending has added an id, which is the same each time it is read."""
    if message.id or not previous.id:
        return message
    return replace(message, id=f"{previous.id}+", time=previous.time, turn=previous.turn)
