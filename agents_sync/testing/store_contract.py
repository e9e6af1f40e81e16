"""What every store must do, as a pytest suite."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from queue import SimpleQueue
from typing import TypeVar

import pytest

from agents_sync.errors import (
    ClaimLostError,
    StoreError,
    TenantMismatchError,
    ThreadBusyError,
    ThreadNotFoundError,
)
from agents_sync.store import Claim, Store, ThreadRow, Write
from agents_sync.testing.store_contract_format_2 import Format2Contract

__all__ = ["StoreContract"]

T = TypeVar("T")

_PATIENCE = 30.0
_BRIEF = 0.001  # A lease that a test waits out.
_FULL = Write(events=[(1, "1")], messages=["2"], tasks={"k": "3"}, requests={"r": "4"}, head="5")
_AFTER_FULL = (["1"], ["2"], {"k": "3"}, "4")
_NOTHING: object = ([], [], {}, None)


class StoreContract(Format2Contract):
    """Subclass this as `TestSomething`, with a `store` fixture that gives a new, empty store.

    The tests of format 2 are skipped for a store whose `format_version` is 1.
    """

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
        assert store.threads(owner) == [before]
        assert store.threads(other) == []

    def test_threads_come_last_written_first(self, store: Store) -> None:
        claims = {name: _claim(store, name) for name in "abc"}
        for name in "bca":
            time.sleep(0.02)  # Longer than a coarse clock's tick.
            store.commit(claims[name], Write(head="1"))
        assert [row.thread_id for row in store.threads(None)] == ["a", "c", "b"]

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
            assert [row.thread_id for row in store.threads(name)] == [name]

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
        assert (store.thread("t"), store.threads("a")) == (None, [])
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
            lambda: store.threads(None),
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
