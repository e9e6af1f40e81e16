"""JSON-RPC over streamable HTTP, with one set of credentials.

A request is sent and read by the thread that makes it. A server that keeps sessions may also
send on a separate GET stream, which a listener thread reads from a tool call until the session
has been idle for a while. A cancellation is posted by a brief thread of its own.
"""

import json
import re
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sseclient import SSEClient

from agents_sync._concurrency.forks import ForkAware
from agents_sync._concurrency.watchdog import watchdog
from agents_sync.mcp.channel import Channel, start_thread
from agents_sync.mcp.endpoint import BRIEF_SECONDS, Endpoint
from agents_sync.mcp.failures import Failure, Refused, SessionExpired, closed
from agents_sync.mcp.headers import standard_headers
from agents_sync.mcp.protocol import MAX_MESSAGE_BYTES, Json, decode, encode, object_at, too_large
from agents_sync.mcp.request import Request
from agents_sync.model import CancelToken
from agents_sync.model.cancel import on_cancel_inline
from agents_sync.providers.faults import page_summary
from agents_sync.providers.http.connection import NETWORK_ERRORS, HttpResponse

_LISTEN_IDLE_SECONDS = 60.0
_LISTEN_START_SECONDS = 1.0
_MIN_RETRY_SECONDS = 0.05
# Only the server's own words match, since a tool may fail with "database not initialized".
_NO_HANDSHAKE = re.compile(r"(?i)^(server|session) (is )?not initialized|session initialization$")
_REMEDIES = {
    **dict.fromkeys((401, 403), "Pass a valid token in headers=. OAuth is not supported."),
    **dict.fromkeys((404, 405), "Check the URL, which often ends in /mcp."),
}


@dataclass
class _Position:
    """How far an event stream has been read, and how soon the server lets it be reopened."""

    last_id: str | None = None
    retry_seconds: float = 1.0

    @property
    def headers(self) -> dict[str, str]:
        return {"Last-Event-ID": self.last_id} if self.last_id else {}


class HttpChannel(Channel, ForkAware):
    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str]) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._credentials = headers
        self._session_id: str | None = None
        self._expired = False  # The server has forgotten the session.
        self._retired = False
        self._closed = CancelToken()
        self._called_at = 0.0
        self._can_listen = True
        # Guards _listening. The listener holds it to check for requests in flight and to end,
        # so a call never counts on a listener that has already decided to end.
        self._lock = threading.RLock()
        self._listening: threading.Event | None = None
        self._follow_forks()

    def _after_fork_in_child(self) -> None:
        self._can_listen = False  # Under gevent the listener survives, on the parent's socket.

    @property
    def usable(self) -> bool:
        return super().usable and not (self._expired or self._retired)

    def close(self) -> None:
        self._fail(closed())
        self._closed.cancel()

    def retire(self) -> None:
        self._retired = True  # Each request in flight has its own connection and deadline.
        self._closed.cancel()

    def wait_closed(self) -> None:
        if self._session_id and not self._expired:
            self._briefly("DELETE", b"")

    def notify(self, request: Request) -> None:
        body, headers = encode(request.message), self._headers()
        with request.cancellable(), _until_deadline(request):
            with self._endpoint.request("POST", body, headers, request.token) as response:
                response.finish()

    def _headers(self) -> dict[str, str]:
        headers = dict(self._credentials)
        if self.version:
            headers["MCP-Protocol-Version"] = self.version
        if self._session_id:
            headers["Mcp-Session-Id"] = self._session_id
        return headers

    # Requests

    def _exchange(self, request: Request) -> Generator[Json, None, None]:
        position = _Position()
        with _until_deadline(request):
            if request.message["method"] == "tools/call":
                self._start_listening(request)
            headers = self._headers() | standard_headers(request.message) | dict(request.headers)
            method, body = "POST", encode(request.message)
            while not (yield from self._attempt(request, method, body, headers, position)):
                if not (self.version and position.last_id):
                    raise Failure("ended its reply before the result")
                # This asks for the rest of the reply. The call itself is not sent again.
                request.token.sleep(position.retry_seconds)
                method, body, headers = "GET", b"", self._headers() | position.headers

    def _attempt(
        self, request: Request, method: str, body: bytes, headers: Json, position: _Position
    ) -> Generator[Json, None, bool]:
        """Make one HTTP request. Returns whether its reply held the response."""
        with self._endpoint.request(method, body, headers, request.token) as response:
            if response.status != 200:
                is_use = request.message["method"].startswith("tools/")
                if response.status == 400 and is_use and not self._session_id:
                    self._expired = True  # Another server may be there now, so start afresh.
                yield self._error_in(response, method)
                return True
            if request.message["method"] == "initialize":
                self._session_id = _header_safe(response.headers.get("mcp-session-id"))
            with suppress(*NETWORK_ERRORS):
                for message in _messages(response, position):
                    if self._receive(message, request) is request:
                        self._check_handshake(message, method)
                        yield message
                        if "method" not in message:
                            response.finish()
                            return True
        return False

    def _error_in(self, response: HttpResponse, method: str) -> Json:
        """The JSON-RPC error that came with an HTTP error. Any other kind is raised."""
        status, text = response.status, response.error_text()
        what = f"answered HTTP {status}"
        errors = [message for message in decode(text) if message.get("error")]
        if self._is_forgotten(status, text, errors):
            raise self._session_ended(method, text)
        if errors and status in (400, 404) and method == "POST":
            return {"error": errors[0]["error"]}
        if 300 <= status < 400:
            text = f"a redirect to {response.headers.get('location', '').partition('?')[0]}"
        quote = json.dumps(errors[0]["error"]) if errors else _summary(text)
        raise (Failure if status in (401, 403) else Refused)(what, quote, _REMEDIES.get(status, ""))

    def _check_handshake(self, response: Json, method: str) -> None:
        """Raise if a restarted server says, with status 200, that it has had no handshake."""
        said = str(object_at(response, "error").get("message"))
        if self.version and _NO_HANDSHAKE.search(said):
            raise self._session_ended(method, said)

    def _session_ended(self, method: str, quote: str) -> Failure:
        """Mark the session as over. A POST did not run, whereas a GET resumes a call that did."""
        self._expired = True
        return (SessionExpired if method == "POST" else Failure)("has ended the session", quote)

    def _is_forgotten(self, status: int, text: str, errors: list[Json]) -> bool:
        """Whether a refusal means that the server no longer knows our handshake.

        The protocol says 404, but many servers say 400, each in its own words. A 400 that does not
        answer our request by its id came before any tool could run, so a new session may try.
        """
        if status == 400 and self.version:
            is_answer = any(message.get("id") is not None for message in errors)
            return not is_answer or bool(re.search("(?i)session|not.initiali[sz]ed", text))
        return status == 404 and bool(self._session_id)

    # Messages that have no response

    def _send(self, message: Json) -> None:
        self._briefly("POST", encode(message))

    def _send_soon(self, message: Json) -> None:
        # Without a handshake, closing the response was the cancellation.
        if self.version and not (self._failure or self._expired):
            start_thread("cancel", lambda: self._send(message))

    def _briefly(self, method: str, body: bytes) -> None:
        headers, token = self._headers(), CancelToken()
        with suppress(Failure):
            with self._endpoint.request(method, body, headers, token, brief=True) as response:
                response.finish()

    # The GET stream

    def _start_listening(self, request: Request) -> None:
        """Open the stream before a call, since what a server sends while it is shut is lost."""
        if not (self._session_id and self._can_listen):
            return
        self._called_at = time.monotonic()
        with self._lock:
            opened, is_new = self._listening or threading.Event(), self._listening is None
            self._listening = opened
        if is_new:
            start_thread("listener", lambda: self._listen(opened))
        if not opened.is_set():
            with on_cancel_inline(request.token, opened.set):
                opened.wait(request.deadline.first_half(_LISTEN_START_SECONDS).remaining)
            opened.set()  # A proxy may hold the headers back, and only one call should wait.

    def _listen(self, opened: threading.Event) -> None:
        position, ended = _Position(), threading.Event()
        with on_cancel_inline(self._closed, ended.set):
            while True:
                with suppress(Failure):
                    self._read_stream(opened, position)
                opened.set()
                with self._lock:
                    if ended.is_set() or not (self._can_listen and self._requests):
                        self._listening = None
                        return
                ended.wait(min(position.retry_seconds, BRIEF_SECONDS))

    def _read_stream(self, opened: threading.Event, position: _Position) -> None:
        headers = self._headers() | position.headers
        with self._endpoint.request("GET", b"", headers, self._closed) as response:
            opened.set()
            if not _is_event_stream(response):
                # 409 means that the server has yet to notice that our last stream ended.
                self._can_listen = response.status == 409 or response.status >= 500
                return
            for message in _events(self._until_idle(response.reads()), position):
                self._receive(message)

    def _until_idle(self, reads: Iterator[bytes]) -> Iterator[bytes]:
        for data in reads:
            is_idle = time.monotonic() - self._called_at > _LISTEN_IDLE_SECONDS
            if not self._can_listen or (is_idle and not self._requests):
                return
            yield data


