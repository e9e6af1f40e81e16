"""The tapes that browsers may come back to, kept for a while after their runs have ended."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from functools import partial

from agents_sync._concurrency import forks
from agents_sync.errors import GuardrailError
from agents_sync.events import Completed, Failed, Outcome
from agents_sync.streaming.tape import Tape

#: The tapes of ended runs are kept this long, and about this many bytes of them.
KEPT_SECONDS = 60.0
KEPT_BYTES = 32 << 20

# What a string takes beside its characters, and an event beside its payload.
_TEXT_BYTES = 60
_EVENT_BYTES = 500
_PAYLOADS = ("arguments", "result", "payload", "event")


class TapeCache:
    """This process's kept tapes. Old ones leave as others come and go, so it needs no timer."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()  # Guards all below.
        self._tapes: dict[Hashable, tuple[str, Tape]] = {}
        self._ended: deque[tuple[float, Hashable, int]] = deque()
        self._ended_bytes = 0

    def add(self, key: Hashable, run_id: str, tape: Tape) -> None:
        with self._lock:
            self._tapes[key] = (run_id, tape)
        tape.on_end(partial(self._retire, key, tape))

    def find(self, key: Hashable) -> tuple[str, Tape] | None:
        """A run's id and its tape."""
        with self._lock:
            self._sweep()
            return self._tapes.get(key)

    def _retire(self, key: Hashable, tape: Tape, outcome: Outcome) -> None:
        size = _size(tape, outcome)
        with self._lock:
            if isinstance(outcome, Failed) and isinstance(outcome.cause, GuardrailError):
                self._tapes.pop(key, None)  # Nobody else may read blocked text.
                return
            self._ended.append((time.monotonic(), key, size))
            self._ended_bytes += size
            self._sweep()

    def _sweep(self) -> None:
        oldest = time.monotonic() - KEPT_SECONDS
        while self._ended and (self._ended_bytes > KEPT_BYTES or self._ended[0][0] < oldest):
            _, key, size = self._ended.popleft()
            self._ended_bytes -= size
            self._tapes.pop(key, None)


def _size(tape: Tape, outcome: Outcome) -> int:
    """Roughly how many bytes a tape holds."""
    output = outcome.output if isinstance(outcome, Completed) else None
    size = len(output) if isinstance(output, str) else 0
    for group in tape.since(0):
        size += _EVENT_BYTES
        if group.texts:
            size += sum(map(len, group.texts)) + _TEXT_BYTES * len(group.texts)
        else:  # Payloads are JSON data, so `str` runs none of the user's code.
            size += sum([len(str(getattr(group.event, name, ""))) for name in _PAYLOADS])
    return size


kept_tapes = TapeCache()
forks.in_child(kept_tapes.clear)
