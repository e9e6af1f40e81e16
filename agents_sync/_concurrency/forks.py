"""Keeping stores usable across `os.fork()`, which copies locks but not the threads holding them."""

import os
import weakref

from agents_sync._concurrency.locks import new_lock

#: Connections that a child inherited. It must never close them, so they are kept alive here.
inherited: list[object] = []


class ForkAware:
    """Once `_follow_forks` has been called, the other methods run around every fork."""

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
_lock = new_lock()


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
    _lock = new_lock()
    while _paused:
        _paused.pop()._after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
