"""Where threads are kept: one interface, and stores for memory, SQLite and PostgreSQL."""

from agents_sync.store.base import Claim, Content, Standing, Store, ThreadRow, UsageRow, Write
from agents_sync.store.memory import MemoryStore
from agents_sync.store.postgres import PostgresStore
from agents_sync.store.sqlite import SqliteStore
from agents_sync.store.urls import open_store

__all__ = [
    "Claim",
    "Content",
    "MemoryStore",
    "PostgresStore",
    "SqliteStore",
    "Standing",
    "Store",
    "ThreadRow",
    "UsageRow",
    "Write",
    "open_store",
]
