"""What a store must do. It keeps JSON text that it never looks into.

A thread's id can be deleted and used again, even by another tenant. So each creation gets a
random `incarnation`, and everything but finding and claiming a thread goes by that: whoever
has checked a thread's tenant cannot reach its successor by accident.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import Literal, Self

from agents_sync.errors import TenantMismatchError
from agents_sync.events import Usage
from agents_sync.frozen import frozen

Standing = Literal["held", "cancel_requested", "lost"]
StoredState = Literal[
    "new", "queued", "running", "completed", "suspended", "failed", "cancelled", "blocked"
]
ListedState = StoredState | Literal["interrupted"]


@frozen(slots=True, kw_only=True)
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
    created_at: float = 0.0
    state: StoredState | None = None
    cancel_reason: str | None = None
    #: Whether the latest claim, held or not, was asked to cancel.
    cancel_requested: bool = False
    message_count: int = 0
    #: Plain text. `metadata` and `compaction` are JSON text.
    title: str | None = None
    metadata: str | None = None
    compaction: str | None = None
    watched_until: float = 0.0
    #: Whether `watched_until` is still to come, by the store's clock.
    watched: bool = False

    @property
    def listed_state(self) -> ListedState | None:
        """The state that users see. A thread is running exactly while it is held."""
        if self.held:
            return "running"
        return "interrupted" if self.state == "running" else self.state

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


@frozen(slots=True, kw_only=True)
class Claim:
    """The right to write to a thread, which is shown as it was once claimed."""

    thread: ThreadRow
    lease: float

    @property
    def fence(self) -> int:
        """Goes up with each claim on an incarnation."""
        return self.thread.fence


@frozen(slots=True, kw_only=True)
class UsageRow:
    """What a tenant used of one model. `cost` is `None` if no call had a price."""

    tenant_id: str | None = None
    model: str
    usage: Usage
    cost: float | None = None


@frozen(kw_only=True)
class Write:
    """What one commit changes.

    `events` are `(seq, text)`, going on from the thread's `last_seq`. `messages` are appended.
    `tasks` and `requests` are set by key, after `clear_tasks` has removed the earlier tasks.
    `erase` asks that no trace of the removed ones stay in the store's files, where the back end
    can see to that. `head` replaces the thread's, unless it is `None`. `release` ends the claim.

    Whatever a write removes is removed before anything is added.
    """

    events: Sequence[tuple[int, str]] = ()
    messages: Sequence[str] = ()
    tasks: Mapping[str, str] = field(default_factory=dict)
    requests: Mapping[str, str] = field(default_factory=dict)
    head: str | None = None
    clear_tasks: bool = False
    erase: bool = False
    release: bool = False
    #: Unless it is `None`, replaces the thread's state, and `cancel_reason` replaces its reason.
    state: StoredState | None = None
    cancel_reason: str | None = None
    #: Becomes the title if the thread has none.
    title: str | None = None
    #: Removes a title that a write gave. One from `Store.update_thread` stays.
    clear_title: bool = False
    #: Replaces the thread's record of how its history was compacted, unless it is `None`.
    compaction: str | None = None
    #: Recorded under the thread's tenant, at the time of the commit.
    usage: Sequence[UsageRow] = ()
    #: Bytes by their digest. A digest that the thread already has is left as it is.
    files: Mapping[str, bytes] = field(default_factory=dict)
    #: Removes all of the thread's files but those with these digests.
    keep_files: Collection[str] | None = None
    #: Removes all messages but this many of the first, and implies `erase`.
    keep_messages: int | None = None
    drop_requests: Collection[str] = ()


@frozen(slots=True)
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
    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        """The thread's `messages[start:stop]` and its tasks. Neither bound is negative."""

    @abstractmethod
    def request(self, incarnation: str, request_id: str) -> str | None:
        """What was last written under a request's id."""

    @abstractmethod
    def thread_page(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        state: ListedState | None = None,
        cancel_reason: str | None = None,
        limit: int = 50,
        before: tuple[float, str] | None = None,
    ) -> list[ThreadRow]:
        """Up to `limit` threads, the last one written to first, at a cost that does not grow.

        `state` is compared with `listed_state`. `before` is the `updated_at` and `thread_id` of
        the last row of the previous page.
        """

    @abstractmethod
    def update_thread(
        self, incarnation: str, *, title: str | None = None, metadata: str | None = None
    ) -> None:
        """Replace whichever is not `None`. This needs no claim, and leaves `updated_at` alone."""

    @abstractmethod
    def mark_watched(self, incarnation: str, seconds: float) -> None:
        """Move `watched_until` to `seconds` from now, unless it is later. This needs no claim."""

    @abstractmethod
    def delete_threads(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        updated_before: float | None = None,
        limit: int = 100,
    ) -> list[ThreadRow]:
        """Delete up to `limit` threads and return them. Call it until it returns none.

        With `updated_before`, a held thread is in use and is spared. Without, it is deleted too.
        """

    @abstractmethod
    def requests(self, incarnation: str) -> Mapping[str, str]:
        """All of the thread's requests, by id."""

    @abstractmethod
    def file(self, incarnation: str, digest: str) -> bytes | None:
        """The bytes that the thread has under a digest."""

    @abstractmethod
    def usage(
        self,
        tenant_id: str | None = None,
        *,
        all_tenants: bool = False,
        since: float | None = None,
        until: float | None = None,
    ) -> list[UsageRow]:
        """Usage from `since` to just before `until`, summed and sorted by tenant and model.

        It includes the usage of threads that have been deleted.
        """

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
