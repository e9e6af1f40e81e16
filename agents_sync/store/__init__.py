"""Where threads are kept: one interface, and stores for memory, SQLite and PostgreSQL."""

from typing import TYPE_CHECKING

from agents_sync.lazy import lazy_names
from agents_sync.store.base import (
    Claim,
    Content,
    InboxChangedError,
    InboxWrite,
    Rating,
    Selection,
    Standing,
    Store,
    ThreadRow,
    Write,
)
from agents_sync.store.ledger import Cap, Estimate, Excess, Reservation, UsageQuery, UsageRow
from agents_sync.store.urls import open_store

if TYPE_CHECKING:
    from agents_sync.store.memory import MemoryStore
    from agents_sync.store.postgres.store import PostgresStore
    from agents_sync.store.sqlite.store import SqliteStore
else:
    __getattr__ = lazy_names(
        __name__, MemoryStore="memory", PostgresStore="postgres.store", SqliteStore="sqlite.store"
    )

__all__ = [
    "Cap",
    "Claim",
    "Content",
    "Estimate",
    "Excess",
    "InboxChangedError",
    "InboxWrite",
    "MemoryStore",
    "PostgresStore",
    "Rating",
    "Reservation",
    "Selection",
    "SqliteStore",
    "Standing",
    "Store",
    "ThreadRow",
    "UsageQuery",
    "UsageRow",
    "Write",
    "open_store",
]
