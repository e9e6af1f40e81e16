"""What a store must do. It keeps JSON text, and holds none of the runtime's rules.

Here, as in the tables' names, a thread is a stored conversation.

A thread's id can be deleted and used again, even by another tenant. So each creation gets a
random `incarnation`, and everything but finding and claiming a thread goes by that: whoever
has checked a thread's tenant cannot reach its successor by accident.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import Literal, NamedTuple, Self

from agents_sync.checks import UserScope
from agents_sync.errors import TenantMismatchError
from agents_sync.frozen import frozen
from agents_sync.store.ledger import Cap, Excess, Reservation, UsageQuery, UsageRow

Standing = Literal["held", "busy", "cancel_requested", "lost"]
StoredState = Literal[
    "new", "queued", "running", "completed", "suspended", "failed", "cancelled", "blocked"
]

#: Begins the key of each file that belongs to the inbox, and not to the history.
INBOX_FILE = "inbox:"


@frozen(kw_only=True)
class ThreadRow:
    """A thread as of one moment.

    `fence` is that of its latest claim, and `held` means that this claim still stands.
    `updated_at` is the time of its last commit or, in the middle of a turn, up to a second earlier.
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
    user_id: str | None = None
    about: str | None = None
    state: StoredState = "new"
    cancel_reason: str | None = None
    #: Whether a claim was asked to cancel, and no later claim has set the state since.
    cancel_requested: bool = False
    message_count: int = 0
    #: Plain text. `head`, `metadata`, `compaction` and `inbox` are JSON text.
    title: str | None = None
    metadata: str | None = None
    compaction: str | None = None
    inbox: str | None = None
    inbox_version: int = 0
    #: When the inbox next needs attention.
    due_at: float | None = None
    watched_until: float = 0.0
    #: Whether `watched_until` is still to come.
    watched: bool = False
    #: When the row was read, by the clock that all of the store's clients share.
    now: float = field(default=0.0, compare=False)

    def same_claim(self, other: "ThreadRow") -> bool:
        """Whether nobody claimed the thread between this row and `other`."""
        return (self.incarnation, self.fence) == (other.incarnation, other.fence)

    def same_log(self, other: "ThreadRow") -> bool:
        """Whether no event was added between this row and `other`. A new head implies an event."""
        return (self.incarnation, self.last_seq) == (other.incarnation, other.last_seq)

    def belongs_to(self, tenant_id: str | None, user_id: UserScope) -> bool:
        return tenant_id == self.tenant_id and user_id in (..., self.user_id)

    def check_tenant(self, tenant_id: str | None, user_id: UserScope = ...) -> None:
        """Raise `TenantMismatchError` if the thread is another tenant's, or another user's."""
        if tenant_id != self.tenant_id:
            raise TenantMismatchError(
                f"Thread {self.thread_id!r} belongs to another tenant. "
                "Pass the tenant_id that it was started with, or use another thread_id."
            )
        if not self.belongs_to(tenant_id, user_id):
            raise TenantMismatchError(
                f"Thread {self.thread_id!r} does not belong to this user. "
                "Pass the user_id that it was started with, or use another thread_id."
            )


@frozen(slots=True, kw_only=True)
class Claim:
    """The right to write to a thread. `thread` is its row at the time of the claim."""

    thread: ThreadRow
    lease: float

    @property
    def fence(self) -> int:
        """Goes up with each claim on an incarnation."""
        return self.thread.fence


class InboxWrite(NamedTuple):
    """A new inbox for a thread, if its `inbox_version` is still `version`.

    The keys of `files` and `drop_files` begin with `INBOX_FILE`. `erase` is as in `Write`.
    """

    version: int
    text: str | None
    due_at: float | None = None
    files: Mapping[str, bytes] = {}
    drop_files: Collection[str] = ()
    erase: bool = False


class InboxChangedError(Exception):
    """A commit's `inbox` was based on an earlier version. Nothing was written."""


