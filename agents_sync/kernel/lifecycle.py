"""The states of a run, and the one table of the steps between them.

    new --start--> starting --admit--> admitting --admitted--> ready --execute--> running
                      |                    |                     |                   |
                    skip                 refuse                skip                close
                      |                    v                     |                   v
                      +---------------> skipping <---------------+                closing
                                           +--------end--> ended <--end--------------+

Several threads may try the same step, or rival ones. Exactly one succeeds, and that thread must
take the run further. Only the thread that is admitting a run may `refuse` it, because only that
thread knows what its journal has opened. A run that is skipped or refused writes nothing.

The outcome is decided apart from the steps. Cancelling, timing out, losing the claim, failing
and completing all race for it, in any state, and the first wins. A run that is stopped from
outside is still "running" while its code unwinds.
"""

import threading
from collections.abc import Callable
from typing import Literal

from agents_sync._concurrency.watchdog import watchdog
from agents_sync.events import Cancelled, Outcome
from agents_sync.streaming.broadcaster import Broadcaster

State = Literal["new", "starting", "admitting", "ready", "running", "skipping", "closing", "ended"]
Step = Literal["start", "admit", "admitted", "execute", "skip", "refuse", "close", "end"]

TRANSITIONS: dict[State, dict[Step, State]] = {
    "new": {"start": "starting"},
    "starting": {"admit": "admitting", "skip": "skipping"},
    "admitting": {"admitted": "ready", "refuse": "skipping"},
    "ready": {"execute": "running", "skip": "skipping"},
    "running": {"close": "closing"},
    "skipping": {"end": "ended"},
    "closing": {"end": "ended"},
    "ended": {},
}


class Lifecycle:
    """One run's state, its outcome and its timers."""

    def __init__(self, broadcaster: Broadcaster) -> None:
        self._broadcaster = broadcaster
        # Guards all below, so that of two rival steps or outcomes only one succeeds.
        self._lock = threading.RLock()
        self.state: State = "new"
        self.outcome: Outcome | None = None
        self._stepper: int | None = None
        self._timers: list[Callable[[], None]] = []

    @property
    def is_admitted(self) -> bool:
        return self.state in ("ready", "running")

    @property
    def is_ending(self) -> bool:
        return self.state in ("skipping", "closing", "ended")

    def take(self, step: Step) -> bool:
        """Take `step` if the table allows it now, and return whether it did."""
        stepper = threading.get_ident()
        with self._lock:
            following = TRANSITIONS[self.state].get(step)
            if following:
                self._stepper, self.state = stepper, following
            return following is not None

    def is_mine(self, state: State) -> bool:
        """Whether this thread took the run to `state`. After Ctrl-C, it must go on from there."""
        with self._lock:
            return self.state == state and self._stepper == threading.get_ident()

    def decide(self, outcome: Outcome) -> bool:
        """Offer an outcome, and return whether it was the first."""
        with self._lock:
            if self.outcome is not None:
                return False
            # Whoever sees a cancellation must get no live event after it.
            self._broadcaster.muted = isinstance(outcome, Cancelled)
            self.outcome = outcome
            return True

    def after(self, seconds: float, callback: Callable[[], object]) -> None:
        """Have the watchdog call `callback`, unless the run has ended by then."""
        with self._lock:
            if not self.is_ending:
                self._timers.append(watchdog.after(seconds, callback))

    def cancel_timers(self) -> None:
        for cancel in self._timers:
            cancel()
