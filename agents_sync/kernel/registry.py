"""The runs that one `Runtime` has under way in this process, and what they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from agents_sync._concurrency import forks
from agents_sync._concurrency.workers import WorkerContext
from agents_sync.errors import UsageError
from agents_sync.model import ModelClient, Source
from agents_sync.streaming.listeners import AnyListener
from agents_sync.streaming.mailbox import MailboxPolicy

R = TypeVar("R")


class Policy(Protocol):
    """What a `Runtime` applies to every run. `hooks/policy.py` implements it."""

    @property
    def worker_contexts(self) -> tuple[WorkerContext, ...]: ...

    @property
    def listeners(self) -> Sequence[tuple[AnyListener, MailboxPolicy]]: ...

    @property
    def middleware(self) -> tuple[Any, ...]: ...

    def guard_input(self, task: Any, input: Any) -> Any: ...

    def cited(self, root: Any, output: Any) -> tuple[Source, ...]: ...

    def accounted(self, scope: Any, client: ModelClient) -> ModelClient: ...


@dataclass(eq=False, repr=False)
class Registry(Generic[R]):
    """The runs under way, so that closing the runtime can wait for them and stop them.

    It has no lock, so that a signal handler can close it. `add` writes `runs` before it reads
    `closed`, and `close` does the reverse. So no run starts unseen by `close`.
    """

    policy: Policy
    origin: forks.Origin = field(default_factory=forks.Origin)
    runs: set[R] = field(default_factory=set)
    closed: bool = False
    _when_idle: Callable[[], object] | None = None

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This runtime has been closed. Make a new Runtime.")

    def add(self, run: R) -> None:
        self.runs.add(run)
        self.check_open()

    def remove(self, run: R) -> None:
        self.runs.discard(run)
        if self._when_idle and not self.runs:
            self._when_idle()

    def close(self) -> set[R]:
        """Refuse new runs, and return those under way."""
        self.closed = True
        return self.runs.copy()

    def when_idle(self, action: Callable[[], object]) -> None:
        """Call `action` now, or else when the last run ends. It may be called more than once."""
        self._when_idle = action
        if not self.runs:
            action()
