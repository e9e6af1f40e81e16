"""A real HTTP server on loopback that plays scripted replies in all four protocols.

    def test_cancel(provider_server, protocol):     # `protocol` runs it once for each
        provider_server.reply(Call("weather", '{"city": ', '"Oslo"}'))   # the first request
        provider_server.reply("It is ", Hold(), "sunny.")                # the second
        agent = Agent("a", model=provider_server.client(protocol), tools=[weather])
        ...
        request = provider_server.wait_for_request(1)
        assert request.held.wait(PATIENCE)
        session.cancel()
        assert request.closed.wait(PATIENCE)

A reply is a list of steps:

    "text"                      one piece of text
    Think("text")               one piece of reasoning
    Call(name, *fragments, id=) a tool call, with a dict or pieces of JSON; Ollama gets it whole
    Search("query"), Cite("text", url)    a web search and cited text, on Responses and Anthropic
    Finish(input_tokens=10, output_tokens=5, length=False, refused=False)    usage, and the reason
    Hold(event)                 wait until the event is set or the client leaves; as the first
                                step, before the headers; `Hold()` has its own `.event`
    Endless("text")             repeat a piece until the client leaves
    Cut()                       close the connection, with no end marker
    HttpError(status, message, headers, code)    as the first step, or after a first Hold

Replies queued by `reply` go first, in order. After them `provider_server.respond`, if set, is
called with the `Request` and returns or yields the steps. A request that has no reply, or an
exception in `respond`, fails the test when the server stops. A request with `stream` off gets
the same reply as one JSON body.

The server is strict. A request that the real service would refuse (see `support.rules`) gets
that service's error, and takes no reply from the queue. `provider_server.rules` has settings that
make it stricter, such as `rules.window = 1000` for a context window of that many tokens.

`provider_server.requests` lists each `Request`. `provider_server.environ` has the variables that
point "openai:…", "anthropic:…" and "ollama:…" here. Outside pytest, use `with ProviderServer()`.

One thread accepts and one serves each connection. Leaving the `with` block joins them all.
"""

import json
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler

import pytest

from support.protocols import WRITERS, Call, Cite, Finish, Search, Think, digest, dump
from support.rules import Refusal, Rules
from support.waiting import SERVER_THREAD, wait_until

__all__ = [
    "PROTOCOLS",
    "Call",
    "Cite",
    "Cut",
    "Endless",
    "Finish",
    "Hold",
    "HttpError",
    "ProviderServer",
    "Request",
    "Search",
    "Think",
    "client_for",
]

# The first part of each protocol's name is one of these.
PROTOCOLS = ("openai", "anthropic", "ollama")
PATHS = {
    "/v1/chat/completions": "openai",
    "/v1/responses": "openai-responses",
    "/v1/messages": "anthropic",
    "/api/chat": "ollama",
}


@dataclass
class Hold:
    event: threading.Event = field(default_factory=threading.Event)


@dataclass
class Endless:
    text: str = "more "


class Cut:
    pass


@dataclass
class HttpError:
    status: int
    message: str = "The scripted request failed."
    headers: dict[str, str] = field(default_factory=dict)
    code: str | None = None


class Body(dict):
    """A request's JSON. In every protocol, `body["messages"]` is the conversation."""

    def __missing__(self, key):
        if key == "messages" and "input" in self:
            return self["input"]
        raise KeyError(key)


@dataclass
class Request:
    protocol: str
    headers: Message
    body: Body
    connection: int  # The client's port: requests that share a connection share it.
    path: str = ""
    raw: bytes = field(default=b"", repr=False)  # The body as it was sent.
    bytes_sent: int = 0  # Of the reply's body. It stops growing when the client stops reading.
    held: threading.Event = field(default_factory=threading.Event)  # The reply reached a Hold.
    closed: threading.Event = field(default_factory=threading.Event)  # The client hung up...
    closed_at: float | None = None  # ...at this `time.monotonic()`.
    refusal: str | None = None  # Why the rules refused it, if they did.


def client_for(protocol, url, model="test-model", **options):
    """The client of `protocol` for a server at `url` that speaks all four, as Ollama does."""
    from agents_sync.providers import AnthropicClient, OllamaClient, OpenAIClient

    if protocol == "ollama":
        return OllamaClient(model, base_url=url, **options)
    options.setdefault("api_key", "test-key")
    if protocol == "anthropic":
        return AnthropicClient(model, base_url=url, **options)
    if protocol == "openai-responses":
        options.setdefault("api", "responses")
    return OpenAIClient(model, base_url=f"{url}/v1", **options)


