"""The caller's event loop, if there is one."""

import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

#: Where async tools run: on an async caller's loop, or for `None` on the shared one. Within an
#: async tool it is "own": that tool may be blocking its loop, so each gets a loop of its own.
tool_loop: ContextVar["AbstractEventLoop | Literal['own'] | None"] = ContextVar(
    "tool_loop", default=None
)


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
