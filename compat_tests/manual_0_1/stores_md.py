from agents_sync.store import SqliteStore, open_store

with open_store("sqlite:///runs.db") as store:
    assert store.threads(None) == []

with SqliteStore("runs.db", timeout=5, fsync=True) as store:
    assert store.thread("support-17") is None


import pytest

from agents_sync.store import MemoryStore
from agents_sync.testing.store_contract import StoreContract


class TestMyStore(StoreContract):
    @pytest.fixture
    def store(self):
        with MemoryStore() as store:  # A new, empty store of your own.
            yield store
