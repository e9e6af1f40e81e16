"""One keep-alive connection that another thread can cut, whatever it is doing.

`Response.close()` blocks while a read is under way, and before the headers there is no response.
So the socket itself is held, from the moment it starts to connect, and is shut down. The thread
that reads it does the closing.
"""

import errno
import http.client
import os
import re
import socket
import ssl
import time
from contextlib import suppress
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, NewConnectionError
from urllib3.util import wait_for_write
from urllib3.util.ssltransport import SSLTransport

_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,8})\r\n")


class Grip:
    """The socket of one line. `cut` never blocks, and any thread may call it."""

    def __init__(self) -> None:
        # No lock: `hold` and `cut` each write their own field before they read the other's,
        # so when they race, at least one of them shuts the new socket down.
        self.is_cut = False
        self._socket: socket.socket | None = None
        self._pid = os.getpid()

    def hold(self, sock: socket.socket) -> None:
        self._socket = sock
        if self.is_cut:
            self.cut()

    def set_timeout(self, seconds: float) -> None:
        """For the reads that remain of this reply."""
        if self._socket is not None:
            with suppress(OSError):
                self._socket.settimeout(seconds)

    def cut(self) -> None:
        self.is_cut = True
        # In a forked child, a shutdown would end the parent's connection too.
        if self._socket is not None and self._pid == os.getpid():
            with suppress(OSError):
                # Not SSLSocket's method: it drops encryption first, and a writer would go on.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class _BurstResponse(http.client.HTTPResponse):
    """Gives all the HTTP chunks that have arrived in one read, where the base gives one."""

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
        return b"".join(pieces)


class _Connection(HTTPConnection):
    response_class = _BurstResponse

    def __init__(self, *args: Any, grip: Grip, send_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._grip = grip
        self._send_timeout = send_timeout
        self._twin: socket.socket | None = None

    def connect(self) -> None:
        try:
            super().connect()
            sock: Any = self.sock
            self._grip.hold(sock.socket if isinstance(sock, SSLTransport) else sock)
        finally:
            if self._twin is not None:
                self._twin.close()

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock is None:
            self.connect()
        self.timeout = self._send_timeout  # Or a long upload would get only the time to connect.
        super().request(*args, **kwargs)

    def _new_conn(self) -> socket.socket:
        failure = OSError("the name has no address")
        try:
            addresses = socket.getaddrinfo(self.host.strip("[]"), self.port, 0, socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise NewConnectionError(self, str(error)) from error
        for family, _, _, _, address in addresses:
            try:
                return self._dial(family, address)
            except OSError as error:
                failure = error
        if isinstance(failure, TimeoutError):
            raise ConnectTimeoutError(self, str(failure)) from failure
        raise NewConnectionError(self, str(failure)) from failure

    def _dial(self, family: int, address: Any) -> socket.socket:
        timeout: Any = self.timeout
        deadline = time.monotonic() + timeout
        sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
            code = errno.ECONNABORTED if self._grip.is_cut else sock.connect_ex(address)
            self._grip.hold(sock)
            while code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
                # In slices, because not every system wakes a connecting socket on shutdown.
                if wait_for_write(sock, 0.05):
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                elif self._grip.is_cut:
                    code = errno.ECONNABORTED
                elif time.monotonic() > deadline:
                    code = errno.ETIMEDOUT
            if code:
                raise OSError(code, os.strerror(code))
            sock.settimeout(timeout)
            # TLS takes the descriptor away from `sock`, so a twin is held through the handshake.
            self._twin = sock.dup()
            self._grip.hold(self._twin)
        except BaseException:
            sock.close()
            raise
        return sock


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class Line(HTTPAdapter):
    """An adapter with one connection to one server, used by one request at a time."""

    def __init__(self, tls: ssl.SSLContext | None, send_timeout: float) -> None:
        self.grip = Grip()
        self.idle_since = 0.0
        self._tls = tls
        self._send_timeout = send_timeout
        self._pool: Any = None
        super().__init__(pool_connections=1, pool_maxsize=1)

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        return super().proxy_manager_for(proxy, proxy_ssl_context=self._tls, **proxy_kwargs)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        if self._pool is None:
            pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
            pool.conn_kw.update(grip=self.grip, send_timeout=self._send_timeout)
            pool.ConnectionCls = _Connection
            if pool.scheme == "https":
                pool.conn_kw["ssl_context"] = self._tls
                pool.ConnectionCls = _TlsConnection
            self._pool = pool
        return self._pool

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """The TLS context has the authorities. The base would load them for each connection."""

    def build_response(self, req: PreparedRequest, resp: Any) -> Response:
        """Only what the transport reads. The base would also parse cookies and copy headers."""
        response = Response()
        response.request, response.raw = req, resp
        response.status_code, response.headers = resp.status, resp.headers
        return response

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        super().close()
