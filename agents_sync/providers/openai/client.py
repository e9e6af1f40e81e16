"""The client for OpenAI and the servers that imitate it. It chooses between their two APIs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

from agents_sync.model import File, LlmChunk, LlmRequest, ToolSpec
from agents_sync.providers import schema
from agents_sync.providers.client import HttpClient, Options, WireRequest
from agents_sync.providers.decoder import Decoder
from agents_sync.providers.files import refuse_pdf
from agents_sync.providers.history import merge_messages
from agents_sync.providers.http.bodies import present
from agents_sync.providers.http.credentials import ApiKey, has_credentials
from agents_sync.providers.openai.chat_decoder import OpenAIDecoder
from agents_sync.providers.openai.chat_messages import chat_messages
from agents_sync.providers.openai.responses_decoder import ResponsesDecoder
from agents_sync.providers.openai.responses_items import input_items
from agents_sync.providers.openai.servers import SERVICES, locate
from agents_sync.providers.settings import check_type, checked_choice, checked_model
from agents_sync.providers.text_filters import until_stop
from agents_sync.providers.workarounds import InUse, Workaround

_USE_RESPONSES = Workaround(r"v1/responses|responses (api|endpoint)|use /responses")
_NO_STREAM_OPTIONS = Workaround(r"stream_options")
_NO_STOP = Workaround(r"(unsupported|unknown|unrecognized) parameter\W+stop\b")
_OTHER_LIMIT_FIELD = Workaround(
    r"max_completion_tokens|(unsupported|unknown|unrecognized) parameter\W+max_tokens"
)
_NO_SCHEMA_WITH_TOOLS = Workaround(
    r"^(?=.*(tool|function.call))(?=.*(response.format|json.mode|mime.type|structured.output))"
)
_JSON_MODE = Workaround(
    r"^(?=.*json_schema)(?=.*(not support|unsupported|unavailable))|response_format type is unavail"
)
_NO_INCLUDE = Workaround(r"encrypted content is not supported|parameter\W+include\b")
_NO_REASONING = Workaround(
    r"encrypted.content|item.{0,80}\brs_|\brs_.{0,80}item"
    r"|bound to a different conversation|invalid\W+signature",  # From Claude, through a gateway.
    scope="call",
)


class OpenAIClient(HttpClient):
    """A model of OpenAI's, or of a compatible server at `base_url`.

    `api="auto"` begins with Chat Completions, and moves to the Responses API for good when the
    server asks for it. `service` names a known service, such as "groq", whose address, key
    variable and rules are then used. By default it is recognised from `base_url`.
    `schema_with_tools=True` enforces a schema beside tools where the service is known to do
    both. `"always"` does so on any server, and `False` on none.
    """

    provider = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        reasoning_effort: str | None = None,
        schema_with_tools: bool | Literal["always"] = True,
        api: Literal["auto", "chat", "responses"] = "auto",
        service: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_type("reasoning_effort", reasoning_effort, str, "a string")
        chosen = checked_choice("api", api, ("auto", "chat", "responses"))
        service = None if service is None else checked_choice("service", service, SERVICES)
        signed = has_credentials(options.get("extra_headers"))
        self._target = target = locate(checked_model(model), service, base_url, api_key, signed)
        self._dialect = target.dialect
        self.provider = target.dialect.provider
        self._only_responses = chosen == "responses" or (
            chosen == "auto" and target.names_responses
        )
        endpoint = target.endpoint
        if self._only_responses:
            endpoint = replace(endpoint, url=target.responses_url)
        workarounds = (
            *([_USE_RESPONSES] if chosen == "auto" else []),
            _NO_STREAM_OPTIONS,
            _NO_STOP,
            _OTHER_LIMIT_FIELD,
            _NO_SCHEMA_WITH_TOOLS,
            _JSON_MODE,
            _NO_INCLUDE,
            _NO_REASONING,
        )
        super().__init__(model, endpoint, workarounds, **options)
        self._reasoning_effort = reasoning_effort
        native = target.dialect.native_schemas
        self._schema_with_tools = schema.allowed_with_tools(schema_with_tools, known=native)

    def check_file(self, file: File) -> None:
        if self._dialect.pdf_part is None:
            refuse_pdf(file, self.server)

    def _build(self, request: LlmRequest, stream: bool, in_use: InUse) -> WireRequest:
        request, output_format = self._with_output_format(request, in_use)
        shared = {
            "stream": stream,
            "tool_choice": "none" if request.tools and not request.allow_tools else None,
            **self._sampling,
        }
        if self._only_responses or _USE_RESPONSES in in_use:
            body = self._responses_body(request, output_format, in_use) | shared
            url = None if self._only_responses else self._target.responses_url
            return WireRequest(body, partial(self._decode, ResponsesDecoder, self._stop), url)
        body = self._chat_body(request, output_format, stream, in_use) | shared
        stops = self._stop if _NO_STOP in in_use else None
        return WireRequest(body, partial(self._decode, OpenAIDecoder, stops))

    def _with_output_format(
        self, request: LlmRequest, in_use: InUse
    ) -> tuple[LlmRequest, dict[str, Any] | None]:
        """The request with its final prompt and tools, and the format to enforce, if any."""
        if request.output_schema is None:
            return request, None
        with_tools = self._schema_with_tools and _NO_SCHEMA_WITH_TOOLS not in in_use
        takes_schema = self._dialect.takes_schema and _JSON_MODE not in in_use
        shown = takes_schema and self._dialect.native_schemas
        system, enforce = schema.plan(request, shown=shown, with_tools=with_tools)
        output_format: dict[str, Any] | None = None
        if enforce and takes_schema:
            closed = schema.strict(request.output_schema, schema.OPENAI)
            output_format = {
                "type": "json_schema",
                "name": "answer",
                "schema": closed or schema.rooted(request.output_schema),
                "strict": closed is not None,
            }
        elif enforce:
            output_format = {"type": "json_object"}
        # A server that refuses the pair does so even when no tool may be called.
        tools = () if enforce and not with_tools else request.tools
        return replace(request, system=system, tools=tools), output_format

    def _chat_body(
        self, request: LlmRequest, output_format: dict[str, Any] | None, stream: bool, in_use: InUse
    ) -> dict[str, Any]:
        dialect = self._dialect
        if _NO_REASONING in in_use:
            dialect = replace(dialect, takes_reasoning=False)
        messages = [{"role": "system", "content": request.system}] if request.system else []
        history = merge_messages(request.messages, dialect.call_id)
        messages += chat_messages(history, dialect, self.server)
        if output_format and output_format["type"] == "json_schema":
            described = {name: value for name, value in output_format.items() if name != "type"}
            output_format = {"type": "json_schema", "json_schema": described}
        asks_for_usage = stream and dialect.asks_for_usage and _NO_STREAM_OPTIONS not in in_use
        limit_field = dialect.limit_field
        if _OTHER_LIMIT_FIELD in in_use:
            limit_field = "max_completion_tokens" if limit_field == "max_tokens" else "max_tokens"
        tools = [{"type": "function", "function": self._function(tool)} for tool in request.tools]
        return {
            "model": self.model,
            "messages": messages,
            "stream_options": {"include_usage": True} if asks_for_usage else None,
            "tools": tools or None,
            "response_format": output_format,
            "reasoning_effort": self._reasoning_effort,
            "stop": None if _NO_STOP in in_use else self._stop,
            limit_field: self._max_tokens,
        }

    def _responses_body(
        self, request: LlmRequest, output_format: dict[str, Any] | None, in_use: InUse
    ) -> dict[str, Any]:
        history = merge_messages(request.messages, self._dialect.call_id)
        # This API makes a tool strict unless it is told not to.
        tools = [{"type": "function", "strict": False, **self._function(t)} for t in request.tools]
        return {
            "model": self._target.responses_model,
            "instructions": request.system or None,
            "input": input_items(history, self.server, with_reasoning=_NO_REASONING not in in_use),
            "store": False,
            "include": None if _NO_INCLUDE in in_use else ["reasoning.encrypted_content"],
            "tools": tools or None,
            "text": {"format": output_format} if output_format else None,
            "reasoning": present({"effort": self._reasoning_effort}) or None,
            "max_output_tokens": self._max_tokens,
        }

    def _function(self, tool: ToolSpec) -> dict[str, Any]:
        function: dict[str, Any] = {"name": tool.name, "description": tool.description}
        if self._dialect.strict_tools and (
            closed := schema.strict(tool.parameters, schema.OPENAI, may_require=False)
        ):
            return function | {"parameters": closed, "strict": True}
        return function | {"parameters": schema.rooted(tool.parameters)}

    def _decode(
        self, decoder: type[Decoder], stops: list[str] | None, reads: Iterable[bytes]
    ) -> Iterator[LlmChunk]:
        """`stops` are those that the server could not be given, so the text is cut here."""
        chunks = decoder(self.server).decode(reads)
        return until_stop(chunks, stops) if stops else chunks
