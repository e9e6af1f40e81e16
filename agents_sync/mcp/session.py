"""One tenant's dealings with a server: a channel that is replaced when it fails, and its tools."""

import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agents_sync.mcp.channel import Channel
from agents_sync.mcp.failures import Exited, Failure, Secrets, SessionExpired, TimedOut, closed
from agents_sync.mcp.handshake import initialize, negotiate
from agents_sync.mcp.protocol import Json, result_of, stateless_meta
from agents_sync.mcp.request import Deadline, Request

MAX_TOOLS = 10_000
#: How long a list is kept if the server does not say. Not every server reports its changes.
LIST_SECONDS = 60.0
_PING_SECONDS = 2.0
_LOCK_SLICE_SECONDS = 0.02

Tools = list[Callable[..., Any]]


@dataclass(frozen=True)
class _Listing:
    definitions: list[Any]
    tools: Tools
    channel: Channel
    changes: int
    expires_at: float

    def is_fresh(self) -> bool:
        unchanged = self.channel.tool_changes == self.changes
        return unchanged and time.monotonic() < self.expires_at and self.channel.usable


class Session:
    """Connects on first use. Any thread may call any method."""

    def __init__(self, open_channel: Callable[[], Channel], secrets: Secrets) -> None:
        self.secrets = secrets
        self._open_channel = open_channel
        # Held while connecting, so that many first calls start one process. `close` does without
        # it: it sets _closed before it reads _channel, and `_open` does the opposite.
        self._connecting = threading.Lock()
        self._channel: Channel | None = None
        self._ready: Channel | None = None
        self._closed = False
        self._may_be_stuck = False
        self._discard: weakref.finalize[[], Session] | None = None
        self._listing: _Listing | None = None

    def tools(self, deadline: Deadline, build: Callable[[list[Any]], Tools]) -> Tools:
        """What `build` makes of the server's definitions. It is called only when they change."""
        last = self._listing
        if last and last.is_fresh():
            return last.tools
        channel = self._connected(deadline)
        changes, seconds = channel.tool_changes, float("inf")
        definitions: list[Any] = []
        params: Json = {}
        while True:
            page = result_of(self.request("tools/list", params, deadline), "tools/list")
            if not isinstance(page.get("tools"), list):
                raise Failure("sent a malformed list of tools")
            definitions += page["tools"]
            if len(definitions) > MAX_TOOLS:
                raise Failure(f"lists more than {MAX_TOOLS:,} tools")
            ttl = page.get("ttlMs")
            seconds = min(seconds, min(ttl, 1e12) / 1000 if type(ttl) is int else LIST_SECONDS)
            if not (cursor := page.get("nextCursor")):
                break
            params = {"cursor": cursor}
        tools = last.tools if last and last.definitions == definitions else build(definitions)
        self._listing = _Listing(definitions, tools, channel, changes, time.monotonic() + seconds)
        return tools

    def request(
        self,
        method: str,
        params: Json,
        deadline: Deadline,
        headers: Mapping[str, str] | None = None,
        on_progress: Callable[[Json], None] | None = None,
        on_question: Callable[[Json], Json] | None = None,
    ) -> Json:
        """Block until the response, which may be a JSON-RPC error."""

        def send() -> Json:
            channel = self._connected(deadline)
            message = _message(channel, method, params)
            try:
                return channel.request(
                    Request(message, deadline, headers or {}, on_progress, on_question)
                )
            except TimedOut:
                self._may_be_stuck = True
                raise

        with suppress(SessionExpired):  # It did not run, so a new session may take it.
            return send()
        return send()

    def close(self) -> None:
        """Fail the calls in flight, and begin to shut down. It does not block."""
        self._closed = True
        if self._channel:
            self._channel.close()

    def wait_closed(self) -> None:
        if self._channel:
            self._channel.wait_closed()

    def _connected(self, deadline: Deadline) -> Channel:
        deadline.check()
        if (channel := self._ready) and channel.usable and not self._may_be_stuck:
            return channel
        while not self._connecting.acquire(timeout=_LOCK_SLICE_SECONDS):
            deadline.check()
        try:
            channel = self._ready
            if not (channel and channel.usable and self._responds(channel, deadline)):
                self._ready, self._may_be_stuck = None, False
                channel = self._ready = self._connect(deadline)
            return channel
        finally:
            self._connecting.release()

    def _responds(self, channel: Channel, deadline: Deadline) -> bool:
        """After a time-out, tell a slow tool from a server that is stuck. Any response will do."""
        if self._may_be_stuck:
            message = _message(channel, "ping" if channel.version else "server/discover", {})
            try:
                channel.request(Request(message, deadline.first_half(_PING_SECONDS)))
            except Failure:
                channel.close(Failure("stopped answering"))
                return False
            self._may_be_stuck = False
        return True

    def _connect(self, deadline: Deadline) -> Channel:
        try:
            try:
                negotiate(channel := self._open(), deadline)
            except Exited:  # Some older servers crash on a method that they do not know.
                initialize(channel := self._open(), deadline)
        except BaseException:
            if self._channel:
                self._channel.close(Failure("could not be connected to"))
            raise
        return channel

    def _open(self) -> Channel:
        if self._channel and self._discard:
            self._channel.close()
            self._discard.detach()
        if not self._closed:
            channel = self._channel = self._open_channel()
            self._discard = weakref.finalize(self, channel.discard)
            if not self._closed:
                return channel
        raise closed()


def _message(channel: Channel, method: str, params: Json) -> Json:
    meta = {} if channel.version else {"_meta": stateless_meta()}
    return {"method": method, "params": params | meta}
