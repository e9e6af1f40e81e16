"""One run, from admission to its outcome. Blocking calls and sessions both come through here.

`execute` runs in the caller's thread, or on the one worker that `start` makes for it. Any other
thread may `stop` the run.
"""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from agents_sync import events
from agents_sync.errors import ClaimLostError, DeadlineExceededError, UsageError
from agents_sync.events import Cancelled, Completed, DurableEvent, Failed, Outcome, Suspended
from agents_sync.events.outcomes import error_of
from agents_sync.model import CancelToken
from agents_sync.model.cancel import Interrupted
from agents_sync.model.messages import well_formed
from agents_sync.runtime import admission
from agents_sync.runtime.answers import Suspension
from agents_sync.runtime.engine import Engine
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.job import Job
from agents_sync.runtime.journal import Entry, Journal, new_id
from agents_sync.runtime.scope import run_turn
from agents_sync.runtime.subscription import current_subscription
from agents_sync.runtime.watchdog import watchdog
from agents_sync.runtime.workers import ambient_contexts, logger, spawn
from agents_sync.store.base import Claim, Standing

E = TypeVar("E", bound=events.RunEvent)

#: How long `cancel` waits for the claim, and `result` for listeners, before warning.
PATIENCE_SECONDS = 5.0

# A stopped session's outcome waits this long for a tool to notice, and this long for anything
# else that cannot be interrupted, such as a name lookup.
_TOOL_GRACE_SECONDS = 0.05
_GRACE_SECONDS = 1.0

_OPENING = {"new": events.RunStarted, "resume": events.RunResumed, "recover": events.RunRecovered}

# The runs whose code is making the current call, innermost last.
_enclosing: ContextVar[tuple["Run", ...]] = ContextVar("enclosing", default=())


