"""Listing, deleting and accounting for many conversations at once."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import get_args

from agents_sync.checks import (
    IdLike,
    UserScope,
    as_id,
    check_id,
    check_limit,
    check_owner,
    check_rating,
    unix_time,
)
from agents_sync.conversations import states
from agents_sync.conversations.searching import is_shown_match
from agents_sync.conversations.states import ListedState
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.errors import InputError
from agents_sync.store.base import Selection
from agents_sync.store.ledger import Grouping, UsageQuery, UsageRow
from agents_sync.store.search import words

_MAX_SEARCH_LENGTH = 500
_MAX_SEARCH_WORDS = 32
_DELETE_BATCH = 100
# The pause between two batches of deletions. Other processes poll for SQLite's lock, and need it.
_PAUSE_SECONDS = 0.01


@dataclass
class Listing:
    """The conversations of one tenant, of one of its users, or of all tenants.

    Each method blocks on the store. `Runtime.threads`, `delete_threads` and `usage` document them.
    """

    storage: Storage
    tenant_id: str | None
    user_id: UserScope
    all_tenants: bool

    def __post_init__(self) -> None:
        check_owner(self.tenant_id, self.user_id)
        if type(self.all_tenants) is not bool:
            raise InputError(f"all_tenants is True or False, not {self.all_tenants!r}.")
        if self.all_tenants and self.tenant_id is not None:
            raise InputError("Pass tenant_id= or all_tenants=True, not both.")
        self.storage.registry.check_open()

    def page(
        self,
        about: IdLike | None,
        search: str | None,
        rating: int | None,
        state: ListedState | None,
        limit: int | None,
        before: ThreadStatus | None,
    ) -> list[ThreadStatus]:
        check_id("about", subject := as_id("about", about))
        _check_search(search)
        if rating is not None:
            check_rating(rating)
        if state is not None and state not in states.LISTED_STATES:
            raise InputError(f"state is one of {', '.join(states.LISTED_STATES)}; not {state!r}.")
        if limit is not None:
            check_limit("limit", limit, InputError)
        if not isinstance(before, ThreadStatus | None):
            raise InputError("before is the last ThreadStatus of the previous page.")
        after = (before.updated_at, before.thread_id) if before else None
        selection = Selection(
            self.tenant_id, self.all_tenants, self.user_id, subject, search or "", rating
        )
        rows = self.storage.rows(states.listed_as(selection._replace(before=after), state), limit)
        store = self.storage.store
        shown = (row for row in rows if is_shown_match(store, row, selection))
        return [status_of(store, row) for row in islice(shown, limit)]

    def delete(self, older_than: timedelta | datetime | None) -> int:
        if self.tenant_id is None and older_than is None and not isinstance(self.user_id, str):
            raise InputError(
                "Say which threads to delete, with tenant_id=, user_id= or older_than=."
            )
        if isinstance(older_than, timedelta) and older_than >= timedelta():
            limit: float | None = time.time() - older_than.total_seconds()
        elif isinstance(older_than, datetime | None):
            limit = unix_time("older_than", older_than)
        else:
            raise InputError(
                f"older_than is a datetime or an age, as in timedelta(days=90); not {older_than!r}."
            )
        storage, count = self.storage, 0
        selection = Selection(self.tenant_id, self.all_tenants, self.user_id)
        if limit is not None:
            selection = selection._replace(before=(limit, ""), held=False)
        while storage.store.delete_results(selection, _DELETE_BATCH):
            time.sleep(_PAUSE_SECONDS)
        while rows := storage.store.delete_threads(selection, _DELETE_BATCH):
            storage.note_deleted(rows)
            count += len(rows)
            time.sleep(_PAUSE_SECONDS)
        return count

    def usage(
        self,
        thread_id: str | None,
        since: datetime | float | None,
        until: datetime | float | None,
        by: Grouping | Collection[Grouping],
    ) -> list[UsageRow]:
        check_id("thread_id", thread_id)
        start, stop = unix_time("since", since), unix_time("until", until)
        groups = [by] if isinstance(by, str) else by
        if not (isinstance(groups, Collection) and all(g in get_args(Grouping) for g in groups)):
            raise InputError(f'by is "user", "thread", "day" or a list of those; not {by!r}.')
        owner = self.tenant_id, self.all_tenants, self.user_id
        return self.storage.store.usage(UsageQuery(*owner, thread_id, start, stop, groups))


def _check_search(search: object) -> None:
    if search is not None and not (
        isinstance(search, str)
        and len(search) <= _MAX_SEARCH_LENGTH
        and len(words(search)) <= _MAX_SEARCH_WORDS
    ):
        raise InputError(
            f"search is text of at most {_MAX_SEARCH_WORDS} words and {_MAX_SEARCH_LENGTH} "
            "characters."
        )
