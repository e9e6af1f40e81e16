"""Ctrl-C, signal handlers and finalizers, which can run between any two of our lines.

Ctrl-C during a wait, a model call or the user's own code cancels the run. Anywhere else it may cut
a clean-up short, and the conversation is then free once its lease ends.

A signal handler or a finalizer may cancel a run while its own thread, further down the stack, holds
a lock that cancelling needs. So each method that they may call uses `without_deadlock`.
"""

import sys
from collections.abc import Callable
from contextlib import suppress

from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.workers import on_shared_thread, spawn

#: What Ctrl-C and `sys.exit()` raise. They shut a run down; they are not its failure.
SHUTDOWN = (KeyboardInterrupt, SystemExit)

#: How long a finalizer waits for the run that it has cancelled to end.
FINALIZER_SECONDS = 1.0

_HANDOVER_SECONDS = 2.0


def without_deadlock(action: Callable[[], object], *, wait: bool = True) -> bool:
    """Call `action` on a new thread, and return whether the caller saw it finish.

    With `wait`, block until it finishes, and raise what it raises. The wait is short, because the
    action may need a lock that is free only once the caller has returned. A shared thread, in which
    the collector may run any finalizer, never waits.
    """
    done, errors = Latch(), []

    def work() -> None:
        try:
            action()
        except BaseException as error:
            errors.append(error)
        done.set()

    if not _try_to_spawn(work):
        action()
        return True
    if not wait or on_shared_thread() or not done.wait(_HANDOVER_SECONDS):
        return False
    if errors:
        raise errors[0]
    return True


def _try_to_spawn(work: Callable[[], None]) -> bool:
    """Start a thread if possible. None can while Python exits, or if the system has run out."""
    if not sys.is_finalizing():
        with suppress(RuntimeError):
            spawn("interrupt", work)
            return True
    return False
