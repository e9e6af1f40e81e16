"""Making any conversation acceptable to any provider, whoever wrote it and however it ended."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json

from agents_sync.model import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from agents_sync.model.turns import pair_results

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(slots=True, eq=False, repr=False)
class MergedMessage:
    """What one side said before the other spoke, and the results of its calls, in order.

    `calls` are the calls among `parts`, under the ids and names that are to be sent.
    """

    role: str
    parts: list[Part]
    calls: list[ToolCall]
    results: list[ToolResult]
    files: tuple[File, ...] = ()

    @property
    def text(self) -> str:
        if len(self.parts) == 1:
            return only.text if type(only := self.parts[0]) is Text else ""
        return "".join([part.text for part in self.parts if type(part) is Text])


def merge_messages(
    messages: Iterable[Message],
    call_id: re.Pattern[str] = CALL_ID,
    *,
    server_blocks: bool = False,
    taken: set[str] | None = None,
) -> list[MergedMessage]:
    """The conversation with no empty message, and no side speaking twice in a row.

    Each call has a valid name, exactly one result, and an id that fits `call_id` and is unique
    in the conversation. The same messages always give the same ids, so prompt caches hold.
    `server_blocks` keeps a paused reply of Anthropic's that has neither text nor calls. `taken`
    has the ids in any earlier part of the conversation, and gains these.
    """
    found: list[MergedMessage] = []
    for message in messages:
        if message.role == "tool":
            if found and found[-1].calls:
                for part in message.content:
                    if isinstance(part, ToolResult):
                        found[-1].results.append(part)
            continue
        if message.role not in ("user", "assistant"):
            raise ValueError(f"a message has the role {message.role!r}")
        calls, worth_sending, has_files = [], False, False
        for part in message.content:
            if type(part) is Text:
                worth_sending = worth_sending or bool(part.text.strip())
            elif type(part) is ToolCall:
                calls.append(part)
            elif server_blocks and type(part) is Thinking:
                worth_sending = worth_sending or _is_server_block(part)
            elif isinstance(part, File):
                if message.role != "user":
                    raise ValueError("an assistant's message holds a File")
                worth_sending = has_files = True
            elif not isinstance(part, Part):
                raise TypeError(f"a message's content holds a {type(part).__name__}")
        if not (calls or worth_sending):
            continue
        if found and found[-1].role == message.role and not found[-1].calls:
            found[-1].parts += [Text("\n\n"), *message.content]
            found[-1].calls = calls
        else:
            found.append(MergedMessage(message.role, list(message.content), calls, []))
        if has_files:
            found[-1].files += message.files
    taken = set() if taken is None else taken
    for merged in found:
        if merged.calls:
            merged.results = pair_results(merged.calls, merged.results)
            for index, call in enumerate(merged.calls):
                merged.calls[index] = _sendable(call, call_id, taken)
    return found


def _is_server_block(part: Thinking) -> bool:
    block = (part.provider_data or {}).get("anthropic", {}).get("block")
    return block is not None and block.get("type") != "redacted_thinking"


def _sendable(call: ToolCall, shape: re.Pattern[str], taken: set[str]) -> ToolCall:
    new_id, name = call.id, call.name
    while new_id in taken or not shape.fullmatch(new_id):
        new_id = f"c{zlib.crc32(f'{len(taken)} {new_id!a}'.encode()):08x}"
    taken.add(new_id)
    if not _TOOL_NAME.fullmatch(name):  # The model invented it.
        name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"
    return call if new_id == call.id and name == call.name else replace(call, id=new_id, name=name)


def arguments_object(text: str) -> dict[str, Any] | None:
    """A call's arguments, if they are a JSON object."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):  # TypeError is for a lone surrogate.
        return None
    return value if isinstance(value, dict) else None


def sendable_arguments(call: ToolCall) -> str:
    """A call's arguments, or "{}" if they are invalid, which chat templates would fail on."""
    return "{}" if arguments_object(call.arguments) is None else call.arguments


def result_text(result: ToolResult) -> str:
    """A result's text, or a placeholder.

    Some servers refuse an empty one, and models misread it.
    """
    if result.content.strip():
        return result.content
    return "(see the attached files)" if result.files else "(no output)"


def texts_and_files(merged: MergedMessage) -> list[str | File]:
    """A user's message in order, with no blank text."""
    found: list[str | File] = []
    for part in merged.parts:
        if isinstance(part, File):
            found.append(part)
        elif type(part) is Text and part.text.strip():
            found.append(part.text)
    return found


def own_data(part: Text | Thinking | ToolCall, protocol: str, server: str) -> dict[str, Any]:
    """What this server asked to get back with a part. Another server might refuse it."""
    data = part.provider_data.get(protocol) if part.provider_data else None
    return data if data and data.get("server", server) == server else {}
