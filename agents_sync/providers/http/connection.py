"""One keep-alive connection that another thread can shut down, whatever it is doing.

`Response.close()` blocks while a read is under way, and before the headers there is no response.
So the socket itself is held, from the moment it starts to connect, and is shut down. The thread
that reads it does the closing.

This is the only module that uses private parts of urllib3, `http.client` and vcrpy.
"""

import errno
import http.client
import io
import os
import re
import socket
import ssl
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, HTTPConnectionPool, HTTPResponse, HTTPSConnectionPool
from urllib3.exceptions import ConnectTimeoutError, HTTPError, NewConnectionError
from urllib3.util import wait_for_write
from urllib3.util.ssltransport import SSLTransport

from agents_sync._concurrency import forks
from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync._concurrency.waits import in_main_thread, time_slices

if TYPE_CHECKING:
    from urllib3.connection import HTTPConnection, HTTPSConnection
else:
    # This module may be first imported inside a vcrpy cassette, which replaces these classes.
    HTTPConnection, HTTPSConnection = (
        getattr(pool.ConnectionCls, "_baseclass", pool.ConnectionCls)
        for pool in (HTTPConnectionPool, HTTPSConnectionPool)
    )

NETWORK_ERRORS = (HTTPError, http.client.HTTPException, OSError)

_END_GRACE_SECONDS = 0.05
_READ_BYTES = 65536
_ERROR_BYTES = 65536
_BLANK_RESPONSE = vars(Response())
_LAST_CHUNK = b"0\r\n\r\n"
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,8})\r\n")

_endings = FairSemaphore(4)
forks.in_child(_endings.forget_threads)


class SocketHolder:
    """The socket of one connection. `shut_down` never blocks, and any thread may call it."""

    def __init__(self) -> None:
        # No lock: `hold` and `shut_down` each write their own field before they read the other's,
        # so when they race, at least one of them shuts the new socket down.
        self.is_shut_down = False
        self._socket: socket.socket | None = None
        self._origin = forks.Origin()

    def hold(self, sock: socket.socket) -> None:
        self._socket = sock
        if self.is_shut_down:
            self.shut_down()

    def set_timeout(self, seconds: float) -> None:
        """Set the time-out for the reads that remain of this reply."""
        if self._socket is not None:
            with suppress(OSError):
                self._socket.settimeout(seconds)

    def shut_down(self) -> None:
        self.is_shut_down = True
        # In a forked child, a shutdown would end the parent's connection too.
        if self._socket is not None and not self._origin.inherited:
            with suppress(OSError):
                # Not SSLSocket's method: it drops encryption first, and a writer would go on.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class _SocketReader(io.RawIOBase):
    """Reads a socket. The main thread reads in time slices, so that Ctrl-C is sure to stop it.

    The standard reader refuses to read after a time-out, and makes two Python calls for each read.
    """

    def __init__(self, sock: socket.socket, file: io.IOBase) -> None:
        self._socket = sock
        self._file = file  # Keeps the socket open.
        if not in_main_thread():
            self.readinto = sock.recv_into  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        timeout = self._socket.gettimeout()
        try:
            for seconds in time_slices(timeout):
                self._socket.settimeout(seconds)
                try:
                    return self._socket.recv_into(buffer)
                except TimeoutError as error:
                    if error.errno:  # The system gave up on the connection.
                        raise
        finally:
            self._socket.settimeout(timeout)
        raise TimeoutError("timed out")

    def close(self) -> None:
        self._file.close()
        super().close()


def _queue_to_end(sock: socket.socket) -> None:
    """Block while many other replies are ending. Call this as soon as a body's end has been read.

    Each thread that waits for the GIL wakes every 5 ms to ask for it. If hundreds of replies end
    together, those wake-ups take the whole processor, and leases go unrenewed. So only a few
    threads at a time go on to end their runs, and the others sleep.

    Beside a thread that never blocks, this makes such a crowd slower to end. More slots would
    help with that, but 32 were too many to prevent the overload.
    """
    if not in_main_thread():  # Ctrl-C could make the main thread keep a slot for ever.
        # This call changes nothing, but it gives up the GIL. So it is slow when many threads
        # want the GIL, and takes a microsecond when none does.
        _endings.hold(lambda: sock.settimeout(sock.gettimeout()))


