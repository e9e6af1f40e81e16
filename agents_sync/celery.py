"""Running submitted turns on Celery's workers. This module does not import Celery itself."""

import weakref
from typing import Any

from agents_sync._log import logger
from agents_sync.conversations.managed_queue import ManagedQueue, QueueHost
from agents_sync.errors import ConfigurationError, StoreError, TenantMismatchError

__all__ = ["CeleryQueue"]

# A project's own limit, often a minute, suits its other tasks and would fail a long turn. Celery
# has no value for "no limit", so a turn gets a day.
_TIME_LIMIT = 24 * 3600

# Celery would silently keep the first of two tasks that have one name.
_names: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class CeleryQueue(ManagedQueue):
    """The `queue=` of one `Runtime`. `app` is a `celery.Celery`.

    It declares two tasks: `<name>.work`, which runs one thread's turn, and `<name>.sweep`, for
    Celery beat. A message holds only a thread's and a tenant's id. It is acknowledged once the
    turn has stopped, so it comes again if the worker is killed.

    Route the tasks with Celery's `task_routes`. A turn may take a day, whatever `task_time_limit`
    is; change that with `task_annotations`. A second runtime on one app needs its own `name`.
    """

    def __init__(self, app: Any, *, name: str = "agents_sync") -> None:
        if isinstance(app, type) or not hasattr(app, "send_task"):
            raise ConfigurationError(
                "CeleryQueue takes your Celery app, as in CeleryQueue(Celery(broker=url))."
            )
        if name in (taken := _names.setdefault(app, set())):
            raise ConfigurationError(
                f"This Celery app already has a CeleryQueue named {name!r}. Give each runtime's "
                "queue its own name=."
            )
        taken.add(name)
        self._host: QueueHost | None = None

        def work(task: Any, thread_id: str, tenant_id: str | None) -> None:
            # An eager task would be retried at once, and so for ever.
            if self._work(thread_id, tenant_id) and not task.request.is_eager:
                raise task.retry(countdown=self._served.lease / 3)

        def sweep() -> int:
            return self._served.sweep()

        options = {"shared": False, "ignore_result": True}
        app.task(name=f"{name}.sweep", **options)(sweep)
        self._task = app.task(
            name=f"{name}.work",
            bind=True,
            acks_late=True,
            reject_on_worker_lost=True,
            max_retries=None,  # The runtime fails a turn that keeps killing its worker.
            soft_time_limit=_TIME_LIMIT,
            time_limit=_TIME_LIMIT + 60,
            **options,
        )(work)

    def __call__(self, thread_id: str, tenant_id: str | None) -> None:
        """Blocks on the broker, and raises if that is down."""
        self._task.apply_async((thread_id, tenant_id))

    def _attach(self, host: QueueHost) -> None:
        if self._host is not None:
            raise ConfigurationError(
                "A CeleryQueue serves one runtime. Make another, with its own name=."
            )
        self._host = host

    @property
    def _served(self) -> QueueHost:
        if self._host is None:
            raise ConfigurationError(
                "This CeleryQueue has no runtime. Pass it as Runtime(queue=...), in a module that "
                "workers import."
            )
        return self._host

    def _work(self, thread_id: str, tenant_id: str | None) -> bool:
        """Run the turn. Returns whether to retry, since a worker that may be dead still holds it.

        A turn that waits for a `Limit(running=)` place is not retried, because it is sent again
        when there is one. Otherwise every sweep would add a message that is retried for ever.
        """
        try:
            status = self._served.work(thread_id, tenant_id)
            if status and status.state == "interrupted":  # Its lease may only just have run out.
                status = self._served.work(thread_id, tenant_id)
        except TenantMismatchError:  # The thread was deleted, and its id used again.
            return False
        except StoreError as error:
            logger.warning("Thread %r waits for the store: %s", thread_id, error)
            return True
        return status is not None and (
            status.state == "running" or status.cancel_reason == "shutdown"
        )
