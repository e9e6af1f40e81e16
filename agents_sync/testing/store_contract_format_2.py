"""The part of `StoreContract` that only a store of format 2 must pass."""

import random
import time
from dataclasses import fields, replace
from itertools import product
from typing import Any, get_args

import pytest

from agents_sync.errors import ClaimLostError, StoreError
from agents_sync.events import Usage
from agents_sync.store import Claim, Store, ThreadRow, UsageRow, Write
from agents_sync.store.base import StoredState

_TICK = 0.02  # Longer than a coarse clock's tick.
_USAGE = Usage(*range(1, len(fields(Usage)) + 1))


class Format2Contract:
    @pytest.fixture
    def store_2(self, store: Store) -> Store:
        if store.format_version < 2:
            pytest.skip("This store does not serve format 2.")
        return store

    def test_a_write_sets_the_state_and_the_compaction(self, store_2: Store) -> None:
        claim = _claim(store_2)
        first = claim.thread
        assert (first.state, first.title, first.metadata, first.compaction) == ("new", *[None] * 3)
        assert abs(first.created_at - time.time()) < 600
        store_2.commit(claim, Write(state="cancelled", cancel_reason="shutdown", compaction="1"))
        store_2.commit(claim, Write(head="2", messages=["3", "4"]))
        row = _row(store_2)
        assert (row.state, row.cancel_reason, row.compaction) == ("cancelled", "shutdown", "1")
        assert (row.message_count, row.created_at) == (2, first.created_at)
        store_2.commit(claim, Write(state="running", compaction="null", release=True))
        row = _row(store_2)
        assert (row.listed_state, row.cancel_reason, row.compaction) == (
            "interrupted",
            None,
            "null",
        )

    def test_a_write_gives_only_the_first_title(self, store_2: Store) -> None:
        claim, odd = _claim(store_2), "'%s ? \0 \ud800 🧵"
        for write, title in [
            (Write(title=odd), odd),
            (Write(title="second"), odd),
            (Write(title="third", clear_title=True), "third"),
            (Write(clear_title=True), None),
        ]:
            store_2.commit(claim, write)
            assert _row(store_2).title == title

    @pytest.mark.parametrize("title", ["Mine \0", ""])
    def test_a_title_and_metadata_change_without_a_claim(self, store_2: Store, title: str) -> None:
        claim = _claim(store_2)
        store_2.commit(claim, Write(head="1", title="first"))
        before = _row(store_2)
        store_2.update_thread(before.incarnation, title=title)
        store_2.update_thread(before.incarnation, metadata='{"a": 1}')
        store_2.update_thread(before.incarnation)
        store_2.update_thread("gone", title="other")
        assert _row(store_2) == replace(before, title=title, metadata='{"a": 1}')
        store_2.commit(claim, Write(title="second", clear_title=True))
        assert (_row(store_2).title, _row(store_2).metadata) == (title, '{"a": 1}')

    def test_watching_is_extended_and_never_shortened(self, store_2: Store) -> None:
        before = _claim(store_2).thread
        assert not before.watched
        store_2.mark_watched(before.incarnation, 0.001)
        time.sleep(_TICK)
        assert not _row(store_2).watched
        store_2.mark_watched(before.incarnation, 600)
        store_2.mark_watched(before.incarnation, 0.001)
        store_2.mark_watched("gone", 600)
        row = _row(store_2)
        assert row == replace(before, watched=True, watched_until=row.watched_until)
        assert 600 <= row.watched_until - row.updated_at < 1200

    def test_a_request_to_cancel_outlives_its_claim_until_the_next(self, store_2: Store) -> None:
        claim = _claim(store_2)
        assert not _row(store_2).cancel_requested
        store_2.request_cancel(claim.thread.incarnation, claim.fence)
        store_2.commit(claim, Write(release=True))
        assert _row(store_2).cancel_requested
        assert not _claim(store_2).thread.cancel_requested
        assert not _row(store_2).cancel_requested

    def test_pages_agree_with_the_threads_under_every_filter(self, store_2: Store) -> None:
        choose, tenants = random.Random(1).choice, [None, "a", "b"]
        for n in range(60):
            state: Any = choose([*get_args(StoredState), "cancelled", "running"])
            reason = choose(["shutdown", "requested"]) if state == "cancelled" else None
            write = Write(state=state, cancel_reason=reason, release=n % 5 > 0)
            store_2.commit(_claim(store_2, f"{n:02}", choose(tenants)), write)
        rows = [row for tenant in tenants for row in store_2.threads(tenant)]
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
            assert _all_pages(store_2, tenant_id=tenant, **filters) == expected
        assert store_2.thread_page(all_tenants=True, limit=2**70) == rows
        assert store_2.thread_page(all_tenants=True, limit=0) == []

    def test_a_lease_that_runs_out_moves_a_thread_to_interrupted(self, store_2: Store) -> None:
        store_2.commit(replace(_claim(store_2), lease=0.001), Write(state="running"))
        time.sleep(_TICK)
        assert store_2.thread_page(state="running") == []
        assert store_2.thread_page(state="interrupted") == [_row(store_2)]

    def test_deleting_by_age_spares_held_and_newer_threads(self, store_2: Store) -> None:
        for name, tenant in [("old", "a"), ("other", "b"), ("held", "a"), ("t", "a")]:
            time.sleep(_TICK)
            store_2.commit(_claim(store_2, name, tenant), Write(release=name != "held"))
        cutoff = _row(store_2).updated_at
        assert store_2.delete_threads(updated_before=cutoff) == []
        assert _ids(store_2.delete_threads("a", updated_before=cutoff)) == ["old"]
        assert _ids(store_2.delete_threads(all_tenants=True, updated_before=cutoff)) == ["other"]
        assert _ids(store_2.thread_page(all_tenants=True)) == ["held", "t"]

    def test_deleting_a_tenant_takes_held_threads_in_batches(self, store_2: Store) -> None:
        claims = [_claim(store_2, str(n), "a") for n in range(5)]
        kept = _claim(store_2, tenant="b")
        for claim in [*claims, kept]:
            store_2.commit(claim, Write(messages=["1"], files={"d": b"2"}))
        assert [len(store_2.delete_threads("a", limit=2)) for _ in range(4)] == [2, 2, 1, 0]
        assert store_2.standing([*claims, kept], renew=False) == [*["lost"] * 5, "held"]
        new = _claim(store_2, "0", "a")
        for claim, left in [(claims[0], None), (new, None), (kept, b"2")]:
            assert store_2.file(claim.thread.incarnation, "d") == left
            assert bool(store_2.content(claim.thread.incarnation).messages) == bool(left)

    def test_usage_is_summed_and_outlives_its_threads(self, store_2: Store) -> None:
        priced, free = (
            UsageRow(model="m", usage=_USAGE, cost=0.25),
            UsageRow(model="f", usage=_USAGE),
        )
        store_2.commit(_claim(store_2, "1"), Write(usage=[priced]))
        store_2.commit(_claim(store_2, "2", "a"), Write(usage=[priced, free]))
        time.sleep(_TICK)
        store_2.commit(
            _claim(store_2, tenant="a"), Write(usage=[replace(priced, cost=None), priced])
        )
        moment = _row(store_2).updated_at
        store_2.delete_threads(all_tenants=True)
        priced_a, free_a = replace(priced, tenant_id="a"), replace(free, tenant_id="a")
        total = replace(priced_a, usage=_USAGE + _USAGE + _USAGE, cost=0.5)
        assert store_2.usage() == [priced]
        assert store_2.usage("b") == []
        assert store_2.usage(all_tenants=True) == [priced, free_a, total]
        assert store_2.usage("a", until=moment) == [free_a, priced_a]
        assert store_2.usage("a", since=moment) == [replace(priced_a, usage=_USAGE + _USAGE)]

    def test_files_belong_to_their_thread_until_dropped(self, store_2: Store) -> None:
        claim, other = _claim(store_2), _claim(store_2, "other")
        data = bytes(range(256)) * 1000
        store_2.commit(claim, Write(files={"a": data, "b": b"2", "c": b""}))
        store_2.commit(other, Write(files={"b": b"2"}))
        store_2.commit(claim, Write(files={"a": b"ignored"}))

        def files(claim: Claim) -> list[bytes | None]:
            return [store_2.file(claim.thread.incarnation, digest) for digest in "abcd"]

        assert files(claim) == [data, b"2", b"", None]
        store_2.commit(claim, Write(keep_files=["a", "z"], files={"d": b"4"}))
        assert files(claim) == [data, None, None, b"4"]
        store_2.commit(claim, Write(keep_files=(), erase=True))
        assert (files(claim), files(other)) == ([None] * 4, [None, b"2", None, None])

    def test_messages_are_appended_cut_and_read_like_a_list(self, store_2: Store) -> None:
        chance, claim = random.Random(2), _claim(store_2)
        incarnation = claim.thread.incarnation
        store_2.commit(claim, Write(tasks={"k": "1"}))
        expected: list[str] = []
        for step in range(80):
            keep = max(len(expected) - chance.randrange(-1, 6), 0) if step % 4 == 0 else None
            keep = 0 if step == 60 else keep
            sizes = chance.choices([0, 10, 300, 3000], k=chance.randrange(4))
            added = [f'[{step},\n{n}, "{"x" * size}"]' for n, size in enumerate(sizes)]
            store_2.commit(claim, Write(keep_messages=keep, messages=added))
            expected = expected[:keep] + added
            assert _row(store_2).message_count == len(expected)
            assert list(store_2.content(incarnation).messages) == expected
            for stop in (None, 2**70, chance.randrange(len(expected) + 2)):
                start = chance.randrange(len(expected) + 2)
                content = store_2.content_range(incarnation, start, stop)
                assert (list(content.messages), content.tasks) == (expected[start:stop], {"k": "1"})

    def test_requests_are_listed_and_dropped(self, store_2: Store) -> None:
        claim, other = _claim(store_2), _claim(store_2, "other")
        for each in (claim, other):
            store_2.commit(each, Write(requests={"a": "1", "b": "2", "c": "3"}))
        store_2.commit(claim, Write(drop_requests=["a", "b", "z"], requests={"b": "4"}))
        assert store_2.requests(claim.thread.incarnation) == {"b": "4", "c": "3"}
        assert len(store_2.requests(other.thread.incarnation)) == 3
        assert store_2.requests("gone") == {}

    def test_a_refused_write_leaves_no_file_or_usage(self, store_2: Store) -> None:
        claim = _claim(store_2)
        write = Write(state="failed", files={"d": b"1"}, usage=[UsageRow(model="m", usage=_USAGE)])
        with pytest.raises(StoreError):
            store_2.commit(claim, replace(write, events=[(2, "1")]))
        store_2.commit(claim, Write(release=True))
        with pytest.raises(ClaimLostError):
            store_2.commit(claim, write)
        assert (_row(store_2).state, store_2.usage()) == ("new", [])
        assert store_2.file(claim.thread.incarnation, "d") is None


def _claim(store: Store, name: str = "t", tenant: str | None = None) -> Claim:
    return store.claim(name, tenant, 600, create=True)


def _row(store: Store) -> ThreadRow:
    row = store.thread("t")
    assert row is not None
    return row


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
