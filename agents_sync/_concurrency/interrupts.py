"""Ctrl-C, signal handlers and finalizers: the code that can break in between any two of our lines.

They cause two kinds of trouble, and this module has one answer to each.

- They raise. Ctrl-C, or a handler that calls `sys.exit()`, can cut a clean-up short. Every
  clean-up step can be repeated, so `despite_interrupts` repeats it.
- They call us. A handler or a finalizer may cancel a run while its own thread, further down the
  stack, holds a lock that cancelling needs. `without_deadlock` gives the call to another thread.

`threading.Event` takes its lock in Python code, where an interrupt can leave it locked. So the
runtime waits on a `Latch` or a `Wakeup` instead.
"""

import sys
from collections.abc import Callable
from types import FrameType

from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.workers import spawn

#: What Ctrl-C and `sys.exit()` raise. They shut a run down; they are not its failure.
SHUTDOWN = (KeyboardInterrupt, SystemExit)

_HANDOVER_SECONDS = 2.0
_LOCKING_PACKAGES = tuple(
    f"agents_sync.{part}"
    for part in (
        "runtime",
        "kernel",
        "hooks",
        "streaming",
        "conversations",
        "_concurrency",
        "store",
    )
)


def despite_interrupts(clean_up: Callable[[], object]) -> None:
    """Call `clean_up`, and again if it was interrupted, since a program may go on after Ctrl-C."""
    try:
        clean_up()
    except SHUTDOWN:
        clean_up()
        raise


def without_deadlock(action: Callable[[], object], *, wait: bool = True) -> bool:
    """Do `action` for the public method that calls this. Returns whether it has been done.

    If that method was called from within the runtime or a store, this thread may hold one of
    their locks. Then another thread does the action, and this one waits briefly, or not at all.
    """
    if _may_hold_a_lock(sys._getframe(1).f_back):
        done, errors = Latch(), []

        def work() -> None:
            try:
                action()
            except BaseException as error:
                errors.append(error)
            done.set()

        try:
            spawn("interrupt", work)
        except RuntimeError:
            pass  # No thread can start, as when Python is exiting.
        else:
            if wait and done.wait(_HANDOVER_SECONDS) and errors:
                raise errors[0]
            return done.is_set()
    action()
    return True


def _may_hold_a_lock(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCKING_PACKAGES):
            return True
        frame = frame.f_back
    return False
