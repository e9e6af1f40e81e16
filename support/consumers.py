"""Agents, listeners and stores that a test can hold at the interesting point."""

import threading
from concurrent.futures import Future

from agents_sync import Agent, Token
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel
from support.waiting import PATIENCE


class Gate:
    """Calling it blocks, whatever is cancelled, until it is opened. `with` opens it on exit."""

    def __init__(self):
        self.reached = threading.Event()
        self._opened = threading.Event()

    def __call__(self, *args):
        self.reached.set()
        assert self._opened.wait(PATIENCE)

    def wait(self):
        assert self.reached.wait(PATIENCE)

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.open()


class Recorder:
    """A listener that stops at its `gate` in its first call for an event of type `at`."""

    def __init__(self, at=()):
        self.events = []
        self.gate = Gate()
        self._at = at

    def __call__(self, event):
        self.events.append(event)
        if isinstance(event, self._at):
            self.gate()


class SlowToClaim(MemoryStore):
    """Each claim stops at `gate`, before it is granted or refused."""

    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def claim(self, *args, **kwargs):
        self.gate()
        return super().claim(*args, **kwargs)


def playing(*pieces, **options):
    """An agent whose every reply is these pieces."""
    return Agent("a", model=ScriptedModel(lambda request: pieces), **options)


def numbers(count):
    return [f"{number} " for number in range(count)]


def names(events):
    return [type(event).__name__ for event in events]


def texts(events):
    return [event.text for event in events if isinstance(event, Token)]


def in_thread(function, *args):
    """Call `function` on a new thread, and return a function that waits for its result."""
    future = Future()

    def work():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return lambda: future.result(PATIENCE)


def runtime_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith("agents_sync-")]
