"""All that the web layer reads of sessions and runtimes beyond their public names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from agents_sync.compose.runnable import Runnable
from agents_sync.compose.structure import walk
from agents_sync.compose.wrap import Wrap
from agents_sync.errors import ThreadNotFoundError
from agents_sync.events import DurableEvent
from agents_sync.runtime.engine import Storage
from agents_sync.runtime.records import read_events, read_head
from agents_sync.runtime.runtime import Runtime
from agents_sync.runtime.session import Session
from agents_sync.store.base import ThreadRow
from agents_sync.web.grace import Mark


def storage_of(runtime: Runtime) -> Storage:
    """Raises `ConfigurationError` if it has no store."""
    return runtime._engine.storage


@dataclass(frozen=True)
class Thread:
    """A stored thread, as one tenant sees it. Its methods block on the store."""

    storage: Storage
    id: str
    tenant_id: str | None

    @property
    def mark(self) -> Mark:
        return Mark(self.storage.store, self.id)

    def row(self) -> ThreadRow:
        row = self.storage.store.thread(self.id)
        if row is None:
            raise ThreadNotFoundError(f"There is no thread {self.id!r}.")
        row.check_tenant(self.tenant_id)
        return row

    def events(self, row: ThreadRow, after_seq: int) -> list[DurableEvent]:
        """The log as far as it went when `row` was read."""
        if after_seq >= row.last_seq:
            return []
        log = read_events(self.storage.store, row.incarnation, after_seq)
        return [event for event in log if event.seq <= row.last_seq]

    def is_running(self, request_id: str | None) -> bool:
        """Whether a run, in any process, is at work on that request's turn."""
        row = self.storage.store.thread(self.id) if request_id else None
        head = read_head(row.head) if row and row.held and row.tenant_id == self.tenant_id else None
        return head is not None and (head.state, head.request_id) == ("running", request_id)


@dataclass(frozen=True)
class Turn:
    """What a session is to run. Its `teachers` are the agents whose text is another's prompt."""

    thread: Thread | None
    tenant_id: str | None
    request_id: str | None
    teachers: frozenset[str]

    @classmethod
    def of(cls, session: Session[Any]) -> Self:
        job, engine = session._run.job, session._run._engine
        job.check_ids()
        thread = Thread(engine.storage, job.thread_id, job.tenant_id) if job.thread_id else None
        return cls(thread, job.tenant_id, job.request_id, frozenset(_teachers(job.member)))


def _teachers(outermost: object) -> Iterator[str]:
    assert isinstance(outermost, Runnable)
    for each in walk(outermost):
        if isinstance(each, Wrap):
            yield from (member.name for member in walk(each.members[0]))
