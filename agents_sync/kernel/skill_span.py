"""Whether a block of a run gets its `SkillStarted` and `SkillCompleted`."""

import threading
from collections.abc import Callable


class SkillSpan:
    """In a replay it opens only when new work begins, so finished skills send no events."""

    def __init__(self, announce: Callable[[], object], outer: "SkillSpan | None") -> None:
        self._announce = announce
        self._outer = outer
        self.opened = False
        self.replayed = False
        # Guards `opened`, and is held while announcing: of two members that wake at once, neither
        # may send its events ahead of the announcement. Taken inner first, then outer.
        self._lock = threading.RLock()

    def open(self) -> None:
        """Announce this block and those around it, outermost first, each once."""
        with self._lock:
            if not self.opened:
                if self._outer:
                    self._outer.open()
                self._announce()
                self.opened = True

    def note_replay(self) -> None:
        self.replayed = True
        if self._outer:
            self._outer.note_replay()
