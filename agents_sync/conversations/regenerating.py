"""Asking for the last turn's answer again, without doing again what led up to it.

An agent's tool calls are in the history, so the new run is given the turn's messages, less the
answer. A composition's members leave no messages. So if any of their tasks had an effect, the tasks
before the last model call are *kept* when the turn ends, and the new run replays those.

As in an edit, the old answer is only hidden until the run ends. It is erased if the run completes.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agents_sync.conversations.contents import LATER, Contents
from agents_sync.conversations.records import filed_heads, read_events
from agents_sync.errors import ThreadStateError
from agents_sync.events import ToolExecuted
from agents_sync.hooks.citations import NOTE
from agents_sync.kernel.context import Member
from agents_sync.kernel.journal import INPUT_TASK
from agents_sync.model import Message

_MODEL_TASK = re.compile(r"(.*/)?model-\d+(#\d+)?")
_HARMLESS_TASK = re.compile(
    rf"(.*/)?(input[\w-]*|(model|choice|compact|steer)-[\d.-]+|{NOTE}\w+)(#\d+)?"
)


class Regeneration(NamedTuple):
    #: The indexes of the turn's query and of its answer.
    start: int
    stop: int
    input: Any
    #: The stored results of the tasks that the new run replays.
    kept_tasks: Mapping[str, Any]


def plan(
    contents: Contents, messages: Sequence[Message], member: Member[Any, Any], shape: str
) -> Regeneration:
    """Work out what to keep of the last turn. Raises if it cannot be regenerated safely."""
    thread_id, head = contents.row.thread_id, contents.head
    number = messages[-1].turn if messages else 0
    turn = [message for message in messages if message.turn == number]
    if not number or turn[0].role != "user":
        raise ThreadStateError(f"Cannot regenerate: thread {thread_id!r} has no turn. Start one.")
    if any(message.by for message in turn):
        raise ThreadStateError(
            f"Cannot regenerate: a person has replied on thread {thread_id!r} since. Start a turn."
        )
    start = len(messages) - len(turn)
    while turn[-1].role == "assistant" and not turn[-1].tool_calls:
        turn.pop()
    kept: Mapping[str, Any] = {}
    if not any(message.tool_calls for message in turn):
        if head and head.turn == number and head.shape == shape:
            kept = worth_keeping(contents.results)
        if not kept and _ran_tools(contents, start):
            raise ThreadStateError(
                f"Cannot regenerate: the last turn on thread {thread_id!r} ran tools whose results "
                "are no longer stored, so they would run again. Start a turn."
            )
    return Regeneration(start, start + len(turn), _input(member, turn[0], thread_id), kept)


def worth_keeping(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return the results that a regeneration must replay: none, if no task had a side effect."""
    kept = {
        key: result
        for key, result in results.items()
        if key.partition("/")[0] != INPUT_TASK and not key.startswith(LATER)
    }
    return {} if all(map(_HARMLESS_TASK.fullmatch, kept)) else kept


def before_the_answer(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a completed turn's results that came before its last model call."""
    keys = list(results)
    calls = [index for index, key in enumerate(keys) if _MODEL_TASK.fullmatch(key)]
    return {key: results[key] for key in keys[: calls[-1] if calls else 0]}


def _ran_tools(contents: Contents, start: int) -> bool:
    store, incarnation = contents.store, contents.row.incarnation
    return any(
        isinstance(event, ToolExecuted)
        for turn in filed_heads(store, incarnation)
        if turn.first_message >= start and turn.phase != "blocked"
        for event in read_events(store, incarnation, turn.seq_before_turn, turn.last_seq)
    )


def _input(member: Member[Any, Any], query: Message, thread_id: str) -> Any:
    """The input that a stored query stands for. Its text is JSON, unless the input was text."""
    codec = member._input
    for read in (codec.validate,) if codec.form is str else (codec.parse, codec.validate):
        try:
            return read(query.text)
        except ValueError:
            continue
    raise ThreadStateError(
        f"Cannot regenerate: the last query on thread {thread_id!r} is not a {codec.name}, which "
        f"{member.name!r} takes."
    )
