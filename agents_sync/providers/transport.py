"""POSTs to one URL, from any number of threads, each on a line of its own.

No `requests.Session` is involved: there are no cookies, no .netrc and no redirects, and the
environment is read once.
"""

import os
import ssl
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from requests import utils
from urllib3.exceptions import HTTPError
from urllib3.util import create_urllib3_context

from agents_sync.errors import ConfigurationError
from agents_sync.model import CancelToken
from agents_sync.providers.faults import Fault
from agents_sync.providers.line import Grip, Line
from agents_sync.providers.settings import checked_url, variable

MAX_IDLE_LINES = 64
# Routers silently forget quiet connections, and a request on one would wait out the idle time-out.
MAX_IDLE_SECONDS = 60.0
_END_GRACE_SECONDS = 0.05
_READ_BYTES = 65536
_ERROR_BYTES = 65536
_BROKEN = (HTTPError, HTTPException, OSError)


class Reply:
    """A response whose headers have come."""

    def __init__(self, raw: Any, grip: Grip) -> None:
        self.status: int = raw.status
        self.headers = raw.headers
        self._raw = raw
        self._grip = grip

    def reads(self) -> Iterator[bytes]:
        """The body as it arrives. `iter_content` would hold back one that ends by closing."""
        compressed = "content-encoding" in self.headers
        if self._raw.chunked and not compressed and (body := self._raw._original_response):
            # urllib3 would only add five calls to each read. Its one read below frees the line.
            while data := body.read1(_READ_BYTES):
                yield data
        while data := self._raw.read1(_READ_BYTES, decode_content=compressed):
            yield data

    def error_text(self) -> str:
        """As much of an error's body as comes promptly. The status matters more."""
        return self._rest(2.0).decode(errors="replace")

    def finish(self) -> None:
        """Read on to the body's end, which frees the connection, unless the server holds it."""
        if self._raw.connection and self._raw.connection.sock:
            self._rest(_END_GRACE_SECONDS)

    def _rest(self, seconds: float) -> bytes:
        rest = bytearray()
        deadline = time.monotonic() + seconds
        self._grip.set_timeout(seconds)
        with suppress(*_BROKEN):
            for data in self.reads():
                rest += data
                if len(rest) > _ERROR_BYTES or time.monotonic() > deadline:
                    break
        return bytes(rest)


class Transport:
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
        if proxy is None:
            proxy = utils.select_proxy(url, utils.get_environ_proxies(url))
        if proxy:
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            proxy = checked_url("The proxy (proxy=, HTTPS_PROXY or ALL_PROXY)", proxy).geturl()
        self._proxies = {"all": proxy} if proxy else {}
        self.proxy_password = unquote(urlsplit(proxy or "").password or "")
        secure = url.startswith("https:") or (proxy or "").startswith("https:")
        self._tls = _tls_context(ca_bundle) if secure else None
        # A deque's pop and append are atomic, so there is no lock for a fork to leave held.
        self._idle: deque[Line] = deque()
        self._pid = os.getpid()

    @contextmanager
    def post(self, body: bytes, cancel: CancelToken) -> Iterator[Reply]:
        """Send `body`. Leaving the block before the reply's end closes the connection."""
        request = self._template.copy()
        request.body = body
        request.headers["Content-Length"] = str(len(body))
        line, idle = self._take()
        raw = None
        try:
            with cancel.on_cancel(line.grip.cut):
                raw = line.send(request, True, self._timeouts, proxies=self._proxies).raw
                yield Reply(raw, line.grip)
        except _BROKEN as error:
            raise self._fault(error, replying=raw is not None) from None
        finally:
            # The token has let go of the line by now, so a late cancel cannot reach the pool.
            if raw is None or raw.connection or not raw.isclosed():
                line.grip.cut()  # Unlike a close, this works when a forked child has a copy.
            if raw is not None:
                raw.close()
            self._give_back(line, idle)

    def close(self) -> None:
        """Close idle connections now, and the others as their requests end."""
        idle, self._idle = self._idle, deque()
        _close_all(idle)

    def _take(self) -> tuple[Line, deque[Line]]:
        if self._pid != os.getpid():
            # Closing a copy of a descriptor tells the server nothing.
            self._idle, self._pid = deque(), os.getpid()
        idle = self._idle
        with suppress(IndexError):
            line = idle.pop()
            if time.monotonic() - line.idle_since < MAX_IDLE_SECONDS:
                return line, idle
            line.close()
            _close_all(idle)  # The others are older.
        return Line(self._tls, self._timeouts[1]), idle

    def _give_back(self, line: Line, idle: deque[Line]) -> None:
        if line.grip.is_cut or len(idle) >= MAX_IDLE_LINES:
            line.close()
            return
        line.idle_since = time.monotonic()
        idle.append(line)
        if idle is not self._idle:  # Checked after the append, so that `close` cannot miss it.
            _close_all(idle)

    def _fault(self, error: BaseException, *, replying: bool) -> Fault:
        causes = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            if not isinstance(cause, _BROKEN):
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
        return Fault(what, quote, remedy, retryable=True)


def _is_system_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, requests.RequestException)


def _close_all(lines: deque[Line]) -> None:
    with suppress(IndexError):
        while True:
            lines.pop().close()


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
    """Loading authorities takes tens of milliseconds, so clients share the result."""
    context = create_urllib3_context()
    context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
    return context
