"""For tests that play a signal at the worst moment."""

import _thread
import gc
import signal
import sys
import threading
import traceback
from contextlib import contextmanager

import pytest

from support.waiting import PATIENCE, wait_until


def is_signal_point(event):
    """Whether a profiler's event is such a point: a function begins, or a built-in returns."""
    return event in ("call", "c_return")


def is_ctrl_c_point(event, argument):
    """Whether it is a signal point at which an exception can be cleaned up after.

    From 3.14, Python leaves a lock held if a signal's handler raises as a `with` block begins.
    """
    entering = event == "c_return" and argument.__name__ == "__enter__"
    return is_signal_point(event) and not entering


@contextmanager
def unnoticed_ctrl_c(ready):
    """Once `ready` is set and the block is waiting, press Ctrl-C without waking that wait.

    A real signal has this effect if it comes just before the wait. The block must still raise.
    """
    main, places = threading.get_ident(), [None]
    heard, pressed_again = threading.Event(), threading.Event()

    def stands_still():
        frame = sys._current_frames()[main]
        places.append((frame.f_code, frame.f_lasti))
        callers = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
        return places[-3:] == [places[-1]] * 3 and "start" not in callers  # Not Thread.start.

    def press():
        assert ready.wait(PATIENCE)
        wait_until(stands_still)
        _thread.interrupt_main()
        if not heard.wait(PATIENCE):
            pressed_again.set()
            signal.pthread_kill(main, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    pressing = threading.Thread(target=press)
    pressing.start()
    gc.disable()  # Python would drop a Ctrl-C that came in a finalizer of another test's garbage.
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        gc.enable()
        heard.set()
        pressing.join()
        signal.signal(signal.SIGINT, previous)
    assert not pressed_again.is_set(), "The first Ctrl-C was lost."
