"""A conversation as the `messages` of Chat Completions."""

from typing import Any

from agents_sync.model import File, Thinking, ToolCall
from agents_sync.providers.files import data_url, pdf_name
from agents_sync.providers.history import (
    MergedMessage,
    own_data,
    result_text,
    sendable_arguments,
    texts_and_files,
)
from agents_sync.providers.openai.servers import Dialect

# What Google documents for a call that one of its models did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def chat_messages(
    history: list[MergedMessage], dialect: Dialect, server: str
) -> list[dict[str, Any]]:
    """The messages, with the thinking and the signatures that `server` wrote."""
    messages: list[dict[str, Any]] = []

    def add_user(content: object, filler: str) -> None:
        if not dialect.takes_user_after_tool and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": filler})
        messages.append({"role": "user", "content": content})

    for merged in history:
        if merged.role == "user":
            said = texts_and_files(merged) if merged.files else ()
            add_user([_part(each, dialect) for each in said] or merged.text, "(interrupted)")
            continue
        messages.append(_assistant(merged, dialect, server))
        returned: list[str | File] = []
        for call, result in zip(merged.calls, merged.results, strict=True):
            content = result_text(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
            if result.files:
                returned += [f"The call {call.id} of {call.name} returned:", *result.files]
        if returned:  # A tool's message can hold only text.
            add_user([_part(each, dialect) for each in returned], "(waiting for the files)")
    return messages


def _part(content: str | File, dialect: Dialect) -> dict[str, Any]:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    url = data_url(content)
    if content.is_image or dialect.pdf_part == "image_url":
        return {"type": "image_url", "image_url": {"url": url}}
    if dialect.pdf_part == "document_url":
        return {"type": "document_url", "document_url": url}
    return {"type": "file", "file": {"filename": pdf_name(content), "file_data": url}}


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
