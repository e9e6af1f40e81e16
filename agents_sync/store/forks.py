"""Taking stores through `os.fork()`, which copies their locks but not the threads in them."""

import os
import threading
import weakref

#: What a child inherited and must never use or close, kept from the garbage collector.
inherited: list[object] = []


class ForkAware:
    """Once `_follow_forks` has been called, the other methods run around every fork."""

    def _follow_forks(self) -> None:
        with _lock:
            _followers.add(self)

    def _before_fork(self) -> None:
        """Come to rest."""

    def _after_fork_in_parent(self) -> None:
        """Go on."""

    def _after_fork_in_child(self) -> None:
        """Forget the parent's locks, threads and connections."""


_followers: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_resting: list[ForkAware] = []
# Guards both. Held across a fork, so two forks cannot each bring half the stores to rest.
_lock = threading.RLock()


def _before() -> None:
    _lock.acquire()
    for follower in list(_followers):
        follower._before_fork()
        _resting.append(follower)


def _in_parent() -> None:
    while _resting:
        _resting.pop()._after_fork_in_parent()
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _resting:
        _resting.pop()._after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
