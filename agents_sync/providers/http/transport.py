"""Cancellable HTTP requests to one server. Each thread's request has a connection of its own.

No `requests.Session` is involved: there are no cookies, no .netrc and no redirects, and the
environment is read once.
"""

import ipaddress
import os
import ssl
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from urllib.parse import unquote, urlsplit

import requests
from requests import utils
from urllib3.util import create_urllib3_context

from agents_sync._concurrency import forks
from agents_sync.errors import ConfigurationError
from agents_sync.model import CancelToken
from agents_sync.model.cancel import on_cancel_inline
from agents_sync.providers.faults import Fault
from agents_sync.providers.http.connection import (
    NETWORK_ERRORS,
    Connection,
    HttpResponse,
    in_cassette,
)
from agents_sync.providers.settings import checked_url, variable

MAX_IDLE_CONNECTIONS = 64
# Routers silently forget quiet connections, and a request on one would wait out the idle time-out.
MAX_IDLE_SECONDS = 60.0


class Transport:
    """A pool of keep-alive connections. `if_down` is the remedy for a server that is not there."""

    def __init__(
        self,
        url: str,
        headers: dict[str, str],
        *,
        connect_timeout: float,
        idle_timeout: float,
        proxy: str | None,
        ca_bundle: str | os.PathLike[str] | None,
        if_down: str,
    ) -> None:
        try:
            self._template = requests.Request("POST", url, headers).prepare()
        except requests.RequestException:
            raise ConfigurationError("base_url has an invalid host name.") from None
        self._timeouts = (connect_timeout, idle_timeout)
        self._if_down = if_down
        self._urls: dict[str, str | None] = {}
        if proxy is None and not _is_this_machine(urlsplit(url).hostname or ""):
            proxy = utils.select_proxy(url, utils.get_environ_proxies(url))
        if proxy:
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            proxy = checked_url("The proxy (proxy=, HTTPS_PROXY or ALL_PROXY)", proxy).geturl()
        self._proxies = {"all": proxy} if proxy else {}
        #: The proxy's host and port, if there is one.
        self.proxy = urlsplit(proxy or "").netloc.rpartition("@")[2]
        self.proxy_password = unquote(urlsplit(proxy or "").password or "")
        secure = url.startswith("https:") or (proxy or "").startswith("https:")
        self._tls = _tls_context(ca_bundle) if secure else None
        # A deque's pop and append are atomic, so there is no lock for a fork to leave held.
        self._idle: deque[Connection] = deque()
        self._origin = forks.Origin()

    @contextmanager
    def request(
        self,
        body: bytes,
        cancel: CancelToken,
        *,
        method: str = "POST",
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Iterator[HttpResponse]:
        """Block until the response's headers have come. A network failure raises `Fault`.

        `url` must be on the same server as the transport's own, and `headers` are added to the
        transport's own. Leaving the block before the body's end closes the connection.
        """
        request = requests.PreparedRequest()  # The template's `copy` would copy a cookie jar too.
        request.method, request.url, request.body = method, self._template.url, body
        request.headers = self._template.headers.copy()
        if url:
            if url not in self._urls:
                self._urls[url] = requests.Request(method, url).prepare().url
            request.url = self._urls[url]
        request.headers["Content-Length"] = str(len(body))
        if headers:
            request.headers.update(headers)

        connection, idle = self._take()
        response = None
        try:
            with on_cancel_inline(cancel, connection.socket.shut_down):
                response = connection.exchange(request, self._timeouts, self._proxies)
                yield response
        except NETWORK_ERRORS as error:
            raise self._fault(error, replying=response is not None) from None
        finally:
            # The callback is unregistered by now, so a late cancel cannot reach the pool.
            if response is None:
                connection.socket.shut_down()
            else:
                response.close()
            self._give_back(connection, idle)

    def close(self) -> None:
        """Close idle connections now, and the others as their requests end."""
        idle, self._idle = self._idle, deque()
        _close_all(idle)

    def _take(self) -> tuple[Connection, deque[Connection]]:
        if self._origin.inherited:
            # Closing a copy of a descriptor tells the server nothing.
            self._idle, self._origin = deque(), forks.Origin()
        # Inside a vcrpy cassette, use no pool: an earlier connection would bypass the recording,
        # and a new one must not outlive it.
        idle = deque() if in_cassette() else self._idle
        with suppress(IndexError):
            connection = idle.pop()
            if time.monotonic() - connection.idle_since < MAX_IDLE_SECONDS:
                return connection, idle
            connection.close()
            _close_all(idle)  # The others are older.
        return Connection(self._tls, self._timeouts[1]), idle

    def _give_back(self, connection: Connection, idle: deque[Connection]) -> None:
        if connection.socket.is_shut_down or len(idle) >= MAX_IDLE_CONNECTIONS:
            connection.close()
            return
        connection.idle_since = time.monotonic()
        idle.append(connection)
        if idle is not self._idle:  # Checked after the append, so that `close` cannot miss it.
            _close_all(idle)

    def _fault(self, error: BaseException, *, replying: bool) -> Fault:
        causes = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            if not isinstance(cause, NETWORK_ERRORS):
                break
            causes.append(cause)
        root = next((c for c in causes if _is_system_error(c)), causes[-1])
        quote = getattr(root, "strerror", None) or str(root)
        connect, idle = self._timeouts
        if isinstance(root, ssl.SSLCertVerificationError):
            remedy = "If a private authority signed it, pass ca_bundle= or set REQUESTS_CA_BUNDLE."
            return Fault("has a certificate that cannot be trusted", quote, remedy)
        if isinstance(error, requests.exceptions.ProxyError):
            what, remedy = "cannot be reached through the proxy", "Check the proxy, or NO_PROXY."
        elif isinstance(error, requests.exceptions.SSLError):
            what, remedy = "failed to speak TLS", "Check base_url's scheme and port."
        elif isinstance(error, requests.ConnectTimeout):
            what, quote, remedy = f"took no connection within {connect:g} s", "", self._if_down
        elif isinstance(root, TimeoutError):
            what, quote = "timed out", ""
            remedy = f"Raise idle_timeout ({idle:g} s) or connect_timeout ({connect:g} s)."
        elif replying:
            what, remedy = "broke off its reply", "Try again."
        else:
            what, remedy = "does not answer", self._if_down
        timed_out = isinstance(error, requests.ConnectTimeout) or isinstance(root, TimeoutError)
        return Fault(what, quote, remedy, retryable=True, kind="timeout" if timed_out else None)


def _is_this_machine(host: str) -> bool:
    """Whether the host is a loopback one, which a proxy would take to mean its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _is_system_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, requests.RequestException)


def _close_all(connections: deque[Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def _tls_context(bundle: str | os.PathLike[str] | None) -> ssl.SSLContext:
    names = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
    path = os.fspath(bundle or variable(*names) or utils.DEFAULT_CA_BUNDLE_PATH)
    try:
        return _trusting(path, os.stat(path).st_mtime_ns)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot load certificates from {path!r}: {error.strerror}. "
            f"Point ca_bundle= or {names[0]} at a PEM file."
        ) from error


@cache
def _trusting(path: str, version: int) -> ssl.SSLContext:
    """A TLS context that trusts the authorities at `path`.

    It is cached, since loading takes tens of milliseconds. `version` is the file's modification
    time, so that a changed file is loaded again.
    """
    context = create_urllib3_context()
    context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
    return context
