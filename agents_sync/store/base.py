"""What a store must do. It keeps JSON text that it never looks into.

A thread's id can be deleted and used again, even by another tenant. So each creation gets a
random `incarnation`, and everything but finding and claiming a thread goes by that: whoever
has checked a thread's tenant cannot reach its successor by accident.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from agents_sync.errors import TenantMismatchError

Standing = Literal["held", "cancel_requested", "lost"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadRow:
    """A thread as of one moment.

    `fence` is that of its latest claim, and `held` means that this claim still stands.
    """

    thread_id: str
    tenant_id: str | None
    incarnation: str
    last_seq: int
    head: str | None
    fence: int
    held: bool
    updated_at: float

    def same_claim(self, other: "ThreadRow") -> bool:
        """Whether no claim came between the two moments."""
        return (self.incarnation, self.fence) == (other.incarnation, other.fence)

    def same_log(self, other: "ThreadRow") -> bool:
        """Whether no event came between the two moments. A new head comes with an event."""
        return (self.incarnation, self.last_seq) == (other.incarnation, other.last_seq)

    def check_tenant(self, tenant_id: str | None) -> None:
        if tenant_id != self.tenant_id:
            raise TenantMismatchError(
                f"Thread {self.thread_id!r} belongs to another tenant. "
                "Pass the tenant_id that it was started with, or use another thread_id."
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """The right to write to a thread, which is shown as it was once claimed."""

    thread: ThreadRow
    lease: float

    @property
    def fence(self) -> int:
        """Goes up with each claim on an incarnation."""
        return self.thread.fence


@dataclass(frozen=True, slots=True, kw_only=True)
class Write:
    """What one commit changes.

    `events` are `(seq, text)`, going on from the thread's `last_seq`. `messages` are appended.
    `tasks` and `requests` are set by key, after `clear_tasks` has removed the earlier tasks.
    `erase` asks that no trace of the removed ones stay in the store's files, where the back end
    can see to that. `head` replaces the thread's, unless it is `None`. `release` ends the claim.
    """

    events: Sequence[tuple[int, str]] = ()
    messages: Sequence[str] = ()
    tasks: Mapping[str, str] = field(default_factory=dict)
    requests: Mapping[str, str] = field(default_factory=dict)
    head: str | None = None
    clear_tasks: bool = False
    erase: bool = False
    release: bool = False


@dataclass(frozen=True, slots=True)
class Content:
    """A thread's messages, in order, and its current turn's tasks, as of one moment."""

    messages: Sequence[str]
    tasks: Mapping[str, str]


class Store(ABC):
    """Every method blocks, is atomic, is safe from any thread, and fails with `StoreError`.

    Reading an incarnation that does not exist gives nothing, and changing one does nothing.
    """

    #: Whether `watch` reports every change. If not, the store is polled.
    notifies = False

    @abstractmethod
    def thread(self, thread_id: str) -> ThreadRow | None:
        """The thread that has this id now, whoever owns it."""

    @abstractmethod
    def threads(self, tenant_id: str | None) -> list[ThreadRow]:
        """A tenant's threads, the last one written to first."""

    @abstractmethod
    def claim(self, thread_id: str, tenant_id: str | None, lease: float, *, create: bool) -> Claim:
        """Hold a thread for `lease` seconds, forgetting any request to cancel an earlier claim.

        Raises `ThreadNotFoundError` (unless `create`), `TenantMismatchError` or
        `ThreadBusyError`, the first that applies.
        """

    @abstractmethod
    def commit(self, claim: Claim, write: Write) -> None:
        """Apply all of `write` and renew the lease, or do nothing and raise.

        Raises `ClaimLostError` if the claim was released or replaced, its lease ran out or its
        thread is gone, and `StoreError` if the events do not go on from `last_seq`.
        """

    @abstractmethod
    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        """How each claim stands. With `renew`, those not lost get a new lease."""

    @abstractmethod
    def request_cancel(self, incarnation: str, fence: int) -> None:
        """Ask the holder of the claim with this `fence` to stop. No other claim may hear of it."""

    @abstractmethod
    def delete(self, incarnation: str) -> None:
        """Remove a thread and all that it has, held or not."""

    @abstractmethod
    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        """Up to `limit` events, from `after_seq + 1` on."""

    @abstractmethod
    def content(self, incarnation: str) -> Content:
        """The thread's messages and tasks."""

    @abstractmethod
    def request(self, incarnation: str, request_id: str) -> str | None:
        """What was last written under a request's id."""

    def watch(self, changed: Callable[[str | None], None]) -> Callable[[], None]:
        """Report changes until the returned function is called, if the store `notifies`.

        `changed` must not block. It gets a thread's id after that thread is created, deleted or
        given events, and `None` when any may have been, or the store has closed.
        """
        return lambda: None

    @abstractmethod
    def close(self) -> None:
        """Free connections and threads. Later calls, other than this one, raise."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
