"""The caller's event loop, if there is one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from agents_sync._concurrency import forks
from agents_sync.errors import UsageError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class CallersLoop:
    """The loop of a run's async caller. The run's async tools use it until the caller blocks it."""

    def __init__(self, loop: "AbstractEventLoop | None") -> None:
        self._loop = loop
        self._origin = forks.Origin()
        # `for_tool` writes _tools before it reads `blocked`, and `may_block` does the reverse. So
        # when they race, at least one sees the other.
        self._tools: set[object] = set()
        self.blocked = False

    @contextmanager
    def for_tool(self) -> Iterator["AbstractEventLoop | None"]:
        """Yield the loop, or `None` if a tool cannot run there now."""
        loop, marker = self._loop, object()
        self._tools.add(marker)
        try:
            if self.blocked or self._origin.inherited or not (loop and loop.is_running()):
                self._tools.discard(marker)
                loop = None
            yield loop
        finally:
            self._tools.discard(marker)

    def may_block(self) -> bool:
        """Whether the caller may block on the run. It may not if a tool is using its loop."""
        if self._loop is None or self._loop is not running_loop():
            return True
        self.blocked = True
        return not self._tools

    def check_may_block(self) -> None:
        if not self.may_block():
            raise UsageError(
                "An async tool of this run is on this event loop, so a blocking wait would never "
                "end. Use `await session` or `async for`."
            )


#: The loop of a run whose caller is not async.
NO_LOOP = CallersLoop(None)

#: Where async tools run: on their caller's loop, or else on one of ours. Within an async tool
#: it is "own": that tool may be blocking its loop, so each gets a loop of its own.
tool_loop: ContextVar[CallersLoop | Literal["own"]] = ContextVar("tool_loop", default=NO_LOOP)


def blocks_a_loop() -> bool:
    """Whether the caller is an async tool, whose waiting would hold up other tasks too."""
    return tool_loop.get() == "own" and running_loop() is not None


def running_loop() -> "AbstractEventLoop | None":
    """The event loop that this thread is running. This does not import asyncio, which is slow."""
    try:
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):
        return None
    return loop
