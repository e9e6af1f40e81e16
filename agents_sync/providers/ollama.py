"""Requests and replies of Ollama's own chat API."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Unpack

from agents_sync.errors import InputError
from agents_sync.model import (
    ArgumentsChunk,
    File,
    LlmChunk,
    LlmRequest,
    Part,
    Text,
    TextChunk,
    Thinking,
    ThinkingChunk,
    ToolCall,
)
from agents_sync.providers import schema
from agents_sync.providers.client import HttpClient, Options, WireRequest
from agents_sync.providers.decoder import (
    Decoder,
    PartialCall,
    arguments_text,
    count,
    string,
    usage_from,
)
from agents_sync.providers.faults import Fault, reported
from agents_sync.providers.files import all_files, described, encoded, refuse_pdf
from agents_sync.providers.history import (
    CALL_ID,
    MergedMessage,
    arguments_object,
    own_data,
    result_text,
)
from agents_sync.providers.http.bodies import present, serialised
from agents_sync.providers.http.credentials import (
    ApiKey,
    Endpoint,
    checked_key,
    is_trusted,
    without_login,
)
from agents_sync.providers.http.framing import Frames
from agents_sync.providers.settings import (
    check_number,
    check_type,
    checked_model,
    checked_url,
    variable,
    with_path,
)
from agents_sync.providers.tools import FittedTool, ToolRules
from agents_sync.providers.turn_cache import encoded_json
from agents_sync.providers.workarounds import InUse, without

# Ollama reads a tool's schema into a struct that has only these fields.
_KEYWORDS = ("type", "description", "enum", "anyOf", "items", "properties", "required", "$defs")
_NO_THINK = without("think", r"support.{0,20}think|think.{0,40}support")


class OllamaDecoder(Decoder):
    protocol = "ollama"
    json_lines = True

    def __init__(self, server: str = "") -> None:
        super().__init__(server)
        self._text: list[str] = []
        self._thinking: list[str] = []

    def feed(self, frame: dict[str, Any]) -> Iterator[LlmChunk]:
        if frame.get("error"):
            raise reported(frame)
        if message := frame.get("message"):
            if thought := message.get("thinking"):
                self._thinking.append(string(thought))
                yield ThinkingChunk(thought)
            if text := message.get("content"):
                self._text.append(string(text))
                yield TextChunk(text)
            calls = message.get("tool_calls") and self.frames.as_written()["message"]["tool_calls"]
            for wire in calls or ():
                call = PartialCall(name=string(wire["function"].get("name")))
                yield self.start(call, wire.get("id"))
                if arguments := arguments_text(wire["function"].get("arguments")):
                    call.pieces.append(arguments)
                    yield ArgumentsChunk(call.id, arguments)
        if frame.get("done") or frame.get("done_reason"):
            self.ended = True
            self.identify(frame)
            self.reason = "length" if frame.get("done_reason") == "length" else "stop"
            if "eval_count" in frame or "prompt_eval_count" in frame:
                cached = count(frame.get("prompt_eval_cached_count"))
                prompt = count(frame.get("prompt_eval_count"))
                self.usage = usage_from(prompt, count(frame.get("eval_count")), cached)

    def content(self) -> Iterator[Part]:
        if self._thinking:
            yield Thinking("".join(self._thinking), self._own({}))
        if self._text:
            yield Text("".join(self._text))
        yield from [call.whole() for call in self._calls.values()]


class OllamaClient(HttpClient):
    """A model served by Ollama. `base_url` takes the same forms as OLLAMA_HOST.

    A bare name such as "box" means port 11434, but "http://box" means port 80, as it does to
    Ollama. `think` is a flag, or a level such as "low". `num_ctx` is the size of the context
    window. A request that does not fit is an error, unless `extra_body` has
    `{"truncate": True, "shift": True}`.
    """

    provider = "ollama"
    _tool_rules = ToolRules(keywords=frozenset(_KEYWORDS))

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        think: bool | str | None = None,
        num_ctx: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_type("think", think, bool | str, 'True, False or a level such as "low"')
        if num_ctx is not None:
            check_number("num_ctx", num_ctx, 1, whole=True)
        check_type("base_url", base_url, str, "a string")
        named = _with_defaults(variable("OLLAMA_HOST") or "")
        if base_url is None:
            base = checked_url("OLLAMA_HOST", named)
        else:
            base = checked_url("base_url", _with_defaults(base_url.strip()))
        key_variable = "OLLAMA_API_KEY" if is_trusted(base, ["ollama.com"], named) else ""
        endpoint = Endpoint(
            with_path(base, "/api/chat"),
            checked_key(api_key, key_variable),
            key_variable,
            if_down="Start Ollama with `ollama serve`, or set OLLAMA_HOST.",
            if_not_found=f"Run `ollama pull {checked_model(model)}`, or check the address.",
            if_too_long="Raise num_ctx, whose default can be as low as 4,096, or send less.",
        )
        super().__init__(model, endpoint, [_NO_THINK], **options)
        self._think = think
        self._num_ctx = num_ctx
        self._has_vision: bool | None = None  # Until the server has said.

    def check_file(self, file: File) -> None:
        refuse_pdf(file, "Ollama")
        if file.is_image and self._has_vision is False:
            raise InputError(
                f"The image {described(file)} cannot be sent, since {self.model} has no vision. "
                "Use a model for which `ollama show` lists that capability."
            )

    def _prepare(self, request: LlmRequest) -> None:
        """Ask whether the model has vision, since Ollama silently drops an image if it has none."""
        known = self._has_vision is not None or not self._vision
        if known or not any(file.is_image for file in all_files(request.messages)):
            return
        chat_url = without_login(self._endpoint.url)
        url = chat_url._replace(path=chat_url.path.removesuffix("chat") + "show").geturl()
        body, headers = serialised({"model": self.model}), self._credentials.fresh_headers()
        # Ignore a failure. Either the chat call reports it too, or a gateway lacks only this route.
        with (
            suppress(Fault, LookupError, TypeError),
            self._transport.request(body, request.cancel, url=url, headers=headers) as response,
        ):
            for shown in Frames(response.reads(), json_lines=False):
                self._has_vision = "vision" in shown["capabilities"]

    def _build(
        self, request: LlmRequest, tools: Sequence[FittedTool], stream: bool, in_use: InUse
    ) -> WireRequest:
        system, enforce = request.system, False
        if request.output_schema is not None:
            system, enforce = schema.plan(request, shown=False, with_tools=False)
        tools = tools if request.allow_tools else ()
        first = [{"role": "system", "content": system}] if system else []
        messages = encoded_json(first, request.messages, CALL_ID, _messages, self.server)
        limits = {"num_predict": self._max_tokens, "num_ctx": self._num_ctx, "stop": self._stop}
        body = {
            "model": self.model,
            "messages": messages,
            "stream": stream,
            "tools": [_tool(tool) for tool in tools] or None,
            "format": request.output_schema if enforce else None,
            "think": None if _NO_THINK in in_use else self._think,
            "options": present({**self._sampling_fields(in_use), **limits}) or None,
            # By default Ollama silently drops what does not fit, even the question.
            "truncate": False,
            "shift": False,
        }
        return WireRequest(body, self._decode)

    def _decode(self, reads: Iterable[bytes]) -> Iterator[LlmChunk]:
        return OllamaDecoder(self.server).decode(reads)


def _messages(history: list[MergedMessage], server: str) -> list[dict[str, Any]]:
    messages = []
    for merged in history:
        message: dict[str, Any] = {"role": merged.role, "content": merged.text}
        for part in merged.parts:
            if type(part) is Thinking and own_data(part, "ollama", server):
                message["thinking"] = message.get("thinking", "") + part.text
        if merged.calls:
            message["tool_calls"] = [_tool_call(call) for call in merged.calls]
        messages.append(message | _images(merged.files))
        for call, result in zip(merged.calls, merged.results, strict=True):
            said = {"role": "tool", "tool_name": call.name, "tool_call_id": call.id}
            messages.append(said | {"content": result_text(result)} | _images(result.files))
    return messages


def _images(files: Sequence[File]) -> dict[str, Any]:
    return {"images": list(map(encoded, files))} if files else {}


def _with_defaults(address: str) -> str:
    """The address as a URL. By Ollama's rule, only one with no scheme defaults to port 11434."""
    if "://" not in address:
        host, slash, path = address.partition("/")
        if not host or host.startswith(":"):
            host = f"127.0.0.1{host}"
        if host.endswith("]") or ":" not in host.rpartition("@")[2]:
            host += ":11434"
        address = f"http://{host}{slash}{path}"
    return address


def _tool(tool: FittedTool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = arguments_object(call.arguments) or {}
    return {"id": call.id, "function": {"name": call.name, "arguments": arguments}}
