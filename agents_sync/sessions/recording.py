"""A session whose run is put on a tape, for readers that come and go."""

from collections.abc import Callable
from typing import Any

from agents_sync._concurrency.waits import Latch
from agents_sync.conversations.request import StoredRequest
from agents_sync.events import Outcome
from agents_sync.kernel import turn
from agents_sync.sessions.session import Session


class Progress:
    """How near a run is to its end. It keeps none of the run's objects alive."""

    def __init__(self, ended: Latch, finished: Latch) -> None:
        self._ended = ended
        self._finished = finished

    @property
    def has_outcome(self) -> bool:
        return self._ended.is_set() or self._finished.is_set()

    @property
    def has_let_go(self) -> bool:
        """Whether its tools have returned and its conversation is free."""
        return self._finished.is_set()


class Recording:
    """Puts an unstarted session's run on a tape, for the routes. A bad id raises `InputError`."""

    def __init__(self, session: Session[Any]) -> None:
        self._run = run = session._run
        run.request.check_options()
        self.run_id = run.id
        self.request = request = run.request
        self.request_id = request.request_id if isinstance(request, StoredRequest) else None
        self.tape = run.broadcaster.tape or run.broadcaster.record()
        self.progress = Progress(run.broadcaster.ended, run.finished)

    def start(self, on_end: Callable[[Outcome], object]) -> None:
        """Start the run on a worker, or raise its refusal. A refused run does not call `on_end`."""
        run = self._run
        self.tape.on_end(lambda outcome: run.refusal or on_end(outcome))
        turn.start(run)

    def abandon(self) -> None:
        """Cancel a run that nobody reads. Repeating its request will continue it."""
        self._run.cancel("abandoned")
