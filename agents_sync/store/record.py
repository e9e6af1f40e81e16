"""A thread's own columns, and how each of a store's methods changes them.

A store locks a record, asks it what to change, and writes that. So every store refuses the same
calls with the same errors, and needs only to know how to keep rows.
"""

import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from agents_sync.checks import UserScope
from agents_sync.errors import StoreError
from agents_sync.store import rules, search
from agents_sync.store.base import (
    Claim,
    InboxChangedError,
    InboxWrite,
    Selection,
    Standing,
    StoredState,
    ThreadRow,
    Write,
)

#: New values, by the names of a record's fields.
Changes = dict[str, Any]

# A commit may skip updating a lease that is this fraction of its length out of date, and an
# `updated_at` that is this many seconds out of date.
_LEASE_SLACK = 0.02
_STALE_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class ThreadRecord:
    """A thread without its content. Each `now` is the time once the record was locked."""

    thread_id: str
    incarnation: str
    tenant_id: str | None
    user_id: str | None
    about: str | None
    created_at: float
    updated_at: float
    last_seq: int = 0
    message_count: int = 0
    fence: int = 0
    leased_until: float = 0.0
    #: The fence of the claim that was asked to cancel, or 0.
    cancel_requested: int = 0
    watched_until: float = 0.0
    state: StoredState = "new"
    cancel_reason: str | None = None
    #: 1 if a user chose the title.
    renamed: int = 0
    inbox_version: int = 0
    due_at: float | None = None
    head: str | None = None
    #: A JSON string, since a user's text may have characters that a database refuses.
    title: str | None = None
    metadata: str | None = None
    compaction: str | None = None
    inbox: str | None = None

    @classmethod
    def new(
        cls, thread_id: str, tenant_id: str | None, user: UserScope, about: str | None, now: float
    ) -> Self:
        user_id = user if isinstance(user, str) else None
        return cls(thread_id, os.urandom(16).hex(), tenant_id, user_id, about, now, now)

    def row(self, now: float) -> ThreadRow:
        # A frozen dataclass's `__init__` takes four times as long, and each commit makes a row.
        row = object.__new__(ThreadRow)
        vars(row).update(
            thread_id=self.thread_id,
            tenant_id=self.tenant_id,
            incarnation=self.incarnation,
            last_seq=self.last_seq,
            head=self.head,
            fence=self.fence,
            held=self.is_held(now),
            updated_at=self.updated_at,
            created_at=self.created_at,
            user_id=self.user_id,
            about=self.about,
            state=self.state,
            cancel_reason=self.cancel_reason,
            cancel_requested=self.cancel_requested > 0,
            message_count=self.message_count,
            title=self.title and _title_in(self.title),
            metadata=self.metadata,
            compaction=self.compaction,
            inbox=self.inbox,
            inbox_version=self.inbox_version,
            due_at=self.due_at,
            watched_until=self.watched_until,
            watched=self.watched_until > now,
            now=now,
        )
        return row

    def is_held(self, now: float) -> bool:
        return self.leased_until > now

    def lease_end(self, lease: float, now: float) -> float:
        return now + lease

    def standing(self, claim: Claim, now: float) -> Standing:
        return rules.standing(claim, self.fence, self.is_held(now), self.cancel_requested)

    def matches(self, selection: Selection, now: float) -> bool:
        """Whether it passes the filters, except `search` and `rating`, which need its content."""
        position = (self.updated_at, self.thread_id)
        return (
            (selection.all_tenants or self.tenant_id == selection.tenant_id)
            and selection.user_id in (..., self.user_id)
            and selection.about in (None, self.about)
            and selection.state in (None, self.state)
            and selection.held in (None, self.is_held(now))
            and selection.cancel_reason in (None, self.cancel_reason)
            and (selection.before is None or position < selection.before)
            and (selection.after is None or position > selection.after)
        )

    def kept_messages(self, write: Write) -> int:
        if write.keep_messages is None:
            return self.message_count
        return min(write.keep_messages, self.message_count)

    def apply(self, changes: Changes) -> None:
        for name, value in changes.items():
            setattr(self, name, value)

    def for_claim(
        self, tenant_id: str | None, user_id: UserScope, lease: float, now: float
    ) -> Changes:
        """The changes that `Store.claim` makes. Raises as that does."""
        rules.check_claimable(self.row(now), tenant_id, user_id)
        return {"fence": self.fence + 1, "leased_until": self.lease_end(lease, now)}

    def for_commit(self, claim: Claim, write: Write, now: float) -> Changes:
        """The changes that `Store.commit` makes. Raises as that does."""
        if self.standing(claim, now) == "lost":
            raise rules.claim_lost(claim)
        for expected, (seq, _) in enumerate(write.events, self.last_seq + 1):
            if seq != expected:
                raise StoreError(
                    f"The thread's next event is number {expected}, not {seq}. Nothing was "
                    "written. Number events from the last_seq of the claim's thread."
                )
        changes: Changes = {
            "last_seq": self.last_seq + len(write.events),
            "message_count": self.kept_messages(write) + len(write.messages),
        }
        # These two columns are indexed. A quick turn saves much by not moving them at every task.
        lease_end = 0.0 if write.release else self.lease_end(claim.lease, now)
        if not 0 <= lease_end - self.leased_until < claim.lease * _LEASE_SLACK:
            changes["leased_until"] = lease_end
        if not write.tasks or write.head or write.release or now > self.updated_at + _STALE_SECONDS:
            changes["updated_at"] = now
        if write.inbox:
            if write.inbox.version != self.inbox_version:
                raise InboxChangedError
            changes |= self.for_inbox(write.inbox)
        if write.state is not None:
            changes |= {"state": write.state, "cancel_reason": write.cancel_reason}
            if 0 < self.cancel_requested < self.fence:
                changes["cancel_requested"] = 0
        if write.head is not None:
            changes["head"] = write.head
        if write.compaction is not None:
            changes["compaction"] = write.compaction
        if write.clear_title and not self.renamed:
            changes["title"] = None
        if write.title is not None and changes.get("title", self.title) is None:
            changes["title"] = json.dumps(write.title)
        return changes

    def for_inbox(self, inbox: InboxWrite) -> Changes:
        """The changes that replace the inbox, or none if the write is based on another version."""
        if inbox.version != self.inbox_version:
            return {}
        return {"inbox": inbox.text, "inbox_version": inbox.version + 1, "due_at": inbox.due_at}

    def for_update(
        self, title: str | None, metadata: str | None, owner: tuple[str | None, str | None] | None
    ) -> Changes:
        changes: Changes = {}
        if title is not None:
            changes |= {"title": json.dumps(title), "renamed": 1}
        if metadata is not None:
            changes["metadata"] = metadata
        if owner is not None:
            changes["tenant_id"], changes["user_id"] = owner
        return changes

    @property
    def own_search(self) -> str:
        """What a search finds in the row itself. It changes with `title` and with `head`."""
        title = search.folded(_title_in(self.title)) if self.title else ""
        return f"{title} {search.partial_answer(self.head)}".strip()


def _title_in(stored: str) -> str:
    """The text of a JSON string. Each commit reads the title, and most titles have no escapes."""
    title: str = json.loads(stored) if "\\" in stored else stored[1:-1]
    return title


class Found(NamedTuple):
    """A record as a database gave it: with its row's id, and the time at which it was read."""

    id: int
    record: ThreadRecord
    now: float

    def row(self) -> ThreadRow:
        return self.record.row(self.now)
