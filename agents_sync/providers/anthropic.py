"""Requests for Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from agents_sync.errors import ConfigurationError
from agents_sync.model import LlmRequest, Text, Thinking, ToolCall, ToolResult, ToolSpec
from agents_sync.providers import schema
from agents_sync.providers.anthropic_decoder import AnthropicDecoder
from agents_sync.providers.client import Endpoint, HttpClient, Options, json_copy, present
from agents_sync.providers.history import Entry, arguments_object, entries, own_data, result_text
from agents_sync.providers.settings import (
    check_number,
    check_type,
    checked_key,
    checked_url,
    has_credentials,
    missing_key,
    variable,
    with_path,
)

_VERSION = "2023-06-01"
_ANSWER_TOKENS = 8192  # The API demands a limit.


class AnthropicClient(HttpClient):
    """A model of Anthropic's, or of a compatible server at `base_url`.

    `thinking` is as the API takes it, such as `{"type": "adaptive"}`. Pass
    `schema_with_tools=False` for a server that calls no tool while it enforces a schema.
    """

    provider = "anthropic"
    _decoder = AnthropicDecoder

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        thinking: Mapping[str, Any] | None = None,
        effort: str | None = None,
        schema_with_tools: bool = True,
        **options: Unpack[Options],
    ) -> None:
        check_type("thinking", thinking, Mapping, 'a dict, such as {"type": "adaptive"}')
        check_type("effort", effort, str, "a string")
        check_type("schema_with_tools", schema_with_tools, bool, "True or False")
        signed = has_credentials(options.get("extra_headers"))
        super().__init__(model, _locate(base_url, api_key, signed), **options)
        self._thinking: dict[str, Any] = json_copy("thinking", dict(thinking or {}))
        self._effort = effort
        self._schema_with_tools = schema_with_tools
        budget = 0
        if self._thinking.get("type") == "enabled":
            budget = self._thinking.get("budget_tokens", 0)
            check_number("thinking's budget_tokens", budget, 1024, whole=True)
        self._max_tokens = self._max_tokens or budget + _ANSWER_TOKENS
        if self._max_tokens <= budget:
            raise ConfigurationError(f"max_tokens must be above budget_tokens, which is {budget}.")

    def _body(self, request: LlmRequest, stream: bool) -> dict[str, Any]:
        system, output_format = request.system, None
        may_call = request.tools and request.allow_tools
        if request.output_schema is not None and (self._schema_with_tools or not may_call):
            if closed := schema.strict(request.output_schema, schema.ANTHROPIC):
                output_format = {"type": "json_schema", "schema": closed}
            else:
                system = schema.with_instruction(system, request.output_schema)
        messages = self._messages(entries(request.messages, server_blocks=True))
        # With a budget, the API refuses to go on with a turn that did not begin by thinking.
        barred = self._thinking.get("type") == "enabled" and _began_unthinking(messages)
        return {
            "model": self.model,
            "max_tokens": self._max_tokens,
            "system": system if system.strip() else None,
            "messages": messages,
            "stream": stream,
            "tools": [_tool(tool) for tool in request.tools] or None,
            "tool_choice": {"type": "none"} if request.tools and not may_call else None,
            "output_config": present({"format": output_format, "effort": self._effort}) or None,
            "thinking": None if barred else self._thinking or None,
            "stop_sequences": self._stop,
            **self._sampling,
        }

    def _messages(self, history: list[Entry]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []

        def add(role: str, blocks: list[dict[str, Any]]) -> None:
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            elif blocks:
                messages.append({"role": role, "content": blocks})

        for entry in history:
            add(entry.role, list(self._blocks(entry)))
            if entry.calls:
                add("user", list(map(_result, entry.calls, entry.results)))
        if messages and messages[0]["role"] != "user":
            messages.insert(0, {"role": "user", "content": [{"type": "text", "text": "(start)"}]})
        if messages and messages[-1]["role"] == "assistant":
            last = messages[-1]["content"][-1]
            if last["type"] == "text":  # A reply to go on with may not end in white space.
                last["text"] = last["text"].rstrip()
        return messages

    def _blocks(self, entry: Entry) -> Iterator[dict[str, Any]]:
        calls = iter(entry.calls)
        for part in entry.parts:
            if type(part) is Text:
                if part.text.strip():
                    yield {"type": "text", "text": part.text}
            elif type(part) is ToolCall:
                call = next(calls)
                arguments = arguments_object(call.arguments) or {}
                yield {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
            elif type(part) is Thinking:
                data = own_data(part, "anthropic", self._server)
                if "block" in data:
                    yield data["block"]
                elif signature := data.get("signature"):
                    yield {"type": "thinking", "thinking": part.text, "signature": signature}


def _locate(base_url: str | None, api_key: str | None, signed: bool) -> Endpoint:
    source = "base_url"
    if base_url is None:
        source = "ANTHROPIC_BASE_URL"
        base_url = variable(source) or "https://api.anthropic.com"
    base = checked_url(source, base_url)
    headers = {"anthropic-version": _VERSION}
    if key := checked_key(api_key, "ANTHROPIC_API_KEY"):
        headers["x-api-key"] = key
    elif token := checked_key(api_key, "ANTHROPIC_AUTH_TOKEN"):
        headers["authorization"] = f"Bearer {token}"
    elif base.hostname == "api.anthropic.com" and not signed:
        raise missing_key(base.hostname, "ANTHROPIC_API_KEY")
    return Endpoint(with_path(base, "/v1/messages"), headers, "ANTHROPIC_API_KEY")


def _tool(tool: ToolSpec) -> dict[str, Any]:
    parameters = schema.rooted(tool.parameters)
    return {"name": tool.name, "description": tool.description, "input_schema": parameters}


def _result(call: ToolCall, result: ToolResult) -> dict[str, Any]:
    return {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": result_text(result),
        "is_error": result.is_error,
    }


def _began_unthinking(messages: list[dict[str, Any]]) -> bool:
    """Whether a turn is under way whose first reply has no thinking to send back."""
    opening = "thinking"
    for message in reversed(messages):
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            opening = kind
        elif kind != "tool_result":
            break
    return opening not in ("thinking", "redacted_thinking")
