"""The runs that one `Runtime` has under way in this process, and what they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from agents_sync._concurrency import forks
from agents_sync._concurrency.workers import WorkerContext
from agents_sync.conversations.claims import Holder
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ConfigurationError, UsageError
from agents_sync.frozen import frozen
from agents_sync.hooks.callbacks import Guardrail
from agents_sync.hooks.middleware import Middleware
from agents_sync.streaming.mailbox import MailboxPolicy
from agents_sync.streaming.subscription import AnyListener


class ActiveRun(Holder, Protocol):
    def finish(self) -> None: ...


@frozen()
class Policy:
    """What a `Runtime` applies to every run."""

    worker_contexts: tuple[WorkerContext, ...]
    middleware: tuple[Middleware, ...]
    input_guardrails: tuple[Guardrail, ...]
    listeners: tuple[tuple[AnyListener, MailboxPolicy], ...]


@dataclass(eq=False)
class Registry:
    """It has no lock, so that a signal handler can close it.

    `add` writes `runs` before it reads `closed`, and `close` does the reverse. So no run starts
    unseen by `close`.
    """

    optional_storage: Storage | None
    policy: Policy
    origin: forks.Origin = field(default_factory=forks.Origin)
    runs: set[ActiveRun] = field(default_factory=set)
    closed: bool = False
    _when_idle: Callable[[], object] | None = None

    @property
    def storage(self) -> Storage:
        if self.optional_storage is None:
            raise ConfigurationError(
                "A thread needs a store. Pass runtime=Runtime('sqlite:///runs.db'), "
                "or use .with_runtime(...)."
            )
        return self.optional_storage

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This runtime has been closed. Make a new Runtime.")

    def add(self, run: ActiveRun) -> None:
        self.runs.add(run)
        self.check_open()

    def remove(self, run: ActiveRun) -> None:
        self.runs.discard(run)
        if self._when_idle and not self.runs:
            self._when_idle()

    def close(self) -> set[ActiveRun]:
        """Refuse new runs, and return those under way."""
        self.closed = True
        return self.runs.copy()

    def when_idle(self, action: Callable[[], object]) -> None:
        """Call `action` now, or else when the last run ends. It may be called more than once."""
        self._when_idle = action
        if not self.runs:
            action()
