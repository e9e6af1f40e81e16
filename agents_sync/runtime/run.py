"""One run, from admission to its outcome. Blocking calls and sessions both come through here.

It executes in the caller of `invoke`, or on the one worker that `start` makes for it. Any other
thread may `cancel` or `fail` it.
"""

import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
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
from agents_sync.runtime.ending import Ending, last_event
from agents_sync.runtime.engine import Engine
from agents_sync.runtime.fan_out import token_here
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.job import Job
from agents_sync.runtime.journal import Entry, Journal, new_id
from agents_sync.runtime.latch import Latch
from agents_sync.runtime.outermost import run_turn
from agents_sync.runtime.tenure import Tenure
from agents_sync.runtime.workers import ambient_contexts, enclosing_runs, logger, spawn, within

E = TypeVar("E", bound=events.RunEvent)

#: How long `cancel` waits for the claim, and `result` for listeners, before warning.
PATIENCE_SECONDS = 5.0

# A stopped session's outcome waits this long for a tool to notice, and this long for anything
# else that cannot be interrupted, such as a name lookup.
_TOOL_GRACE_SECONDS = 0.05
_GRACE_SECONDS = 1.0

_OPENING = {"new": events.RunStarted, "resume": events.RunResumed, "recover": events.RunRecovered}


