"""The methods of `Runtime` that read and change stored threads."""

import time
from collections.abc import Mapping
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any, get_args

from agents_sync._concurrency.event_loop import running_loop
from agents_sync.checks import check_id, check_limit, check_seq
from agents_sync.codec import encode, jsonable
from agents_sync.conversations.cancelling import cancel_thread
from agents_sync.conversations.contents import Contents
from agents_sync.conversations.files import digests_of, loaded
from agents_sync.conversations.followers import LogFollower, TurnFollower
from agents_sync.conversations.records import read_events, read_head
from agents_sync.conversations.rewinding import HowMany, rewind
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.errors import InputError, StoreError
from agents_sync.events import DurableEvent, StreamEvent
from agents_sync.kernel.registry import Registry
from agents_sync.model import Message
from agents_sync.store import rules
from agents_sync.store.base import ListedState, StoredState, ThreadRow, UsageRow
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy, Overflow
from agents_sync.streaming.stream import Stream
from agents_sync.streaming.subscription import (
    CAPACITY,
    AnyListener,
    Subscription,
    listener_policy,
    wanted,
)

_STATES = (*get_args(StoredState), "interrupted")

# Between two batches of deletions. Other processes only poll for SQLite's lock, and need a gap.
_PAUSE_SECONDS = 0.01

MAX_TITLE_LENGTH = 200
MAX_METADATA_BYTES = 16 * 1024


