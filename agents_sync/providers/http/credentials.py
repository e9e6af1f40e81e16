"""Where a client's requests go, the headers that sign them, and the secrets among those."""

import re
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.frozen import frozen
from agents_sync.model import CancelToken
from agents_sync.providers.settings import check_type, checked_headers, unquoted, variable

ApiKey = str | Callable[[], str]
#: Takes a finished request's URL and body. Gives its final URL, and the headers that sign it.
Signer = Callable[[SplitResult, bytes, CancelToken], tuple[str, Mapping[str, str]]]

_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|passw|sig|code", re.IGNORECASE)
_KEY = re.compile(r"[!-~]+")


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


@frozen(slots=True)
class Endpoint:
    """A server's address and key, and the remedies that depend on which server it is."""

    url: SplitResult
    key: ApiKey | None
    #: The variable that gives this server's key, or "" if the environment has none for it.
    key_variable: str
    #: Gives the header that carries a key.
    sign: Callable[[str], dict[str, str]] = bearer
    headers: dict[str, str] = field(default_factory=dict)
    signer: Signer | None = None
    if_down: str = "Check base_url, and that the server is running."
    if_not_found: str = "Check the model's name and base_url."
    if_too_long: str = "Send less text or smaller files, or use a model with a larger window."

    __repr__ = object.__repr__  # The fields hold a key.

    @property
    def if_unauthorised(self) -> str:
        if self.signer:
            return "Check that the cloud's credentials are current, and may call this model."
        if self.key_variable:
            return f"Check the key, in api_key= or {self.key_variable}."
        if self.key:
            return "Check the key in api_key=."
        return "Pass api_key=. A key from the environment is not sent to this address."


class Credentials:
    """The headers of one client's requests. `extra_headers` replace any of the same name."""

    def __init__(self, endpoint: Endpoint, extra_headers: Mapping[str, str]) -> None:
        self._endpoint = endpoint
        self._extra = checked_headers(extra_headers)
        key, url = endpoint.key, endpoint.url
        headers = {"content-type": "application/json", "user-agent": "agents-sync"}
        headers |= checked_headers(endpoint.headers)
        if isinstance(key, str):
            headers |= endpoint.sign(key)
        if url.username is not None:
            if "authorization" in headers or callable(key) or endpoint.signer:
                raise ConfigurationError(
                    "base_url holds a user name and there is a key too, but only one can be sent. "
                    'Remove the user name, or pass api_key="".'
                )
            login = unquote(f"{url.username}:{url.password or ''}")
            headers["authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        self.fixed_headers = headers | self._extra

    def signed(
        self, url: SplitResult | None, body: bytes, key: Mapping[str, str], cancel: CancelToken
    ) -> tuple[str | None, Mapping[str, str]]:
        """The URL and the added headers for one attempt. A URL of `None` is the endpoint's own.

        `key` is what `fresh_headers` gave.
        """
        if signer := self._endpoint.signer:
            return signer(url or self._endpoint.url, body, cancel)
        return url and without_login(url).geturl(), key

    def fresh_headers(self) -> dict[str, str]:
        """The header for one request, if the key is a function. It runs in the calling thread."""
        function = self._endpoint.key
        if not callable(function):
            return {}
        try:
            key = function()
        except Exception as error:
            message = f"The api_key function raised {type(error).__name__}, so nothing was sent."
            raise ProviderError(message, kind="auth") from error
        if not isinstance(key, str) or not _KEY.fullmatch(key := unquoted(key)):
            raise ProviderError(
                "The api_key function must return the key, as ASCII text with no space in it. "
                f"This {type(key).__name__} is not one.",
                kind="auth",
            )
        signed = self._endpoint.sign(key)
        return {name: value for name, value in signed.items() if name not in self._extra}

    def secrets(self, fresh_headers: Mapping[str, str]) -> set[str]:
        """What must be removed from an error, in case the server echoed it."""
        url = self._endpoint.url
        named = [*self.fixed_headers.items(), *fresh_headers.items(), *parse_qsl(url.query)]
        found = {value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)}
        return {*found, unquote(url.password or "")} - {""}


def without_login(url: SplitResult) -> SplitResult:
    return url._replace(netloc=url.netloc.rpartition("@")[2])


def is_trusted(url: SplitResult, domains: Sequence[str], named: str | None = None) -> bool:
    """Whether a provider's credentials from the environment may be sent to `url`.

    They may go to the provider's own `domains` over TLS, and to the server at `named`, which is
    the address that the environment gives for that provider.
    """
    if url.scheme == "https" and is_within(url, domains):
        return True
    try:
        return named is not None and _origin(url) == _origin(urlsplit(named))
    except ValueError:
        return False


def is_within(url: SplitResult, domains: Sequence[str]) -> bool:
    return any(f".{url.hostname}".endswith(f".{domain}") for domain in domains)


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def checked_key(key: ApiKey | None, *variables: str) -> ApiKey | None:
    """The key given, or else the first of `variables`, without an env file's quotes or line end."""
    if callable(key):
        return key
    check_type("api_key", key, str, "a string, or a function that returns one")
    source = "api_key" if key is not None else " or ".join(variables)
    key = unquoted(key) if key is not None else variable(*variables)
    if key and not _KEY.fullmatch(key):
        raise ConfigurationError(
            f"The key in {source} holds a space, a line break or a character that is not ASCII. "
            "Copy it again."
        )
    if key and key != key.strip("\"'"):
        raise ConfigurationError(f"The key in {source} has a stray quote at one end. Remove it.")
    return key or None


def missing_key(host: str, name: str) -> ConfigurationError:
    return ConfigurationError(f"{host} needs an API key. Set {name}, or pass api_key=.")


def has_credentials(headers: object) -> bool:
    """Whether `extra_headers` stands in for a key."""
    names = ("authorization", "api-key", "x-api-key")
    return isinstance(headers, Mapping) and any(str(name).lower() in names for name in headers)
