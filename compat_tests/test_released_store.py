"""A third party's store, which has only the methods and fields of the first release."""

from dataclasses import replace

import pytest

from agents_sync import Runtime, StoreError
from agents_sync.store import MemoryStore, Store, ThreadRow, Write, rules
from agents_sync.testing import StoreContract
from support.stored import texts, worker

ROW = ("thread_id", "tenant_id", "incarnation", "last_seq", "head", "fence", "held", "updated_at")
WRITE = ("events", "messages", "tasks", "requests", "head", "clear_tasks", "erase", "release")


def only(names, value):
    return value and type(value)(**{name: getattr(value, name) for name in names})


class ReleasedStore(Store):
    def __init__(self):
        self._inner = MemoryStore()

    def thread(self, thread_id) -> ThreadRow | None:
        return only(ROW, self._inner.thread(thread_id))

    def threads(self, tenant_id):
        return [only(ROW, row) for row in self._inner.threads(tenant_id)]

    def claim(self, thread_id, tenant_id, lease, *, create):
        claim = self._inner.claim(thread_id, tenant_id, lease, create=create)
        return replace(claim, thread=only(ROW, claim.thread))

    def commit(self, claim, write: Write):
        self._inner.commit(claim, only(WRITE, write))

    def standing(self, claims, *, renew):
        return self._inner.standing(claims, renew=renew)

    def request_cancel(self, incarnation, fence):
        self._inner.request_cancel(incarnation, fence)

    def delete(self, incarnation):
        self._inner.delete(incarnation)

    def events(self, incarnation, after_seq, limit):
        return self._inner.events(incarnation, after_seq, limit)

    def content(self, incarnation):
        return self._inner.content(incarnation)

    def request(self, incarnation, request_id):
        return self._inner.request(incarnation, request_id)

    def close(self):
        self._inner.close()


class TestReleasedStore(StoreContract):
    @pytest.fixture
    def store(self):
        with ReleasedStore() as store:
            yield store


def test_it_runs_turns():
    with Runtime(ReleasedStore()) as runtime:
        agent = worker(runtime)
        for query in ("one", "two", "two"):
            assert agent.invoke(query, thread_id="t", request_id=query) == "ABC"
        assert texts(runtime.history("t"))[::6] == ["one", "two"]
        assert [(each.thread_id, each.state) for each in runtime.threads()] == [("t", "completed")]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("thread_page", ()),
        ("update_thread", ("i",)),
        ("mark_watched", ("i", 1)),
        ("delete_threads", ()),
        ("content_range", ("i", 1)),
        ("requests", ("i",)),
        ("file", ("i", "d")),
        ("usage", ()),
    ],
)
def test_a_newer_call_names_the_missing_method(method, arguments):
    with pytest.raises(StoreError, match=rf"ReleasedStore has no {method}\(\)"):
        getattr(ReleasedStore(), method)(*arguments)


def test_a_newer_write_is_refused_by_name():
    rules.require_format_2(MemoryStore(), "rewind")
    with pytest.raises(StoreError, match=r"ReleasedStore cannot serve rewind.*commit\(\)"):
        rules.require_format_2(ReleasedStore(), "rewind")