class Conversations:
    """Each method blocks on the store. For another tenant's thread it raises `TenantMismatchError`.

    No method reaches past one tenant, which by default is `None`, unless `all_tenants` is given.
    """

    _registry: Registry

    @property
    def _storage(self) -> Storage:
        return self._registry.storage

    def _find(self, thread_id: str, tenant_id: str | None) -> ThreadRow | None:
        check_id("thread_id", thread_id, optional=False)
        check_id("tenant_id", tenant_id)
        self._registry.check_open()
        row = self._storage.store.thread(thread_id)
        if row:
            row.check_tenant(tenant_id)
        return row

    def _get(self, thread_id: str, tenant_id: str | None) -> ThreadRow:
        row = self._find(thread_id, tenant_id)
        if row is None:
            raise rules.not_found(thread_id)
        return row

    def status(self, thread_id: str, *, tenant_id: str | None = None) -> ThreadStatus:
        """Raises `ThreadNotFoundError` if there is no such thread."""
        return status_of(self._get(thread_id, tenant_id))

    def threads(
        self,
        *,
        tenant_id: str | None = None,
        all_tenants: bool = False,
        state: ListedState | None = None,
        limit: int | None = None,
        before: ThreadStatus | None = None,
    ) -> list[ThreadStatus]:
        """Threads, the last one written to first. With a `limit`, the cost does not grow with the
        store. For the next page, pass the last status of this one as `before`.
        """
        _check_tenants(tenant_id, all_tenants)
        if state is not None and state not in _STATES:
            raise InputError(f"state is one of {', '.join(_STATES)}; not {state!r}.")
        if limit is not None:
            check_limit("limit", limit, InputError)
        if not isinstance(before, ThreadStatus | None):
            raise InputError("before is the last ThreadStatus of the previous page.")
        self._registry.check_open()
        after = (before.updated_at, before.thread_id) if before else None
        rows = self._storage.rows(tenant_id, after, limit, all_tenants=all_tenants, state=state)
        return list(map(status_of, islice(rows, limit)))

    def update_thread(
        self,
        thread_id: str,
        *,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        tenant_id: str | None = None,
    ) -> ThreadStatus:
        """Replace the title, the metadata or both. This works while a run holds the thread."""
        line = None if title is None else _checked_title(title)
        text = None if metadata is None else _metadata_text(metadata)
        row = self._get(thread_id, tenant_id)
        self._storage.store.update_thread(row.incarnation, title=line, metadata=text)
        return self.status(thread_id, tenant_id=tenant_id)

    def events(
        self, thread_id: str, *, after_seq: int = 0, tenant_id: str | None = None
    ) -> list[DurableEvent]:
        """The thread's log. A thread that does not exist has none."""
        row = self._find(thread_id, tenant_id)
        check_seq(after_seq)
        store = self._storage.store
        return list(read_events(store, row.incarnation, after_seq)) if row else []

    def history(self, thread_id: str, *, tenant_id: str | None = None) -> list[Message]:
        """The whole conversation, with what an unfinished turn has said so far."""
        while True:
            messages = self._history(thread_id, tenant_id)
            try:
                return list(map(loaded, messages))
            except StoreError:  # A rewind, a block or a deletion may have taken a file meanwhile.
                if digests_of(self._history(thread_id, tenant_id)) >= digests_of(messages):
                    raise

    def _history(self, thread_id: str, tenant_id: str | None) -> list[Message]:
        """The same, but a file's bytes are read only when they are used."""
        row = self._find(thread_id, tenant_id)
        head = read_head(row.head) if row else None
        if row is None or head is None:
            return []
        contents = Contents(self._storage.store, row)
        withdrawn = head.not_run and head.state != "suspended"
        if head.stopped_text or head.refused or withdrawn:  # None may be applied to a later turn.
            now = self._find(thread_id, tenant_id)
            if not (now and now.same_log(row)):
                return self._history(thread_id, tenant_id)
        elif row.held or head.state in ("queued", "suspended"):
            return [*contents.messages, *contents.turn]
        return [*contents.messages, *head.kept(contents.turn)]

    def rewind(
        self, thread_id: str, turns: int = 1, *, tenant_id: str | None = None
    ) -> list[Message]:
        """Take the last turns out of the history, finished or not, and return their messages.

        Their files and request ids are erased too. The log keeps its events. Raises
        `ThreadBusyError` while a turn runs or is queued.
        """
        check_limit("turns", turns, InputError)
        return self._rewind(thread_id, tenant_id, lambda count: turns)

    def _rewind(self, thread_id: str, tenant_id: str | None, how_many: HowMany) -> list[Message]:
        self._get(thread_id, tenant_id)
        return rewind(self._storage, thread_id, tenant_id, how_many)

    def subscribe(
        self,
        thread_id: str,
        listener: AnyListener,
        after_seq: int = 0,
        tenant_id: str | None = None,
        *,
        capacity: int = CAPACITY,
        overflow: Overflow = "drop",
        nested: bool = False,
    ) -> Subscription:
        """Replay the log after `after_seq`, then follow every later run until cancelled.

        The thread need not exist yet. Without a relay, only this runtime's own runs are live.
        """
        self._find(thread_id, tenant_id)
        check_seq(after_seq)
        policy = listener_policy(listener, capacity, overflow, nested)
        storage, subscriptions = self._storage, self._storage.subscriptions
        follower = LogFollower(storage.store, storage.feed, thread_id, tenant_id, policy, after_seq)
        subscriptions.add(follower)
        on_end = partial(subscriptions.remove, follower)
        subscription = Subscription(follower.mailbox, listener, on_end)
        subscription._start()
        return subscription

    def follow(
        self,
        thread_id: str,
        request_id: str | None = None,
        *,
        tenant_id: str | None = None,
        after_seq: int = 0,
        nested: bool = False,
    ) -> Stream[StreamEvent[Any]]:
        """One turn's events and then its outcome, for `for` or `async for`, from any process.

        It is the turn of `request_id`, or else the latest. The outcome's output is JSON data.
        It waits while a submitted turn is queued, or has lost its worker.
        The live events so far come too, if the run is this runtime's or there is a relay.
        Leaving early does not cancel the turn. In an event loop this never blocks, and the first
        read raises if there is no such turn.
        """
        check_id("thread_id", thread_id, optional=False)
        check_id("request_id", request_id)
        check_id("tenant_id", tenant_id)
        check_seq(after_seq)
        self._registry.check_open()
        mailbox = Mailbox(MailboxPolicy(CAPACITY, None, "drop", wanted(nested)), None, after_seq)
        storage = self._storage
        follower = TurnFollower(
            storage.store, storage.feed, thread_id, tenant_id, mailbox, request_id
        )
        return storage.subscriptions.stream(follower, blocking=running_loop() is None)

    def cancel(self, thread_id: str, *, tenant_id: str | None = None, wait: bool = True) -> bool:
        """Cancel the thread's run, in any process, or the turn that waits to go on.

        Returns whether there was one. A run that begins meanwhile is left alone. With `wait`, it
        blocks until the cancelled run has let go; after 5 s, it warns and returns.
        """
        row = self._find(thread_id, tenant_id)
        return row is not None and cancel_thread(self._storage, row, wait)

    def delete_thread(self, thread_id: str, *, tenant_id: str | None = None) -> bool:
        """Delete a thread, and return whether there was one. A run on it loses its claim."""
        row = self._find(thread_id, tenant_id)
        if row is None:
            return False
        storage = self._storage
        storage.subscriptions.refresh(thread_id)  # So that followers know which one is deleted.
        storage.store.delete(row.incarnation)
        storage.note_deleted([row])
        return True

    def delete_threads(
        self,
        *,
        tenant_id: str | None = None,
        all_tenants: bool = False,
        older_than: timedelta | datetime | None = None,
    ) -> int:
        """Delete a tenant's threads, or those last written to before a time, and count them.

        It goes in batches, so other turns go on. By age, it spares a thread that is running.
        """
        _check_tenants(tenant_id, all_tenants)
        if tenant_id is None and older_than is None:
            raise InputError("Say which threads to delete, with tenant_id= or older_than=.")
        if isinstance(older_than, timedelta) and older_than >= timedelta():
            limit: float | None = time.time() - older_than.total_seconds()
        elif isinstance(older_than, datetime | None):
            limit = _unix_time("older_than", older_than)
        else:
            raise InputError(
                f"older_than is a datetime or an age, as in timedelta(days=90); not {older_than!r}."
            )
        self._registry.check_open()
        storage, count = self._storage, 0
        while rows := storage.store.delete_threads(
            tenant_id, all_tenants=all_tenants, updated_before=limit
        ):
            storage.note_deleted(rows)
            count += len(rows)
            time.sleep(_PAUSE_SECONDS)
        return count

    def usage(
        self,
        *,
        tenant_id: str | None = None,
        all_tenants: bool = False,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
    ) -> list[UsageRow]:
        """What turns on threads used, by tenant and model, from `since` to just before `until`.

        The figures outlive the threads.
        """
        _check_tenants(tenant_id, all_tenants)
        start, stop = _unix_time("since", since), _unix_time("until", until)
        self._registry.check_open()
        store = self._storage.store
        return store.usage(tenant_id, all_tenants=all_tenants, since=start, until=stop)