@frozen(kw_only=True)
class Write:
    """What one commit changes. Whatever it removes is removed before anything is added."""

    #: Each is `(seq, text)`, going on from the thread's `last_seq`.
    events: Sequence[tuple[int, str]] = ()
    #: Appended to the thread's messages.
    messages: Sequence[str] = ()
    #: `tasks` and `requests` are set by key.
    tasks: Mapping[str, str] = field(default_factory=dict)
    requests: Mapping[str, str] = field(default_factory=dict)
    #: Replaces the thread's head, unless it is `None`.
    head: str | None = None
    clear_tasks: bool = False
    #: Asks that no trace of what is removed stay in the store's files, where that is possible.
    erase: bool = False
    #: Ends the claim.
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
    inbox: InboxWrite | None = None
    #: As for `Store.record_usage`, so each row keeps its own ids, whoever owns the thread.
    usage: Sequence[UsageRow] = ()
    settles: Sequence[Reservation] = ()
    #: Bytes by their digest. A digest that the thread already has is left as it is.
    files: Mapping[str, bytes] = field(default_factory=dict)
    #: Removes all of the thread's files but those with these digests, and the inbox's.
    keep_files: Collection[str] | None = None
    #: Removes all messages but this many of the first, and implies `erase`.
    keep_messages: int | None = None
    #: Removes all ratings but those of the messages with these ids.
    keep_ratings: Collection[str] | None = None
    drop_requests: Collection[str] = ()

    @property
    def erases(self) -> bool:
        """Whether any part of it asks to leave no trace."""
        return self.erase or self.keep_messages is not None or bool(self.inbox and self.inbox.erase)


@frozen(slots=True)
class Content:
    """A thread's messages, in order, and its current turn's tasks, as of one moment."""

    messages: Sequence[str]
    tasks: Mapping[str, str]


class Rating(NamedTuple):
    """What someone thought of a message: 1 or -1, and why."""

    value: int
    comment: str | None = None


class Selection(NamedTuple):
    """Which threads to list or delete. `tenant_id` always applies, unless `all_tenants` is set.

    Any other filter that is at its default is ignored.
    """

    tenant_id: str | None = None
    all_tenants: bool = False
    user_id: UserScope = ...
    about: str | None = None
    #: Each of its `search.words` must be in the title, a message or a task.
    search: str = ""
    #: Some message must have this rating.
    rating: int | None = None
    state: StoredState | None = None
    held: bool | None = None
    cancel_reason: str | None = None
    #: Exclusive bounds on `(updated_at, thread_id)`, which is also the order of a page.
    before: tuple[float, str] | None = None
    after: tuple[float, str] | None = None
    oldest_first: bool = False