class _BurstResponse(http.client.HTTPResponse):
    """Gives all the HTTP chunks that have arrived in one read, where the base gives one."""

    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._socket = sock
        self.fp = io.BufferedReader(_SocketReader(sock, self.fp), _READ_BYTES)

    def read1(self, n: int = -1) -> bytes:
        if not self.chunked or self.chunk_left or self.isclosed() or n <= 0:
            return super().read1(n)
        arrived = self.fp.peek()[:n]  # Blocks only if nothing has.
        position = 0 if self.chunk_left is None else 2  # The previous chunk's CRLF.
        pieces = []
        while size := _CHUNK_SIZE.match(arrived, position):
            start = size.end()
            end = start + int(size[1], 16)
            if end == start or end + 2 > len(arrived):
                break
            pieces.append(arrived[start:end])
            position = end + 2
        if not pieces:
            return super().read1(n)
        self.fp.read(position)
        self.chunk_left = None
        if size and arrived[position:] == _LAST_CHUNK:
            _queue_to_end(self._socket)
            self.fp.read(len(_LAST_CHUNK))
            self.close()  # So `finish` need not wait for the body's end.
        return b"".join(pieces)


class _PlainConnection(HTTPConnection):
    response_class = _BurstResponse

    def __init__(
        self, *args: Any, holder: SocketHolder, send_timeout: float, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._holder = holder
        self._send_timeout = send_timeout
        self._duplicate: socket.socket | None = None
        self._unsent: list[bytes] | None = None

    def connect(self) -> None:
        try:
            super().connect()
            sock: Any = self.sock
            self._holder.hold(sock.socket if isinstance(sock, SSLTransport) else sock)
        finally:
            if self._duplicate is not None:
                self._duplicate.close()

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock is None:
            self.connect()
        self.timeout = self._send_timeout  # Or a long upload would get only the time to connect.
        self._unsent = []
        try:
            super().request(*args, **kwargs)
        finally:
            pieces, self._unsent = self._unsent, None
        self.send(b"".join(pieces))

    def send(self, data: Any) -> None:
        """Send data, or collect it so that a request's headers and body go in one write."""
        if self._unsent is None:
            super().send(data)
        else:
            self._unsent.append(data)

    def _new_conn(self) -> socket.socket:
        failure = OSError("the name has no address")
        try:
            addresses = socket.getaddrinfo(self.host.strip("[]"), self.port, 0, socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise NewConnectionError(self, str(error)) from error
        for family, _, _, _, address in addresses:
            try:
                return self._connect_to(family, address)
            except OSError as error:
                failure = error
        if isinstance(failure, TimeoutError):
            raise ConnectTimeoutError(self, str(failure)) from failure
        raise NewConnectionError(self, str(failure)) from failure

    def _connect_to(self, family: int, address: Any) -> socket.socket:
        timeout: Any = self.timeout
        deadline = time.monotonic() + timeout
        sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
            code = errno.ECONNABORTED if self._holder.is_shut_down else sock.connect_ex(address)
            self._holder.hold(sock)
            while code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
                # In slices, because not every system wakes a connecting socket on shutdown.
                if wait_for_write(sock, 0.05):
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                elif self._holder.is_shut_down:
                    code = errno.ECONNABORTED
                elif time.monotonic() > deadline:
                    code = errno.ETIMEDOUT
            if code:
                raise OSError(code, os.strerror(code))
            sock.settimeout(timeout)
            # TLS detaches the descriptor from `sock`, so a duplicate is held for the handshake.
            self._duplicate = sock.dup()
            self._holder.hold(self._duplicate)
        except BaseException:
            sock.close()
            raise
        return sock


class _TlsConnection(_PlainConnection, HTTPSConnection):
    pass


def in_cassette() -> bool:
    """Whether vcrpy is recording or replaying requests. It puts a stub in place of a connection."""
    return hasattr(HTTPConnectionPool.ConnectionCls, "_baseclass")


def _connection_class(pool: Any) -> type:
    """Our connection class. Inside a cassette it is vcrpy's stub, which records through ours."""
    ours = _TlsConnection if pool.scheme == "https" else _PlainConnection
    stub = type(pool).ConnectionCls
    return type(stub.__name__, (stub,), {"_baseclass": ours}) if in_cassette() else ours


class HttpResponse:
    """A response whose headers have come."""

    def __init__(self, raw: Any, holder: SocketHolder) -> None:
        self.status: int = raw.status
        self.headers = raw.headers
        self._raw = raw
        self._holder = holder

    def reads(self) -> Iterator[bytes]:
        """The body as it arrives.

        `iter_content` would buffer a body that has no declared length.
        """
        compressed = "content-encoding" in self.headers
        if self._raw.chunked and not compressed and (body := self._raw._original_response):
            # Going through urllib3 adds five calls to each read. Its read below frees the socket.
            while data := body.read1(_READ_BYTES):
                yield data
        while data := self._raw.read1(_READ_BYTES, decode_content=compressed):
            yield data

    def error_text(self) -> str:
        """As much of an error's body as arrives within two seconds."""
        return self._rest(2.0).decode(errors="replace")

    def finish(self) -> None:
        """Read on to the body's end, which frees the connection, unless the server holds it."""
        if self._raw.isclosed():
            self._raw.release_conn()
        elif self._raw.connection and self._raw.connection.sock:
            self._rest(_END_GRACE_SECONDS)

    def close(self) -> None:
        """Give up whatever is unread. The connection can be reused only if nothing was."""
        if self._raw.connection or not self._raw.isclosed():
            self._holder.shut_down()  # Unlike a close, this works when a forked child has a copy.
        self._raw.close()
        # Free the response now. Left to the garbage collector, its finalizer could run during a
        # later call, and Python drops a Ctrl-C that comes during a finalizer.
        del self._raw

    def _rest(self, seconds: float) -> bytes:
        rest = bytearray()
        deadline = time.monotonic() + seconds
        self._holder.set_timeout(seconds)
        with suppress(*NETWORK_ERRORS):
            for data in self.reads():
                rest += data
                if len(rest) > _ERROR_BYTES or time.monotonic() > deadline:
                    break
        return bytes(rest)


class Connection(HTTPAdapter):
    """An adapter with one connection to one server, used by one request at a time."""

    def __init__(self, tls: ssl.SSLContext | None, send_timeout: float) -> None:
        self.socket = SocketHolder()
        self.idle_since = 0.0
        self._tls = tls
        self._send_timeout = send_timeout
        self._pool: Any = None
        super().__init__(pool_connections=1, pool_maxsize=1)

    def exchange(
        self, request: PreparedRequest, timeouts: tuple[float, float], proxies: dict[str, str]
    ) -> HttpResponse:
        """Send a request, and block until the response's headers have come."""
        raw: Any = self.send(request, True, timeouts, proxies=proxies).raw
        if not isinstance(raw, BaseHTTPResponse):  # It is vcrpy's, which holds the whole body.
            body = io.BytesIO(raw.read())
            raw = HTTPResponse(body, raw.headers, raw.status, preload_content=False)
        return HttpResponse(raw, self.socket)

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        return super().proxy_manager_for(proxy, proxy_ssl_context=self._tls, **proxy_kwargs)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        if self._pool is None:
            pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
            pool.conn_kw.update(holder=self.socket, send_timeout=self._send_timeout)
            pool.ConnectionCls = _connection_class(pool)
            if pool.scheme == "https":
                pool.conn_kw["ssl_context"] = self._tls
            self._pool = pool
        return self._pool

    def request_url(self, request: PreparedRequest, proxies: Any) -> str:
        """The URL to put in the request line. With no proxy, this skips the search for one."""
        return super().request_url(request, proxies) if proxies else request.path_url

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the TLS context has the authorities, which the base would load again."""

    def build_response(self, req: PreparedRequest, resp: Any) -> Response:
        """Build a minimal response. The base class would also parse cookies and copy headers."""
        response = object.__new__(Response)  # `Response()` would make a cookie jar.
        vars(response).update(_BLANK_RESPONSE)
        response.request, response.raw = req, resp
        response.status_code, response.headers = resp.status, resp.headers
        return response

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            # The pool is closed, so remove its finalizer: Python drops a Ctrl-C during one.
            for reference in weakref.getweakrefs(self._pool):
                if isinstance(reference.__callback__, weakref.finalize):
                    reference.__callback__.detach()
        super().close()
