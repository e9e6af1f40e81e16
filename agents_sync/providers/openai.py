"""Requests for OpenAI's Chat Completions API, and for the servers that imitate it."""

from collections.abc import Iterator
from typing import Any, Unpack

from agents_sync.model import LlmRequest, Thinking, ToolCall, ToolSpec
from agents_sync.providers import schema
from agents_sync.providers.client import HttpClient, Options, checked_model
from agents_sync.providers.faults import Fault
from agents_sync.providers.history import Entry, arguments_object, entries, own_data, result_text
from agents_sync.providers.openai_decoder import OpenAIDecoder
from agents_sync.providers.openai_servers import locate
from agents_sync.providers.settings import check_type, has_credentials

# What Google documents for a call that one of its models did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIClient(HttpClient):
    """A model of OpenAI's, or of a compatible server at `base_url`.

    Pass `schema_with_tools=False` for a server that calls no tool while it enforces a schema.
    """

    provider = "openai"
    _decoder = OpenAIDecoder

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        reasoning_effort: str | None = None,
        schema_with_tools: bool = True,
        **options: Unpack[Options],
    ) -> None:
        check_type("reasoning_effort", reasoning_effort, str, "a string")
        check_type("schema_with_tools", schema_with_tools, bool, "True or False")
        signed = has_credentials(options.get("extra_headers"))
        endpoint, self._dialect = locate(checked_model(model), base_url, api_key, signed)
        super().__init__(model, endpoint, **options)
        self._reasoning_effort = reasoning_effort
        self._schema_with_tools = schema_with_tools
        self._asks_for_usage = self._dialect.asks_for_usage

    def _body(self, request: LlmRequest, stream: bool) -> dict[str, Any]:
        system, response_format = request.system, None
        may_call = request.tools and request.allow_tools
        if request.output_schema is not None and (self._schema_with_tools or not may_call):
            if self._dialect.takes_schema:
                response_format = _response_format(request.output_schema)
            else:
                response_format = {"type": "json_object"}
                system = schema.with_instruction(system, request.output_schema)
        messages = [{"role": "system", "content": system}] if system else []
        messages += self._messages(entries(request.messages, self._dialect.call_id))
        return {
            "model": self.model,
            "messages": messages,
            "stream": stream,
            "stream_options": {"include_usage": True} if stream and self._asks_for_usage else None,
            "tools": [self._tool(tool) for tool in request.tools] or None,
            "tool_choice": "none" if request.tools and not may_call else None,
            "response_format": response_format,
            "reasoning_effort": self._reasoning_effort,
            "stop": self._stop,
            self._dialect.limit_field: self._max_tokens,
            **self._sampling,
        }

    def _adapt(self, fault: Fault, body: dict[str, Any]) -> bool:
        """Some servers, such as older Azure deployments, refuse to be asked for usage."""
        asked = "stream_options" in body and "stream_options" not in self._extra_body
        if asked and fault.status in (400, 422) and "stream_options" in fault.quote:
            self._asks_for_usage = False
            return True
        return False

    def _tool(self, tool: ToolSpec) -> dict[str, Any]:
        function: dict[str, Any] = {"name": tool.name, "description": tool.description}
        if self._dialect.strict_tools and (
            closed := schema.strict(tool.parameters, schema.OPENAI, may_require=False)
        ):
            function |= {"parameters": closed, "strict": True}
        else:
            function["parameters"] = schema.rooted(tool.parameters)
        return {"type": "function", "function": function}

    def _messages(self, history: list[Entry]) -> Iterator[dict[str, Any]]:
        after_tool = False
        for entry in history:
            if entry.role == "user":
                if after_tool and not self._dialect.takes_user_after_tool:
                    yield {"role": "assistant", "content": "(interrupted)"}
                yield {"role": "user", "content": entry.text}
            else:
                yield self._assistant(entry)
                for call, result in zip(entry.calls, entry.results, strict=True):
                    yield {"role": "tool", "tool_call_id": call.id, "content": result_text(result)}
            after_tool = bool(entry.calls)

    def _assistant(self, entry: Entry) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": entry.text}
        if entry.calls:
            calls = message["tool_calls"] = [self._tool_call(call) for call in entry.calls]
            message["content"] = message["content"] or None
            if self._dialect.needs_signature:
                calls[0].setdefault("extra_content", _NO_SIGNATURE)
        for part in entry.parts:
            if type(part) is Thinking and self._dialect.takes_reasoning:
                _add_thinking(message, part.text, own_data(part, "openai", self._server))
        if self._dialect.needs_reasoning:
            message.setdefault("reasoning_content", "")
        return message

    def _tool_call(self, call: ToolCall) -> dict[str, Any]:
        # Servers that render a chat template parse the arguments, and fail on bad ones.
        arguments = "{}" if arguments_object(call.arguments) is None else call.arguments
        function = {"name": call.name, "arguments": arguments}
        wire = {"id": call.id, "type": "function", "function": function}
        if extra := own_data(call, "openai", self._server).get("extra_content"):
            wire["extra_content"] = extra
        return wire


def _add_thinking(message: dict[str, Any], text: str, data: dict[str, Any]) -> None:
    """Thinking goes back the way it came."""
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


def _response_format(output: schema.Schema) -> dict[str, Any]:
    closed = schema.strict(output, schema.OPENAI)
    described = {"name": "answer", "schema": closed or schema.rooted(output)}
    return {"type": "json_schema", "json_schema": {**described, "strict": closed is not None}}
