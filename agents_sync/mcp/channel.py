"""The base of the stdio and HTTP transports: requests in flight, and the server's own requests."""

import copy
import itertools
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing

from agents_sync._concurrency import forks
from agents_sync.mcp.failures import Failure
from agents_sync.mcp.protocol import METHOD_NOT_FOUND, Json, object_at
from agents_sync.mcp.request import Request

DECLINED = {"action": "decline"}


def start_thread(role: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. It outlasts the run that starts it, so it gets none of its context."""
    origin = forks.Origin()

    def run() -> None:
        target()
        if origin.inherited:
            # Under gevent a thread survives a fork, but `threading` raises if it then ends.
            threading.Event().wait()

    thread = threading.Thread(target=run, name=f"agents_sync-mcp-{role}", daemon=True)
    thread.start()
    return thread


class Channel(ABC):
    """A connection to one server, for any number of threads. It is not reused after it fails."""

    def __init__(self) -> None:
        #: The protocol revision that the handshake chose, if there was one.
        self.version: str | None = None
        #: How often the server has said that its tools changed.
        self.tool_changes = 0
        # No lock: `request` adds to _requests before it reads _failure, and `_fail` does the
        # opposite, so a request that races with a failure still sees it.
        self._requests: dict[int, Request] = {}
        self._failure: Failure | None = None
        self._ids = itertools.count(1)
        # When we last gave up on a tool call. The server may still send that call's questions.
        self._abandoned_at = -math.inf

    @property
    def usable(self) -> bool:
        return self._failure is None

    def request(self, request: Request) -> Json:
        """Send the request once, and block until its response. Giving up tells the server."""
        id = request.message["id"] = next(self._ids)
        if request.on_progress:
            request.message["params"].setdefault("_meta", {})["progressToken"] = id
        try:
            self._requests[id] = request
            if self._failure:
                raise copy.copy(self._failure)
            with request.cancellable():
                return self._response(request)
        except Failure as failure:
            self._explain(failure)
            raise
        finally:
            self._requests.pop(id, None)

    def _response(self, request: Request) -> Json:
        response = None
        try:
            with closing(self._exchange(request)) as messages:
                for message in messages:
                    if "method" not in message:
                        response = message
                    elif request.on_progress:
                        request.on_progress(object_at(message, "params"))
        except BaseException:
            if response is None and request.message["method"] == "tools/call":
                self._abandoned_at = time.monotonic()
                self._cancel(request)
            raise
        assert response is not None
        return response

    def _fail(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        for request in list(self._requests.values()):
            request.abort(copy.copy(self._failure))

    def _receive(self, message: Json, origin: Request | None = None) -> Request | None:
        """Deal with a message, or return the request that waits for it.

        `origin` is the request on whose stream it came, if the transport knows.
        """
        method, id = message.get("method"), message.get("id")
        if method == "notifications/progress":
            id = object_at(message, "params").get("progressToken")
        elif method is not None:
            if id is not None:
                self._serve(message, origin)
            elif method == "notifications/tools/list_changed":
                self.tool_changes += 1
            return None
        elif id is None:  # An error for a request that the server could not read.
            return origin
        return self._requests.get(id) if isinstance(id, int) else None

    def _serve(self, message: Json, origin: Request | None) -> None:
        """Answer a request from the server."""
        reply = {"id": message["id"]}
        if message["method"] == "ping":
            self._send(reply | {"result": {}})
        elif message["method"] != "elicitation/create":
            self._send(reply | {"error": {"code": METHOD_NOT_FOUND, "message": "Not supported"}})
        elif (call := origin or self._only_call()) and (answer := call.on_question):
            call.on_question = None  # One at a time, so a server cannot start endless threads.
            start_thread("question", lambda: self._answer(call, answer, message))
        else:
            self._send(reply | {"result": DECLINED})

    def _only_call(self) -> Request | None:
        """The call that a question belongs to, if that is certain. A guess could leak it."""
        calls = [r for r in list(self._requests.values()) if r.message["method"] == "tools/call"]
        if len(calls) == 1 and time.monotonic() - self._abandoned_at > calls[0].deadline.timeout:
            return calls[0]
        return None

    def _answer(self, call: Request, answer: Callable[[Json], Json], message: Json) -> None:
        result: Json = {"action": "cancel"}
        try:
            result = answer(object_at(message, "params"))
        except BaseException as error:
            call.abort(error)
        call.on_question = answer
        self._send({"id": message["id"], "result": result})

    def _cancel(self, request: Request) -> None:
        """Tell the server to stop working on a request. It does not block."""
        params = {"requestId": request.message["id"], "reason": "The client stopped waiting."}
        self._send_soon({"method": "notifications/cancelled", "params": params})

    def _explain(self, failure: Failure) -> None:  # noqa: B027
        """Add what else is known about the server to a failure."""

    @abstractmethod
    def _exchange(self, request: Request) -> Generator[Json, None, None]:
        """Send the request. Yield its progress, and last of all its response."""

    @abstractmethod
    def _send(self, message: Json) -> None:
        """Send a message that has no response, if possible. It blocks briefly at most."""

    @abstractmethod
    def _send_soon(self, message: Json) -> None:
        """Like `_send`, but it never blocks."""

    @abstractmethod
    def notify(self, request: Request) -> None:
        """Send a notification, so that the server gets it before any later request."""

    @abstractmethod
    def close(self) -> None:
        """Fail the requests in flight, and begin to shut down. It does not block."""

    @abstractmethod
    def retire(self) -> None:
        """Give up a channel that does not work. It does not block.

        Requests in flight are left to finish if they can, or else to fail for their real reason.
        """

    @abstractmethod
    def wait_closed(self) -> None:
        """Finish what `close` began. It blocks for a few seconds at most, and starts no thread."""

    def discard(self) -> None:  # noqa: B027
        """Stop the process of a channel that was never closed. The garbage collector calls it."""
