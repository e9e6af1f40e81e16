"""What Django keeps for each thread: a time zone, a language and database connections.

Django sets these up and clears them for a request's thread, but knows nothing of ours. A program
that has not set Django up never imports it through this module.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
)
from functools import partial

from agents_sync._log import logger

Block = Callable[[], AbstractContextManager[object]]

#: Returns a block that lends a thread the current `TestCase`'s connections. The app sets it.
borrow_test_connections: Callable[[], Block] = lambda: nullcontext  # noqa: E731
#: Lends those connections to an async tool, whose queries run on one of asgiref's threads.
borrow_in_async: Callable[[], AbstractAsyncContextManager[object]] = nullcontext


def _in_use() -> bool:
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings is not None and bool(settings.configured)


def capture_locale() -> Callable[[], None]:
    """Return a function that activates the caller's time zone and language where it is called."""
    if not _in_use():
        return lambda: None
    from django.utils import timezone, translation

    zone, language = timezone.get_current_timezone(), translation.get_language()

    def activate() -> None:
        if timezone.get_current_timezone() != zone:
            timezone.activate(zone)
        if language and translation.get_language() != language:
            translation.activate(language)

    return activate


def capture() -> Block:
    """Capture the caller's Django state. Returns a context manager factory for a worker's use."""
    return partial(_with_state, capture_locale(), borrow_test_connections())


@contextmanager
def _with_state(activate_locale: Callable[[], None], borrow: Block) -> Iterator[None]:
    activate_locale()
    try:
        with borrow():
            yield
    finally:
        close_connections()


def close_connections() -> None:
    """Close this thread's connections. One that is left open never returns to Django's pool."""
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not _in_use():
        return
    for connection in connections.all(initialized_only=True):
        if not connection.allow_thread_sharing:  # A shared one is for its lender to close.
            try:
                connection.close()
            except Exception:
                logger.exception("Could not close the database connection %r", connection.alias)
