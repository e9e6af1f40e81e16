"""What every store must do, as a pytest suite."""

import json
import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from datetime import UTC, datetime
from hashlib import sha256
from queue import SimpleQueue
from typing import Any, TypeVar

import pytest

from agents_sync.errors import (
    ClaimLostError,
    StoreError,
    TenantMismatchError,
    ThreadBusyError,
    ThreadNotFoundError,
)
from agents_sync.events import Usage
from agents_sync.store import (
    Cap,
    Claim,
    Estimate,
    InboxChangedError,
    InboxWrite,
    Rating,
    Reservation,
    Selection,
    Store,
    ThreadRow,
    UsageQuery,
    UsageRow,
    Write,
)

__all__ = ["StoreContract"]

T = TypeVar("T")

_PATIENCE = 30.0
_BRIEF = 0.001  # A lease that a test waits out.
_TICK = 0.02  # Longer than a coarse clock's tick.
_USAGE = Usage(*range(1, len(fields(Usage)) + 1))
_FULL = Write(events=[(1, "1")], messages=["2"], tasks={"k": "3"}, requests={"r": "4"}, head="5")
_RELEASE = Write(release=True)
_ALL = Selection(all_tenants=True)
_AFTER_FULL = (["1"], ["2"], {"k": "3"}, "4")
_NOTHING: object = ([], [], {}, None)


