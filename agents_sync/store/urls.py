"""Choosing a store by URL. No message repeats the URL, which may hold a password."""

from importlib import import_module

from agents_sync.errors import ConfigurationError
from agents_sync.store.base import Store


def open_store(url: str, *, read_only: bool = False) -> Store:
    """The store that a URL names. Nothing is created or connected to until it is used.

    With `read_only`, the database must already be a store, and is never changed.
    """
    scheme, separator, rest = url.strip().partition("://") if isinstance(url, str) else ("",) * 3
    match scheme.lower().partition("+")[0] + separator:  # SQLAlchemy adds its driver's name.
        case "memory://" if read_only:
            raise ConfigurationError("A new memory store has nothing to read. Name a database.")
        case "memory://" if not rest.strip("/"):
            from agents_sync.store.memory import MemoryStore

            return MemoryStore()
        case "memory://":
            raise ConfigurationError(
                "Nothing may follow memory://, since each one is a new, empty store. "
                "To share one, pass the same MemoryStore object."
            )
        case "sqlite://" if rest.startswith("/") and "?" not in rest:
            from agents_sync.store.sqlite.store import SqliteStore

            return SqliteStore(rest[1:], read_only=read_only)
        case "sqlite://":
            raise ConfigurationError(
                "A SQLite URL has no host and no options. Write sqlite:///runs.db (three "
                "slashes) for a relative path, or sqlite:////var/lib/runs.db for an absolute one."
            )
        case "postgresql://" | "postgres://":
            from agents_sync.store.postgres.store import PostgresStore

            return PostgresStore(url, read_only=read_only)
        case "django://":
            # By name, since the app is built on this package.
            app = import_module("agents_sync.django.store")
            store: Store = app.open_alias(rest.rstrip("/"), read_only=read_only)
            return store
    raise ConfigurationError(
        "That is not a store's URL. Use a string such as memory://, sqlite:///runs.db, "
        "postgresql://user:password@host/database or django://default."
    )