class Run:
    def __init__(self, engine: Engine, job: Job) -> None:
        self.id = new_id()
        self.job = job
        self.token = CancelToken()
        self.feed = Feed(on_stall=self._stalled)
        self.journal = Journal(self.feed)
        self.ending = Ending(self.feed)
        self.finished = Latch()  # set once the claim is free
        self.partial_text: list[str] = []
        self.finish_reason = "stop"
        #: The paths under which text is another agent's prompt, and so is not for a browser.
        self.teachers: set[tuple[str, ...]] = set()
        self.in_user_code: set[object] = set()
        self.stragglers: list[threading.Thread] = []
        self._engine = engine
        self._pid = os.getpid()
        self._worker_contexts = engine.worker_contexts
        self._on_worker = False
        self._duty = threading.Lock()  # taken for ever, by the worker or else by `abandon`
        self._admitted = False
        self._error_at_start: BaseException | None = None
        self._tenure: Tenure | None = None
        self._answers: Mapping[str, Entry] = {}
        self._deadline: DeadlineExceededError | None = None

    def stamp(self, event: E) -> E:
        return replace(event, agent_id=self.job.member.name, run_id=self.id)

    @property
    def stopping(self) -> bool:
        return self.ending.outcome is not None

    @property
    def refusal(self) -> BaseException | None:
        """Why the run never began, unless it was cancelled first."""
        outcome = self.ending.outcome
        refused = isinstance(outcome, Failed) and outcome.cause is self._error_at_start
        return self._error_at_start if refused else None

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the run."""
        return self._pid != os.getpid()

    @property
    def is_caller(self) -> bool:
        """Whether the current call comes from the run's own code, which must not wait for it."""
        return self in enclosing_runs.get()

    # Beginning

    def invoke(self) -> Any:
        """Run in this thread. From inside another run, it is cancelled with that one."""
        outer = [run for run in enclosing_runs.get()[-1:] if not (run.stopping or run.inherited)]
        with token_here(outer[0]).on_cancel(self.cancel) if outer else nullcontext():
            try:
                self._admit()
                self._execute()
            except BaseException as error:
                if self._admitted:  # Ctrl-C, which may have cut the ending itself short
                    self.cancel()
                    self._finish_after_stragglers()
                else:
                    self._refuse(error)
                raise
        self.feed.ended.wait()
        return self.result()

    def start(self, prepare: Callable[[], object], *, blocking: bool) -> None:
        """Admit, `prepare`, then run on a worker. If this raises, `abandon` must follow.

        If not `blocking`, admission is left to the worker, and its refusal is only the outcome.
        """

        def work() -> None:
            if self._duty.acquire(blocking=False):
                try:
                    if not blocking:
                        self._admit()
                except BaseException as error:
                    self._refuse(error)
                self._execute()

        self._on_worker = True
        if blocking:
            self._admit()
        prepare()
        spawn("worker", work)

    def abandon(self, error: BaseException) -> None:
        """End a run whose start raised. Ctrl-C may have come after its worker began."""
        if self._duty.acquire(blocking=False):
            self._refuse(error)
        self.cancel()

    def _admit(self) -> None:
        """Check the job and claim its thread, or raise. Blocks on the store, but writes nothing."""
        job = self.job
        self._worker_contexts += ambient_contexts.get()
        self._engine.add(self)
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
            self._tenure = Tenure(self, storage, admitted.claim)
            self.job, self.journal, self._answers = admitted.job, admitted.journal, admitted.answers
            self._tenure.begin()
        self.journal.defer([self.stamp(_OPENING[self.job.kind]())])
        if job.timeout is not None:
            self._deadline = error = DeadlineExceededError(
                f"The run took longer than its timeout of {job.timeout:g} s."
            )
            self.ending.after(job.timeout, lambda: self.fail(error))
        self._admitted = True

    def _refuse(self, error: BaseException) -> None:
        self._error_at_start = error
        self.skip(Cancelled() if isinstance(error, KeyboardInterrupt) else Failed(cause=error))

    def skip(self, outcome: Outcome) -> None:
        """End without running: the outcome is the only event, and the thread is as it was."""
        self._settle(outcome)
        if first := self.ending.close():
            try:
                if self._tenure:
                    self._tenure.give_back()
            finally:
                self._let_go(first)

    # Running

    def on_worker(self) -> AbstractContextManager[None]:
        return within(self._worker_contexts)

    def _execute(self) -> None:
        if self.ending.closing:
            return
        reset = enclosing_runs.set((*enclosing_runs.get(), self))
        try:
            with self.on_worker() if self._on_worker else nullcontext():
                if self.job.kind != "new":
                    self.commit([], self._answers)
                answer = run_turn(self)
            usage, reason = self.journal.usage(), self.finish_reason
            self._settle(Completed(output=answer.value, usage=usage, finish_reason=reason), answer)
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
            enclosing_runs.reset(reset)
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
        if not self.stopping:
            self._stop(Cancelled(partial_text="".join(self.partial_text)))

    def fail(self, error: BaseException) -> None:
        self._stop(Failed(cause=error))

    def lose_claim(self) -> None:
        if self._tenure:
            self._tenure.lose()

    def _stalled(self) -> None:
        logger.warning("Cancelling run %s: a consumer has long left its buffer full", self.id)
        self.cancel()

    def _settle(self, outcome: Outcome, answer: Entry | None = None) -> bool:
        return self.ending.settle(self.stamp(outcome), answer)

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
            if self.ending.closing:
                return
            if not self.in_user_code and time.monotonic() < limit:
                self._give_up_at(limit)
            elif self.job.thread_id is None:
                self.finish()
            else:
                self._send_outcome_early()

        self.ending.after(_TOOL_GRACE_SECONDS, look)

    def _send_outcome_early(self) -> None:
        if outcome := self.ending.outcome:
            self.feed.end(outcome)

    # Ending

    def _finish_after_stragglers(self) -> None:
        """Ctrl-C can leave workers behind. The claim waits for them; the caller barely does."""

        def join() -> None:
            for worker in self.stragglers:
                worker.join()
            self.finish()

        if any(worker.is_alive() for worker in self.stragglers):
            with suppress(RuntimeError):  # with no thread to wait in, the outcome comes first
                spawn("worker", join).join(_TOOL_GRACE_SECONDS)
                return
        self.finish()

    def finish(self) -> None:
        """Make the last commit, free the claim and send the outcome. It can be repeated."""
        if not self._admitted:  # the claim may be on its way: whoever gets it must free it
            self._send_outcome_early()
            return
        outcome = self.ending.close()
        if outcome is None:
            return
        try:
            last = self.stamp(last_event(outcome, self._deadline))
            self.journal.close(last, outcome, self.ending.answer)
        except BaseException as error:
            if isinstance(outcome, Completed | Suspended):
                outcome = self.stamp(Failed(cause=error))
            elif not isinstance(error, ClaimLostError):
                logger.warning("The end of run %s was not stored: %s", self.id, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._let_go(outcome)

    def _let_go(self, outcome: Outcome) -> None:
        def let_go() -> None:
            if self._tenure:
                self._tenure.end()
            self.ending.cancel_timers()
            self._engine.remove(self)
            self.feed.end(outcome)
            self.finished.set()

        try:
            let_go()
        except KeyboardInterrupt:
            let_go()  # each step can be repeated, and a program may go on after Ctrl-C
            raise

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
