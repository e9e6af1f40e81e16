import sys

import pytest

from agents_sync.store import MemoryStore, Write, open_store
from agents_sync.testing.store_contract import StoreContract
from support.signals import is_ctrl_c_point


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        with MemoryStore() as store:
            yield store

    def test_a_watcher_may_read_and_cannot_fail_a_commit(self, store, caplog):
        seen = []
        store.watch(lambda thread_id: 1 / 0)
        claim = store.claim("t", None, 600, create=True)
        stop = store.watch(lambda thread_id: seen.append(store.thread(thread_id).last_seq))
        store.commit(claim, Write(events=[(1, "1")]))
        stop()
        assert seen == [1]
        assert "ZeroDivisionError" in caplog.text


class TestDatabases(StoreContract):
    @pytest.fixture
    def store(self, url):
        with open_store(url) as store:
            yield store


@pytest.mark.postgres
class TestThroughPgBouncer(StoreContract):
    @pytest.fixture
    def store(self, pgbouncer_url):
        with open_store(pgbouncer_url) as store:
            yield store


def test_ctrl_c_at_any_call_leaves_the_memory_store_unlocked():
    store, points = MemoryStore(), set()

    def interrupt(frame, event, argument):
        point = (frame.f_code, frame.f_lasti, event)
        if is_ctrl_c_point(event, argument) and point not in points:
            points.add(point)
            raise KeyboardInterrupt

    while True:
        try:
            sys.setprofile(interrupt)
            store.thread("t")
            break
        except KeyboardInterrupt:
            assert not store._lock._is_owned()
        finally:
            sys.setprofile(None)
    assert len(points) > 2