def _check_tenants(tenant_id: str | None, all_tenants: bool) -> None:
    check_id("tenant_id", tenant_id)
    if type(all_tenants) is not bool:
        raise InputError(f"all_tenants is True or False, not {all_tenants!r}.")
    if all_tenants and tenant_id is not None:
        raise InputError("Pass tenant_id= or all_tenants=True, not both.")


def _unix_time(keyword: str, moment: datetime | float | None) -> float | None:
    if isinstance(moment, datetime):
        # The local zone cannot be looked up for `datetime.min` or `max`, and does not matter there.
        in_range = moment.tzinfo or MINYEAR < moment.year < MAXYEAR
        return (moment if in_range else moment.replace(tzinfo=UTC)).timestamp()
    if isinstance(moment, bool) or not isinstance(moment, int | float | None) or moment != moment:
        raise InputError(f"{keyword} is a datetime or a Unix time, not {moment!r}.")
    return moment


def _checked_title(title: object) -> str:
    if (
        not isinstance(title, str)
        or not 0 < len(line := " ".join(title.split())) <= MAX_TITLE_LENGTH
    ):
        raise InputError(f"A title is text of 1 to {MAX_TITLE_LENGTH} characters.")
    return line


def _metadata_text(metadata: object) -> str:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    try:
        text = encode(jsonable(dict(metadata)))
    except ValueError as error:
        raise InputError(f"The metadata has no JSON form: {error}") from error
    if len(text) > MAX_METADATA_BYTES:
        raise InputError(f"The metadata is over the limit of {MAX_METADATA_BYTES} bytes as JSON.")
    return text