class Run:
    def __init__(self, engine: Engine, job: Job) -> None:
        self.id = new_id()
        self.job = job
        self.token = CancelToken()
        self.feed = Feed(on_stall=self._stalled)
        self.journal = Journal(self.feed)
        self.finished = threading.Event()  # set once the claim is free
        self.refusal: BaseException | None = None
        self.partial_text: list[str] = []
        self.finish_reason = "stop"
        self.in_user_code: set[object] = set()
        self.stragglers: list[threading.Thread] = []
        self._engine = engine
        self._worker_contexts = engine.worker_contexts
        self._on_worker = False
        self._claim: Claim | None = None
        self._answers: Mapping[str, Entry] = {}
        self._deadline: DeadlineExceededError | None = None
        # Guards the three below. Cancelling, timing out, losing the claim, failing and completing
        # race for _ending, and the first wins. Whoever sets _finishing makes the last commit.
        self._lock = threading.Lock()
        self._ending: tuple[Outcome, Entry | None] | None = None
        self._finishing = False
        self._timers: list[Callable[[], None]] = []

    def stamp(self, event: E) -> E:
        return replace(event, agent_id=self.job.member.name, run_id=self.id)

    @property
    def stopping(self) -> bool:
        return self._ending is not None

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the run."""
        return self._engine.pid != os.getpid()

    @property
    def is_caller(self) -> bool:
        """Whether the current call comes from the run's own code, which must not wait for it."""
        return self in _enclosing.get() and current_subscription() is None

    # Beginning

    def invoke(self) -> Any:
        """Run in this thread. From inside another run, it is cancelled with that one."""
        self.admit()
        with ExitStack() as stack:
            if not current_subscription():
                for outer in _enclosing.get()[-1:]:
                    if not outer.stopping:
                        stack.enter_context(outer.token.on_cancel(self.cancel))
            self._execute()
        self.feed.ended.wait()
        return self.result()

    def start(self, *, admitted: bool) -> None:
        """Run on a worker. If it is not yet `admitted`, a refusal becomes the outcome."""
        if self._finishing:
            return
        self._on_worker = True
        try:
            spawn("worker", self._execute if admitted else self._admit_and_execute)
        except RuntimeError as error:
            self._settle(Failed(cause=error))
            self.finish()

    def _admit_and_execute(self) -> None:
        with suppress(BaseException):  # a refusal is in `refusal`, and in the outcome
            self.admit()
        self._execute()

    def admit(self) -> None:
        """Check the job and claim its thread, or raise. Blocks on the store."""
        self._worker_contexts += ambient_contexts.get()
        try:
            self._engine.add(self)
            self._admit(self.job)
        except BaseException as error:
            self.refusal = error
            self.skip(Failed(cause=error))
            raise

    def _admit(self, job: Job) -> None:
        job.check_ids()
        if job.thread_id is None:
            self.job = replace(job, input=job.accept())
            self.journal = Journal(self.feed, well_formed(job.history or ()))
        else:
            storage = self._engine.storage
            admitted = admission.admit(storage, job, self.id, self.feed)
            if isinstance(admitted, Outcome):
                self.skip(admitted)
                return
            self.job, self.journal, self._answers = admitted.job, admitted.journal, admitted.answers
            self._claim = claim = admitted.claim
            storage.holders[claim.thread.incarnation] = self
            storage.followers.run_began(claim.thread, self.feed)
            storage.leases.keep(claim, self._claim_changed)
        self.journal.defer([self.stamp(_OPENING[self.job.kind]())])
        if job.timeout is not None:
            self._deadline = error = DeadlineExceededError(
                f"The run took longer than its timeout of {job.timeout:g} s."
            )
            self._after(job.timeout, lambda: self.fail(error))

    def skip(self, outcome: Outcome) -> None:
        """End without running: the outcome is the only event."""
        self._settle(outcome)
        self._finishing = True
        self._let_go(self.stamp(outcome))

    # Running

    @contextmanager
    def on_worker(self) -> Iterator[None]:
        with ExitStack() as stack:
            for factory in self._worker_contexts:
                stack.enter_context(factory())
            yield

    def _execute(self) -> None:
        if self._finishing:
            return
        reset = _enclosing.set((*_enclosing.get(), self))
        try:
            with self.on_worker() if self._on_worker else ExitStack():
                if self.job.kind != "new":
                    self.commit([], self._answers)
                answer = run_turn(self)
            usage = self.journal.usage()
            completed = Completed(
                output=answer.value, usage=usage, finish_reason=self.finish_reason
            )
            self._settle(completed, answer)
        except Suspension as suspension:
            self._settle(self._suspended(suspension))
        except Interrupted:
            self.cancel()
        except KeyboardInterrupt:
            self.cancel()
            if not self._on_worker:
                raise
        except BaseException as error:
            self._settle(Failed(cause=error))
        finally:
            _enclosing.reset(reset)
            self._finish_after_stragglers()

    def _suspended(self, suspension: Suspension) -> Outcome:
        if self.journal.stored:
            return Suspended(pending=suspension.pending)
        error = UsageError(
            "The run must wait for an approval or a reply, but it has no thread to wait in. "
            "Pass thread_id=, with a Runtime that has a store."
        )
        return Failed(cause=error)

    def commit(self, durable: Sequence[DurableEvent], entries: Mapping[str, Entry]) -> None:
        """A failed commit ends the run, whatever handlers lie between."""
        try:
            self.journal.commit(durable, entries)
        except Exception as error:
            self.fail(error)
            raise Interrupted from error

    # Stopping

    def cancel(self) -> None:
        self._stop(Cancelled(partial_text="".join(self.partial_text)))

    def fail(self, error: BaseException) -> None:
        self._stop(Failed(cause=error))

    def _stalled(self) -> None:
        logger.warning("Cancelling run %s: a consumer has long left its buffer full", self.id)
        self.cancel()

    def _claim_changed(self, standing: Standing) -> None:
        if standing == "cancel_requested":
            self.cancel()
        elif not self._finishing:
            self.lose_claim()

    def lose_claim(self) -> None:
        self.fail(
            ClaimLostError(
                f"The run lost its claim on thread {self.job.thread_id!r}: its lease ran out, or "
                "the thread was deleted. Recover the thread, and consider a longer lease=."
            )
        )
        self._leave_thread()

    def _settle(self, outcome: Outcome, answer: Entry | None = None) -> bool:
        with self._lock:
            if self._ending is not None:
                return False
            self.feed.muted = isinstance(outcome, Cancelled)
            self._ending = (self.stamp(outcome), answer)
            return True

    def _stop(self, outcome: Outcome) -> None:
        """Never blocks: it shuts the sockets down, and the run unwinds in its own threads."""
        if not self.inherited and self._settle(outcome):
            self.token.cancel()
            if self._on_worker:
                with suppress(RuntimeError):  # no thread can start while Python exits
                    self._give_up_at(time.monotonic() + _GRACE_SECONDS)

    def _give_up_at(self, limit: float) -> None:
        """Send the outcome of a run that cannot unwind. It keeps its claim until it does."""

        def look() -> None:
            if self._finishing or self._ending is None:
                return
            if not self.in_user_code and time.monotonic() < limit:
                self._give_up_at(limit)
            elif self.job.thread_id is None:
                self.finish()
            else:
                self.feed.end(self._ending[0])

        self._after(_TOOL_GRACE_SECONDS, look)

    def _after(self, seconds: float, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._finishing:
                self._timers.append(watchdog.after(seconds, callback))

    # Ending

    def _finish_after_stragglers(self) -> None:
        """Ctrl-C can leave workers behind. The claim waits for them; the caller barely does."""

        def join(seconds: float | None) -> bool:
            for worker in self.stragglers:
                worker.join(seconds)
                if worker.is_alive():
                    return False
            self.finish()
            return True

        if not join(_TOOL_GRACE_SECONDS):
            spawn("worker", lambda: join(None))

    def finish(self) -> None:
        """Make the last commit, free the claim and send the outcome. Only the first call acts."""
        with self._lock:
            if self._finishing or self._ending is None:
                return
            self._finishing = True
            outcome, answer = self._ending
        try:
            self.journal.close(self.stamp(self._last_event(outcome)), outcome, answer)
        except BaseException as error:
            if isinstance(outcome, Completed | Suspended):
                outcome = self.stamp(Failed(cause=error))
            elif not isinstance(error, ClaimLostError):
                logger.warning("The end of run %s was not stored: %s", self.id, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._let_go(outcome)

    def _last_event(self, outcome: Outcome) -> events.RunEnded:
        match outcome:
            case Completed():
                return events.RunCompleted()
            case Suspended():
                return events.RunSuspended()
            case Failed(cause=cause) if cause is self._deadline:
                return events.RunTimedOut()
            case Failed(cause=cause):
                return events.RunFailed(error_type=type(cause).__name__)
        return events.RunCancelled()

    def _leave_thread(self) -> None:
        if claim := self._claim:
            storage = self._engine.storage
            storage.leases.drop(claim)
            storage.followers.run_ended(claim.thread.thread_id, self.feed)
            if storage.holders.get(claim.thread.incarnation) is self:
                storage.holders.pop(claim.thread.incarnation, None)

    def _let_go(self, outcome: Outcome) -> None:
        for cancel_timer in self._timers:
            cancel_timer()
        self._leave_thread()
        self._engine.remove(self)
        self.feed.end(outcome)
        self.finished.set()

    def wait_until_free(self) -> None:
        if not self.is_caller and not self.inherited and not self.finished.wait(PATIENCE_SECONDS):
            warn_still_held(self.job.thread_id)

    def result(self) -> Any:
        """The output, or the exception that stands for the outcome."""
        outcome = self.feed.outcome
        if isinstance(outcome, Completed):
            return outcome.output
        error = error_of(outcome) if outcome else None
        assert error is not None
        raise error


def warn_still_held(thread_id: str | None) -> None:
    warnings.warn(
        f"A cancelled run still holds thread {thread_id!r} after {PATIENCE_SECONDS:g} s, and will "
        "until its tool returns. Have slow tools check ctx.cancelled.",
        RuntimeWarning,
        stacklevel=4,
    )