class ProviderServer:
    def __init__(self, respond=None):
        self.respond = respond
        self.requests = []
        self.rules = Rules()
        self._replies = deque()
        self._errors = []
        self._stopping = False
        self._connections = []  # Only the accepting thread adds to it.
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._acceptor = threading.Thread(target=self._accept, name=SERVER_THREAD, daemon=True)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.environ = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "test-key",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "test-key",
            "OLLAMA_HOST": self.url,
        }

    def reply(self, *steps):
        """Queue the reply to one request."""
        self._replies.append(steps)

    def client(self, protocol="openai", **options):
        return client_for(protocol, self.url, **options)

    @property
    def refusals(self):
        return [request.refusal for request in self.requests if request.refusal]

    def wait_for_request(self, index=0):
        wait_until(lambda: len(self.requests) > index)
        return self.requests[index]

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self._stopping = True
        socket.create_connection(self._listener.getsockname()).close()  # Wakes the acceptor.
        self._acceptor.join()
        self._listener.close()
        for connection, thread in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _accept(self):
        while True:
            connection, address = self._listener.accept()
            if self._stopping:
                return connection.close()
            thread = threading.Thread(
                target=self._serve, args=(connection, address), name=SERVER_THREAD, daemon=True
            )
            self._connections.append((connection, thread))
            thread.start()

    def _serve(self, connection, address):
        with connection:
            # A small buffer, so that a client that stops reading soon stops the reply.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * 1024)
            try:
                _Handler(connection, address, self)
            except Exception as error:
                self._errors.append(error)

    def protocol_at(self, path):
        return PATHS.get(path)

    def check(self, request):
        self.rules.check(request.protocol, request.headers, request.body)

    def _steps_for(self, request):
        try:
            self.check(request)
        except Refusal as refusal:
            request.refusal = refusal.message
            return [HttpError(refusal.status, refusal.message, code=refusal.code)]
        finally:
            self.requests.append(request)
        with suppress(IndexError):
            return self._replies.popleft()
        if self.respond:
            return self.respond(request)
        self._errors.append(AssertionError(f"No reply was scripted for {request.body}"))
        return [HttpError(400, "No reply was scripted for this request.")]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        self.served = []
        self.cut = False
        with suppress(ConnectionError):
            super().handle()
        if not (self.cut or self.server._stopping):
            for request in self.served:
                request.closed_at = time.monotonic()
                request.closed.set()

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError
        if self.path == "/api/show":
            return self.show()
        if (protocol := self.server.protocol_at(self.path)) is None:
            return self.send_error(404)
        parsed, port = Body(json.loads(body)), self.client_address[1]
        request = Request(protocol, self.headers, parsed, port, self.path, body)
        self.served.append(request)
        self.streaming = request.body.get("stream", protocol == "ollama")
        self.writer = WRITERS[protocol](request.body.get("model", self.path), request.body)
        self.started = False
        self.play(self.server._steps_for(request), request)

    def show(self):
        """Ollama's account of a model. It is not one of `requests`."""
        body = dump(
            {"capabilities": ["completion", "tools"] + ["vision"] * self.server.rules.vision}
        )
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def play(self, steps, request):
        for step in steps:
            match step:
                case Hold(event):
                    request.held.set()
                    self.hold(event)
                case Endless(text):
                    while self.streaming:
                        self.stream(self.writer.write(text))
                    self.hold(threading.Event())
                case Cut():
                    self.cut = self.close_connection = True
                    return
                case HttpError(status, message, headers, code):
                    assert not self.started, "HttpError comes too late: the headers have gone."
                    return self.send_json(status, self.writer.error(message, code), headers)
                case _:
                    self.stream(self.writer.write(step))
        if self.streaming:
            self.stream(self.writer.end())
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.send_json(200, self.writer.whole(), {})

    def hold(self, event):
        """Wait on the socket, not the event, so that the time of a close is exact."""
        self.connection.settimeout(0.01)
        while not event.is_set():
            with suppress(TimeoutError):
                if not self.connection.recv(1, socket.MSG_PEEK):
                    raise ConnectionError
        self.connection.settimeout(None)

    def stream(self, frames):
        if not self.streaming:
            list(frames)  # The writer builds the whole reply as it makes the frames.
            return
        if not self.started:
            self.started = True
            self.send_head(
                200, {"Content-Type": self.writer.content_type, "Transfer-Encoding": "chunked"}
            )
            self.stream(self.writer.start())
        for frame in frames:
            chunk = memoryview(b"%x\r\n%s\r\n" % (len(frame), frame))
            for start in range(0, len(chunk), 16384):  # One huge write crawls in a small buffer.
                self.wfile.write(chunk[start : start + 16384])
            self.served[-1].bytes_sent += len(frame)

    def send_json(self, status, value, headers):
        body = dump(value)
        self.send_head(
            status, {"Content-Type": "application/json", "Content-Length": len(body), **headers}
        )
        self.wfile.write(body)
        self.served[-1].bytes_sent += len(body)

    def send_head(self, status, headers):
        self.send_response(status)
        request = self.served[-1]
        if request.protocol != "ollama":
            name = "request-id" if request.protocol == "anthropic" else "x-request-id"
            self.send_header(name, f"req_{digest(request.body)}")
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def provider_server():
    with ProviderServer() as server:
        yield server


@pytest.fixture(params=list(WRITERS))
def protocol(request):
    return request.param
