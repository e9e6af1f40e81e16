"""A conversation as the `messages` of Chat Completions."""

from collections.abc import Iterator
from typing import Any

from agents_sync.model import Thinking, ToolCall
from agents_sync.providers.history import MergedMessage, own_data, result_text, sendable_arguments
from agents_sync.providers.openai_servers import Dialect

# What Google documents for a call that one of its models did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def chat_messages(
    history: list[MergedMessage], dialect: Dialect, server: str
) -> Iterator[dict[str, Any]]:
    after_tool = False
    for merged in history:
        if merged.role == "user":
            if after_tool and not dialect.takes_user_after_tool:
                yield {"role": "assistant", "content": "(interrupted)"}
            yield {"role": "user", "content": merged.text}
        else:
            yield _assistant(merged, dialect, server)
            for call, result in zip(merged.calls, merged.results, strict=True):
                yield {"role": "tool", "tool_call_id": call.id, "content": result_text(result)}
        after_tool = bool(merged.calls)


def _assistant(merged: MergedMessage, dialect: Dialect, server: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": merged.text}
    if merged.calls:
        calls = message["tool_calls"] = [_tool_call(call, server) for call in merged.calls]
        message["content"] = message["content"] or None
        if dialect.needs_signature:
            calls[0].setdefault("extra_content", _NO_SIGNATURE)
    for part in merged.parts:
        if type(part) is Thinking and dialect.takes_reasoning:
            _add_thinking(message, part.text, own_data(part, "openai", server))
    if dialect.needs_reasoning:
        message.setdefault("reasoning_content", "")
    return message


def _tool_call(call: ToolCall, server: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": sendable_arguments(call)}
    wire = {"id": call.id, "type": "function", "function": function}
    if extra := own_data(call, "openai", server).get("extra_content"):
        wire["extra_content"] = extra
    return wire


def _add_thinking(message: dict[str, Any], text: str, data: dict[str, Any]) -> None:
    """Thinking goes back in the field that it came in."""
    field = data.get("field")
    if "details" in data:
        message.setdefault("reasoning_details", []).extend(data["details"])
    elif field == "content":
        said = message["content"] or []
        parts = [{"type": "text", "text": said}] if isinstance(said, str) else said
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
        message["content"] = [thought, *parts]
    elif field:
        message[field] = message.get(field, "") + text
