"""A store that lasts as long as its process."""

import heapq
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from agents_sync._concurrency.forks import ForkAware
from agents_sync.checks import UserScope
from agents_sync.store import ledger, rules, search
from agents_sync.store.base import (
    Claim,
    Content,
    InboxWrite,
    Rating,
    Selection,
    Standing,
    Store,
    ThreadRow,
    Write,
)
from agents_sync.store.ledger import Cap, Excess, Period, Reservation, UsageQuery, UsageRow
from agents_sync.store.record import ThreadRecord
from agents_sync.store.watchers import Watcher, call_watchers


class MemoryStore(Store, ForkAware):
    """Keeps threads in this process, for tests and scripts. A forked child gets its own copy.

    It has no indexes, so a page of threads takes longer the more there are.
    """

    notifies = True

    def __init__(self) -> None:
        # Guards _kept and _watchers, and all that they hold. Take it with a bare `with`: Ctrl-C
        # inside a context manager written in Python would leave it locked.
        self._lock = threading.RLock()
        self._kept: _Data | None = _Data()
        self._watchers: dict[object, Watcher] = {}
        self._follow_forks()

    def __repr__(self) -> str:
        return "MemoryStore()"

    def thread(self, thread_id: str) -> ThreadRow | None:
        with self._lock:
            thread = self._data.by_id.get(thread_id)
            return thread.row(time.time()) if thread else None

    def thread_page(self, selection: Selection, limit: int) -> list[ThreadRow]:
        first = heapq.nsmallest if selection.oldest_first else heapq.nlargest
        with self._lock:
            now = time.time()
            page = first(limit, self._selected(selection, now), key=_Thread.position)
            return [thread.row(now) for thread in page]

    def due_threads(
        self, until: float, *, limit: int, after: tuple[float, str] | None = None
    ) -> list[ThreadRow]:
        with self._lock:
            threads = self._data.by_id
            due = [(t.due_at, t.thread_id) for t in threads.values() if t.due_at is not None]
            due = [each for each in due if each[0] <= until and (after is None or each > after)]
            return [threads[name].row(time.time()) for _, name in heapq.nsmallest(limit, due)]

    def events(self, incarnation: str, after_seq: int, limit: int) -> list[str]:
        with self._lock:
            thread = self._find(incarnation)
            return thread.events[after_seq : after_seq + limit] if thread else []

    def content(self, incarnation: str, start: int = 0, stop: int | None = None) -> Content:
        with self._lock:
            if thread := self._find(incarnation):
                return Content(thread.messages[start:stop], dict(thread.tasks))
            return Content([], {})

    def request(self, incarnation: str, request_id: str) -> str | None:
        with self._lock:
            thread = self._find(incarnation)
            return thread.requests.get(request_id) if thread else None

    def requests(self, incarnation: str) -> Mapping[str, str]:
        with self._lock:
            thread = self._find(incarnation)
            return dict(thread.requests) if thread else {}

    def file(self, incarnation: str, digest: str) -> bytes | None:
        with self._lock:
            thread = self._find(incarnation)
            return thread.files.get(digest) if thread else None

    def ratings(self, incarnation: str) -> Mapping[str, Rating]:
        with self._lock:
            thread = self._find(incarnation)
            return dict(thread.ratings) if thread else {}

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
        with self._lock:
            data, now = self._data, time.time()
            if thread_id not in data.by_id:
                if not create:
                    raise rules.not_found(thread_id)
                new = _Thread.new(thread_id, tenant_id, user_id, about, now)
                data.by_id[thread_id] = data.by_incarnation[new.incarnation] = new
            thread = data.by_id[thread_id]
            thread.apply(thread.for_claim(tenant_id, user_id, lease, now))
            claim = Claim(thread=thread.row(now), lease=lease)
        if claim.fence == 1:
            self._changed(thread_id)
        return claim

    def commit(self, claim: Claim, write: Write) -> ThreadRow:
        with self._lock:
            thread, now = self._find(claim.thread.incarnation), time.time()
            if thread is None:
                raise rules.claim_lost(claim)
            changes = thread.for_commit(claim, write, now)
            thread.write_content(write)
            thread.apply(changes)
            row = thread.row(now)
            self._data.ledger.record(write.usage, write.settles, now)
        if write.events or write.inbox:
            self._changed(row.thread_id)
        return row

    def standing(self, claims: Sequence[Claim], *, renew: bool) -> list[Standing]:
        standings: list[Standing] = []
        with self._lock:
            now = time.time()
            for claim in claims:
                thread = self._find(claim.thread.incarnation)
                standings.append(thread.standing(claim, now) if thread else "lost")
                if renew and thread and standings[-1] != "lost":
                    thread.leased_until = thread.lease_end(claim.lease, now)
        return standings

    def request_cancel(self, incarnation: str, fence: int) -> None:
        with self._lock:
            thread = self._find(incarnation)
            if thread and thread.fence == fence:
                thread.cancel_requested = fence

    def write_inbox(self, incarnation: str, inbox: InboxWrite) -> bool:
        with self._lock:
            thread = self._find(incarnation)
            if not (thread and (changes := thread.for_inbox(inbox))):
                return False
            thread.write_content(Write(inbox=inbox))
            thread.apply(changes)
        self._changed(thread.thread_id)
        return True

    def update_thread(
        self,
        incarnation: str,
        *,
        title: str | None = None,
        metadata: str | None = None,
        owner: tuple[str | None, str | None] | None = None,
    ) -> None:
        with self._lock:
            if thread := self._find(incarnation):
                thread.apply(thread.for_update(title, metadata, owner))
        if thread and owner:
            self._changed(thread.thread_id)

    def rate(self, thread: ThreadRow, message_id: str, rating: Rating | None) -> bool:
        with self._lock:
            found = self._find(thread.incarnation)
            if found is None or found.last_seq != thread.last_seq:
                return False
            if rating:
                found.ratings[message_id] = rating
            else:
                found.ratings.pop(message_id, None)
            return True

    def mark_watched(self, incarnation: str, seconds: float) -> None:
        with self._lock:
            if thread := self._find(incarnation):
                thread.watched_until = max(thread.watched_until, time.time() + seconds)

    def delete(self, incarnation: str) -> None:
        with self._lock:
            if thread := self._find(incarnation):
                self._remove(thread)
        if thread:
            self._changed(thread.thread_id)

    def delete_threads(self, selection: Selection, limit: int) -> list[ThreadRow]:
        with self._lock:
            now = time.time()
            threads = list(islice(self._selected(selection, now), limit))
            for thread in threads:
                self._remove(thread)
        for thread in threads:
            self._changed(thread.thread_id)
        return [thread.row(now) for thread in threads]

    def reserve(self, reservation: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        with self._lock:
            return self._data.ledger.reserve(reservation, caps, time.time())

    def renew(self, reservations: Sequence[Reservation]) -> None:
        with self._lock:
            self._data.ledger.renew(reservations)

    def record_usage(
        self, rows: Sequence[UsageRow], *, settles: Sequence[Reservation] = ()
    ) -> None:
        with self._lock:
            self._data.ledger.record(rows, settles, time.time())

    def usage(self, query: UsageQuery) -> list[UsageRow]:
        with self._lock:
            calls = list(self._data.ledger.calls)
        return _summed(calls, query)

    def save_result(
        self, key: str, body: str, *, tenant_id: str | None, user_id: str | None
    ) -> None:
        with self._lock:
            self._data.results[key] = _Result(body, tenant_id, user_id, time.time())

    def saved_result(self, key: str) -> str | None:
        with self._lock:
            result = self._data.results.get(key)
            return result.body if result else None

    def delete_results(self, selection: Selection, limit: int) -> int:
        with self._lock:
            results = self._data.results
            keys = list(islice((key for key in results if results[key].matches(selection)), limit))
            for key in keys:
                del results[key]
            return len(keys)

    def watch(self, changed: Watcher) -> Callable[[], None]:
        key = object()
        with self._lock:
            if self._kept is None:
                raise rules.closed()
            self._watchers[key] = changed

        def stop() -> None:
            with self._lock:
                self._watchers.pop(key, None)

        return stop

    def close(self) -> None:
        with self._lock:
            self._kept = None
            watchers, self._watchers = self._watchers, {}
        call_watchers(watchers.values(), None)

    @property
    def _data(self) -> "_Data":
        if self._kept is None:
            raise rules.closed()
        return self._kept

    def _find(self, incarnation: str) -> "_Thread | None":
        return self._data.by_incarnation.get(incarnation)

    def _selected(self, selection: Selection, now: float) -> Iterator["_Thread"]:
        words = search.words(selection.search)
        for thread in self._data.by_id.values():
            if thread.matches(selection, now) and thread.has(words, selection.rating):
                yield thread

    def _remove(self, thread: "_Thread") -> None:
        del self._data.by_id[thread.thread_id], self._data.by_incarnation[thread.incarnation]

    def _changed(self, thread_id: str) -> None:
        with self._lock:
            watchers = list(self._watchers.values())
        call_watchers(watchers, thread_id)

    def _before_fork(self) -> None:
        self._lock.acquire()

    def _after_fork_in_parent(self) -> None:
        self._lock.release()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        self._watchers = {}


@dataclass(slots=True, eq=False)
class _Thread(ThreadRecord):
    """A record with its content. Its lease goes by the monotonic clock, which cannot jump."""

    events: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    tasks: dict[str, str] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    ratings: dict[str, Rating] = field(default_factory=dict)

    def is_held(self, now: float) -> bool:
        return self.leased_until > time.monotonic()

    def lease_end(self, lease: float, now: float) -> float:
        return time.monotonic() + lease

    def position(self) -> tuple[float, str]:
        return self.updated_at, self.thread_id

    def has(self, words: Sequence[str], rating: int | None) -> bool:
        if rating is not None and all(each.value != rating for each in self.ratings.values()):
            return False
        if not words:
            return True
        texts = map(search.searchable, chain(self.messages, self.tasks.values()))
        text = " ".join([self.own_search, *texts])
        return all(word in text for word in words)

    def write_content(self, write: Write) -> None:
        if write.keep_messages is not None:
            del self.messages[write.keep_messages :]
        if write.clear_tasks:
            self.tasks.clear()
        for request_id in write.drop_requests:
            self.requests.pop(request_id, None)
        if write.keep_ratings is not None:
            for message_id in self.ratings.keys() - set(write.keep_ratings):
                del self.ratings[message_id]
        for digest in rules.dropped_files(self.files, write):
            del self.files[digest]
        self.events += [text for _, text in write.events]
        self.messages += write.messages
        self.tasks.update(write.tasks)
        self.requests.update(write.requests)
        for digest, data in rules.added_files(write).items():
            self.files.setdefault(digest, data)


class _Result(NamedTuple):
    body: str
    tenant_id: str | None
    user_id: str | None
    saved_at: float

    def matches(self, selection: Selection) -> bool:
        return (
            (selection.all_tenants or self.tenant_id == selection.tenant_id)
            and selection.user_id in (..., self.user_id)
            and (selection.before is None or self.saved_at < selection.before[0])
        )


class _Ledger:
    def __init__(self) -> None:
        self.calls: list[tuple[float, UsageRow]] = []
        self._call_ids: set[str] = set()
        #: By tenant and then by id, each with the end of its lease on the monotonic clock.
        self._reservations: dict[str | None, dict[str, tuple[Reservation, float]]] = {}
        #: By the id of a reservation that ran out, the call that was recorded for it.
        self._estimates: dict[str, tuple[float, UsageRow]] = {}
        #: By tenant and user (`...` for all), then by period: its bounds and its spending.
        self._totals: dict[
            tuple[str | None, UserScope], dict[Period, tuple[float, float, dict[str, float]]]
        ] = {}

    def reserve(self, asked: Reservation, caps: Sequence[Cap], now: float) -> list[Excess]:
        clock, tenant_id = time.monotonic(), asked.tenant_id
        own, others = self._reservations.setdefault(tenant_id, {}), []
        for other, until in list(own.values()):
            if until > clock:
                others.append(other)
            else:
                self._end_expired(other, now - (clock - until))
        excesses = []
        for cap in caps:
            user: UserScope = asked.user_id if cap.by == "user" else ...
            spent = self._total(tenant_id, user, cap.per, now)[cap.measure] if cap.per else 0
            reserved = 0
            for other in others if cap.measure != "turns" else ():
                if user in (..., other.user_id):
                    reserved += getattr(other, cap.measure)
            excesses += ledger.excess(cap, spent, reserved, now)
        if not excesses:
            if asked.turns:
                self._spend(tenant_id, asked.user_id, now, 0, 0, asked.turns)
            if asked.holds_anything:
                own[asked.id] = (asked, clock + asked.lease)
        return excesses

    def _end_expired(self, expired: Reservation, at: float) -> None:
        del self._reservations[expired.tenant_id][expired.id]
        if expired.estimate:
            row = expired.estimate.row(expired.id, expired.tenant_id, expired.user_id)
            self._estimates[expired.id] = (at, row)
            self.record([row], (), at)

    def renew(self, reservations: Sequence[Reservation]) -> None:
        clock = time.monotonic()
        for each in reservations:
            own = self._reservations.get(each.tenant_id, {})
            if (found := own.get(each.id)) and found[1] > clock:
                own[each.id] = (found[0], clock + each.lease)

    def record(self, rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float) -> None:
        for row in rows:
            if row.call_id not in self._call_ids:
                self._call_ids.add(row.call_id or "")
                self.calls.append((now, row))
                self._add(now, row, 1)
        for each in settles:
            stood = self._reservations.get(each.tenant_id, {}).pop(each.id, None)
            if not stood and (call := self._estimates.pop(each.id, None)):
                self.calls.remove(call)
                self._add(*call, -1)

    def _add(self, at: float, row: UsageRow, sign: int) -> None:
        if self._totals:
            cost, tokens = sign * (row.cost or 0), sign * row.usage.total_tokens
            self._spend(row.tenant_id, row.user_id, at, cost, tokens)

    def _total(
        self, tenant_id: str | None, user: UserScope, per: Period, now: float
    ) -> dict[str, float]:
        totals = self._totals.setdefault((tenant_id, user), {})
        if per not in totals or not totals[per][0] <= now < totals[per][1]:
            start, end = ledger.period(per, now)
            rows = _summed(self.calls, UsageQuery(tenant_id, user_id=user, since=start))
            totals[per] = (start, end, ledger.first_total(rows))
        return totals[per][2]

    def _spend(
        self,
        tenant_id: str | None,
        user_id: str | None,
        at: float,
        cost: float,
        tokens: int,
        turns: int = 0,
    ) -> None:
        for user in (user_id, ...):
            if totals := self._totals.get((tenant_id, user)):
                for start, end, spent in totals.values():
                    if start <= at < end and spent["turns"] + turns >= 0:
                        spent["cost"] += cost
                        spent["tokens"] += tokens
                        spent["turns"] += turns


def _summed(calls: Sequence[tuple[float, UsageRow]], query: UsageQuery) -> list[UsageRow]:
    return ledger.added_up(
        replace(
            row,
            model=ledger.model_name(row.model),
            call_id=None,
            user_id=row.user_id if "user" in query.by else None,
            thread_id=row.thread_id if "thread" in query.by else None,
            day=ledger.day_of(at) if "day" in query.by else None,
            unpriced_calls=int(row.cost is None),
        )
        for at, row in calls
        if (query.all_tenants or row.tenant_id == query.tenant_id)
        and query.user_id in (..., row.user_id)
        and query.thread_id in (None, row.thread_id)
        and (query.since is None or at >= query.since)
        and (query.until is None or at < query.until)
    )


@dataclass
class _Data:
    by_id: dict[str, _Thread] = field(default_factory=dict)
    by_incarnation: dict[str, _Thread] = field(default_factory=dict)
    results: dict[str, _Result] = field(default_factory=dict)
    ledger: _Ledger = field(default_factory=_Ledger)
