"""Running many rows on a few workers, and giving their outcomes in order.

The caller's thread reads the inputs, since a cursor or a queryset belongs to it. It starts the
workers as they are needed, and ends them when the loop is over or is left.
"""

import queue
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from typing import Any

from agents_sync._concurrency.waits import Latch, Wakeup, wait_all
from agents_sync._concurrency.workers import calling_scope, spawn
from agents_sync.checks import check_id, check_limit, own_copy
from agents_sync.compose.mapping.progress import Tally, showing
from agents_sync.compose.mapping.resuming import SavedRows
from agents_sync.compose.structure import Node
from agents_sync.errors import (
    ConfigurationError,
    InputError,
    LimitExceededError,
    ProviderError,
    StoreError,
)
from agents_sync.events import Completed, Failed
from agents_sync.frozen import copy_with
from agents_sync.kernel.request import RunRequest
from agents_sync.kernel.run import Run
from agents_sync.kernel.turn import run_turn
from agents_sync.model.cancel import on_cancel_inline
from agents_sync.model.retrying import LONGEST_WAIT, outlasts_rate_limits
from agents_sync.runtime import Runtime

#: How many later rows may finish while an earlier, slow one is still running.
MAX_AHEAD = 10_000
#: How long leaving the loop waits for rows to stop. A tool cannot be interrupted.
_STOP_SECONDS = 2.0
#: How often to look whether another process has freed a `Limit(running=)` place.
_PLACE_SECONDS = 0.25


def stops_every_row(error: BaseException) -> bool:
    """Whether a failure is not one row's own, so that the rest would fail in the same way."""
    if isinstance(error, ProviderError):
        is_lasting = error.kind in ("auth", "quota") or error.status == 404
        return is_lasting or (error.retry_after or 0) > LONGEST_WAIT
    if isinstance(error, LimitExceededError):
        return error.retry_at is not None
    return isinstance(error, ConfigurationError)


def cancelled_with_caller(run: Run) -> AbstractContextManager[object]:
    """Cancel `run` with the run whose code is calling, even if that has been cancelled already.

    `Run.cancelled_with_caller` spares a run that begins later, which may be its caller's clean-up.
    """
    outer = calling_scope.get()
    return (
        on_cancel_inline(outer.token, lambda: run.cancel("abandoned")) if outer else nullcontext()
    )


@dataclass(slots=True)
class _Row:
    input: Any
    #: The turn's input. With `resume=` it is a copy, so the caller cannot change it after `key`.
    query: Any
    #: What it is saved under, with `resume=`.
    key: str = ""
    outcome: Any = None


