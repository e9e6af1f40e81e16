"""For tests that play a signal at every point where Python could handle one."""


def is_signal_point(event, argument):
    """Whether a profiler's event is such a point: a function begins, or a built-in returns.

    From Python 3.14 a profiler also sees a lock's `__enter__` return, before the `with` block
    guards it. No code can protect itself there.
    """
    return event == "call" or (event == "c_return" and argument.__name__ != "__enter__")
