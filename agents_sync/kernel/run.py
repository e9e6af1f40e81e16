"""One run, from its start to its outcome. `lifecycle.py` shows the states that it goes through.

It executes in the caller of `invoke`, or on the one worker that `start` makes for it. Any other
thread may `cancel` or `fail` it.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from agents_sync import events
from agents_sync._concurrency import event_loop, forks, workers
from agents_sync._concurrency.interrupts import SHUTDOWN, despite_interrupts
from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.workers import calling_scope, spawn
from agents_sync._log import logger
from agents_sync.conversations import admission
from agents_sync.conversations.cancelling import end_if_cancelled
from agents_sync.conversations.outcomes import ending_event
from agents_sync.errors import ClaimLostError, DeadlineExceededError, StoreError, UsageError
from agents_sync.events import Cancelled, Completed, DurableEvent, Failed, Outcome, Suspended
from agents_sync.events.outcomes import CancelReason, error_of
from agents_sync.frozen import copy_with
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.history import History
from agents_sync.kernel.journal import Journal, TaskResult, new_id
from agents_sync.kernel.lifecycle import Lifecycle
from agents_sync.kernel.registry import Registry
from agents_sync.kernel.request import RunRequest
from agents_sync.model import CancelToken
from agents_sync.model.cancel import Interrupted
from agents_sync.model.turns import well_formed
from agents_sync.store.base import Claim
from agents_sync.store.patience import give_up_when
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.consumers import Consumers
from agents_sync.streaming.subscription import Subscription

E = TypeVar("E", bound=events.RunEvent)

# A stopped session's outcome waits this long for a tool to notice, and this long for anything
# else that cannot be interrupted, such as a name lookup.
_TOOL_GRACE_SECONDS = 0.05
_GRACE_SECONDS = 1.0

_OPENING = {"new": events.RunStarted, "resume": events.RunResumed, "recover": events.RunRecovered}
_CANNOT_SUSPEND = (
    "The run must wait for an approval or a reply, but it has no thread to wait in. "
    "Pass thread_id=, with a Runtime that has a store."
)


class Run:
    """`body` is the run's own code. It returns the answer, or raises."""

    def __init__(
        self, registry: Registry, request: RunRequest, body: Callable[["Run"], TaskResult]
    ) -> None:
        self.id = new_id()
        self.registry = registry
        self.request = request
        self.token = CancelToken()
        self.broadcaster = Broadcaster(on_stall=self._stalled)
        self.consumers = Consumers(self.broadcaster)
        self.journal = Journal(self.broadcaster)
        self.lifecycle = Lifecycle(self.broadcaster)
        self.finished = Latch()  # Set once the claim is free, which can be after the outcome.
        #: The `Scope` whose code started this run, if another run's did.
        self.caller: Any = None
        #: Has an item for each tool or hook that is running. They cannot be interrupted.
        self.in_user_code: set[object] = set()
        #: For each worker that Ctrl-C left running, a latch that it sets as it ends.
        self.stragglers: list[Latch] = []
        self.callers_loop = event_loop.NO_LOOP
        self._body = body
        self.origin = forks.Origin()
        self._worker_contexts = registry.policy.worker_contexts
        self._invoker: int | None = None  # The thread that called `invoke`.
        self._error_at_start: BaseException | None = None
        self._claim: Claim | None = None
        self._deadline: DeadlineExceededError | None = None

    @property
    def stopping(self) -> bool:
        return self.lifecycle.outcome is not None

    @property
    def refusal(self) -> BaseException | None:
        """Why the run never began, unless it was cancelled first."""
        outcome = self.lifecycle.outcome
        refused = isinstance(outcome, Failed) and outcome.cause is self._error_at_start
        return self._error_at_start if refused else None

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the run."""
        return self.origin.inherited

    @property
    def is_caller(self) -> bool:
        """Whether the current call comes from the run's own code, which must not wait for it."""
        within = any(scope._run is self for scope in callers(calling_scope.get()))
        return within or self._invoker == threading.get_ident()

    def _stamp(self, event: E) -> E:
        return copy_with(event, agent_id=self.request.member.name, run_id=self.id)

    # Starting

    def invoke(self) -> Any:
        """Run in this thread. From inside another run, it is cancelled with that one."""
        self._invoker, outer = threading.get_ident(), calling_scope.get()
        nested = outer and not (outer._run.stopping or outer._run.inherited)
        with outer.on_cancel(lambda: self.cancel("abandoned")) if nested else nullcontext():
            self._start(self._execute, admit_here=True)
        self.broadcaster.ended.wait()
        self.consumers.wait_for_listeners()
        return self.result()

    def start(self, *, blocking: bool = True, joining: Sequence[Subscription] = ()) -> None:
        """Run on a worker, unless the run has started. Raises a refusal, which `joining` miss.

        If not `blocking`, the worker admits the run, and a refusal is only its outcome.
        """
        if not blocking and self.lifecycle.state == "new":
            self.callers_loop = event_loop.CallersLoop(event_loop.running_loop())

        def work() -> None:
            if not blocking:
                event_loop.tool_loop.set(self.callers_loop)
                with suppress(BaseException):
                    self._admit()
            self._execute()

        self._start(lambda: spawn("worker", work), admit_here=blocking, joining=joining)

    def _start(
        self, proceed: Callable[[], object], admit_here: bool, joining: Sequence[Subscription] = ()
    ) -> None:
        """Of all the threads that call this, one admits the run and calls `proceed`."""
        is_starter = self.lifecycle.state == "new"  # In case Ctrl-C comes inside `take`.
        try:
            if is_starter := self.lifecycle.take("start"):
                self.caller = calling_scope.get()
                self._worker_contexts += workers.ambient_contexts.get()
                if admit_here:
                    self._admit()
                self.consumers.start()
                proceed()
        except BaseException as error:
            if is_starter:  # Ctrl-C may have come at any point, even while the run was ending.
                self._refuse(error)
                self.cancel("shutdown")
                if self._invoker:
                    self._finish_after_stragglers()
                self.consumers.start_if_possible(without=joining)
            raise
        if self.refusal and not is_starter:
            raise self.refusal

    def _admit(self) -> None:
        """Check the request and claim its thread, or raise. This writes nothing."""
        try:
            if self.lifecycle.take("admit"):
                self.registry.add(self)
                self.request.check_options()
                if (timeout := self.request.timeout) is not None and not self.request.queue:
                    self.lifecycle.after(timeout, self._time_out)
                with give_up_when(self._gives_up_on_store):
                    if earlier_outcome := self._open_journal():
                        return self._skip(earlier_outcome)
                opening = events.RunQueued if self.request.queue else _OPENING[self.request.kind]
                self.journal.defer([self._stamp(opening())])
                for listener, policy in self.registry.policy.listeners:
                    self.consumers.subscribe(listener, policy)
                self.lifecycle.take("admitted")
        except BaseException as error:
            if self._deadline and isinstance(error, StoreError):
                self._refuse(self._deadline)
                raise self._deadline from error
            self._refuse(error)
            raise

    def _open_journal(self) -> Outcome | None:
        """Returns the outcome that the request already has, if it is a repeated one."""
        if self.request.thread_id is None:
            self.request = self.request.validated()
            history = History(well_formed(self.request.history or ()))
            self.journal = Journal(self.broadcaster, history)
            return None
        storage = self.registry.storage
        admitted = admission.admit(storage, self.request, self.id, self.broadcaster)
        if isinstance(admitted, Outcome):
            return admitted
        self._claim, self.request, self.journal = admitted
        storage.hold(self._claim, self)
        return None

    # Running

    def on_worker(self) -> AbstractContextManager[None]:
        return workers.within(self._worker_contexts)

    def _execute(self) -> None:
        if not self.lifecycle.take("execute"):
            return
        journal = self.journal
        try:
            context = nullcontext() if self._invoker else self.on_worker()
            with context, give_up_when(self._gives_up_on_store):
                journal.answer = answer = self._body(self)
            usage, reason = journal.usage(), journal.finish_reason
            self._decide(Completed(output=answer.value, usage=usage, finish_reason=reason))
        except Suspension as suspension:
            if self._claim:
                self._decide(Suspended(pending=suspension.pending))
            else:
                self._decide(Failed(cause=UsageError(_CANNOT_SUSPEND)))
        except Interrupted:
            self.cancel("requested")
        except BaseException as error:
            # Signals reach only the main thread. On a worker, `sys.exit()` is a tool's own doing.
            if not isinstance(error, SHUTDOWN if self._invoker else KeyboardInterrupt):
                self._decide(Failed(cause=error))
            else:
                self.cancel("shutdown")
                if self._invoker:
                    raise
        finally:
            self._finish_after_stragglers()

    def commit_opening(self) -> None:
        """Make a continued turn's first commit, with any answers. A new turn's is its input."""
        answers, self.journal.new_answers = self.journal.new_answers, None
        if answers is not None:
            self.commit([], answers)

    def commit(self, durable: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        """A failed commit fails the run, and no error handler can catch that."""
        try:
            self.journal.commit(durable, results)
        except Exception as error:
            self.fail(error)
            raise Interrupted from error

    # Stopping

    def cancel(self, reason: CancelReason) -> None:
        """Does not wait. A run that has not started never will."""
        if not self.stopping:
            self._stop(Cancelled(partial_text=self.journal.draft.text, cancel_reason=reason))

    def fail(self, error: BaseException) -> None:
        self._stop(Failed(cause=error))

    def _time_out(self) -> None:
        self._deadline = DeadlineExceededError(
            f"The run took longer than its timeout of {self.request.timeout:g} s."
        )
        self.fail(self._deadline)

    def _gives_up_on_store(self) -> bool:
        """Whether to stop waiting for a database that does not answer."""
        return self.token.cancelled or self._deadline is not None

    def _stalled(self) -> None:
        logger.warning("Cancelling run %s: a consumer has long left its buffer full", self.id)
        self.cancel("abandoned")

    def _decide(self, outcome: Outcome) -> bool:
        return self.lifecycle.decide(self._stamp(outcome))

    def _stop(self, outcome: Outcome) -> None:
        """Never blocks: it shuts the sockets down, and the run unwinds in its own threads."""
        if self.inherited or not self._decide(outcome):
            return
        self.token.cancel()
        if self.lifecycle.state == "new" and self.lifecycle.take("start"):
            self._skip(outcome)
            self.consumers.start_if_possible()
        elif not self._invoker:
            with suppress(RuntimeError):  # No thread can start while Python exits.
                self._wait_for_unwinding(time.monotonic() + _GRACE_SECONDS)

    def _wait_for_unwinding(self, limit: float) -> None:
        """Send the outcome of a run that is stuck. It keeps its claim until it has unwound."""

        def check() -> None:
            if not self.in_user_code and time.monotonic() < limit:
                self._wait_for_unwinding(limit)
            elif self.request.thread_id is None:
                self.finish()
            elif (outcome := self.lifecycle.outcome) and not self.lifecycle.is_ending:
                self.broadcaster.end(outcome)

        self.lifecycle.after(_TOOL_GRACE_SECONDS, check)

    # Ending

    def _refuse(self, error: BaseException) -> None:
        """`_skip`, for an error that `start` and `invoke` raise."""
        self._error_at_start = error
        shutdown = isinstance(error, SHUTDOWN)
        self._skip(Cancelled(cancel_reason="shutdown") if shutdown else Failed(cause=error))

    def _skip(self, outcome: Outcome) -> None:
        """End without running: the outcome is the only event, and the thread is as it was."""
        lifecycle = self.lifecycle
        lifecycle.take("refuse" if lifecycle.is_mine("admitting") else "skip")
        if lifecycle.is_mine("skipping"):
            self._decide(outcome)
            try:
                if self._claim:
                    self.registry.storage.release(self._claim)
            finally:
                self._end(lifecycle.outcome or outcome)

    def _finish_after_stragglers(self) -> None:
        """Keep the claim until workers that Ctrl-C left running end. The caller waits briefly."""

        def join() -> None:
            for ended in self.stragglers:
                ended.wait()
            self.finish()

        if not all(ended.is_set() for ended in self.stragglers):
            with suppress(RuntimeError):  # With no thread to wait in, the outcome comes first.
                spawn("worker", join).join(_TOOL_GRACE_SECONDS)
                return
        self.finish()

    def finish(self) -> None:
        """Make the last commit of a run that has an outcome, and end it. This can be repeated."""
        outcome = self.lifecycle.outcome
        if outcome is None:
            return
        if not (self.lifecycle.take("close") or self.lifecycle.is_mine("closing")):
            if not self.lifecycle.is_ending:  # Whoever is starting the run will end it.
                self.broadcaster.end(outcome)
            return
        try:
            queued = self.request.queue and isinstance(outcome, Suspended)
            last = [] if queued else [self._stamp(ending_event(outcome, self._deadline))]
            with give_up_when(self._gives_up_on_store):
                self.journal.close(last, outcome)
                if self._claim and isinstance(outcome, Suspended) and not queued:
                    end_if_cancelled(self.registry.storage, self._claim.thread)
        except BaseException as error:
            if isinstance(outcome, Completed | Suspended):
                outcome = self._stamp(Failed(cause=error))
            elif not isinstance(error, ClaimLostError):
                logger.warning("The end of run %s was not stored: %s", self.id, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        def clean_up() -> None:
            if self._claim:
                self.registry.storage.drop(self._claim, self)
            self.lifecycle.cancel_timers()
            self.registry.remove(self)
            self.broadcaster.end(outcome)
            self.finished.set()
            self.lifecycle.take("end")

        despite_interrupts(clean_up)

    def result(self) -> Any:
        """Return the output, or raise the exception that stands for the outcome."""
        outcome = self.broadcaster.outcome
        if isinstance(outcome, Completed):
            return outcome.output
        error = error_of(outcome) if outcome else None
        assert error is not None
        raise error


def callers(scope: Any) -> Iterator[Any]:
    """`scope`, the `Scope` whose code started its run, and so on outwards."""
    while scope:
        yield scope
        scope = scope._run.caller
