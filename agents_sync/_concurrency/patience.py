"""Lets a run that has been stopped give up early on a database that does not answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: How long a database must have answered nobody before a stopped run gives up on it.
GRACE_SECONDS = 1.0

_stopped: ContextVar[Callable[[], bool] | None] = ContextVar("agents_sync_stopped", default=None)


@contextmanager
def give_up_when(stopped: Callable[[], bool]) -> Iterator[None]:
    """Once `stopped()` is true, this thread's store calls wait `GRACE_SECONDS` for an answer.

    They then raise `StoreError`. A database that is answering still gets every call.
    """
    token = _stopped.set(stopped)
    try:
        yield
    finally:
        _stopped.reset(token)


def is_stopped() -> bool:
    stopped = _stopped.get()
    return stopped is not None and stopped()
