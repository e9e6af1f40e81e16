"""The interface between a runtime and a `queue=` that does more than send.

Any function of `(thread_id, tenant_id)` can be a queue. `ThreadQueue` and `CeleryQueue` also run
the turns, so they are a `ManagedQueue`: the runtime gives each a `QueueHost` to call, and tells it
when to start, wake and close. The hooks begin with `_` only because those two classes are public.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Protocol

from agents_sync.conversations.status import ThreadStatus


class QueueHost(Protocol):
    """What a managed queue may ask of its runtime."""

    #: The runtime's `lease=`, in seconds.
    lease: float

    @property
    def closed(self) -> bool: ...

    def on_worker(self) -> AbstractContextManager[None]:
        """Enter the runtime's `worker_context`."""

    def work(self, thread_id: str, tenant_id: str | None) -> ThreadStatus | None:
        """Call `Runtime.work`."""

    def sweep(self) -> int:
        """Call `Runtime.sweep`."""

    def next_due(self, after: float) -> float | None:
        """Return the first Unix time after this one at which a timer or an expiry is due."""


class ManagedQueue(ABC):
    """A queue that serves one runtime. The runtime calls the hooks, and none of them may block."""

    #: Whether it ignores a message that is waiting already, so that a sweep may send them all.
    _drops_repeats = False
    #: Whether its workers are threads of this process, which end with it.
    _is_local = False

    @abstractmethod
    def __call__(self, thread_id: str, tenant_id: str | None) -> None:
        """Have some worker call `QueueHost.work`."""

    @abstractmethod
    def _attach(self, host: QueueHost) -> None:
        """Called once, as the runtime is made. Raises if the queue has a runtime already."""

    def _start(self) -> None:  # noqa: B027
        """Called before each use of the store, so that importing a runtime starts no thread."""

    def _wake_at(self, moment: float) -> None:  # noqa: B027
        """Called with the Unix time at which an inbox next has something due."""

    def _close(self) -> None:  # noqa: B027
        """Called when the runtime closes."""
