"""What every store must do, as a pytest suite."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from hashlib import sha256
from itertools import product
from queue import SimpleQueue
from typing import Any, TypeVar, get_args

import pytest

from agents_sync.errors import (
    ClaimLostError,
    StoreError,
    TenantMismatchError,
    ThreadBusyError,
    ThreadNotFoundError,
)
from agents_sync.events import Usage
from agents_sync.store import Claim, Store, ThreadRow, UsageRow, Write
from agents_sync.store.base import StoredState

__all__ = ["StoreContract"]

T = TypeVar("T")

_PATIENCE = 30.0
_BRIEF = 0.001  # A lease that a test waits out.
_TICK = 0.02  # Longer than a coarse clock's tick.
_USAGE = Usage(*range(1, len(fields(Usage)) + 1))
_FULL = Write(events=[(1, "1")], messages=["2"], tasks={"k": "3"}, requests={"r": "4"}, head="5")
_AFTER_FULL = (["1"], ["2"], {"k": "3"}, "4")
_NOTHING: object = ([], [], {}, None)


class StoreContract:
    """Subclass this as `TestSomething`, with a `store` fixture that gives a new, empty store."""

    def test_the_first_claim_creates_a_thread(self, store: Store) -> None:
        assert store.thread("t") is None
        row = _claim(store, tenant="a").thread
        assert (row.thread_id, row.tenant_id) == ("t", "a")
        assert (row.last_seq, row.head, row.held) == (0, None, True)
        assert abs(row.updated_at - time.time()) < 600
        assert store.thread("t") == row

    def test_a_claim_creates_only_if_asked(self, store: Store) -> None:
        with pytest.raises(ThreadNotFoundError):
            store.claim("t", None, 600, create=False)
        assert store.thread("t") is None

    def test_a_held_thread_is_busy_until_released(self, store: Store) -> None:
        first = _claim(store)
        with pytest.raises(ThreadBusyError):
            _claim(store)
        store.commit(first, replace(_FULL, release=True))
        assert not _row(store).held
        second = store.claim("t", None, 600, create=False)
        assert second.fence > first.fence
        assert second.thread.incarnation == first.thread.incarnation
        assert (second.thread.last_seq, second.thread.head, second.thread.held) == (1, "5", True)

    @pytest.mark.parametrize(("owner", "other"), [("ann", "Ann"), ("ann", None), (None, "None")])
    @pytest.mark.parametrize("held", [True, False])
    def test_another_tenant_is_refused_first(
        self, store: Store, owner: str | None, other: str | None, held: bool
    ) -> None:
        store.commit(_claim(store, tenant=owner), Write(release=not held))
        before = _row(store)
        with pytest.raises(TenantMismatchError, match=r"^(?!.*\bann\b)"):
            _claim(store, tenant=other)
        assert store.thread_page(owner) == [before]
        assert store.thread_page(other) == []

    def test_threads_come_last_written_first(self, store: Store) -> None:
        claims = {name: _claim(store, name) for name in "abc"}
        for name in "bca":
            time.sleep(0.02)  # Longer than a coarse clock's tick.
            store.commit(claims[name], Write(head="1"))
        assert [row.thread_id for row in store.thread_page(None)] == ["a", "c", "b"]

    def test_ids_and_values_come_back_unchanged(self, store: Store) -> None:
        ids = ["t", "T", "t ", "1", "01", "'; --", "%s?\\_\n", "\xe9", "e\u0301", "🧵" * 256]
        key = "/".join(sha256(bytes([n])).hexdigest() for n in range(200))
        for name in ids:
            claim = _claim(store, name, name)
            value = "\"%s ? \\u0000 ' " + "x" * (300_000 if name == "t" else 0) + '"'
            tasks = {key + name: "1.0", key: value}
            store.commit(claim, Write(messages=[value, "1.0"], tasks=tasks, requests={name: value}))
            content = store.content(claim.thread.incarnation)
            assert (list(content.messages), content.tasks) == ([value, "1.0"], tasks)
            assert store.request(claim.thread.incarnation, name) == value
            assert [row.thread_id for row in store.thread_page(name)] == [name]

    def test_commits_append_and_set(self, store: Store) -> None:
        claim = _claim(store)
        store.commit(claim, _FULL)
        store.commit(claim, Write())
        assert (_all_of(store, claim), _row(store).head) == (_AFTER_FULL, "5")
        later = [str(n) for n in range(20, 0, -1)]
        store.commit(
            claim, Write(messages=later, tasks={"k": "6", "l": "7"}, requests={"r": "8"}, head="9")
        )
        assert _all_of(store, claim) == (["1"], ["2", *later], {"k": "6", "l": "7"}, "8")
        assert _row(store).head == "9"

    @pytest.mark.parametrize("erase", [False, True])
    def test_clearing_removes_only_earlier_tasks(self, store: Store, erase: bool) -> None:
        claim, other = _claim(store), _claim(store, "other")
        store.commit(claim, _FULL)
        store.commit(other, _FULL)
        store.commit(claim, Write(tasks={"new": "6"}, clear_tasks=True, erase=erase))
        assert _all_of(store, claim) == (["1"], ["2"], {"new": "6"}, "4")
        assert _all_of(store, other) == _AFTER_FULL

    def test_content_is_a_snapshot(self, store: Store) -> None:
        claim = _claim(store)
        content = store.content(claim.thread.incarnation)
        store.commit(claim, _FULL)
        assert (list(content.messages), content.tasks) == ([], {})

    def test_events_are_read_in_pages(self, store: Store) -> None:
        claim = _claim(store)
        store.commit(claim, Write(events=[(n, str(n)) for n in range(1, 13)]))
        incarnation = claim.thread.incarnation
        assert _row(store).last_seq == 12
        assert store.events(incarnation, 8, 3) == ["9", "10", "11"]
        assert store.events(incarnation, 11, 2**70) == ["12"]
        assert store.events(incarnation, 12, 5) == store.events(incarnation, 2**70, 5) == []
        assert store.events(incarnation, 0, 0) == []

    @pytest.mark.parametrize("seqs", [[1], [3], [2, 2], [2, 4], [3, 2]])
    def test_a_gap_or_repeat_changes_nothing(self, store: Store, seqs: list[int]) -> None:
        claim = _claim(store)
        store.commit(claim, _FULL)
        before = _row(store)
        events = [(seq, "0") for seq in seqs]
        with pytest.raises(StoreError) as raised:
            store.commit(
                claim, Write(events=events, messages=["0"], clear_tasks=True, release=True)
            )
        assert not isinstance(raised.value, ClaimLostError)
        assert (_row(store), _all_of(store, claim)) == (before, _AFTER_FULL)

    @pytest.mark.parametrize("how", ["released", "expired", "replaced", "deleted", "reused"])
    def test_a_lost_claim_can_do_nothing(self, store: Store, how: str) -> None:
        claim = _claim(store, lease=_BRIEF if how in ("expired", "replaced") else 600)
        if how == "released":
            store.commit(claim, Write(release=True))
        elif how in ("deleted", "reused"):
            store.delete(claim.thread.incarnation)
        else:
            _wait_until_free(store)
        current = _claim(store) if how in ("replaced", "reused") else claim
        before = store.thread("t")
        claim = replace(claim, lease=600)
        assert store.standing([claim], renew=True) == ["lost"]
        with pytest.raises(ClaimLostError):
            store.commit(claim, replace(_FULL, release=True))
        assert (store.thread("t"), _all_of(store, current)) == (before, _NOTHING)

    @pytest.mark.parametrize("by", ["commit", "standing"])
    def test_a_renewal_sets_the_lease_anew(self, store: Store, by: str) -> None:
        brief = replace(_claim(store), lease=_BRIEF)
        assert store.standing([brief], renew=False) == ["held"]
        time.sleep(10 * _BRIEF)
        if by == "commit":
            store.commit(brief, Write())
        else:
            assert store.standing([brief], renew=True) == ["held"]
        _wait_until_free(store)

    @pytest.mark.parametrize("renew", [False, True])
    def test_each_claim_has_its_own_standing(self, store: Store, renew: bool) -> None:
        old = _claim(store, "a")
        store.commit(old, Write(release=True))
        a, b = _claim(store, "a"), _claim(store, "b")
        store.request_cancel(b.thread.incarnation, b.fence)
        store.commit(b, _FULL)
        gone = [replace(a, thread=replace(a.thread, incarnation=f"{n:032}")) for n in range(1200)]
        expected = ["cancel_requested", "lost", *["lost"] * len(gone), "held"]
        assert store.standing([b, old, *gone, a], renew=renew) == expected
        assert store.standing([], renew=renew) == []

    def test_a_cancel_does_not_reach_the_next_claim(self, store: Store) -> None:
        claim = _claim(store)
        store.request_cancel(claim.thread.incarnation, claim.fence)
        store.commit(claim, Write(release=True))
        assert _row(store).fence == claim.fence
        later = _claim(store)
        store.request_cancel(claim.thread.incarnation, claim.fence)
        assert store.standing([later], renew=False) == ["held"]
        assert _row(store).fence == later.fence

    def test_a_deleted_thread_never_reaches_its_successor(self, store: Store) -> None:
        other, old = _claim(store, "other"), _claim(store, tenant="a")
        store.commit(other, _FULL)
        store.commit(old, _FULL)
        store.delete(old.thread.incarnation)
        assert (store.thread("t"), store.thread_page("a")) == (None, [])
        new = _claim(store, tenant="b")
        assert (new.thread.last_seq, new.thread.head, _all_of(store, new)) == (0, None, _NOTHING)
        store.commit(new, _FULL)
        store.request_cancel(old.thread.incarnation, old.fence)
        store.delete(old.thread.incarnation)
        assert _all_of(store, old) == _NOTHING
        assert store.standing([new], renew=False) == ["held"]
        assert _all_of(store, new) == _all_of(store, other) == _AFTER_FULL

    def test_one_of_many_claims_wins(self, store: Store) -> None:
        def attempt(_: int) -> Claim | None:
            try:
                return _claim(store)
            except ThreadBusyError:
                return None

        for _ in range(3):  # The first race is also to create the thread.
            winners = [claim for claim in _at_once(8, attempt) if claim]
            assert len(winners) == 1
            store.commit(winners[0], Write(release=True))

    def test_one_of_many_commits_gets_a_seq(self, store: Store) -> None:
        claim = _claim(store)

        def attempt(_: int) -> bool:
            try:
                store.commit(claim, _FULL)
            except StoreError:
                return False
            return True

        assert sum(_at_once(8, attempt)) == 1
        assert _all_of(store, claim) == _AFTER_FULL

    def test_a_reader_never_sees_half_a_commit(self, store: Store) -> None:
        claim = _claim(store)

        def work(index: int) -> None:
            for n in range(40):
                if index == 0:
                    store.commit(claim, Write(messages=["0"], tasks={str(n): "0"}))
                content = store.content(claim.thread.incarnation)
                assert len(content.messages) == len(content.tasks)

        _at_once(3, work)

    def test_two_hundred_runs_at_once(self, store: Store) -> None:
        def run(index: int) -> object:
            claim = _claim(store, str(index))
            store.commit(claim, replace(_FULL, release=True))
            return _all_of(store, claim)

        assert _at_once(200, run) == [_AFTER_FULL] * 200

    def test_watchers_hear_of_each_change(self, store: Store) -> None:
        heard: SimpleQueue[str | None] = SimpleQueue()
        unheard: list[str | None] = []
        stop = store.watch(heard.put)
        stop_other = store.watch(unheard.append)
        stop_other()
        stop_other()

        def hear() -> None:
            assert not store.notifies or heard.get(timeout=_PATIENCE) in ("t", None)
            time.sleep(0.05)  # Let extra reports arrive, or they would count for the next change.
            while not heard.empty():
                heard.get()

        try:
            claim = _claim(store)
            hear()
            store.commit(claim, _FULL)
            hear()
            store.delete(claim.thread.incarnation)
            hear()
            assert "t" not in unheard
        finally:
            stop()

    def test_closing_is_final_and_tells_watchers(self, store: Store) -> None:
        claim = _claim(store)
        incarnation = claim.thread.incarnation
        heard: list[str | None] = []
        stop = store.watch(heard.append)
        store.close()
        store.close()
        stop()
        assert None in heard or not store.notifies
        calls: list[Callable[[], object]] = [
            lambda: store.thread("t"),
            lambda: store.thread_page(None),
            lambda: _claim(store, "new"),
            lambda: store.commit(claim, _FULL),
            lambda: store.standing([claim], renew=True),
            lambda: store.request_cancel(incarnation, claim.fence),
            lambda: store.delete(incarnation),
            lambda: store.events(incarnation, 0, 1),
            lambda: store.content(incarnation),
            lambda: store.request(incarnation, "r"),
        ]
        for call in calls:
            with pytest.raises(StoreError):
                call()

    def test_a_write_sets_the_state_and_the_compaction(self, store: Store) -> None:
        claim = _claim(store)
        first = claim.thread
        assert (first.state, first.title, first.metadata, first.compaction) == ("new", *[None] * 3)
        assert abs(first.created_at - time.time()) < 600
        store.commit(claim, Write(state="cancelled", cancel_reason="shutdown", compaction="1"))
        store.commit(claim, Write(head="2", messages=["3", "4"]))
        row = _row(store)
        assert (row.state, row.cancel_reason, row.compaction) == ("cancelled", "shutdown", "1")
        assert (row.message_count, row.created_at) == (2, first.created_at)
        store.commit(claim, Write(state="running", compaction="null", release=True))
        row = _row(store)
        assert (row.listed_state, row.cancel_reason, row.compaction) == (
            "interrupted",
            None,
            "null",
        )

    def test_a_write_gives_only_the_first_title(self, store: Store) -> None:
        claim, odd = _claim(store), "'%s ? \0 \ud800 🧵"
        for write, title in [
            (Write(title=odd), odd),
            (Write(title="second"), odd),
            (Write(title="third", clear_title=True), "third"),
            (Write(clear_title=True), None),
        ]:
            store.commit(claim, write)
            assert _row(store).title == title

    @pytest.mark.parametrize("title", ["Mine \0", ""])
    def test_a_title_and_metadata_change_without_a_claim(self, store: Store, title: str) -> None:
        claim = _claim(store)
        store.commit(claim, Write(head="1", title="first"))
        before = _row(store)
        store.update_thread(before.incarnation, title=title)
        store.update_thread(before.incarnation, metadata='{"a": 1}')
        store.update_thread(before.incarnation)
        store.update_thread("gone", title="other")
        assert _row(store) == replace(before, title=title, metadata='{"a": 1}')
        store.commit(claim, Write(title="second", clear_title=True))
        assert (_row(store).title, _row(store).metadata) == (title, '{"a": 1}')

    def test_watching_is_extended_and_never_shortened(self, store: Store) -> None:
        before = _claim(store).thread
        assert not before.watched
        store.mark_watched(before.incarnation, 0.001)
        time.sleep(_TICK)
        assert not _row(store).watched
        store.mark_watched(before.incarnation, 600)
        store.mark_watched(before.incarnation, 0.001)
        store.mark_watched("gone", 600)
        row = _row(store)
        assert row == replace(before, watched=True, watched_until=row.watched_until)
        assert 600 <= row.watched_until - row.updated_at < 1200

    def test_a_request_to_cancel_outlives_its_claim_until_the_next(self, store: Store) -> None:
        claim = _claim(store)
        assert not _row(store).cancel_requested
        store.request_cancel(claim.thread.incarnation, claim.fence)
        store.commit(claim, Write(release=True))
        assert _row(store).cancel_requested
        assert not _claim(store).thread.cancel_requested
        assert not _row(store).cancel_requested

    def test_pages_agree_with_the_threads_under_every_filter(self, store: Store) -> None:
        choose, tenants = random.Random(1).choice, [None, "a", "b"]
        for n in range(60):
            state: Any = choose([*get_args(StoredState), "cancelled", "running"])
            reason = choose(["shutdown", "requested"]) if state == "cancelled" else None
            write = Write(state=state, cancel_reason=reason, release=n % 5 > 0)
            store.commit(_claim(store, f"{n:02}", choose(tenants)), write)
        rows = [row for tenant in tenants for row in store.thread_page(tenant, limit=60)]
        rows.sort(key=lambda row: (row.updated_at, row.thread_id), reverse=True)
        states = [None, "interrupted", *get_args(StoredState)]
        for tenant, state, reason in product([*tenants, "all"], states, [None, "shutdown"]):
            expected = [
                row
                for row in rows
                if tenant in ("all", row.tenant_id)
                and state in (None, row.listed_state)
                and reason in (None, row.cancel_reason)
            ]
            filters = {"all_tenants": tenant == "all", "state": state, "cancel_reason": reason}
            assert _all_pages(store, tenant_id=tenant, **filters) == expected
        assert store.thread_page(all_tenants=True, limit=2**70) == rows
        assert store.thread_page(all_tenants=True, limit=0) == []

    def test_a_lease_that_runs_out_moves_a_thread_to_interrupted(self, store: Store) -> None:
        store.commit(replace(_claim(store), lease=0.001), Write(state="running"))
        time.sleep(_TICK)
        assert store.thread_page(state="running") == []
        assert store.thread_page(state="interrupted") == [_row(store)]

    def test_deleting_by_age_spares_held_and_newer_threads(self, store: Store) -> None:
        for name, tenant in [("old", "a"), ("other", "b"), ("held", "a"), ("t", "a")]:
            time.sleep(_TICK)
            store.commit(_claim(store, name, tenant), Write(release=name != "held"))
        cutoff = _row(store).updated_at
        assert store.delete_threads(updated_before=cutoff) == []
        assert _ids(store.delete_threads("a", updated_before=cutoff)) == ["old"]
        assert _ids(store.delete_threads(all_tenants=True, updated_before=cutoff)) == ["other"]
        assert _ids(store.thread_page(all_tenants=True)) == ["held", "t"]

    def test_deleting_a_tenant_takes_held_threads_in_batches(self, store: Store) -> None:
        claims = [_claim(store, str(n), "a") for n in range(5)]
        kept = _claim(store, tenant="b")
        for claim in [*claims, kept]:
            store.commit(claim, Write(messages=["1"], files={"d": b"2"}))
        assert [len(store.delete_threads("a", limit=2)) for _ in range(4)] == [2, 2, 1, 0]
        assert store.standing([*claims, kept], renew=False) == [*["lost"] * 5, "held"]
        new = _claim(store, "0", "a")
        for claim, left in [(claims[0], None), (new, None), (kept, b"2")]:
            assert store.file(claim.thread.incarnation, "d") == left
            assert bool(store.content(claim.thread.incarnation).messages) == bool(left)

    def test_usage_is_summed_and_outlives_its_threads(self, store: Store) -> None:
        priced, free = (
            UsageRow(model="m", usage=_USAGE, cost=0.25),
            UsageRow(model="f", usage=_USAGE),
        )
        store.commit(_claim(store, "1"), Write(usage=[priced]))
        store.commit(_claim(store, "2", "a"), Write(usage=[priced, free]))
        time.sleep(_TICK)
        store.commit(_claim(store, tenant="a"), Write(usage=[replace(priced, cost=None), priced]))
        moment = _row(store).updated_at
        store.delete_threads(all_tenants=True)
        priced_a, free_a = replace(priced, tenant_id="a"), replace(free, tenant_id="a")
        total = replace(priced_a, usage=_USAGE + _USAGE + _USAGE, cost=0.5)
        assert store.usage() == [priced]
        assert store.usage("b") == []
        assert store.usage(all_tenants=True) == [priced, free_a, total]
        assert store.usage("a", until=moment) == [free_a, priced_a]
        assert store.usage("a", since=moment) == [replace(priced_a, usage=_USAGE + _USAGE)]

    def test_files_belong_to_their_thread_until_dropped(self, store: Store) -> None:
        claim, other = _claim(store), _claim(store, "other")
        data = bytes(range(256)) * 1000
        store.commit(claim, Write(files={"a": data, "b": b"2", "c": b""}))
        store.commit(other, Write(files={"b": b"2"}))
        store.commit(claim, Write(files={"a": b"ignored"}))

        def files(claim: Claim) -> list[bytes | None]:
            return [store.file(claim.thread.incarnation, digest) for digest in "abcd"]

        assert files(claim) == [data, b"2", b"", None]
        store.commit(claim, Write(keep_files=["a", "z"], files={"d": b"4"}))
        assert files(claim) == [data, None, None, b"4"]
        store.commit(claim, Write(keep_files=(), erase=True))
        assert (files(claim), files(other)) == ([None] * 4, [None, b"2", None, None])

    def test_messages_are_appended_cut_and_read_like_a_list(self, store: Store) -> None:
        chance, claim = random.Random(2), _claim(store)
        incarnation = claim.thread.incarnation
        store.commit(claim, Write(tasks={"k": "1"}))
        expected: list[str] = []
        for step in range(80):
            keep = max(len(expected) - chance.randrange(-1, 6), 0) if step % 4 == 0 else None
            keep = 0 if step == 60 else keep
            sizes = chance.choices([0, 10, 300, 3000], k=chance.randrange(4))
            added = [f'[{step},\n{n}, "{"x" * size}"]' for n, size in enumerate(sizes)]
            store.commit(claim, Write(keep_messages=keep, messages=added))
            expected = expected[:keep] + added
            assert _row(store).message_count == len(expected)
            assert list(store.content(incarnation).messages) == expected
            for stop in (None, 2**70, chance.randrange(len(expected) + 2)):
                start = chance.randrange(len(expected) + 2)
                content = store.content(incarnation, start, stop)
                assert (list(content.messages), content.tasks) == (expected[start:stop], {"k": "1"})

    def test_requests_are_listed_and_dropped(self, store: Store) -> None:
        claim, other = _claim(store), _claim(store, "other")
        for each in (claim, other):
            store.commit(each, Write(requests={"a": "1", "b": "2", "c": "3"}))
        store.commit(claim, Write(drop_requests=["a", "b", "z"], requests={"b": "4"}))
        assert store.requests(claim.thread.incarnation) == {"b": "4", "c": "3"}
        assert len(store.requests(other.thread.incarnation)) == 3
        assert store.requests("gone") == {}

    def test_a_refused_write_leaves_no_file_or_usage(self, store: Store) -> None:
        claim = _claim(store)
        write = Write(state="failed", files={"d": b"1"}, usage=[UsageRow(model="m", usage=_USAGE)])
        with pytest.raises(StoreError):
            store.commit(claim, replace(write, events=[(2, "1")]))
        store.commit(claim, Write(release=True))
        with pytest.raises(ClaimLostError):
            store.commit(claim, write)
        assert (_row(store).state, store.usage()) == ("new", [])
        assert store.file(claim.thread.incarnation, "d") is None


def _claim(store: Store, name: str = "t", tenant: str | None = None, lease: float = 600) -> Claim:
    return store.claim(name, tenant, lease, create=True)


def _row(store: Store) -> ThreadRow:
    row = store.thread("t")
    assert row is not None
    return row


def _all_of(store: Store, claim: Claim) -> object:
    incarnation = claim.thread.incarnation
    content = store.content(incarnation)
    events = store.events(incarnation, 0, 100)
    return events, list(content.messages), dict(content.tasks), store.request(incarnation, "r")


def _wait_until_free(store: Store) -> None:
    deadline = time.monotonic() + _PATIENCE
    while _row(store).held:
        assert time.monotonic() < deadline, "The lease never ran out."
        time.sleep(_BRIEF)


def _at_once(count: int, work: Callable[[int], T]) -> list[T]:
    barrier = threading.Barrier(count)

    def start(index: int) -> T:
        barrier.wait(_PATIENCE)
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


def _ids(rows: list[ThreadRow]) -> list[str]:
    return sorted(row.thread_id for row in rows)


def _all_pages(store: Store, **filters: Any) -> list[ThreadRow]:
    rows: list[ThreadRow] = []
    before = None
    while page := store.thread_page(limit=4, before=before, **filters):
        rows += page
        assert len(page) <= 4
        assert len(rows) <= 60, "The pages repeat themselves."
        before = (page[-1].updated_at, page[-1].thread_id)
    return rows
