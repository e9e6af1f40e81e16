"""Part of a run, on workers of its own. The calling thread starts them and waits for them."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from agents_sync.model import CancelToken
from agents_sync.runtime.answers import Suspension
from agents_sync.runtime.workers import spawn

if TYPE_CHECKING:
    from agents_sync.runtime.run import Run

T = TypeVar("T")
Work = Callable[[CancelToken], T]

MAX_WORKERS = 64


class GaveUp(Exception):
    """The workers outlasted their time, and have been left to end by themselves."""


def fan_out(
    run: "Run", token: CancelToken, jobs: Sequence[Work[T]], limit: int = MAX_WORKERS
) -> list[T]:
    """Do the jobs, `limit` at a time. A lone one needs no worker."""
    if len(jobs) == 1:
        return [jobs[0](token)]
    return on_workers(run, token, jobs, limit)


def on_workers(
    run: "Run",
    parent: CancelToken,
    jobs: Sequence[Work[T]],
    limit: int = MAX_WORKERS,
    timeout: float | None = None,
) -> list[T]:
    """The first failure cancels the other jobs, and is raised once they have stopped."""
    token = CancelToken()
    waiting = deque(enumerate(jobs))
    results: dict[int, T] = {}
    suspensions: dict[int, Suspension] = {}
    failures: list[BaseException] = []

    def do(index: int, job: Work[T]) -> None:
        try:
            results[index] = job(token)
        except Suspension as suspension:
            suspensions[index] = suspension

    def work() -> None:
        while not failures:
            try:
                index, job = waiting.popleft()
            except IndexError:
                return
            try:
                with run.on_worker():
                    do(index, job)
            except BaseException as error:
                failures.append(error)
                token.cancel()

    workers: list[threading.Thread] = []
    with parent.on_cancel(token.cancel):
        try:
            for _ in range(min(limit, len(jobs))):
                workers.append(spawn("worker", work))
            for worker in workers:
                worker.join(timeout)
        except BaseException:
            token.cancel()
            if timeout is None:
                run.stragglers += workers
            raise
    if any(worker.is_alive() for worker in workers):
        token.cancel()
        raise GaveUp
    if failures:
        raise failures[0]
    if suspensions:
        raise Suspension(item for _, each in sorted(suspensions.items()) for item in each.pending)
    return [results[index] for index in range(len(jobs))]
