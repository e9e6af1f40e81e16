"""Turns that are stored by one process and run by another. The store says what there is to do.

The user's queue only carries a hint that a thread has a turn. So a message that comes twice does
no harm, and `sweep` makes up for one that never comes.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from agents_sync import errors
from agents_sync._log import logger
from agents_sync.conversations.cancelling import end_turn
from agents_sync.conversations.records import read_head
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.frozen import frozen
from agents_sync.kernel.context import Member
from agents_sync.kernel.journal import TaskResult
from agents_sync.kernel.registry import Registry
from agents_sync.kernel.request import RunRequest
from agents_sync.kernel.run import Run
from agents_sync.kernel.turn import run_turn
from agents_sync.store.base import ThreadRow

#: A turn fails once this many of its workers have died or exited in a row, with no task finished.
MAX_CRASHES = 4


@frozen()
class _Registered:
    runnable: Member[Any, Any]
    context: Callable[[ThreadStatus], object] | None


class TurnQueue:
    def __init__(self, send: Callable[[str, str | None], object] | None) -> None:
        if send is not None and not callable(send):
            raise errors.ConfigurationError(
                "queue is a function of (thread_id, tenant_id), such as CeleryQueue(app)."
            )
        self._send = send
        self.registered: dict[str, _Registered] = {}

    def register(
        self, runnable: Member[Any, Any], context: Callable[[ThreadStatus], object] | None
    ) -> None:
        if not hasattr(runnable, "_shape") or not (context is None or callable(context)):
            raise errors.ConfigurationError(
                "register takes an agent, operator or graph, and as context= a function of the "
                "thread's status."
            )
        known = self.registered.get(runnable.name)
        if known and known.runnable is not runnable:
            raise errors.ConfigurationError(
                f"Another runnable is registered as {runnable.name!r}. Give each its own name."
            )
        self.registered[runnable.name] = _Registered(runnable, context)

    def submit(self, run: Run) -> None:
        """Make a run that only stores its request, and then tell the queue."""
        with suppress(errors.RunSuspendedError):  # That is how such a run ends.
            run.invoke()
        if self._send and (thread_id := run.request.thread_id):
            try:
                self._send(thread_id, run.request.tenant_id)
            except Exception:
                logger.exception("The queue failed. Thread %r waits for the next sweep", thread_id)

    def work(self, registry: Registry, row: ThreadRow) -> None:
        head = read_head(row.head)
        if row.held or head is None or not head.is_unfinished:
            return
        if row.cancel_requested:  # Its worker died first, and a new claim would clear the flag.
            end_turn(registry.storage, row)
            return
        registered = self.registered.get(head.agent_id)
        if registered is None:
            raise errors.ConfigurationError(
                f"Thread {row.thread_id!r} has a turn of {head.agent_id!r}, which this worker does "
                "not know. Call runtime.register(...) with it, in a module that workers import."
            )
        request = RunRequest(
            member=registered.runnable,
            kind="work",
            thread_id=row.thread_id,
            tenant_id=row.tenant_id,
            timeout=head.timeout,
        )
        run = Run(registry, request, partial(_run_as_worker, registered, status_of(row)))
        try:
            run.invoke()
        except (errors.RunSuspendedError, errors.RunCancelledError):
            pass
        except Exception as error:
            if error is run.refusal:
                if isinstance(error, errors.ThreadBusyError | errors.ThreadNotFoundError):
                    return
                if not isinstance(error, errors.ThreadStateError):
                    raise
                end_turn(registry.storage, row, error)  # No worker with this code can go on.
            logger.exception("The turn on thread %r failed", row.thread_id)

    def sweep(self, registry: Registry) -> int:
        storage, count = registry.storage, 0
        waited = (time.time() - storage.lease, "") if self._send else None
        for row in chain(
            storage.rows(all_tenants=True, state="queued", before=waited),
            storage.rows(all_tenants=True, state="interrupted"),
            storage.rows(all_tenants=True, state="cancelled", cancel_reason="shutdown"),
        ):
            head = read_head(row.head)
            if head and head.agent_id in self.registered:
                count += 1
                if self._send:
                    self._send(row.thread_id, row.tenant_id)
                else:
                    self.work(registry, row)
        return count


def _run_as_worker(registered: _Registered, status: ThreadStatus, run: Run) -> TaskResult:
    """The body of a worker's run. The attempt is stored before any user's code can crash."""
    run.commit_opening()
    head = run.journal.head
    if head and head.crashes >= MAX_CRASHES:
        raise errors.ClaimLostError(
            f"{head.crashes} workers in a row died at the same point of this turn. Find out why, "
            "then recover the thread."
        )
    if registered.context:
        run.request = replace(run.request, context=registered.context(status))
    return run_turn(run)
