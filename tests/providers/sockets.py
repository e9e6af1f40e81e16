"""Loopback servers that are scripted byte by byte, below the level of any protocol."""

import re
import select
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress

from support.waiting import PATIENCE
from tests.providers.frames import DONE, delta, sse

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
UNTIL_CLOSE = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
TOKEN = sse(delta(content="Hi"))


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


WHOLE_REPLY = CHUNKED + chunk(TOKEN) + chunk(DONE) + LAST_CHUNK


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (byte := sock.recv(1)):
            raise ConnectionError
        head += byte
    return head


def read_request(sock):
    head = read_head(sock)
    left = int(re.search(rb"content-length: (\d+)", head, re.IGNORECASE)[1])
    while left:
        if not (data := sock.recv(min(left, 65536))):
            raise ConnectionError
        left -= len(data)
    return head


def answer_all(sock):
    while True:
        read_request(sock)
        sock.sendall(WHOLE_REPLY)


def wait_for_close(sock):
    with suppress(OSError):
        while sock.recv(1 << 20):
            pass


def in_thread(function):
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Server:
    """Runs one script for each connection, and the last script for all that remain."""

    def __init__(self, *scripts, tls=None):
        self.connections = []
        self._scripts, self._tls = scripts, tls
        self._served = []
        self._stopping = False
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.address = self._listener.getsockname()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.address[1]}"
        self._accepting = in_thread(self._accept)

    def _accept(self):
        while True:
            sock = self._listener.accept()[0]
            if self._stopping:
                return sock.close()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            script = self._scripts[min(len(self.connections), len(self._scripts) - 1)]
            self.connections.append(sock)
            self._served.append(in_thread(lambda s=sock, run=script: self._serve(s, run)))

    def _serve(self, sock, script):
        with sock, suppress(OSError):
            script(sock)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stopping = True
        socket.create_connection(self.address).close()
        self._accepting.result(PATIENCE)
        self._listener.close()
        for sock, served in zip(self.connections, self._served, strict=True):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
            served.result(PATIENCE)


def proxy_to(server, heads):
    """The script of an HTTP proxy that leads only to `server`, and notes each first request."""

    def script(near):
        head = read_head(near)
        heads.append(head)
        with socket.create_connection(server.address) as far:
            if head.startswith(b"CONNECT"):
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                far.sendall(head)
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (far if source is near else near).sendall(data)

    return script
