"""Waiting for other threads, with time-outs that only stop a broken test from hanging."""

import sys
import threading
import time
import traceback

PATIENCE = 30  # Seconds. For every `wait`, `join` and `get` that is expected to return.
SERVER_THREAD = "provider-server"


def wait_until(predicate, timeout=PATIENCE):
    """Poll `predicate` and return its first true value, or fail the test."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still {value!r} after {timeout} s.")
        time.sleep(0.002)
    return value


def assert_threads_end(before, timeout=5):
    """Fail, with their stacks, unless all threads that are not in `before` end soon.

    `before` is an earlier `threading.enumerate()`. The provider server's threads do not count:
    it joins them when it stops.
    """
    __tracebackhide__ = True

    def leaked():
        return [t for t in threading.enumerate() if t not in before and t.name != SERVER_THREAD]

    try:
        wait_until(lambda: not leaked(), timeout)
    except AssertionError:
        frames = sys._current_frames()
        stacks = [
            f"{thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
            for thread in leaked()
            if thread.ident in frames
        ]
        raise AssertionError("Leaked threads:\n" + "\n".join(stacks)) from None
