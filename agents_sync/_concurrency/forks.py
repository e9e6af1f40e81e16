"""Noticing `os.fork()`, which copies locks and sockets but not the threads that use them.

Use `Origin` to leave the parent's things alone, `in_child` to reset a module's state, and
`ForkAware` for objects that come and go.
"""

import os
import threading
import weakref
from collections.abc import Callable

#: Connections that a child inherited. It must never close them, so they are kept alive here.
inherited: list[object] = []


class Origin:
    """The process that made something. It also notices forks that skip Python's hooks (uWSGI)."""

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether the current process is a fork of that one."""
        return self._pid != os.getpid()


def around(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on systems that can fork. Hooks cannot be removed."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def in_child(reset: Callable[[], object]) -> None:
    """Call `reset` in the child after every fork."""
    around(after_in_child=reset)


class ForkAware:
    """A base class whose hooks run around every fork, once `_follow_forks` has been called."""

    def _follow_forks(self) -> None:
        with _lock:
            _registered.add(self)

    def _before_fork(self) -> None:
        """Wait for calls under way to end, and hold back new ones."""

    def _after_fork_in_parent(self) -> None:
        """Let calls through again."""

    def _after_fork_in_child(self) -> None:
        """Forget the parent's locks, threads and connections."""


_registered: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_paused: list[ForkAware] = []
# Guards both. Held across a fork, so two forks cannot each pause half of the stores.
_lock = threading.RLock()


def _before() -> None:
    _lock.acquire()
    for each in list(_registered):
        each._before_fork()
        _paused.append(each)


def _in_parent() -> None:
    while _paused:
        _paused.pop()._after_fork_in_parent()
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _paused:
        _paused.pop()._after_fork_in_child()


around(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
