"""Calling the functions that `Store.watch` was given."""

import logging
from collections.abc import Callable, Iterable

Watcher = Callable[[str | None], None]

log = logging.getLogger("agents_sync.store")


def call_watchers(watchers: Iterable[Watcher], thread_id: str | None) -> None:
    """Call with no lock held. The change is already made, so a watcher cannot fail it."""
    for changed in watchers:
        try:
            changed(thread_id)
        except Exception:
            log.exception("A watcher of the store raised.")
