"""What all the clients share: their options, and a call with its retries and errors."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict
from urllib.parse import SplitResult

from agents_sync._log import logger
from agents_sync.checks import check_seconds
from agents_sync.errors import ConfigurationError, InputError, ProviderError, UsageError
from agents_sync.model import (
    EndChunk,
    LlmChunk,
    LlmRequest,
    LlmResponse,
    Message,
    ModelClient,
    Price,
)
from agents_sync.model.cancel import CancelToken
from agents_sync.model.chunks import from_chunks
from agents_sync.model.retrying import outlasts_rate_limits, retry_wait
from agents_sync.providers.faults import Fault, refused
from agents_sync.providers.files import FILE_WORKAROUNDS, blame_files, with_sendable_files
from agents_sync.providers.http.bodies import json_copy, merged, payload, present
from agents_sync.providers.http.credentials import ApiKey, Credentials, Endpoint, without_login
from agents_sync.providers.pacing import Pacer, Pacers
from agents_sync.providers.prices import list_price
from agents_sync.providers.settings import check_number, check_type, checked_model
from agents_sync.providers.tools import Aliases, FittedTool, ToolRules, fitted
from agents_sync.providers.workarounds import InUse, Workaround, Workarounds, without

if TYPE_CHECKING:
    from agents_sync.providers.clouds import Cloud
    from agents_sync.providers.http.connection import HttpResponse

# One item for each open `calls_blocked` block, in any thread.
_blocks: list[None] = []
CLOUD_NAMES = ("bedrock", "vertex")
#: A socket takes no longer time-out than this.
_LONGEST_TIMEOUT = 1e9
#: A key function is asked again after a wait this long, since its token may have expired.
_KEY_SECONDS = 5.0

#: The options that are left out if a model refuses them. Where a server takes either but not
#: both, the first is the one to go.
SAMPLING = {name: without(name) for name in ("top_p", "temperature")}
_NO_FORCING = Workaround(r"tool.choice|forc\w+ tool")


class Options(TypedDict, total=False):
    """The keywords that every client takes, beside `base_url` and `api_key`.

    `base_url` has the form that the provider's own SDK takes. A user name and password in it are
    sent as Basic authentication. `api_key` is a key, "" for none, or a function that is called
    before each request.
    """

    #: Sampling options are sent only if they are set, and left out if the model refuses them.
    temperature: float | None
    top_p: float | None
    #: The limit on a reply, thinking included.
    max_tokens: int | None
    #: Text that ends the reply. Where the server refuses it, the client cuts the text itself.
    stop: str | Sequence[str] | None
    #: Added to each request, in place of any header of the same name.
    extra_headers: Mapping[str, str] | None
    #: Merged into the request's JSON, object by object. `None` removes a field. `tools` and
    #: `include` add to the client's own.
    extra_body: Mapping[str, Any] | None
    #: Seconds to connect, and for the TLS handshake. The default is 10.
    connect_timeout: float
    #: Seconds that the server may stay silent, 300 by default. Without streaming, that is the whole
    #: wait.
    idle_timeout: float
    #: How often a call is retried before its first chunk. The default is 2.
    max_retries: int
    #: The most requests to send, as in "40/s" or "500/min".
    rate_limit: str | None
    #: A `Price` per million tokens, or "auto" for the list prices of the `prices` extra.
    price: Price | Literal["auto"] | None
    #: With `False`, the model gets a note in place of each image.
    vision: bool
    #: An http:// or https:// proxy, or "" for none. By default it comes from the environment, and a
    #: loopback address is reached directly.
    proxy: str | None
    #: A PEM file or folder of trusted authorities. By default it is REQUESTS_CA_BUNDLE,
    #: CURL_CA_BUNDLE, SSL_CERT_FILE or certifi's.
    ca_bundle: str | os.PathLike[str] | None


def cloud_for(
    service: str | None,
    model: str,
    is_claude: bool,
    base_url: str | None,
    api_key: ApiKey | None,
    **settings: object,
) -> "Cloud | None":
    """The model's endpoint on Bedrock or Vertex, or `None` for any other `service`."""
    if service in CLOUD_NAMES:
        from agents_sync.providers.clouds import CLOUDS

        return CLOUDS[service](checked_model(model), is_claude, base_url, api_key, **settings)
    for name in present(settings):
        raise ConfigurationError(f"{name}= is only for Bedrock and Vertex.")
    return None


