"""The client for Anthropic's Messages API."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from agents_sync.errors import ConfigurationError, InputError
from agents_sync.model import EndChunk, File, LlmRequest, Price, WebSearch
from agents_sync.model.web_search import SEARCH_NAME
from agents_sync.providers import schema
from agents_sync.providers.anthropic.decoder import AnthropicDecoder
from agents_sync.providers.anthropic.messages import Conversation
from agents_sync.providers.client import CLOUD_NAMES, HttpClient, Options, WireRequest, cloud_for
from agents_sync.providers.files import described
from agents_sync.providers.http.bodies import json_copy, present
from agents_sync.providers.http.credentials import (
    ApiKey,
    Endpoint,
    bearer,
    checked_key,
    has_credentials,
    is_trusted,
    missing_key,
)
from agents_sync.providers.prices import list_price
from agents_sync.providers.settings import (
    check_number,
    check_type,
    checked_choice,
    checked_url,
    variable,
    with_path,
)
from agents_sync.providers.tools import FittedTool, ToolRules
from agents_sync.providers.workarounds import InUse, Workaround, without

_HOST = "api.anthropic.com"
_HEADERS = {"anthropic-version": "2023-06-01"}
_VERTEX_VERSION = "vertex-2023-10-16"
# The API demands a limit. Claude thinks without being asked, and its limit must hold that too.
_ANSWER_TOKENS = 8192
_CLAUDE_TOKENS = 32000
_MAX_IMAGE_BYTES = 10 * 2**20 * 3 // 4  # The API's limit is 10 MiB of base64.

_NO_THINKING_OPTION = without("thinking", r"thinking\.(type|display)|adaptive|support thinking")
_NO_EFFORT = without("effort")
_NO_CACHE = without("cache", r"cache_control")
_NO_THINKING = Workaround(r"thinking|signature", scope="call")
# Some compatible servers do not check a thinking block against its prompt, and want them all back.
_ALL_THINKING = Workaround(r"thinking.{0,80}must be passed back")
_SCHEMA_IN_PROMPT = Workaround(
    r"grammar|schema.{0,20}too (complex|many)|output_config\.format|support output.format",
    scope="schema",
)
_LOWER_LIMIT = Workaround(r"max_tokens")


class AnthropicClient(HttpClient):
    """A model of Anthropic's, or of a compatible server at `base_url`.

    `thinking` is as the API takes it, such as `{"type": "adaptive"}`. `cache` turns prompt
    caching on or off, or gives its lifetime; by default it is on for Anthropic's own host only.
    `schema_with_tools=True` enforces a schema beside tools on that host, `"always"` does so on
    any server, and `False` on none. With `service`, the model is in that cloud, and
    `credentials`, `region` and `project` are as for `client_for`.

    `effort` is sent as `output_config.effort`. The API requires `max_tokens`, so it defaults to
    32,000 for Claude and 8,192 for other models, or to a thinking budget plus 8,192. Output types
    that the server cannot enforce, such as mappings and recursive types, go in the prompt only.
    """

    provider = "anthropic"
    _tool_rules = ToolRules(plain_names=True)

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        thinking: Mapping[str, Any] | None = None,
        effort: str | None = None,
        schema_with_tools: bool | Literal["always"] = True,
        cache: bool | Literal["5m", "1h"] | None = None,
        service: Literal["bedrock", "vertex"] | None = None,
        credentials: object = None,
        region: str | None = None,
        project: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_type("thinking", thinking, Mapping, 'a dict, such as {"type": "adaptive"}')
        check_type("effort", effort, str, "a string")
        self._service = service and checked_choice("service", service, CLOUD_NAMES)
        place = {"credentials": credentials, "region": region, "project": project}
        if cloud := cloud_for(self._service, model, True, base_url, api_key, **place):
            self.provider, endpoint = cloud.provider, replace(cloud.endpoint, headers=_HEADERS)
        else:
            endpoint = _locate(base_url, api_key, has_credentials(options.get("extra_headers")))
        own = endpoint.url.hostname == _HOST
        #: Whether the server is known to be Claude, and not an imitation of its API.
        self._is_anthropic = self._heeds_tool_choice = own or cloud is not None
        self._schema_with_tools = schema.allowed_with_tools(
            schema_with_tools, known=self._is_anthropic
        )
        self._cache = _cache_control(own if cache is None else cache)
        workarounds = (
            _NO_THINKING_OPTION,
            _NO_EFFORT,
            _NO_CACHE,
            _ALL_THINKING,
            _NO_THINKING,
            _SCHEMA_IN_PROMPT,
            _LOWER_LIMIT,
        )
        super().__init__(model, endpoint, workarounds, **options)
        self._thinking: dict[str, Any] = json_copy("thinking", dict(thinking or {}))
        self._effort = effort
        if self._thinking.get("type") == "enabled":
            budget = self._thinking.get("budget_tokens", 0)
            check_number("thinking's budget_tokens", budget, 1024, whole=True)
            self._max_tokens = self._max_tokens or budget + _ANSWER_TOKENS
            if self._max_tokens <= budget:
                raise ConfigurationError(f"max_tokens must be above budget_tokens, {budget}.")

    def check_file(self, file: File) -> None:
        is_sent = self._vision and file.is_image
        if self._is_anthropic and is_sent and file.size > _MAX_IMAGE_BYTES:
            raise InputError(
                f"The image {described(file)} is over Claude's limit of "
                f"{_MAX_IMAGE_BYTES / 2**20} MiB. Scale it down, or save it as a JPEG."
            )

    def check_web_search(self) -> None:
        if self._service == "bedrock":
            super().check_web_search()

    def _list_price(self) -> Price | None:
        hour_cache = self._cache is not None and self._cache.get("ttl") == "1h"
        return list_price(self.model, self._address(), self.provider, hour_cache=hour_cache)

    def _build(
        self, request: LlmRequest, tools: Sequence[FittedTool], stream: bool, in_use: InUse
    ) -> WireRequest:
        system, output_format = request.system, None
        offered = [
            *map(_tool, tools),
            *([_search(request.web_search)] if request.web_search else []),
        ]
        if request.output_schema is not None:
            closed = None
            if _SCHEMA_IN_PROMPT not in in_use:
                closed = schema.strict(request.output_schema, schema.ANTHROPIC)
            shown = self._is_anthropic and closed is not None
            # A search brings citations, which Claude cannot give in an enforced format.
            with_tools = self._schema_with_tools and not request.web_search
            system, enforce = schema.plan(request, shown=shown, with_tools=with_tools)
            if enforce and closed:
                output_format = {"type": "json_schema", "schema": closed}
            if enforce and not self._schema_with_tools and not self._is_anthropic:
                offered = []  # Some compatible servers, such as Ollama, ignore `tool_choice`.
        preamble = {
            "system": system if system.strip() else None,
            "tools": offered or None,
        }
        thinking: Literal["valid", "none", "all"] = "all" if _ALL_THINKING in in_use else "valid"
        if _NO_THINKING in in_use:
            thinking = "none"
        conversation = Conversation(preamble, request.messages, self.server, thinking=thinking)
        messages = conversation.messages()
        # With a budget, the API refuses to go on with a turn that did not begin by thinking.
        barred = self._thinking.get("type") == "enabled" and _began_unthinking(messages)
        barred = barred or _NO_THINKING_OPTION in in_use
        effort = None if _NO_EFFORT in in_use else self._effort
        needs_room = "claude" in self.model.lower() and _LOWER_LIMIT not in in_use
        body = {
            "model": self.model,
            "max_tokens": self._max_tokens or (_CLAUDE_TOKENS if needs_room else _ANSWER_TOKENS),
            **preamble,
            "messages": messages,
            "stream": stream,
            "tool_choice": _choice(request) if offered else None,
            "output_config": present({"format": output_format, "effort": effort}) or None,
            "thinking": None if barred else self._thinking or None,
            "cache_control": None if _NO_CACHE in in_use else self._cache,
            "stop_sequences": self._stop,
            **self._sampling_fields(in_use),
        }

        def mark_thinking(end: EndChunk) -> EndChunk:
            content = conversation.marked(end.content or ())
            return end if content is end.content else replace(end, content=content)

        url = None
        if self._service == "vertex":  # The URL names the model, and says whether to stream.
            body |= {"model": None, "anthropic_version": _VERTEX_VERSION}
            method = "streamRawPredict" if stream else "rawPredict"
            url = self._endpoint.url._replace(path=f"{self._endpoint.url.path}:{method}")
        return WireRequest(
            body,
            lambda reads: AnthropicDecoder(self.server, conversation.unfinished).decode(reads),
            url,
            mark_thinking,
        )


def _locate(base_url: str | None, api_key: ApiKey | None, signed: bool) -> Endpoint:
    named = variable("ANTHROPIC_BASE_URL")
    if base_url is None:
        base = checked_url("ANTHROPIC_BASE_URL", named or f"https://{_HOST}")
    else:
        base = checked_url("base_url", base_url)
    trusted = is_trusted(base, [_HOST], named)
    key_variable = "ANTHROPIC_API_KEY" if trusted else ""
    key = checked_key(api_key, key_variable)
    sign = _key_or_token if callable(key) else _key_header
    if key is None and trusted:
        key, sign = checked_key(api_key, "ANTHROPIC_AUTH_TOKEN"), bearer
    if key is None and trusted and base.hostname == _HOST and not signed:
        raise missing_key(_HOST, "ANTHROPIC_API_KEY")
    url = with_path(base, "/v1/messages")
    return Endpoint(url, key, key_variable, sign, _HEADERS)


def _key_header(key: str) -> dict[str, str]:
    return {"x-api-key": key}


def _key_or_token(key: str) -> dict[str, str]:
    """The header for a function's key, which is Anthropic's own or a cloud's bearer token."""
    return _key_header(key) if key.startswith("sk-ant-api") else bearer(key)


def _cache_control(cache: object) -> dict[str, str] | None:
    if isinstance(cache, bool):
        return {"type": "ephemeral"} if cache else None
    return {
        "type": "ephemeral",
        "ttl": checked_choice("cache, if not a bool,", cache, ("5m", "1h")),
    }


def _tool(tool: FittedTool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _search(search: WebSearch) -> dict[str, Any]:
    """The search tool. Its later versions run code, can lose citations, and are not on Vertex."""
    limits = {"max_uses": search.max_uses, "allowed_domains": search.allowed_domains}
    return {"type": "web_search_20250305", "name": SEARCH_NAME, **present(limits)}


def _choice(request: LlmRequest) -> dict[str, str] | None:
    if not request.allow_tools:
        return {"type": "none"}
    return {"type": "tool", "name": request.tool_choice} if request.tool_choice else None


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