class Pool:
    """One call of `map`. Making it checks the arguments, and `outcomes` does the work."""

    def __init__(
        self,
        runnable: Node,
        runtime: Runtime,
        request: RunRequest,
        inputs: Iterable[Any],
        concurrency: int,
        resume: str | None,
    ) -> None:
        if isinstance(inputs, str | bytes) or hasattr(inputs, "columns"):
            raise InputError(
                f"map takes a list or an iterator of inputs, not one {type(inputs).__name__}. "
                "From a data frame, pass a column or its records."
            )
        self._inputs, self._concurrency = (
            inputs,
            check_limit("concurrency", concurrency, InputError),
        )
        check_id("resume", resume)
        request.check_options()
        self._request, self._runtime = request, runtime
        self._saved = (
            None if resume is None else SavedRows(runnable, runtime._store, resume, request)
        )
        self._tally = Tally()
        self._waiting: queue.Queue[_Row | None] = queue.Queue()
        self._workers: list[Latch] = []
        self._row_ended, self._place_freed = Wakeup(), Wakeup()
        # Held while a row waits for a `Limit(running=)` place, so that later rows do not take it.
        self._admission = threading.Lock() if self._runtime._limits else nullcontext()
        # Guards the tally and all below. Checking `_stop` and adding a run in one hold means
        # that no run begins after the others have been cancelled.
        self._lock = threading.Lock()
        self._running: set[Run] = set()
        self._ended = 0
        #: The error after which no more rows may begin.
        self._stop: BaseException | None = None

    # In the caller's thread

    def outcomes(self) -> Generator[tuple[Any, Any], None, None]:
        inputs = iter(self._inputs)
        with ExitStack() as stack:
            if self._saved:
                stack.enter_context(self._saved)
            total = length_hint(inputs) or length_hint(self._inputs) or None
            stack.enter_context(showing(self._request.member.name, total, self._tally))
            stack.callback(self._close)
            for row in self._in_order(inputs):
                yield row.input, row.outcome

    def _in_order(self, inputs: Iterator[Any]) -> Iterator[_Row]:
        rows: deque[_Row] = deque()
        read, busy = 0, 2 * self._concurrency  # Each worker has a row, and one to go on to.
        #: What reading the inputs has raised. The rows before it still get their outcomes.
        end: Exception | None = None
        while (rows or end is None) and self._stop is None:
            # A loop that is slower than the workers does not pay for rows that it may never reach.
            is_ready = bool(rows and rows[0].outcome)
            room = busy if is_ready else MAX_AHEAD
            if end is None and len(rows) < max(room, busy) and read - self._ended < busy:
                try:
                    input = next(inputs)
                except Exception as error:
                    end = error
                else:
                    rows.append(self._begin(input))
                    read += 1
            elif is_ready:
                yield rows.popleft()
            else:
                self._row_ended.wait()
        if self._stop is not None:
            while self._ended < read:  # What is under way has been paid for.
                self._row_ended.wait()
            while rows and not isinstance(rows[-1].outcome, Completed):
                rows.pop()
            yield from rows
            raise self._stop
        if end and not isinstance(end, StopIteration):
            raise end

    def _begin(self, input: Any) -> _Row:
        row = _Row(input, input)
        if self._saved:
            try:
                row.key, row.query = self._saved.key(input), own_copy(input)
            except InputError as error:
                return self._end(row, Failed(cause=error))
            if outcome := self._saved.find(row.key):
                self._tally.resumed += 1
                return self._end(row, outcome)
        if len(self._workers) < self._concurrency:
            ended = Latch()
            self._workers.append(ended)
            spawn("map", partial(self._work, ended))
        self._waiting.put(row)
        return row

    def _close(self) -> None:
        with self._lock:
            self._stop = self._stop or GeneratorExit()
            running = list(self._running)
        for run in running:
            run.cancel("abandoned")
        self._place_freed.set()
        for _ in self._workers:
            self._waiting.put(None)
        wait_all([ended.wait for ended in self._workers], _STOP_SECONDS)

    # On a worker

    def _work(self, ended: Latch) -> None:
        outlasts_rate_limits.set(True)
        try:
            while row := self._waiting.get():
                try:
                    self._do(row)
                except BaseException as error:
                    self._halt(error)
                    self._end(row, Failed(cause=error))
        finally:
            ended.set()

    def _do(self, row: _Row) -> None:
        with self._admission:
            run = self._admitted(row.query)
        if not run.refusal:
            with cancelled_with_caller(run):
                run.consumers.start()
                run_turn(run)
            run.broadcaster.ended.wait()
            run.consumers.wait_for_listeners()
            self._place_freed.set()
        outcome = run.broadcaster.outcome
        if isinstance(outcome, Failed) and (stops_every_row(outcome.cause) or run.registry.closed):
            self._halt(outcome.cause)
        elif isinstance(outcome, Completed) and self._saved:
            try:
                self._saved.save(row.key, outcome)
            except StoreError as error:  # Going on would pay for rows that cannot be kept.
                self._halt(error)
        self._end(row, outcome, run)

    def _admitted(self, input: Any) -> Run:
        """A run that has been opened or refused. Raises once no more rows may begin."""
        while True:
            if outer := calling_scope.get():
                outer.token.check()
            run = self._runtime._new_run(copy_with(self._request, input=input))
            with self._lock:
                if self._stop is not None:
                    raise self._stop
                self._running.add(run)
            try:
                if run.take_start(in_this_thread=False):
                    run.open()
            except Exception as error:
                if isinstance(error, LimitExceededError) and error.retry_at is None:
                    with self._lock:
                        self._running.discard(run)
                    self._place_freed.wait(_PLACE_SECONDS)
                    continue
            return run

    def _halt(self, error: BaseException) -> None:
        with self._lock:
            if self._stop is None:
                self._stop = error

    def _end(self, row: _Row, outcome: Any, run: Run | None = None) -> _Row:
        with self._lock:
            row.outcome = outcome
            self._ended += 1
            completed = isinstance(outcome, Completed)
            if completed or self._stop is None:  # A row that was stopped has not failed.
                self._tally.add(completed, run.journal.spent.cost() if run else None)
            if run:
                self._running.discard(run)
        self._row_ended.set()
        return row
