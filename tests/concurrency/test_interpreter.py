"""The library is a guest in its process."""

import gc
import signal
import sys
import threading

from support.consumers import playing


def settings():
    return (
        sys.getswitchinterval(),
        sys.getrecursionlimit(),
        threading.stack_size(),
        gc.get_threshold(),
        list(gc.callbacks),
        signal.getsignal(signal.SIGINT),
    )


def test_200_runs_at_once_change_no_setting_of_the_interpreter():
    before, go = settings(), threading.Event()
    sessions = [playing(go, "done").stream("go") for _ in range(200)]
    during = settings()
    go.set()
    assert {session.result() for session in sessions} == {"done"}
    assert before == during == settings()
