"""What the three clients share: settings, one exchange, retries and errors."""

import json
import os
import re
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypedDict
from urllib.parse import SplitResult, parse_qsl, unquote

from pydantic_core import PydanticSerializationError, to_json

from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.model import EndChunk, LlmChunk, LlmRequest, LlmResponse, ModelClient, Price
from agents_sync.model.chunks import from_chunks
from agents_sync.providers.decoder import Decoder
from agents_sync.providers.faults import Fault, refused
from agents_sync.providers.settings import check_number, check_type, checked_headers

_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|passw|sig|code", re.IGNORECASE)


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
    price: Price | None
    proxy: str | None
    ca_bundle: str | os.PathLike[str] | None


@dataclass(frozen=True, slots=True, repr=False)
class Endpoint:
    """Where requests go, and the remedies that depend on it."""

    url: SplitResult
    headers: dict[str, str]
    key_variable: str
    if_down: str = "Check base_url, and that the server is running."
    if_not_found: str = "Check the model's name and base_url."


class HttpClient(ModelClient):
    """A request builder and a decoder, over HTTP. Any number of threads may share one."""

    _decoder: ClassVar[type[Decoder]]

    def __init__(
        self,
        model: str,
        endpoint: Endpoint,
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
        price: Price | None = None,
        proxy: str | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
    ) -> None:
        # Imported here, so that a program with no HTTP client does not pay for requests.
        from agents_sync.providers.transport import Transport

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
        check_type("price", price, Price, "a Price")
        check_type("proxy", proxy, str, "a URL")
        check_type("ca_bundle", ca_bundle, str | os.PathLike, "a path")
        self.price = price
        self._sampling = {"temperature": temperature, "top_p": top_p}
        self._max_tokens = max_tokens
        self._stop = stops or None
        self._extra_body = json_copy("extra_body", dict(extra_body or {}))
        self._max_retries = max_retries
        self._endpoint = endpoint

        url = endpoint.url._replace(netloc=endpoint.url.netloc.rpartition("@")[2])
        self._server = url.hostname or ""
        self._address = url._replace(query="").geturl()
        headers = _headers(endpoint, extra_headers or {})
        self._transport = Transport(
            url.geturl(),
            headers,
            connect_timeout=connect_timeout,
            idle_timeout=idle_timeout,
            proxy=proxy,
            ca_bundle=ca_bundle,
            if_down=endpoint.if_down,
        )
        named = [*headers.items(), *parse_qsl(url.query)]
        secrets = [value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)]
        secrets += [unquote(endpoint.url.password or ""), self._transport.proxy_password]
        self._secrets = set(filter(None, secrets))

    @abstractmethod
    def _body(self, request: LlmRequest, stream: bool) -> dict[str, Any]:
        """The request's JSON. Fields that are `None` are left out."""

    def _adapt(self, fault: Fault, body: dict[str, Any]) -> bool:
        """Learn from a refusal of `body`, and say whether to ask again at once."""
        return False

    def chat(self, request: LlmRequest) -> LlmResponse:
        """Block until the whole reply is there. The server is asked not to stream."""
        return from_chunks(self._call(request, stream=False))

    def chat_stream(self, request: LlmRequest) -> Generator[LlmChunk, None, None]:
        """Yield the reply as it comes. Closing the generator closes the connection."""
        return self._call(request, stream=True)

    def close(self) -> None:
        """Close the connections, each as soon as it is idle. A later call opens a new one."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model!r} at {self._address}>"

    def _call(self, request: LlmRequest, stream: bool) -> Generator[LlmChunk, None, None]:
        body, payload = self._encode(request, stream)
        cancel = request.cancel
        retries = 0
        while True:
            cancel.check()
            begun = False
            try:
                with self._transport.request(payload, cancel) as reply:
                    if not 200 <= reply.status < 300:
                        remedy = self._remedy(reply.status)
                        raise refused(reply.status, reply.headers, reply.error_text(), remedy)
                    for chunk in self._decoder(self._server).decode(reply.reads()):
                        if type(chunk) is EndChunk:
                            reply.finish()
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
            cancel.check()  # A cut socket looks like any other failure.
            if self._adapt(fault, body):
                body, payload = self._encode(request, stream)
                continue
            wait = None if begun or retries >= self._max_retries else fault.wait(retries)
            if wait is None:
                # Raised outside the handler, since the causes may quote a key.
                raise fault.public(f"{self.model} at {self._address}", self._secrets)
            cancel.sleep(wait)
            retries += 1

    def _encode(self, request: LlmRequest, stream: bool) -> tuple[dict[str, Any], bytes]:
        try:
            body = _merged(self._body(request, stream), self._extra_body)
            return body, _serialised(body)
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise ProviderError(
                f"The request for {self.model} cannot be sent: {error}. It must be an LlmRequest "
                "with Message objects, and schemas that are plain JSON."
            ) from error

    def _remedy(self, status: int) -> str:
        if status in (401, 403):
            return f"Check the key, in api_key= or {self._endpoint.key_variable}."
        if status in (404, 405):
            return self._endpoint.if_not_found
        if status == 429:
            return "Send fewer requests, or check the account's quota."
        if 300 <= status < 400:
            return "Redirects are not followed, since they would carry the key. Correct base_url."
        return "The fault is the server's; try again later." if status >= 500 else ""


def checked_model(model: str) -> str:
    if not isinstance(model, str) or not model.strip() or not model.strip().isprintable():
        raise ConfigurationError(f"model must be a model's name, not {model!r}.")
    return model.strip()


def json_copy(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{name} must be plain JSON: {error}.") from error


def _serialised(body: dict[str, Any]) -> bytes:
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:  # Lone surrogates, as in an undecodable file name.
        return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def _headers(endpoint: Endpoint, extra: Mapping[str, str]) -> dict[str, str]:
    headers = {"content-type": "application/json", "user-agent": "agents-sync"}
    headers |= checked_headers(endpoint.headers)
    if endpoint.url.username is not None:
        if "authorization" in headers:
            raise ConfigurationError(
                "base_url holds a user name and there is a key too, but only one can be sent. "
                'Remove the user name, or pass api_key="".'
            )
        login = unquote(f"{endpoint.url.username}:{endpoint.url.password or ''}")
        headers["authorization"] = f"Basic {b64encode(login.encode()).decode()}"
    return headers | checked_headers(extra)


def _merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """`extra` laid over `body`, object by object. `None` removes a field."""
    merged = body | extra
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(body.get(key), dict):
            merged[key] = _merged(body[key], value)
    return present(merged)


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
