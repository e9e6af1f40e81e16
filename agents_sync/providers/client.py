"""What all the clients share: their options, and a call with its retries and errors."""

import os
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict
from urllib.parse import SplitResult

from agents_sync.errors import ConfigurationError, InputError, ProviderError, UsageError
from agents_sync.model import EndChunk, LlmChunk, LlmRequest, LlmResponse, ModelClient, Price
from agents_sync.model.chunks import from_chunks
from agents_sync.model.retrying import retry_wait
from agents_sync.providers.faults import Fault, refused, request_id_in
from agents_sync.providers.files import FILE_WORKAROUNDS, blame_files, with_sendable_files
from agents_sync.providers.http.bodies import json_copy, merged, serialised
from agents_sync.providers.http.credentials import Credentials, Endpoint, without_login
from agents_sync.providers.prices import list_price
from agents_sync.providers.settings import check_number, check_type, checked_model
from agents_sync.providers.workarounds import InUse, Workaround, Workarounds

if TYPE_CHECKING:
    from agents_sync.providers.http.connection import HttpResponse

# One item for each open `calls_blocked` block, in any thread.
_blocks: list[None] = []


class Options(TypedDict, total=False):
    """The keywords that every client takes."""

    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    extra_headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    connect_timeout: float
    idle_timeout: float
    max_retries: int
    price: Price | Literal["auto"] | None
    vision: bool
    proxy: str | None
    ca_bundle: str | os.PathLike[str] | None


@dataclass(slots=True)
class WireRequest:
    """A request in one protocol, and the way to read its reply."""

    #: Fields that are `None` are left out.
    body: dict[str, Any]
    decode: Callable[[Iterable[bytes]], Iterator[LlmChunk]]
    #: Where it goes, if not to the endpoint's own URL.
    url: SplitResult | None = None
    #: Applied to the reply's last chunk.
    on_end: Callable[[EndChunk], EndChunk] | None = None


class HttpClient(ModelClient):
    """A request builder and a decoder, over HTTP. Any number of threads may share one."""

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
        check_number("connect_timeout", connect_timeout, 0.001)
        check_number("idle_timeout", idle_timeout, 0.001)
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
        self._vision = vision is not False
        self._endpoint = endpoint
        self._workarounds = Workarounds(*workarounds, *FILE_WORKAROUNDS)
        self._credentials = Credentials(endpoint, extra_headers or {})
        self.server = endpoint.url.hostname or ""
        self._transport = Transport(
            without_login(endpoint.url).geturl(),
            self._credentials.fixed_headers,
            connect_timeout=connect_timeout,
            idle_timeout=idle_timeout,
            proxy=proxy,
            ca_bundle=ca_bundle,
            if_down=endpoint.if_down,
        )
        self.price = self._list_price() if isinstance(price, str) else price

    @abstractmethod
    def _build(self, request: LlmRequest, stream: bool, in_use: InUse) -> WireRequest:
        """The request in this client's protocol, with these workarounds."""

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
        in_use = learned = self._workarounds.learned(request)
        wire, payload = self._encode(request, stream, in_use)
        cancel = request.cancel
        retries, first_refusal = 0, ""
        while True:
            cancel.check()
            headers = self._credentials.fresh_headers()
            url = wire.url and without_login(wire.url).geturl()
            begun, response = False, None
            try:
                with self._transport.request(payload, cancel, url=url, headers=headers) as response:
                    accepted = 200 <= response.status < 300
                    if accepted and in_use is not learned:
                        self._workarounds.remember(request, in_use)
                    for chunk in wire.decode(response.reads() if accepted else _refusal(response)):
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
                yield chunk  # The end: the connection is free even if the caller stops here.
                return
            cancel.check()  # A socket that was shut down looks like any other failure.
            if not begun and (other := self._other_form(request, stream, in_use, fault, payload)):
                in_use, wire, payload = other
                first_refusal = first_refusal or fault.quote
                continue
            blame_files(fault, request)
            may_retry = request.retries and retries < self._max_retries and not begun
            wait = retry_wait(fault, retries) if may_retry and fault.retryable else None
            if wait is None:
                if response is not None:
                    fault.request_id = request_id_in(response.headers) or fault.request_id
                if first_refusal and fault.status in (404, 405):
                    fault.quote += f" (tried after this refusal: {first_refusal})"
                fault.remedy = fault.remedy or self._remedy(fault)
                secrets = self._credentials.secrets(headers) | {self._transport.proxy_password}
                # Raised outside the handler, since the causes may quote a key.
                raise fault.public(f"{self.model} at {self._address(wire.url)}", secrets)
            cancel.sleep(wait)
            retries += 1

    def _other_form(
        self, request: LlmRequest, stream: bool, in_use: InUse, fault: Fault, sent: bytes
    ) -> tuple[InUse, WireRequest, bytes] | None:
        """The request with one more workaround, if one answers this refusal and changes it."""
        for candidate in self._workarounds.candidates(fault, in_use):
            wire, payload = self._encode(request, stream, candidate)
            if payload != sent:
                return candidate, wire, payload
        return None

    def _encode(
        self, request: LlmRequest, stream: bool, in_use: InUse
    ) -> tuple[WireRequest, bytes]:
        try:
            self._prepare(request)
            sendable = with_sendable_files(request, self.check_file, in_use, self._vision)
            wire = self._build(sendable, stream, in_use)
            return wire, serialised(merged(wire.body, self._extra_body))
        except InputError:
            raise
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise ProviderError(
                f"The request for {self.model} cannot be sent: {error}. It must be an LlmRequest "
                "with Message objects, and schemas that are plain JSON."
            ) from error

    def _remedy(self, fault: Fault) -> str:
        status, endpoint = fault.status or 0, self._endpoint
        by_kind: dict[str | None, str] = {
            "auth": f"Check the key, in api_key= or {endpoint.key_variable}.",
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
