"""Whether a block of a run gets its `SkillStarted` and `SkillCompleted`."""

from collections.abc import Callable

from agents_sync._concurrency.locks import new_lock


class SkillSpan:
    """In a replay it opens only when new work begins, so finished skills send no events."""

    def __init__(self, announce: Callable[[], object], outer: "SkillSpan | None") -> None:
        self._announce = announce
        self._outer = outer
        self.opened = False
        self.replayed = False
        # Guards `opened`, and is held while announcing: of two members that wake at once, neither
        # may send its events ahead of the announcement. Taken inner first, then outer.
        self._lock = new_lock()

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
