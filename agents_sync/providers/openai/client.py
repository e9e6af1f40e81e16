"""The client for OpenAI and the servers that imitate it. It chooses between their two APIs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Literal, Unpack

from agents_sync.model import File, LlmChunk, LlmRequest, WebSearch
from agents_sync.providers import schema
from agents_sync.providers.client import CLOUD_NAMES, HttpClient, Options, WireRequest, cloud_for
from agents_sync.providers.decoder import Decoder
from agents_sync.providers.files import all_files, refuse_pdf
from agents_sync.providers.http.bodies import present
from agents_sync.providers.http.credentials import ApiKey, has_credentials
from agents_sync.providers.openai.chat_decoder import OpenAIDecoder
from agents_sync.providers.openai.chat_messages import chat_messages
from agents_sync.providers.openai.responses_decoder import ResponsesDecoder
from agents_sync.providers.openai.responses_items import input_items
from agents_sync.providers.openai.servers import SERVICES, in_cloud, locate
from agents_sync.providers.settings import check_type, checked_choice, checked_model
from agents_sync.providers.text_filters import until_stop
from agents_sync.providers.tools import FittedTool, Form, ToolRules
from agents_sync.providers.turn_cache import encoded_json
from agents_sync.providers.workarounds import InUse, Workaround, without

_USE_RESPONSES = Workaround(r"v1/responses|responses (api|endpoint)|use /responses", seconds=inf)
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
_LOOSE_SCHEMA = Workaround(r"invalid schema for (response.format|text\.format)", scope="schema")
_NO_EFFORT = without("reasoning_effort", r"reasoning.effort|parameter\W+reasoning\b")
_NO_REASONING = Workaround(r"reasoning|thinking|signature|encrypted.content|\brs_", scope="call")

_STRICT_TOOLS = ToolRules(strict=True)


class OpenAIClient(HttpClient):
    """A model of OpenAI's, or of a compatible server at `base_url`.

    `api="auto"` begins with Chat Completions, and moves to the Responses API for good when the
    server asks for it. `service` names a known service, such as "groq", whose address, key
    variable and rules are then used. By default it is recognised from `base_url`.
    `schema_with_tools=True` enforces a schema beside tools where the service is known to do
    both. `"always"` does so on any server, and `False` on none. For the services "bedrock" and
    "vertex", `credentials`, `region` and `project` are as for `client_for`.

    `reasoning_effort` is a level such as "low". An output type with a mapping, a tuple or `Any`
    is sent with `strict` off, and so is a tool that has one of those or an optional parameter.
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
        credentials: object = None,
        region: str | None = None,
        project: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_type("reasoning_effort", reasoning_effort, str, "a string")
        chosen = checked_choice("api", api, ("auto", "chat", "responses"))
        if service is not None:
            service = checked_choice("service", service, [*SERVICES, *CLOUD_NAMES])
        place = {"credentials": credentials, "region": region, "project": project}
        if cloud := cloud_for(service, model, False, base_url, api_key, **place):
            target = in_cloud(cloud)
        else:
            signed = has_credentials(options.get("extra_headers"))
            target = locate(checked_model(model), service, base_url, api_key, signed)
        self._target = target
        self._dialect = target.dialect
        self.provider = target.dialect.provider
        self._only_responses = chosen == "responses" or (
            chosen == "auto" and target.names_responses
        )
        self._pdf_on_responses = target.dialect.pdf_on_responses and chosen != "chat"
        searches = target.dialect.searches
        self._searches = self._only_responses if searches is None else searches and chosen != "chat"
        self._heeds_tool_choice = bool(target.dialect.domains)
        if target.dialect.strict_tools:
            self._tool_rules = _STRICT_TOOLS
        endpoint = target.endpoint
        if self._only_responses:
            endpoint = replace(endpoint, url=target.responses_url)
        workarounds = (
            *([_USE_RESPONSES] if chosen == "auto" else []),
            _NO_STREAM_OPTIONS,
            _NO_STOP,
            _OTHER_LIMIT_FIELD,
            _LOOSE_SCHEMA,
            _NO_SCHEMA_WITH_TOOLS,
            _JSON_MODE,
            _NO_INCLUDE,
            _NO_EFFORT,
            _NO_REASONING,
        )
        super().__init__(model, endpoint, workarounds, **options)
        self._reasoning_effort = reasoning_effort
        native = target.dialect.native_schemas
        self._schema_with_tools = schema.allowed_with_tools(schema_with_tools, known=native)

    def check_file(self, file: File) -> None:
        if self._dialect.pdf_part is None and not self._pdf_on_responses:
            on_chat = " on Chat Completions" if self._dialect.pdf_on_responses else ""
            refuse_pdf(file, self.server + on_chat)

    def check_web_search(self) -> None:
        if not self._searches:
            super().check_web_search()

    def _build(
        self, request: LlmRequest, tools: Sequence[FittedTool], stream: bool, in_use: InUse
    ) -> WireRequest:
        with_tools = self._schema_with_tools and _NO_SCHEMA_WITH_TOOLS not in in_use
        request, output_format = self._with_output_format(request, with_tools, in_use)
        if output_format and not with_tools:
            # A server that refuses the pair does so even when no tool may be called.
            request, tools = replace(request, web_search=None), ()
        shared = {"stream": stream, **self._sampling_fields(in_use)}
        if self._needs_responses(request, in_use):
            body = self._responses_body(request, tools, output_format, in_use) | shared
            url = None if self._only_responses else self._target.responses_url
            return WireRequest(body, partial(self._decode, ResponsesDecoder, self._stop), url)
        body = self._chat_body(request, tools, output_format, stream, in_use) | shared
        stops = self._stop if _NO_STOP in in_use else None
        return WireRequest(body, partial(self._decode, OpenAIDecoder, stops))

    def _needs_responses(self, request: LlmRequest, in_use: InUse) -> bool:
        if self._only_responses or _USE_RESPONSES in in_use or request.web_search:
            return True
        files = all_files(request.messages) if self._pdf_on_responses else ()
        return any(not file.is_image for file in files)

    def _with_output_format(
        self, request: LlmRequest, with_tools: bool, in_use: InUse
    ) -> tuple[LlmRequest, dict[str, Any] | None]:
        """The request with its final prompt, and the format to enforce, if any."""
        if request.output_schema is None:
            return request, None
        takes_schema = self._dialect.takes_schema and _JSON_MODE not in in_use
        shown = takes_schema and self._dialect.native_schemas
        system, enforce = schema.plan(request, shown=shown, with_tools=with_tools)
        output_format: dict[str, Any] | None = None
        if enforce and takes_schema:
            closed = None
            if _LOOSE_SCHEMA not in in_use:
                closed = schema.strict(request.output_schema, schema.OPENAI)
            output_format = {
                "type": "json_schema",
                "name": "answer",
                "schema": closed or schema.rooted(request.output_schema),
                "strict": closed is not None,
            }
        elif enforce:
            output_format = {"type": "json_object"}
        return replace(request, system=system), output_format

    def _chat_body(
        self,
        request: LlmRequest,
        tools: Sequence[FittedTool],
        output_format: dict[str, Any] | None,
        stream: bool,
        in_use: InUse,
    ) -> dict[str, Any]:
        dialect = self._dialect
        # Thinking and signatures go back only to the server that wrote them, so "" sends none.
        server = "" if _NO_REASONING in in_use else self.server
        messages = encoded_json(
            _system(request), request.messages, dialect.call_id, chat_messages, dialect, server
        )
        if output_format and output_format["type"] == "json_schema":
            described = {name: value for name, value in output_format.items() if name != "type"}
            output_format = {"type": "json_schema", "json_schema": described}
        asks_for_usage = stream and dialect.asks_for_usage and _NO_STREAM_OPTIONS not in in_use
        limit_field = dialect.limit_field
        if _OTHER_LIMIT_FIELD in in_use:
            limit_field = "max_completion_tokens" if limit_field == "max_tokens" else "max_tokens"
        return {
            "model": self._target.chat_model,
            "messages": messages,
            "stream_options": {"include_usage": True} if asks_for_usage else None,
            "tools": [{"type": "function", "function": _function(tool)} for tool in tools] or None,
            "tool_choice": _choice(request, {"function": {"name": request.tool_choice}})
            if tools
            else None,
            "response_format": output_format,
            "reasoning_effort": None if _NO_EFFORT in in_use else self._reasoning_effort,
            "stop": None if _NO_STOP in in_use else self._stop,
            limit_field: self._max_tokens,
        }

    def _responses_body(
        self,
        request: LlmRequest,
        tools: Sequence[FittedTool],
        output_format: dict[str, Any] | None,
        in_use: InUse,
    ) -> dict[str, Any]:
        call_id, with_reasoning = self._dialect.call_id, _NO_REASONING not in in_use
        # The prompt is not sent as `instructions`, which some models never cache.
        items = encoded_json(
            _system(request), request.messages, call_id, input_items, self.server, with_reasoning
        )
        # This API makes a tool strict unless it is told not to.
        offered = [{"type": "function", "strict": False, **_function(tool)} for tool in tools]
        if search := request.web_search:
            offered.append(_search(search))
        effort = None if _NO_EFFORT in in_use else self._reasoning_effort
        return {
            "model": self._target.responses_model,
            "input": items,
            "store": False,
            "include": None if _NO_INCLUDE in in_use else ["reasoning.encrypted_content"],
            "tools": offered or None,
            "tool_choice": _choice(request, {"name": request.tool_choice}) if offered else None,
            "max_tool_calls": search.max_uses if search else None,
            "text": {"format": output_format} if output_format else None,
            "reasoning": present({"effort": effort}) or None,
            "max_output_tokens": self._max_tokens,
        }

    def _decode(
        self, decoder: type[Decoder], stops: list[str] | None, reads: Iterable[bytes]
    ) -> Iterator[LlmChunk]:
        """The reply's chunks, cut at any `stops` that the server could not be given."""
        chunks = decoder(self.server).decode(reads)
        return until_stop(chunks, stops) if stops else chunks


def _system(request: LlmRequest) -> list[dict[str, Any]]:
    return [{"role": "system", "content": request.system}] if request.system else []


def _choice(request: LlmRequest, naming: dict[str, Any]) -> object:
    """The `tool_choice`. `naming` is how this API names a function there."""
    if not request.allow_tools:
        return "none"
    return {"type": "function", **naming} if request.tool_choice else None


def _search(search: WebSearch) -> dict[str, Any]:
    filters = search.allowed_domains and {"allowed_domains": search.allowed_domains}
    return present({"type": "web_search", "filters": filters})


def _function(tool: FittedTool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return function | {"strict": True} if tool.form is Form.STRICT else function
