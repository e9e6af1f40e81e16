"""`Run`: how one run starts, is stopped and ends. `turn.py` shows the order of the calls.

A run executes in the caller of `invoke`, or on the one worker that `start` makes for it. Any other
thread may `cancel` or `fail` it. `lifecycle.py` settles the races between them.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from agents_sync._concurrency import event_loop, forks, workers
from agents_sync._concurrency.interrupts import SHUTDOWN
from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.workers import WorkerContext, calling_scope, spawn
from agents_sync._log import logger
from agents_sync.errors import (
    ClaimLostError,
    DeadlineExceededError,
    GuardrailError,
    StoreError,
    UsageError,
)
from agents_sync.events import Cancelled, Completed, DurableEvent, Failed, Outcome, Suspended
from agents_sync.events.outcomes import CancelReason, error_of
from agents_sync.frozen import copy_with
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.journal import Journal, TaskResult, new_id
from agents_sync.kernel.lifecycle import Lifecycle
from agents_sync.kernel.request import RunRequest
from agents_sync.model import CancelToken, Message, ModelClient
from agents_sync.model.cancel import Interrupted, on_cancel_inline
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.listeners import AnyListener, Consumers, Subscription
from agents_sync.streaming.mailbox import MailboxPolicy

E = TypeVar("E", bound=Outcome)

# How long a stopped session holds its outcome back, for a tool to notice the stop.
_TOOL_GRACE_SECONDS = 0.05
# How long it does so for anything else that cannot be interrupted, such as a name lookup.
_GRACE_SECONDS = 1.0

_CANNOT_SUSPEND = (
    "The run must wait for an approval or a reply, but it has no thread to wait in. "
    "Pass thread_id=, with a Runtime that has a store."
)


class Policy(Protocol):
    """What a `Runtime` applies to every run. `hooks/policy.py` implements it."""

    @property
    def worker_contexts(self) -> tuple[WorkerContext, ...]: ...

    @property
    def listeners(self) -> Sequence[tuple[AnyListener, MailboxPolicy]]: ...

    @property
    def middleware(self) -> tuple[Any, ...]: ...

    def guard_input(self, task: Any, input: Any) -> Any: ...

    def answer_message(self, root: Any, output: Any) -> Message: ...

    def accounted(self, scope: Any, client: ModelClient) -> ModelClient: ...


@dataclass(eq=False, repr=False)
class Registry:
    """One runtime's runs in this process, so that closing it can wait for them and stop them.

    It has no lock, so that a signal handler can close it. `add` writes `runs` before it reads
    `closed`, and `close` does the reverse. So no run starts unseen by `close`.
    """

    policy: Policy
    origin: forks.Origin = field(default_factory=forks.Origin)
    runs: set["Run"] = field(default_factory=set)
    closed: bool = False
    _when_idle: Callable[[], object] | None = None

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This runtime has been closed. Make a new Runtime.")

    def add(self, run: "Run") -> None:
        self.runs.add(run)
        self.check_open()

    def remove(self, run: "Run") -> None:
        self.runs.discard(run)
        if self._when_idle and not self.runs:
            self._when_idle()

    def close(self) -> set["Run"]:
        """Refuse new runs, and return those under way."""
        self.closed = True
        return self.runs.copy()

    def when_idle(self, action: Callable[[], object]) -> None:
        """Call `action` now, or else when the last run ends. It may be called more than once."""
        self._when_idle = action
        if not self.runs:
            action()


class Run:
    """One execution of a runnable, from its admission to its outcome."""

    def __init__(self, registry: Registry, request: RunRequest, journal: Journal) -> None:
        self.id = new_id()
        self.registry = registry
        self.request = request
        self.journal = journal
        self.token = CancelToken()
        # With a reference cycle, the run's files would stay in memory until a garbage collection.
        self.broadcaster = Broadcaster(on_stall=partial(_stalled, weakref.ref(self)))
        self.consumers = Consumers(self.broadcaster)
        self.lifecycle = Lifecycle(self.broadcaster)
        #: Set once the journal is closed, which can be after the outcome has been sent.
        self.finished = Latch()
        #: The `Scope` whose code started this run, if another run's did.
        self.caller: Any = None
        #: One marker for each tool or hook that is running. Such code cannot be interrupted.
        self.in_user_code: set[object] = set()
        #: For each worker that Ctrl-C left running, a latch that it sets as it ends.
        self.stragglers: list[Latch] = []
        #: Objects that other packages keep for the length of the run, by their class.
        self.extensions: dict[type, Any] = {}
        self.callers_loop = event_loop.NO_LOOP
        self.error_at_start: BaseException | None = None
        self.origin = forks.Origin()
        self._worker_contexts = registry.policy.worker_contexts
        self._invoker: int | None = None  # The thread that called `invoke`.
        #: The error of the run's time-out, once that has passed.
        self.timed_out: DeadlineExceededError | None = None

    @property
    def stopping(self) -> bool:
        return self.lifecycle.outcome is not None

    @property
    def refusal(self) -> BaseException | None:
        """The error with which the request was refused, unless the run was cancelled first."""
        outcome = self.lifecycle.outcome
        refused = isinstance(outcome, Failed) and outcome.cause is self.error_at_start
        return self.error_at_start if refused else None

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the run."""
        return self.origin.inherited

    @property
    def is_caller(self) -> bool:
        """Whether the current call comes from the run's own code, which must not wait for it."""
        within = any(scope._run is self for scope in callers(calling_scope.get()))
        return within or self._invoker == threading.get_ident()

    # Starting

    def cancelled_with_caller(self) -> AbstractContextManager[object]:
        """Within the block, cancelling the run whose code is calling cancels this one too."""
        outer = calling_scope.get()
        nested = outer and not (outer._run.stopping or outer._run.inherited)
        if not nested:
            return nullcontext()
        return on_cancel_inline(outer.token, lambda: self.cancel("abandoned"))

    def take_start(self, *, in_this_thread: bool) -> bool:
        """Return whether this is the one call that starts the run."""
        if in_this_thread:
            self._invoker = threading.get_ident()
        if is_starter := self.lifecycle.take("start"):
            self.caller = calling_scope.get()
            self._worker_contexts += workers.ambient_contexts.get()
        return is_starter

    def open(self) -> None:
        """Check the request and open the journal, unless that has been done. Nothing is written.

        Raises if the request is refused. A repeated request ends here, with its earlier outcome.
        """
        try:
            if self.lifecycle.take("admit"):
                self.registry.add(self)
                self.request.check_options()
                if (timeout := self.request.timeout) is not None:
                    self.lifecycle.after(timeout, self._time_out)
                with self.journal.limit_waits(self):
                    if earlier_outcome := self.journal.open(self):
                        return self._skip(earlier_outcome)
                for listener, policy in self.registry.policy.listeners:
                    self.consumers.subscribe(listener, policy)
                self.lifecycle.take("admitted")
        except BaseException as error:
            if self.timed_out and isinstance(error, StoreError):
                self._refuse(self.timed_out)
                raise self.timed_out from error
            self._refuse(error)
            raise

    def admit(self) -> bool:
        """Open the run if its starter has not, and return whether this thread is to execute it."""
        self.open()
        return self.lifecycle.take("execute")

    # Executing

    def on_worker(self) -> AbstractContextManager[None]:
        return workers.within(self._worker_contexts)

    @contextmanager
    def executing(self) -> Iterator[None]:
        """Wrap the run's own code in its worker contexts, and tell the journal that it begins."""
        reset = calling_scope.set(calling_scope.get())
        try:
            context = nullcontext() if self._invoker else self.on_worker()
            with context, self.journal.limit_waits(self):
                self.journal.before_executing(self)
                yield
        finally:
            calling_scope.reset(reset)

    def commit(self, durable: Sequence[DurableEvent], results: Mapping[str, TaskResult]) -> None:
        """Commit to the journal. A failure fails the run, and no error handler can catch that."""
        try:
            self.journal.commit(durable, results)
        except Exception as error:
            self.fail(error)
            raise Interrupted from error

    def complete(self, answer: TaskResult) -> None:
        journal = self.journal
        journal.answer, usage, reason = answer, journal.spent.usage(), journal.finish_reason
        cited = (answer.messages or journal.messages)[-1].sources
        self.decide(
            Completed(output=answer.value, usage=usage, finish_reason=reason, sources=cited)
        )

    def unwound(self, error: BaseException) -> None:
        """Decide the outcome that `error` stands for. Ctrl-C in `invoke` is raised again."""
        if isinstance(error, GuardrailError) and self.journal.is_block(error):
            self.journal.blocked_by = error
        if isinstance(error, Suspension) and self.request.thread_id is None:
            self.decide(Failed(cause=UsageError(_CANNOT_SUSPEND)))
        elif isinstance(error, Suspension):
            self.decide(Suspended(pending=error.pending))
        elif isinstance(error, Interrupted):
            self.cancel("requested")
        # Signals reach only the main thread. On a worker, `sys.exit()` is a tool's own doing.
        elif isinstance(error, SHUTDOWN if self._invoker else KeyboardInterrupt):
            self.cancel("shutdown")
            if self._invoker:
                raise error
        else:
            self.decide(Failed(cause=error))

    # Stopping

    def cancel(self, reason: CancelReason) -> None:
        """Stop the run, without waiting. A run that has not started never will."""
        if not self.stopping:
            self._stop(Cancelled(partial_text=self.journal.draft.text, cancel_reason=reason))

    def fail(self, error: BaseException) -> None:
        self._stop(Failed(cause=error))

    def _time_out(self) -> None:
        self.timed_out = DeadlineExceededError(
            f"The run took longer than its timeout of {self.request.timeout:g} s."
        )
        self.fail(self.timed_out)

    def _stamp(self, outcome: E) -> E:
        return copy_with(outcome, agent_id=self.request.member.name, run_id=self.id)

    def decide(self, outcome: Outcome) -> bool:
        """Offer an outcome, and return whether it was the first."""
        return self.lifecycle.decide(self._stamp(outcome))

    def _stop(self, outcome: Outcome) -> None:
        """Decide the outcome and shut the sockets down. The run unwinds in its own threads."""
        if self.inherited or not self.decide(outcome):
            return
        self.token.cancel()
        if self.lifecycle.state == "new" and self.lifecycle.take("start"):
            self._skip(outcome)
            self.consumers.start_if_possible()
        elif not self._invoker:
            with suppress(RuntimeError):  # No thread can start while Python exits.
                self._wait_for_unwinding(time.monotonic() + _GRACE_SECONDS)

    def _wait_for_unwinding(self, limit: float) -> None:
        """Send the outcome even if the run is stuck. A stored run stays open until it unwinds."""

        def check() -> None:
            if not self.in_user_code and time.monotonic() < limit:
                self._wait_for_unwinding(limit)
            elif self.request.thread_id is None:
                self.close_now()
            elif (outcome := self.lifecycle.outcome) and not self.lifecycle.is_ending:
                self.broadcaster.end(outcome)

        self.lifecycle.after(_TOOL_GRACE_SECONDS, check)

    # Ending

    def close(self) -> None:
        """Call `close_now`, once any workers that Ctrl-C left running have ended."""

        def join() -> None:
            for ended in self.stragglers:
                ended.wait()
            self.close_now()

        if not all(ended.is_set() for ended in self.stragglers):
            with suppress(RuntimeError):  # With no thread to wait in, the outcome comes first.
                spawn("worker", join).join(_TOOL_GRACE_SECONDS)
                return
        self.close_now()

    def close_now(self) -> None:
        """Make the last commit of a run that has an outcome, and end it. This can be repeated."""
        outcome = self.lifecycle.outcome
        if outcome is None:
            return
        if not (self.lifecycle.take("close") or self.lifecycle.is_mine("closing")):
            if not self.lifecycle.is_ending:  # Whoever is starting the run will end it.
                self.broadcaster.end(outcome)
            return
        try:
            with self.journal.limit_waits(self):
                timed_out = isinstance(outcome, Failed) and outcome.cause is self.timed_out
                self.journal.close(outcome, timed_out=timed_out)
        except BaseException as error:
            if isinstance(outcome, Completed | Suspended):
                outcome = self._stamp(Failed(cause=error))
            elif not isinstance(error, ClaimLostError):
                logger.warning("The end of run %s was not stored: %s", self.id, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._end(outcome)

    def abort(self, error: BaseException, joining: Sequence[Subscription] = ()) -> None:
        """End the run, from any state, because its starter is about to raise `error`."""
        self._refuse(error)
        self.cancel("shutdown")
        if self._invoker:
            self.close()
        self.consumers.start_if_possible(without=joining)

    def _refuse(self, error: BaseException) -> None:
        self.error_at_start = error
        shutdown = isinstance(error, SHUTDOWN)
        self._skip(Cancelled(cancel_reason="shutdown") if shutdown else Failed(cause=error))

    def _skip(self, outcome: Outcome) -> None:
        """End without executing. The outcome is the only event, and nothing is written."""
        lifecycle = self.lifecycle
        lifecycle.take("refuse" if lifecycle.is_mine("admitting") else "skip")
        if lifecycle.is_mine("skipping"):
            self.decide(outcome)
            self._end(lifecycle.outcome or outcome)

    def _end(self, outcome: Outcome) -> None:
        self.journal.close(None)
        self.lifecycle.cancel_timers()
        self.registry.remove(self)
        self.broadcaster.end(outcome)
        self.finished.set()
        self.lifecycle.take("end")

    def result(self) -> Any:
        """Return the output, or raise the exception that stands for the outcome."""
        outcome = self.broadcaster.outcome
        if isinstance(outcome, Completed):
            return outcome.output
        error = error_of(outcome) if outcome else None
        assert error is not None
        raise error


def _stalled(reference: "weakref.ref[Run]") -> None:
    if run := reference():
        logger.warning("Cancelling run %s: a consumer has long left its buffer full", run.id)
        run.cancel("abandoned")


def callers(scope: Any) -> list[Any]:
    """Return `scope`, then the `Scope` whose code started its run, and so on outwards."""
    found = []  # Not a generator: Python discards a Ctrl-C that comes while it closes one.
    while scope:
        found.append(scope)
        scope = scope._run.caller
    return found