class StoreContract:
    """Subclass this as `TestSomething`, with a `store` fixture that gives a new, empty store."""

    # Claims, leases and requests to cancel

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
        assert _page(store, tenant_id=owner) == [before]
        assert _page(store, tenant_id=other) == []

    def test_a_thread_keeps_its_first_user_and_subject(self, store: Store) -> None:
        def claim(**options: Any) -> ThreadRow:
            return store.commit(store.claim("t", "a", 600, create=True, **options), _RELEASE)

        for row in (claim(user_id="ann", about="x"), claim(user_id="ann", about="y"), claim()):
            assert (row.user_id, row.about) == ("ann", "x")
        for other in ("Ann", "ann ", None):
            with pytest.raises(TenantMismatchError, match=r"^(?!.*\bann\b)"):
                claim(user_id=other)
        store.update_thread(row.incarnation, owner=("a", None))
        with pytest.raises(TenantMismatchError):
            claim(user_id="ann")
        row = claim(user_id=None)
        store.update_thread(row.incarnation, owner=("b", "bob"))
        moved = replace(row, tenant_id="b", user_id="bob")
        assert _page(store, all_tenants=True) == _page(store, tenant_id="b") == [moved]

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

    def test_a_request_to_cancel_stays_until_a_later_claim_sets_the_state(
        self, store: Store
    ) -> None:
        claim = _claim(store)
        assert not _row(store).cancel_requested
        store.request_cancel(claim.thread.incarnation, claim.fence)
        assert store.commit(claim, Write(state="suspended", release=True)).cancel_requested
        assert store.commit(_claim(store), Write(release=True)).cancel_requested
        later = _claim(store)
        assert later.thread.cancel_requested
        assert store.standing([later], renew=False) == ["held"]
        assert not store.commit(later, Write(state="cancelled")).cancel_requested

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

    # Commits, and what they store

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

    def test_a_commit_returns_the_new_row(self, store: Store) -> None:
        claim = _claim(store)
        for write in (_FULL, Write(title="Hi", state="failed", release=True)):
            row = store.commit(claim, write)
            assert (row, row.now) == (_row(store), row.updated_at)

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
            assert [row.thread_id for row in _page(store, tenant_id=name)] == [name]

    def test_the_longest_ids_fit_together(self, store: Store) -> None:
        draw = random.Random(0).randrange
        a, b, c, d = ["".join([chr(draw(0x20000, 0x2A000)) for _ in range(256)]) for _ in range(4)]
        claim = store.claim(a, b, 600, create=True, user_id=c, about=d)
        assert store.reserve(Reservation("r", b, c, 600), [Cap("cost", 1, "day", "user")]) == []
        call = replace(_call(0.25, b, c), thread_id=a)
        row = store.commit(claim, Write(usage=[call], inbox=InboxWrite(0, "1", 5.0)))
        assert _page(store, tenant_id=b, user_id=c, about=d) == [row]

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

    def test_requests_are_listed_and_dropped(self, store: Store) -> None:
        claim, other = _claim(store), _claim(store, "other")
        for each in (claim, other):
            store.commit(each, Write(requests={"a": "1", "b": "2", "c": "3"}))
        store.commit(claim, Write(drop_requests=["a", "b", "z"], requests={"b": "4"}))
        assert store.requests(claim.thread.incarnation) == {"b": "4", "c": "3"}
        assert len(store.requests(other.thread.incarnation)) == 3
        assert store.requests("gone") == {}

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
        assert (row.state, row.cancel_reason, row.compaction) == ("running", None, "null")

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

    def test_a_refused_write_leaves_no_file_or_usage(self, store: Store) -> None:
        claim = _claim(store)
        write = Write(state="failed", files={"d": b"1"}, usage=[UsageRow(model="m", usage=_USAGE)])
        with pytest.raises(StoreError):
            store.commit(claim, replace(write, events=[(2, "1")]))
        store.commit(claim, Write(release=True))
        with pytest.raises(ClaimLostError):
            store.commit(claim, write)
        assert (_row(store).state, store.usage(UsageQuery())) == ("new", [])
        assert store.file(claim.thread.incarnation, "d") is None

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

    # Writes that need no claim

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

    def test_ratings_are_set_found_and_dropped(self, store: Store) -> None:
        claim, other = _claim(store), _claim(store, "other")
        row, bad = claim.thread, Rating(-1, "No \0 \ud800")
        for message_id, rating in [
            ("a", Rating(1)),
            ("a", bad),
            ("b", bad),
            ("c", bad),
            ("c", None),
        ]:
            assert store.rate(row, message_id, rating)
        assert store.rate(other.thread, "a", Rating(1))
        assert (store.ratings(row.incarnation), _row(store)) == ({"a": bad, "b": bad}, row)
        assert [_ids(_page(store, rating=value)) for value in (-1, 1)] == [["t"], ["other"]]
        store.commit(claim, Write(events=[(1, "1")], keep_ratings=["b", "z"]))
        assert not store.rate(row, "a", bad)
        assert store.ratings(row.incarnation) == {"b": bad}
        store.delete(other.thread.incarnation)
        assert not store.rate(other.thread, "a", bad)
        assert store.ratings(_claim(store, "other").thread.incarnation) == {}

    def test_an_inbox_is_replaced_only_from_its_latest_version(self, store: Store) -> None:
        claim = _claim(store)
        before = claim.thread
        assert (before.inbox, before.inbox_version, before.due_at) == (None, 0, None)
        assert store.write_inbox(before.incarnation, InboxWrite(0, "1", 5.0))
        stale = InboxWrite(0, "2", files={"inbox:a": b"1"})
        assert not store.write_inbox(before.incarnation, stale)
        assert not store.write_inbox("gone", stale)
        with pytest.raises(InboxChangedError):
            store.commit(claim, replace(_FULL, inbox=stale, release=True))
        assert _row(store) == replace(before, inbox="1", inbox_version=1, due_at=5.0)
        assert (_all_of(store, claim), store.file(before.incarnation, "inbox:a")) == (
            _NOTHING,
            None,
        )
        assert store.commit(claim, Write()).inbox == "1"
        row = store.commit(claim, replace(_FULL, inbox=InboxWrite(1, None)))
        assert (row.inbox, row.inbox_version, row.due_at, row.last_seq) == (None, 2, None, 1)

    def test_one_of_many_writes_to_an_inbox_wins(self, store: Store) -> None:
        incarnation = _claim(store).thread.incarnation
        won = _at_once(8, lambda n: store.write_inbox(incarnation, InboxWrite(0, str(n))))
        assert (sum(won), _row(store).inbox) == (1, str(won.index(True)))

    def test_only_the_inbox_drops_its_files(self, store: Store) -> None:
        claim = _claim(store)
        incarnation = claim.thread.incarnation
        store.write_inbox(incarnation, InboxWrite(0, "1", files={"inbox:a": b"1", "inbox:b": b"2"}))
        taken = InboxWrite(1, "2", drop_files=["inbox:a", "inbox:z"])
        store.commit(claim, Write(keep_files=(), files={"a": b"1"}, inbox=taken))
        files = [store.file(incarnation, key) for key in ("a", "inbox:a", "inbox:b")]
        assert files == [b"1", None, b"2"]
        store.write_inbox(incarnation, InboxWrite(2, None, drop_files=["inbox:b"], erase=True))
        assert store.file(incarnation, "inbox:b") is None

    # Listing and searching

    def test_threads_come_last_written_first(self, store: Store) -> None:
        claims = {name: _claim(store, name) for name in "abc"}
        for name in "bca":
            time.sleep(_TICK)
            store.commit(claims[name], Write(head="1"))
        assert [row.thread_id for row in _page(store)] == ["a", "c", "b"]

    def test_pages_agree_with_the_threads_under_every_filter(self, store: Store) -> None:
        choose, names, rows = random.Random(1).choice, [None, "a", "b"], []
        for n in range(60):
            state: Any = choose(["new", "queued", "cancelled", "cancelled", "running"])
            reason = choose(["shutdown", "requested"]) if state == "cancelled" else None
            user, about = choose(names), choose([None, "x"])
            claim = store.claim(
                f"{n:02}", choose(names), 600, create=True, user_id=user, about=about
            )
            write = Write(state=state, cancel_reason=reason, release=n % 5 > 0)
            rows.append(store.commit(claim, write))
        rows.sort(key=_position, reverse=True)
        choices: dict[str, list[Any]] = {
            "user_id": [None, "a"],
            "about": ["x"],
            "state": ["new", "cancelled", "running"],
            "held": [True, False],
            "cancel_reason": ["shutdown"],
        }
        for tenant in [*names, "all"] * 40:
            filters = {name: choose(choices[name]) for name in choices if choose([0, 0, 1])}
            expected = [
                row
                for row in rows
                if tenant in ("all", row.tenant_id)
                if all(getattr(row, name) == value for name, value in filters.items())
            ]
            selection = Selection(tenant, tenant == "all", **filters)
            assert _all_pages(store, selection) == expected
            assert _all_pages(store, selection._replace(oldest_first=True)) == expected[::-1]
        assert store.thread_page(_ALL, 2**70) == rows
        assert store.thread_page(_ALL, 0) == []

    def test_a_thread_whose_lease_ran_out_is_not_listed_as_held(self, store: Store) -> None:
        store.commit(replace(_claim(store), lease=0.001), Write(state="running"))
        time.sleep(_TICK)
        assert _page(store, held=True) == []
        assert _page(store, state="running", held=False) == [_row(store)]

    @pytest.mark.parametrize(
        ("text", "search"),
        [
            ("Die Größe", "GRÖSSE"),
            ("Где моя ПОСЫЛКА?", "посылка где"),
            ("我的包裹在哪里", "包裹"),
            ("\u0130stanbul \u0131s\u0131", "istanbul ISI"),
            ("cafe\u0301 \uff21\uff22", "CAF\xc9 ab"),
            ("50% _off_ \\ \0 \ud800", "50% _off_ \\ \0"),
        ],
    )
    def test_search_finds_titles_messages_and_tasks_in_any_case(
        self, store: Store, text: str, search: str
    ) -> None:
        for name, write in {
            "title": Write(title=text),
            "message": Write(messages=[_said("a"), _said(text), _said("b")]),
            "task": Write(tasks={"k": f'{{"said":[{_said(text)}]}}'}),
            "head": Write(head=json.dumps({"stopped_text": text})),
            "hidden": Write(messages=[_said(text, hidden=True)]),
            "thought": Write(
                messages=[_said(text).replace('"kind": "text"', '"kind": "thinking"')]
            ),
            "other": Write(title="50 off", messages=[_said("500 boffs")]),
        }.items():
            store.commit(_claim(store, name), write)
        store.commit(_claim(store, "foreign", "b"), Write(title=text))
        assert _ids(_page(store, search=search)) == ["head", "message", "task", "title"]
        assert _page(store, search=f"{search} role") == []

    def test_search_needs_every_word_and_loses_what_is_removed(self, store: Store) -> None:
        claim, words = _claim(store), ["one", "two", "three", "four", "five"]
        store.commit(claim, Write(title="one", messages=[_said("two")]))
        store.commit(
            claim, Write(messages=[_said("three")], tasks={"k": f'{{"said":[{_said("four")}]}}'})
        )

        def found() -> list[str]:
            return [word for word in words if _page(store, search=word)]

        assert (found(), _ids(_page(store, search="four three two one"))) == (words[:4], ["t"])
        assert _page(store, search="one five") == _page(store, search="twothree") == []
        store.commit(claim, Write(keep_messages=1, clear_tasks=True))
        store.update_thread(claim.thread.incarnation, title="five")
        assert found() == ["two", "five"]
        for text, expected in [("one", ["one", "two", "five"]), ("", ["two", "five"])]:
            store.commit(claim, Write(head=json.dumps({"stopped_text": text})))
            assert found() == expected

    def test_due_threads_come_earliest_first(self, store: Store) -> None:
        for name, due_at in {"a": 3.0, "c": 1.0, "b": 1.0, "d": None, "e": 4.0}.items():
            store.commit(_claim(store, name, name), Write(inbox=InboxWrite(0, "1", due_at)))

        def due(until: float, limit: int = 9, after: tuple[float, str] | None = None) -> str:
            return "".join(r.thread_id for r in store.due_threads(until, limit=limit, after=after))

        assert (due(0.5), due(3), due(math.inf), due(9, limit=1)) == ("", "bca", "bcae", "b")
        assert due(3, after=(1.0, "b")) == "ca"

    # Deleting, and the saved results of `map`

    def test_a_deleted_thread_never_reaches_its_successor(self, store: Store) -> None:
        other, old = _claim(store, "other"), _claim(store, tenant="a")
        store.commit(other, _FULL)
        store.commit(old, _FULL)
        store.delete(old.thread.incarnation)
        assert (store.thread("t"), _page(store, tenant_id="a")) == (None, [])
        new = _claim(store, tenant="b")
        assert (new.thread.last_seq, new.thread.head, _all_of(store, new)) == (0, None, _NOTHING)
        store.commit(new, _FULL)
        store.request_cancel(old.thread.incarnation, old.fence)
        store.delete(old.thread.incarnation)
        assert _all_of(store, old) == _NOTHING
        assert store.standing([new], renew=False) == ["held"]
        assert _all_of(store, new) == _all_of(store, other) == _AFTER_FULL

    def test_deleting_by_age_spares_held_and_newer_threads(self, store: Store) -> None:
        for name, tenant in [("old", "a"), ("other", "b"), ("held", "a"), ("t", "a")]:
            time.sleep(_TICK)
            store.commit(_claim(store, name, tenant), Write(release=name != "held"))
        old = Selection(before=(_row(store).updated_at, ""), held=False)
        assert store.delete_threads(old, 9) == []
        assert store.delete_threads(old._replace(tenant_id="a", user_id="ann"), 9) == []
        assert _ids(store.delete_threads(old._replace(tenant_id="a"), 9)) == ["old"]
        assert _ids(store.delete_threads(old._replace(all_tenants=True), 9)) == ["other"]
        assert _ids(store.thread_page(_ALL, 9)) == ["held", "t"]

    def test_deleting_a_tenant_takes_held_threads_in_batches(self, store: Store) -> None:
        claims = [_claim(store, str(n), "a") for n in range(5)]
        kept = _claim(store, tenant="b")
        for claim in [*claims, kept]:
            store.commit(claim, Write(messages=["1"], files={"d": b"2"}))
        assert [len(store.delete_threads(Selection("a"), 2)) for _ in range(4)] == [2, 2, 1, 0]
        assert store.standing([*claims, kept], renew=False) == [*["lost"] * 5, "held"]
        new = _claim(store, "0", "a")
        for claim, left in [(claims[0], None), (new, None), (kept, b"2")]:
            assert store.file(claim.thread.incarnation, "d") == left
            assert bool(store.content(claim.thread.incarnation).messages) == bool(left)

    def test_saved_results_are_kept_apart_until_deleted(self, store: Store) -> None:
        owners = {"1": ("a", "ann"), "2": ("a", None), "3": ("a", None), "4": (None, None)}
        for body in ("0", "1"):
            for key, (tenant, user) in owners.items():
                store.save_result(key, body + key, tenant_id=tenant, user_id=user)
        assert [store.saved_result(key) for key in "145"] == ["11", "14", None]
        assert store.thread_page(_ALL, 9) == []
        assert store.delete_results(_ALL._replace(before=(time.time() - 600, "")), 9) == 0
        assert store.delete_results(Selection("a", user_id="ann"), 9) == 1
        assert [store.delete_results(Selection("a"), 1) for _ in range(3)] == [1, 1, 0]
        assert [store.saved_result(key) for key in owners] == [None, None, None, "14"]

    # Usage, caps and reservations

    def test_usage_is_summed_and_outlives_its_threads(self, store: Store) -> None:
        priced, priced_a, free = _call(0.25), _call(0.25, "a"), replace(_call(None, "a"), model="f")
        store.commit(_claim(store, "1"), Write(usage=[priced]))
        store.commit(_claim(store, "2", "a"), Write(usage=[priced_a, free]))
        time.sleep(_TICK)
        guessed = replace(priced_a, cost=None, estimated_calls=1)
        moment = store.commit(_claim(store, tenant="b"), Write(usage=[guessed, priced_a])).now
        store.delete_threads(_ALL, 9)
        free_a = replace(free, unpriced_calls=1)
        later = replace(priced_a, usage=_USAGE + _USAGE, unpriced_calls=1, estimated_calls=1)
        total = replace(later, usage=later.usage + _USAGE, cost=0.5)
        assert store.usage(UsageQuery()) == [priced]
        assert store.usage(UsageQuery("b")) == []
        assert store.usage(UsageQuery(all_tenants=True)) == [priced, free_a, total]
        assert store.usage(UsageQuery("a", until=moment)) == [free_a, priced_a]
        assert store.usage(UsageQuery("a", since=moment)) == [later]

    def test_usage_is_filtered_and_grouped_by_user_thread_and_day(self, store: Store) -> None:
        claim = store.claim("t", "a", 600, create=True, user_id="ann")
        write = Write(usage=[replace(_call(1, "a", "ann"), thread_id="t")])
        today = datetime.fromtimestamp(store.commit(claim, write).now, UTC).date()
        store.record_usage([_call(2, "a", "ann"), replace(_call(4, "a"), thread_id="u")])

        def sums(**options: Any) -> list[object]:
            rows = store.usage(UsageQuery("a", **options))
            return [(row.user_id, row.thread_id, row.cost) for row in rows]

        assert sums(by=["user"]) == [(None, None, 4), ("ann", None, 3)]
        assert sums(by=["thread"], user_id="ann") == [(None, None, 2), (None, "t", 1)]
        assert sums(by=["user", "thread"], thread_id="t") == [("ann", "t", 1)]
        assert sums(user_id=None) == [(None, None, 4)]
        assert store.usage(UsageQuery("a", by=["day"]))[0].day == today

    def test_any_model_name_is_counted(self, store: Store) -> None:
        store.record_usage([replace(_call(1), model="\xe9\0\udce9")])
        assert [row.model for row in store.usage(UsageQuery())] == ["\xe9\\x00\\udce9"]

    @pytest.mark.parametrize("per", ["hour", "day", "month"])
    def test_a_cap_counts_calls_from_before_and_after_its_first_check(
        self, store: Store, per: Any
    ) -> None:
        def spent(tenant: str | None, user: str | None) -> list[float]:
            caps = [Cap("cost", 0, per), Cap("cost", 0, per, "user"), Cap("tokens", 0, per)]
            excesses = store.reserve(Reservation("r", tenant, user, 600), caps)
            assert all(-600 < (e.resets_at or 0) - time.time() < 32 * 86400 for e in excesses)
            assert {(each.resets_at or 1) % 3600 for each in excesses} == {0}
            return [each.spent for each in excesses]

        _avoid_the_end_of_an_hour()
        store.record_usage([_call(1, "a", "ann"), _call(2, "a"), _call(None, "a"), _call(4)])
        assert (spent("a", "ann"), spent(None, None)) == ([3, 1, 9], [4, 4, 3])
        store.commit(_claim(store, tenant="a"), Write(usage=[_call(8, "a", "ann")]))
        store.record_usage([_call(16, "a"), _call(32, "b", "ann"), _call(64)])
        assert (spent("a", "ann"), spent("a", None)) == ([27, 9, 15], [27, 18, 15])
        assert spent(None, None) == [68, 68, 6]

    @pytest.mark.parametrize("how", ["commit", "record", "lease"])
    def test_a_reservation_counts_until_it_is_settled_or_runs_out(
        self, store: Store, how: str
    ) -> None:
        first, cap = Reservation("1", "a", "ann", 600, cost=5), Cap("cost", 4, "month")
        second = first._replace(id="2", user_id="bob")
        _avoid_the_end_of_an_hour()
        assert store.reserve(first, [cap]) == []
        assert [(e.cap, e.spent, e.reserved) for e in store.reserve(second, [cap])] == [(cap, 0, 5)]
        assert store.reserve(second._replace(id="3", tenant_id="b"), [cap]) == []
        assert store.reserve(second._replace(cost=0), [cap._replace(by="user")]) == []
        if how == "commit":
            store.commit(_claim(store, tenant="a"), Write(usage=[_call(1, "a")], settles=[first]))
        elif how == "record":
            store.record_usage([_call(1, "a")], settles=[first, first._replace(id="unknown")])
        else:
            store.renew([first._replace(lease=_BRIEF)])
            time.sleep(_TICK)
        store.renew([first])
        assert store.reserve(second, [cap]) == []
        [excess] = store.reserve(first, [cap])
        assert (excess.spent, excess.reserved) == (how != "lease", 5)

    def test_a_reservation_that_runs_out_is_a_call_unless_it_is_settled_after_all(
        self, store: Store
    ) -> None:
        def spent() -> list[float]:
            caps = [Cap("cost", 0, "day"), Cap("tokens", 0, "day", "user")]
            return [each.spent for each in store.reserve(Reservation("r", "a", "ann", 600), caps)]

        _avoid_the_end_of_an_hour()
        call = replace(_call(1, "a", "ann"), usage=Usage(10), thread_id="t", estimated_calls=1)
        assert spent() == [0, 0]
        names = ["killed", "late", "later", "refused", "quick"]
        estimate = Estimate("t", call.model, 10, 1)
        held = [Reservation(id, "a", "ann", 600, cost=9, estimate=estimate) for id in names]
        _, late, later, refused, quick = held
        assert not any(store.reserve(each, []) for each in held)
        store.renew([each._replace(lease=_BRIEF) for each in held])
        time.sleep(_TICK)
        store.record_usage([], settles=[quick])
        assert spent() == spent() == [4, 40]
        store.record_usage([_call(8, "a", "ann")], settles=[late])
        store.commit(_claim(store, tenant="a"), Write(usage=[_call(16, "a")], settles=[later]))
        store.record_usage([], settles=[refused])
        assert spent() == [25, 13]
        assert store.usage(UsageQuery("a", thread_id="t", user_id="ann")) == [
            replace(call, user_id=None, thread_id=None)
        ]

    @pytest.mark.parametrize("has_totals", [False, True])
    def test_a_call_that_is_written_again_counts_once(self, store: Store, has_totals: bool) -> None:
        def spent() -> list[float]:
            check = Reservation("r", "a", None, 600)
            return [each.spent for each in store.reserve(check, [Cap("cost", 0, "day")])]

        _avoid_the_end_of_an_hour()
        assert not has_totals or spent() == [0]
        first, second = (replace(_call(n, "a"), call_id=f"call {n}") for n in (1, 2))
        claim = _claim(store, tenant="a")
        store.commit(claim, Write(usage=[first]))
        store.commit(claim, Write(usage=[first], settles=[Reservation("gone", "a", None, 600)]))
        store.record_usage([first, second, _call(4, "a")])
        _at_once(4, lambda _: store.record_usage([replace(_call(8, "a"), call_id="call 8")]))
        assert spent() == [row.cost for row in store.usage(UsageQuery("a"))] == [15]

    def test_turns_are_spent_when_granted_and_can_be_given_back(self, store: Store) -> None:
        turn = Reservation("r", "a", "ann", _BRIEF, turns=1)
        caps = [Cap("turns", 2, "hour", "user"), Cap("turns", 3, "day")]

        def refusals(user: str) -> list[Cap]:
            return [each.cap for each in store.reserve(turn._replace(user_id=user), caps)]

        _avoid_the_end_of_an_hour()
        users = ["ann", "ann", "ann", "bob", "bob", "ann"]
        assert list(map(refusals, users)) == [[], [], caps[:1], [], caps[1:], caps]
        assert store.reserve(turn._replace(turns=-1), []) == []
        assert [refusals("ann"), refusals("ann")] == [[], caps]

    def test_no_more_places_are_granted_at_once_than_the_cap(self, store: Store) -> None:
        def enter(index: int) -> bool:
            place = Reservation(str(index), None, None, 600, running=1)
            return not store.reserve(place, [Cap("running", 3)])

        assert not store.reserve(Reservation("check", None, None, 600), [Cap("running", 3)])
        granted = _at_once(12, enter)
        assert sum(granted) == 3
        store.record_usage([], settles=[Reservation(str(granted.index(True)), None, None, 600)])
        assert [enter(20), enter(21)] == [True, False]

    def test_no_call_is_missed_by_totals_that_are_made_meanwhile(self, store: Store) -> None:
        def check(user: str) -> list[float]:
            caps = [Cap("cost", 0, "day", "user"), Cap("cost", 0, "day")]
            return [each.spent for each in store.reserve(Reservation("r", "a", user, 600), caps)]

        def work(index: int) -> None:
            for user in "0123456789":
                store.record_usage([_call(1, "a", user)]) if index else check(user)

        _avoid_the_end_of_an_hour()
        check("first")
        _at_once(4, work)
        assert [check(user) for user in "0123456789"] == [[3, 30]] * 10

    # Watching and closing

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
            store.write_inbox(claim.thread.incarnation, InboxWrite(0, "1"))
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
            lambda: _page(store),
            lambda: _claim(store, "new"),
            lambda: store.commit(claim, _FULL),
            lambda: store.standing([claim], renew=True),
            lambda: store.request_cancel(incarnation, claim.fence),
            lambda: store.delete(incarnation),
            lambda: store.events(incarnation, 0, 1),
            lambda: store.content(incarnation),
            lambda: store.request(incarnation, "r"),
            lambda: store.write_inbox(incarnation, InboxWrite(0, "1")),
            lambda: store.reserve(Reservation("r", None, None, 600), []),
            lambda: store.usage(UsageQuery()),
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


