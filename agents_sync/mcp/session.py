"""One tenant's session with a server: a channel that is replaced when it fails, and its tools."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from agents_sync._concurrency.waits import Wakeup
from agents_sync.mcp.channel import Channel
from agents_sync.mcp.failures import Exited, Failure, Secrets, SessionExpired, TimedOut, closed
from agents_sync.mcp.handshake import initialize, negotiate
from agents_sync.mcp.protocol import Json, result_of, stateless_meta
from agents_sync.mcp.request import Deadline, Request
from agents_sync.model.cancel import Interrupted

MAX_TOOLS = 10_000
#: The longest that a list is kept. Not every server reports its changes.
LIST_SECONDS = 60.0
_PING_SECONDS = 2.0

Tools = list[Callable[..., Any]]


@dataclass(frozen=True)
class _Listing:
    definitions: list[Any]
    tools: Tools
    channel: Channel
    changes: int
    expires_at: float

    def is_fresh(self, at: float) -> bool:
        unchanged = self.channel.tool_changes == self.changes
        return unchanged and at < self.expires_at and self.channel.usable


class _RunLock:
    """A lock whose wait ends at the deadline, or as soon as the run is cancelled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A waiter joins before it tries the lock, and the holder wakes them after releasing it,
        # so no release goes unnoticed.
        self._waiters: set[Wakeup] = set()

    @contextmanager
    def held(self, deadline: Deadline) -> Iterator[None]:
        self._waiters.add(woken := Wakeup())
        try:
            with deadline.ctx.on_cancel(woken.set):
                while not self._lock.acquire(blocking=False):
                    woken.wait(deadline.remaining)
                    deadline.check()
        finally:
            self._waiters.discard(woken)
        try:
            yield
        finally:
            self._lock.release()
            for waiter in self._waiters.copy():
                waiter.set()


class Session:
    """A session with a server, which connects on first use. Any thread may call any method."""

    def __init__(self, open_channel: Callable[[], Channel], secrets: Secrets) -> None:
        self.secrets = secrets
        self._open_channel = open_channel
        # Held while connecting, so that many first calls start one process. `close` takes no lock:
        # it sets _closed before it reads _channel, and `_open` does the opposite.
        self._connecting = _RunLock()
        self._channel: Channel | None = None
        self._ready: Channel | None = None  # _channel, once its handshake is done.
        self._closed = False
        # The deadline of a request that got no response. After it, the server is pinged before
        # it is used again. Any response clears it.
        self._suspect_from = math.inf
        self._discard: weakref.finalize[[], Session] | None = None
        # Held while the tools are listed, so that runs which start together share one listing.
        self._fetching = _RunLock()
        self._listing: _Listing | None = None

    def tools(self, deadline: Deadline, build: Callable[[list[Any]], Tools]) -> Tools:
        """The server's tools, from the cache if possible. `build` runs only when they change."""
        asked_at = time.monotonic()
        if (last := self._listing) and last.is_fresh(asked_at):
            return last.tools
        with self._fetching.held(deadline):
            # A list that came during the wait is fresh enough, even if it may not be cached.
            if (last := self._listing) and last.is_fresh(asked_at):
                return last.tools
            channel = self._connected(deadline)
            changes = channel.tool_changes
            definitions, seconds = self._list(deadline, empty_cursor_ends=bool(channel.version))
            tools = last.tools if last and last.definitions == definitions else build(definitions)
            expires_at = time.monotonic() + seconds
            self._listing = _Listing(definitions, tools, channel, changes, expires_at)
            return tools

    def _list(self, deadline: Deadline, empty_cursor_ends: bool) -> tuple[list[Any], float]:
        """The definitions on all pages, and for how many seconds they may be kept.

        From 2026-07-28 an empty cursor leads to a page like any other. A server that still means
        "no more" by it refuses it, or starts again and so repeats a cursor.
        """
        definitions: list[Any] = []
        params: Json = {}
        seconds = LIST_SECONDS
        cursors: list[object] = [None, ""] if empty_cursor_ends else [None]
        while True:
            response = self.request("tools/list", params, deadline)
            if params.get("cursor") == "" and response.get("error"):
                return definitions, seconds
            page = result_of(response, "tools/list")
            if not isinstance(page.get("tools"), list):
                raise Failure("sent a malformed list of tools")
            definitions += page["tools"]
            if len(definitions) > MAX_TOOLS:
                raise Failure(f"lists more than {MAX_TOOLS:,} tools")
            if type(ttl := page.get("ttlMs")) is int:
                seconds = min(seconds * 1000, ttl) / 1000
            if (cursor := page.get("nextCursor")) in cursors:
                return definitions, seconds
            cursors.append(cursor)
            params = {"cursor": cursor}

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
                response = channel.request(
                    Request(message, deadline, headers or {}, on_progress, on_question)
                )
            except (TimedOut, Interrupted):  # A stuck server's callers may all cancel first.
                self._suspect_from = min(self._suspect_from, deadline.at)
                raise
            self._suspect_from = math.inf
            return response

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
        with self._connecting.held(deadline):
            channel = self._ready
            if not (channel and channel.usable and self._responds(channel, deadline)):
                self._ready, self._suspect_from = None, math.inf
                channel = self._ready = self._connect(deadline)
            return channel

    @property
    def _may_be_stuck(self) -> bool:
        return time.monotonic() >= self._suspect_from

    def _responds(self, channel: Channel, deadline: Deadline) -> bool:
        """Tell a slow tool from a server that is stuck. Any response will do."""
        if self._may_be_stuck:
            message = _message(channel, "ping" if channel.version else "server/discover", {})
            try:
                channel.request(Request(message, deadline.first_half(_PING_SECONDS)))
            except Failure:
                return False
            self._suspect_from = math.inf
        return True

    def _connect(self, deadline: Deadline) -> Channel:
        try:
            try:
                negotiate(channel := self._open(), deadline)
            except Exited:  # Some older servers crash on a method that they do not know.
                initialize(channel := self._open(), deadline)
        except BaseException:
            if self._channel:
                self._channel.retire()
            raise
        return channel

    def _open(self) -> Channel:
        if self._channel and self._discard:
            self._channel.retire()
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