class Store(ABC):
    """Where conversations are kept. Subclass it, and pass `testing.StoreContract`.

    Every method blocks, is atomic, is safe from any thread, and fails with `StoreError`.
    Reading an incarnation that does not exist gives nothing, and changing one does nothing.
    """

    #: Whether `watch` reports every change. If not, the store is polled.
    notifies = False

    # Finding threads.

    @abstractmethod
    def thread(self, thread_id: str) -> ThreadRow | None:
        """The thread that has this id now, whoever owns it."""

    @abstractmethod
    def thread_page(self, selection: Selection, limit: int) -> list[ThreadRow]:
        """Up to `limit` threads, by default the last one written to first."""

    @abstractmethod
    def due_threads(
        self, until: float, *, limit: int, after: tuple[float, str] | None = None
    ) -> list[ThreadRow]:
        """Up to `limit` threads of any tenant whose `due_at` is `until` or earlier.

        They are in order of `(due_at, thread_id)`, and `after` is an exclusive bound on that.
        """

    # Reading a thread.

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
    def requests(self, incarnation: str) -> Mapping[str, str]:
        """All of the thread's requests, by id."""

    @abstractmethod
    def file(self, incarnation: str, digest: str) -> bytes | None:
        """The bytes that the thread has under a digest."""

    @abstractmethod
    def ratings(self, incarnation: str) -> Mapping[str, Rating]:
        """The thread's ratings, by the ids of their messages."""

    # Writing to a thread under a claim.

    @abstractmethod
    def claim(
        self,
        thread_id: str,
        tenant_id: str | None,
        lease: float,
        *,
        create: bool,
        user_id: UserScope = ...,
        about: str | None = None,
    ) -> Claim:
        """Hold a thread for `lease` seconds. One that is created gets `user_id` and `about`.

        Raises `ThreadNotFoundError` (unless `create`), `TenantMismatchError` or
        `ThreadBusyError`, the first that applies.
        """

    @abstractmethod
    def commit(self, claim: Claim, write: Write) -> ThreadRow:
        """Apply all of `write`, renew the lease and return the new row. Or do nothing, and raise.

        Raises `ClaimLostError` if the claim was released or replaced, its lease ran out or its
        thread is gone; `StoreError` if the events do not go on from `last_seq`; and
        `InboxChangedError`.
        """

    @abstractmethod
    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        """How each claim stands. With `renew`, those not lost get a new lease.

        A store need not wait to renew a claim whose thread is being written to. That one is "busy".
        """

    # Writing to a thread without a claim. These leave `updated_at` alone.

    @abstractmethod
    def request_cancel(self, incarnation: str, fence: int) -> None:
        """Ask the claim with this `fence` to stop, if it is the latest.

        `standing` tells no other claim of it.
        """

    @abstractmethod
    def write_inbox(self, incarnation: str, inbox: InboxWrite) -> bool:
        """Replace the inbox and add 1 to its version. False if the version is not the one named."""

    @abstractmethod
    def update_thread(
        self,
        incarnation: str,
        *,
        title: str | None = None,
        metadata: str | None = None,
        owner: tuple[str | None, str | None] | None = None,
    ) -> None:
        """Replace whichever is not `None`. `owner` is a tenant and a user."""

    @abstractmethod
    def rate(self, thread: ThreadRow, message_id: str, rating: Rating | None) -> bool:
        """Set or remove a rating. False if the thread has had an event since that row.

        That check stops a rating from being saved for a message that has just been erased.
        """

    @abstractmethod
    def mark_watched(self, incarnation: str, seconds: float) -> None:
        """Move `watched_until` to `seconds` from now, unless it is later."""

    @abstractmethod
    def delete(self, incarnation: str) -> None:
        """Remove a thread and all that it has, held or not."""

    @abstractmethod
    def delete_threads(self, selection: Selection, limit: int) -> list[ThreadRow]:
        """Delete up to `limit` threads and return them. Call it until it returns none."""

    # The ledger, which outlives threads.

    @abstractmethod
    def reserve(self, reservation: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        """Make the reservation and return nothing, or return the caps that forbid it.

        A cap forbids it once the spending and the other reservations together have reached its
        amount. The cost of this call must not grow with the number of usage rows.
        """

    @abstractmethod
    def renew(self, reservations: Sequence[Reservation]) -> None:
        """Give each reservation that has neither been settled nor run out a new lease."""

    @abstractmethod
    def record_usage(
        self, rows: Sequence[UsageRow], *, settles: Sequence[Reservation] = ()
    ) -> None:
        """Record each row as one call, made now, and end these reservations.

        A row whose `call_id` has been recorded before is left out.
        """

    @abstractmethod
    def usage(self, query: UsageQuery) -> list[UsageRow]:
        """Sums of the recorded calls, in the order of `ledger.added_up`."""

    # The finished items of `map(resume=)`, and the sweeps' record of what they have sent.

    @abstractmethod
    def save_result(
        self, key: str, body: str, *, tenant_id: str | None, user_id: str | None
    ) -> None:
        """Keep `body` under `key`, a digest of up to 64 characters, in place of any other."""

    @abstractmethod
    def saved_result(self, key: str) -> str | None:
        """What was last saved under `key`."""

    @abstractmethod
    def delete_results(self, selection: Selection, limit: int) -> int:
        """Delete up to `limit` results and count them.

        Only the selection's tenant, its user and the time in `before` apply.
        """

    def check_caller(self) -> None:  # noqa: B027
        """Raise if the calling OS thread must not write now, as inside Django's `atomic()`.

        A run that writes only at its end calls this before it starts.
        """

    # Watching and closing.

    def watch(self, changed: Callable[[str | None], None]) -> Callable[[], None]:
        """Report changes until the returned function is called, if the store `notifies`.

        `changed` must not block. It gets a thread's id after that thread is created, deleted, or
        given events, an inbox or an owner; and `None` when any may have been, or the store has
        closed.
        """
        return lambda: None

    @abstractmethod
    def close(self) -> None:
        """Free connections and threads. Later calls, other than this one, raise."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
