"""Choosing a store by URL. No message repeats the URL, which may hold a password."""

from agents_sync.errors import ConfigurationError
from agents_sync.store.base import Store
from agents_sync.store.memory import MemoryStore
from agents_sync.store.postgres import PostgresStore
from agents_sync.store.sqlite import SqliteStore


def open_store(url: str) -> Store:
    """The store that a URL names. Nothing is created or connected to until it is used."""
    scheme, separator, rest = url.strip().partition("://") if isinstance(url, str) else ("",) * 3
    match scheme.lower() + separator:
        case "memory://" if not rest.strip("/"):
            return MemoryStore()
        case "memory://":
            raise ConfigurationError(
                "Nothing may follow memory://, since each one is a new, empty store. "
                "To share one, pass the same MemoryStore object."
            )
        case "sqlite://" if rest.startswith("/") and "?" not in rest:
            return SqliteStore(rest[1:])
        case "sqlite://":
            raise ConfigurationError(
                "A SQLite URL has no host and no options. Write sqlite:///runs.db (three "
                "slashes) for a relative path, or sqlite:////var/lib/runs.db for an absolute one."
            )
        case "postgresql://" | "postgres://":
            return PostgresStore(url)
    raise ConfigurationError(
        "That is not a store's URL. Use a string such as memory://, sqlite:///runs.db or "
        "postgresql://user:password@host/database."
    )