@dataclass(slots=True, eq=False, repr=False)
class WireRequest:
    """A request in one protocol, and the way to read its reply."""

    #: Fields that are `None` are left out.
    body: dict[str, Any]
    decode: Callable[[Iterable[bytes]], Iterator[LlmChunk]]
    #: Where it goes, if not to the endpoint's own URL.
    url: SplitResult | None = None
    #: Applied to the reply's last chunk.
    on_end: Callable[[EndChunk], EndChunk] | None = None


@dataclass(slots=True, eq=False, repr=False)
class _Form:
    """One form of a request, ready to be sent."""

    in_use: InUse
    wire: WireRequest
    payload: bytes
    tools: tuple[FittedTool, ...]


class HttpClient(ModelClient):
    """A request builder and a decoder, over HTTP. Any number of threads may share one."""

    _tool_rules = ToolRules()
    #: Whether the server either obeys a forced call or refuses it. Others may just ignore it.
    _heeds_tool_choice = False

    def __init__(
        self,
        model: str,
        endpoint: Endpoint,
        workarounds: Sequence[Workaround],
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        connect_timeout: float = 10.0,
        idle_timeout: float = 300.0,
        max_retries: int = 2,
        rate_limit: str | None = None,
        price: Price | Literal["auto"] | None = None,
        vision: bool = True,
        proxy: str | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
    ) -> None:
        # Imported here, so that a program with no HTTP client does not pay for requests.
        from agents_sync.providers.http.transport import Transport

        self.model = checked_model(model)
        for name, value in (("temperature", temperature), ("top_p", top_p)):
            if value is not None:
                check_number(name, value, 0)
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 1, whole=True)
        connect_timeout = check_seconds("connect_timeout", connect_timeout, finite=True)
        idle_timeout = check_seconds("idle_timeout", idle_timeout, finite=True)
        check_number("max_retries", max_retries, 0, whole=True)
        check_type("stop", stop, Sequence, "a string or a list of strings")
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) for each in stops):
            raise ConfigurationError("stop must be a string or a list of strings.")
        check_type("extra_headers", extra_headers, Mapping, "a dict")
        check_type("extra_body", extra_body, Mapping, "a dict")
        if price != "auto":
            check_type("price", price, Price, 'a Price or "auto"')
        check_type("vision", vision, bool, "True or False")
        check_type("proxy", proxy, str, "a URL")
        check_type("ca_bundle", ca_bundle, str | os.PathLike, "a path")
        self._sampling = {"temperature": temperature, "top_p": top_p}
        self._max_tokens = max_tokens
        self._stop = list(filter(None, stops)) or None
        self._extra_body = json_copy("extra_body", dict(extra_body or {}))
        self._max_retries = max_retries
        self._pacers = Pacers(rate_limit)
        self._vision = vision is not False
        self._endpoint = endpoint
        self._workarounds = Workarounds(
            _NO_FORCING, *SAMPLING.values(), *workarounds, *FILE_WORKAROUNDS
        )
        self._credentials = Credentials(endpoint, extra_headers or {})
        self.server = endpoint.url.hostname or ""
        self.port = endpoint.url.port or (443 if endpoint.url.scheme == "https" else 80)
        self._transport = Transport(
            without_login(endpoint.url).geturl(),
            self._credentials.fixed_headers,
            connect_timeout=min(connect_timeout, _LONGEST_TIMEOUT),
            idle_timeout=min(idle_timeout, _LONGEST_TIMEOUT),
            proxy=proxy,
            ca_bundle=ca_bundle,
            if_down=endpoint.if_down,
        )
        self.price = self._list_price() if isinstance(price, str) else price

    @abstractmethod
    def _build(
        self, request: LlmRequest, tools: Sequence[FittedTool], stream: bool, in_use: InUse
    ) -> WireRequest:
        """The request in this client's protocol, with these workarounds."""

    def _sampling_fields(self, in_use: InUse) -> dict[str, float | None]:
        return {
            name: value for name, value in self._sampling.items() if SAMPLING[name] not in in_use
        }

    def _prepare(self, request: LlmRequest) -> None:
        """Learn whatever must be known of the server before this request is built."""

    def _list_price(self) -> Price | None:
        return list_price(self.model, self._address(), self.provider)

    def chat(self, request: LlmRequest) -> LlmResponse:
        """Block until the whole reply is there. The server is asked not to stream."""
        return from_chunks(self._call(request, stream=False))

    def chat_stream(self, request: LlmRequest) -> Generator[LlmChunk, None, None]:
        """Yield the reply as it comes. Closing the generator closes the connection."""
        return self._call(request, stream=True)

    def close(self) -> None:
        """Close the connections, each as soon as it is idle. A later call opens a new one."""
        self._transport.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of whatever holds this client shares it, and its connections."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model!r} at {self._address()}>"

    def _address(self, url: SplitResult | None = None) -> str:
        """A URL that is safe to show."""
        return without_login(url or self._endpoint.url)._replace(query="").geturl()

    def _call(self, request: LlmRequest, stream: bool) -> Generator[LlmChunk, None, None]:
        if _blocks:
            raise UsageError(
                f"{self!r} was called inside block_real_models(). Give the agent a ScriptedModel."
            )
        learned = self._workarounds.learned(request)
        form = self._encode(request, stream, learned)
        cancel = request.cancel
        retries, times_limited, began = 0, 0, time.monotonic()
        headers: Mapping[str, str] = {}
        refusals: list[tuple[InUse, ProviderError]] = []  # Each with the workarounds that it added.
        while True:
            cancel.check()
            pacer, sent, key = self._wait_to_send(cancel)
            wire, begun, response = form.wire, False, None
            try:
                url, headers = self._credentials.signed(wire.url, form.payload, key, cancel)
                with self._transport.request(
                    form.payload, cancel, url=url, headers=headers
                ) as response:
                    is_ok = 200 <= response.status < 300
                    for chunk in wire.decode(response.reads() if is_ok else _refusal(response)):
                        # A refusal can come inside a stream, so only a chunk shows acceptance.
                        if not begun:
                            pacer.accepted(sent)
                            if form.tools:
                                self._workarounds.note_accepted(form.tools)
                            if refusals:
                                self._learn(request, form.in_use, refusals)
                        if type(chunk) is EndChunk:
                            response.finish()
                            chunk = wire.on_end(chunk) if wire.on_end else chunk
                            break
                        if cancel.cancelled:
                            break
                        begun = True
                        yield chunk
            except Fault as error:
                fault = error.with_traceback(None)
            else:
                cancel.check()
                yield chunk  # The connection is free by now, even if the caller stops here.
                return
            cancel.check()  # A socket that was shut down looks like any other failure.
            if response is not None:
                fault.read_headers(response.headers)
            if not begun and (other := self._other_form(request, stream, form, fault)):
                refusals.append((other.in_use - form.in_use, self._public(fault, wire, headers)))
                form = other
                continue
            blame_files(fault, request)
            if fault.kind == "rate_limit" and fault.retryable and self._max_retries:
                is_paused, times_limited = pacer.refused(sent, fault), times_limited + 1
                is_patient = outlasts_rate_limits.get()
                has_time = is_patient and pacer.is_worth_waiting(began, times_limited)
                if is_paused and has_time and request.retries and not begun:
                    continue
            may_retry = request.retries and retries < self._max_retries and not begun
            wait = retry_wait(fault, retries) if may_retry and fault.retryable else None
            if wait is None:
                fault.remedy = fault.remedy or self._remedy(fault)
                if refusals and fault.status in (404, 405):
                    fault.remedy += f" This was tried after a refusal: {refusals[0][1]}"
                # Raised outside the handler, since the causes may quote a key.
                raise self._public(fault, wire, headers)
            cancel.sleep(wait)
            retries += 1

    def _wait_to_send(self, cancel: CancelToken) -> tuple[Pacer, float, Mapping[str, str]]:
        """Block until a request may go out. Return its pacer, the time, and its key's header."""
        key, asked = self._credentials.fresh_headers(), time.monotonic()
        # A client that makes no retries is meant to fail fast, so it does not wait after a 429.
        pacer, sent = self._pacers.wait(key, cancel, heed_refusals=self._max_retries > 0)
        if time.monotonic() - asked > _KEY_SECONDS:
            key = self._credentials.fresh_headers()
        return pacer, sent, key

    def _public(self, fault: Fault, wire: WireRequest, headers: Mapping[str, str]) -> ProviderError:
        secrets = self._credentials.secrets(headers) | {self._transport.proxy_password}
        return fault.public(f"{self.model} at {self._address(wire.url)}", secrets)

    def _learn(
        self, request: LlmRequest, accepted: InUse, refusals: list[tuple[InUse, ProviderError]]
    ) -> None:
        for added, error in refusals:
            self._workarounds.remember(request, added & accepted)
            if warnings := sorted(filter(None, [each.warning for each in added & accepted])):
                logger.warning("%s %s", error, " ".join(warnings))

    def _other_form(
        self, request: LlmRequest, stream: bool, refused: _Form, fault: Fault
    ) -> _Form | None:
        """The request with more workarounds, if any answers this refusal and changes it."""
        rules = self._tool_rules
        for in_use in self._workarounds.candidates(fault, refused.in_use, refused.tools, rules):
            form = self._encode(request, stream, in_use)
            if form.payload != refused.payload:
                return form
        return None

    def _encode(self, request: LlmRequest, stream: bool, in_use: InUse) -> _Form:
        try:
            if request.web_search:
                self.check_web_search()
            self._prepare(request)
            sendable = with_sendable_files(request, self.check_file, in_use, self._vision)
            tools = fitted(request.tools, self._tool_rules, in_use) if request.tools else ()
            if request.tool_choice:
                sendable, tools = self._with_choice(sendable, tools, in_use)
            if any(tool.aliases for tool in tools):
                aliases = Aliases(tools)
                wire = self._build(aliases.outgoing(sendable), tools, stream, in_use)
                wire = _with_own_names(wire, aliases)
            else:
                wire = self._build(sendable, tools, stream, in_use)
            return _Form(in_use, wire, payload(merged(wire.body, self._extra_body)), tools)
        except (ConfigurationError, InputError):
            raise
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise ProviderError(
                f"The request for {self.model} cannot be sent: {error}. It must be an LlmRequest "
                "with Message objects, and schemas that are plain JSON."
            ) from error

    def _with_choice(
        self, request: LlmRequest, tools: tuple[FittedTool, ...], in_use: InUse
    ) -> tuple[LlmRequest, tuple[FittedTool, ...]]:
        """The request and its tools, with `tool_choice` set only if the server is to be sent it.

        Unless the server is sure to force the call, the model is asked for it in words. They go
        last, and a server that heeds the choice keeps all its tools, so that prompt caches hold.
        """
        chosen = tuple([tool for tool in tools if tool.name == request.tool_choice])
        if not (chosen and request.allow_tools):
            return replace(request, tool_choice=None), tools
        may_force = _NO_FORCING not in in_use
        if may_force and self._heeds_tool_choice:
            return request, tools
        asking = Message.user(f"Call the tool {request.tool_choice} now, before you answer.")
        request = replace(
            request,
            messages=(*request.messages, asking),
            tool_choice=request.tool_choice if may_force else None,
        )
        return request, tools if self._heeds_tool_choice else chosen

    def _remedy(self, fault: Fault) -> str:
        status, endpoint = fault.status or 0, self._endpoint
        by_kind: dict[str | None, str] = {
            "auth": endpoint.if_unauthorised,
            "quota": "The account's credit or spending limit is used up, so waiting will not help.",
            "rate_limit": "Send fewer requests, or check the account's quota.",
            "context_overflow": endpoint.if_too_long,
            "content_filter": "The provider's filter refused this content. Change the request.",
        }
        remedy = by_kind.get(fault.kind, "")
        if status in (404, 405) or fault.names_unknown_model:
            remedy = endpoint.if_not_found
        elif status == 413:
            remedy = "Send less text or smaller files."
        elif 300 <= status < 400:
            remedy = "Redirects are not followed, since they would carry the key. Correct base_url."
        elif status >= 500 and not remedy:
            remedy = "The fault is the server's; try again later."
        if self._transport.proxy and status in (403, 407, 502, 503, 504):
            remedy += (
                f" This answer may be from the proxy at {self._transport.proxy}. "
                'To go direct, add the host to NO_PROXY or pass proxy="".'
            )
        return remedy.strip()


def _with_own_names(wire: WireRequest, aliases: Aliases) -> WireRequest:
    """The request, read so that the calls in its reply use their parameters' own names."""

    def decode(reads: Iterable[bytes]) -> Iterator[LlmChunk]:
        for chunk in wire.decode(reads):
            # `on_end` must see the reply as the server wrote it.
            yield wire.on_end(chunk) if wire.on_end and type(chunk) is EndChunk else chunk

    return replace(wire, decode=lambda reads: aliases.incoming(decode(reads)), on_end=None)


def _refusal(response: "HttpResponse") -> Iterator[bytes]:
    """An HTTP error as a body that fails, so that a decoder meets all errors in one way."""
    yield from ()
    raise refused(response.status, response.headers, response.error_text())


@contextmanager
def calls_blocked() -> Iterator[None]:
    """Within the block, every client in the process raises before it connects."""
    _blocks.append(None)
    try:
        yield
    finally:
        _blocks.pop()
