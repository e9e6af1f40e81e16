"""One request in flight, and the limits on waiting for it."""

import queue
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from agents_sync.kernel.context import RunContext
from agents_sync.mcp.failures import TimedOut
from agents_sync.mcp.protocol import Json
from agents_sync.model.cancel import CancelToken, Interrupted


@dataclass(frozen=True)
class Deadline:
    """Ends a wait at the time `at`, or as soon as the run is cancelled."""

    ctx: RunContext
    timeout: float
    at: float

    @classmethod
    def start(cls, ctx: RunContext, timeout: float) -> "Deadline":
        return cls(ctx, timeout, time.monotonic() + timeout)

    @property
    def remaining(self) -> float:
        return max(self.at - time.monotonic(), 0.0)

    def first_half(self, at_most: float) -> "Deadline":
        """A deadline for a step that has to leave time for others."""
        return replace(self, at=time.monotonic() + min(self.remaining / 2, at_most))

    def check(self) -> None:
        if self.ctx.cancelled:
            raise Interrupted
        if not self.remaining:
            raise self.timed_out()

    def timed_out(self) -> TimedOut:
        remedy = "If it needs longer, raise timeout=."
        return TimedOut(f"timed out after {self.timeout:g} s", remedy=remedy)


@dataclass(eq=False)
class Request:
    """A JSON-RPC request. The thread that makes it waits for it, and any thread may abort it."""

    message: Json
    deadline: Deadline
    #: HTTP headers that mirror the call's arguments.
    headers: Mapping[str, str] = field(default_factory=dict)
    on_progress: Callable[[Json], None] | None = None
    #: Turns the parameters of an `elicitation/create` into its result.
    on_question: Callable[[Json], Json] | None = None
    #: Messages from a reader thread. `None` only wakes the waiting thread.
    inbox: queue.Queue[Json | None] = field(default_factory=queue.Queue)
    token: CancelToken = field(default_factory=CancelToken)
    error: BaseException | None = None

    def abort(self, error: BaseException) -> None:
        """Have the waiting thread raise `error`. It never blocks."""
        self.error = self.error or error
        self.inbox.put(None)
        self.token.cancel()

    @contextmanager
    def cancellable(self) -> Iterator[None]:
        """Within the block, cancelling the run aborts the request."""
        with self.deadline.ctx.on_cancel(lambda: self.abort(Interrupted())):
            self.check()
            yield

    def check(self) -> None:
        if self.error:
            raise self.error
