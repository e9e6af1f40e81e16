"""Runs part of a run on worker threads. The calling thread starts them and waits for them."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from agents_sync._concurrency.waits import Latch
from agents_sync._concurrency.workers import spawn
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.run import Run
from agents_sync.model import CancelToken
from agents_sync.model.cancel import Interrupted, on_cancel_inline

T = TypeVar("T")
Work = Callable[[CancelToken], T]

MAX_WORKERS = 64


class WorkersTimedOut(Exception):
    """The workers outlasted their time, and have been left to end by themselves."""


def on_workers(
    run: Run,
    parent: CancelToken,
    jobs: Sequence[Work[T]],
    limit: int = MAX_WORKERS,
    timeout: float | None = None,
) -> list[T]:
    """Do the jobs on at most `limit` workers, and return their results in order.

    The first failure cancels the other jobs, and is raised once they have stopped.
    """
    token = CancelToken()
    waiting = deque(enumerate(jobs))
    results: dict[int, T] = {}
    suspensions: dict[int, Suspension] = {}
    failures: list[BaseException] = []

    def fail(error: BaseException) -> None:
        failures.append(error)  # First, so that it precedes the errors that cancelling causes.
        token.cancel()

    def do(index: int, job: Work[T]) -> None:
        try:
            results[index] = job(token)
        except Suspension as suspension:
            suspensions[index] = suspension
        except BaseException as error:
            fail(error)  # Do it now, since a worker context may be slow to exit.
            raise

    def work(ended: Latch) -> None:
        while not failures:
            try:
                index, job = waiting.popleft()
            except IndexError:
                break
            try:
                with run.on_worker():
                    do(index, job)
            except BaseException as error:
                fail(error)
        ended.set()

    # Each worker sets a latch as it ends. `Thread.join` will not do, because in Python 3.11 a
    # Ctrl-C during it marks a running thread as ended.
    workers: list[Latch] = []
    with on_cancel_inline(parent, token.cancel):
        try:
            for _ in range(min(limit, len(jobs))):
                spawn("worker", partial(work, ended := Latch()))
                workers.append(ended)
            for ended in workers:
                ended.wait(timeout)
        except BaseException:
            token.cancel()
            if timeout is None:
                run.stragglers += workers
            raise
    if not all(ended.is_set() for ended in workers):
        token.cancel()
        raise WorkersTimedOut
    if failures:
        # A guardrail's block deletes the turn, so no failure beside it may hide it.
        causes = [each for each in failures if not isinstance(each, Interrupted)] or failures
        raise next(filter(run.journal.is_block, causes), causes[0])
    if suspensions:
        raise Suspension(item for _, each in sorted(suspensions.items()) for item in each.pending)
    return [results[index] for index in range(len(jobs))]