@contextmanager
def _until_deadline(request: Request) -> Iterator[None]:
    deadline = request.deadline
    cancel_timer = watchdog.after(deadline.remaining, lambda: request.abort(deadline.timed_out()))
    try:
        yield
    except BaseException:
        # Aborting shuts the socket down, and what that causes is not the real reason.
        if request.error:
            raise request.error from None
        raise
    finally:
        cancel_timer()


def _is_event_stream(response: HttpResponse) -> bool:
    kind = response.headers.get("content-type", "")
    return response.status == 200 and "text/event-stream" in kind.lower()


def _messages(response: HttpResponse, position: _Position) -> Iterator[Json]:
    if _is_event_stream(response):
        return _events(response.reads(), position)
    body = bytearray()
    for data in response.reads():
        body += data
        if len(body) > MAX_MESSAGE_BYTES:
            raise too_large()
    return iter(_decoded(body.decode(errors="replace")))


def _events(reads: Iterator[bytes], position: _Position) -> Iterator[Json]:
    unframed, ended = 0, False

    def bounded() -> Iterator[bytes]:
        nonlocal unframed, ended
        for data in reads:
            unframed += len(data)
            if unframed > MAX_MESSAGE_BYTES:
                raise too_large()
            yield data
        ended = True

    for event in SSEClient(bounded()).events():
        if ended and not decode(event.data):
            return  # The stream ended in the middle of this event.
        unframed = 0
        position.last_id = _header_safe(event.id) or position.last_id
        if event.retry:
            position.retry_seconds = max(float(event.retry) / 1000, _MIN_RETRY_SECONDS)
        if event.event == "message" and event.data.strip():
            yield from _decoded(event.data)


def _decoded(text: str) -> list[Json]:
    if messages := decode(text):
        return messages
    remedy = "Check that the URL leads to a streamable HTTP endpoint."
    raise Refused("sent a reply that is not JSON-RPC", _summary(text), remedy)


def _summary(body: str) -> str:
    return page_summary(body) if body.lstrip().startswith("<") else body


def _header_safe(value: str | None) -> str | None:
    return value if value and re.fullmatch(r"[!-~][ -~]*", value) else None
