"""Threads and turns as the web layer sees them. Only this module reads private attributes."""

import time
from dataclasses import dataclass
from typing import Any, Self

from agents_sync.agent.agent import Agent
from agents_sync.compose.runnable import Runnable
from agents_sync.compose.structure import walk
from agents_sync.errors import StoreError
from agents_sync.events import DurableEvent
from agents_sync.runtime.concurrency.workers import logger
from agents_sync.runtime.persistence.records import read_events, read_head
from agents_sync.runtime.persistence.storage import Storage
from agents_sync.runtime.runtime import Runtime
from agents_sync.runtime.session import Session
from agents_sync.store import rules
from agents_sync.store.base import ThreadRow
from agents_sync.web import marks

_FIRST_COMMIT_SECONDS = 5.0
_LOOK_SECONDS = 0.05


def storage_of(runtime: Runtime) -> Storage:
    """Raises `ConfigurationError` if it has no store."""
    return runtime._registry.storage


@dataclass(frozen=True)
class Thread:
    """A stored thread, as one tenant sees it. Its methods block on the store."""

    storage: Storage
    id: str
    tenant_id: str | None

    def row(self) -> ThreadRow:
        row = self.storage.store.thread(self.id)
        if row is None:
            raise rules.not_found(self.id)
        row.check_tenant(self.tenant_id)
        return row

    def events(self, row: ThreadRow, after_seq: int) -> list[DurableEvent]:
        """The log as far as it went when `row` was read."""
        if after_seq >= row.last_seq:
            return []
        log = read_events(self.storage.store, row.incarnation, after_seq)
        return [event for event in log if event.seq <= row.last_seq]

    def has_taken(self, request_id: str) -> bool:
        """Whether the latest turn is that request's, and needs no new run.

        A run's request is unknown until its first commit, so this waits a while for that.
        """
        limit = time.monotonic() + _FIRST_COMMIT_SECONDS
        while (row := self.storage.store.thread(self.id)) and row.tenant_id == self.tenant_id:
            head = read_head(row.head)
            if head and head.state == "running":
                return row.held and head.request_id == request_id
            if not row.held:
                return head is not None and head.request_id == request_id and head.state != "failed"
            if time.monotonic() > limit:
                break
            time.sleep(_LOOK_SECONDS)
        return False

    def is_marked(self) -> bool:
        """Whether a browser may be following it from another process. This sweeps all marks."""
        try:
            watched = marks.sweep(self.storage.store)
            row = self.storage.store.thread(self.id) if watched else None
        except StoreError as error:
            logger.warning("Could not see who follows thread %r: %s", self.id, error)
            return True  # if the store stays away, the run loses its claim
        return row is not None and row.incarnation in watched


@dataclass(frozen=True)
class Turn:
    """What a session is to run."""

    thread: Thread | None
    tenant_id: str | None
    request_id: str | None

    @classmethod
    def of(cls, session: Session[Any]) -> Self:
        job, engine = session._run.request, session._run.registry
        job.check_options()
        thread = Thread(engine.storage, job.thread_id, job.tenant_id) if job.thread_id else None
        return cls(thread, job.tenant_id, job.request_id)


def holding_output(outermost: Runnable[Any, Any]) -> frozenset[str]:
    """The agents that show no text but a checked answer. A handoff passes that rule on."""
    agents = [each for each in walk(outermost) if isinstance(each, Agent)]
    return frozenset(each.name for agent in agents if agent._hold_output for each in walk(agent))