def _ids(rows: list[ThreadRow]) -> list[str]:
    return sorted(row.thread_id for row in rows)


def _page(store: Store, **filters: Any) -> list[ThreadRow]:
    return store.thread_page(Selection(**filters), 100)


def _position(row: ThreadRow) -> tuple[float, str]:
    return row.updated_at, row.thread_id


def _all_pages(store: Store, selection: Selection) -> list[ThreadRow]:
    rows: list[ThreadRow] = []
    while page := store.thread_page(selection, 4):
        rows += page
        assert len(page) <= 4
        assert len(rows) <= 60, "The pages repeat themselves."
        if selection.oldest_first:
            selection = selection._replace(after=_position(page[-1]))
        else:
            selection = selection._replace(before=_position(page[-1]))
    return rows


def _said(text: str, **fields: object) -> str:
    return json.dumps({"role": "user", "content": [{"text": text, "kind": "text"}], **fields})


def _call(cost: float | None, tenant: str | None = None, user: str | None = None) -> UsageRow:
    return UsageRow(tenant_id=tenant, user_id=user, model="m", usage=_USAGE, cost=cost)


def _avoid_the_end_of_an_hour() -> None:
    """Wait for the next hour if it is about to begin, since that would reset the totals."""
    if (left := -time.time() % 3600) < 10:
        time.sleep(left + 1)
