"""Who makes an authorised request, and what they may see of its conversation."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from agents_sync._log import logger
from agents_sync.agent.inspection import holding_output
from agents_sync.codec import encode
from agents_sync.compose.runnable import Runnable
from agents_sync.conversations import Conversation, StoredFile, ThreadStatus, latest, phase
from agents_sync.errors import ConfigurationError
from agents_sync.events import Pending
from agents_sync.model import Message
from agents_sync.web.requests import Request
from agents_sync.web.reveal import Reveal, pending_json
from agents_sync.web.routes.options import Options
from agents_sync.web.routes.records import history_json, shown_files, status_json
from agents_sync.web.sse.frames import Encoder, Frame, Json


@dataclass(frozen=True)
class Visitor:
    """One request's view of a conversation. Its methods block on the store."""

    agent: Runnable[Any, Any]
    options: Options
    request: Request
    conversation: Conversation

    @cached_property
    def name(self) -> str | None:
        """What `answered_by` calls them."""
        name: object = self.options.answered_by and self.options.answered_by(self.request.native)
        if not isinstance(name, str | None):
            raise ConfigurationError(
                f"answered_by returned a {type(name).__name__}. It must return a string."
            )
        return name

    def may_answer(self, item: Pending) -> bool:
        ask = self.options.may_answer
        verdict: object = ask is None or ask(self.request.native, item)
        if inspect.iscoroutine(verdict):  # It would count as true.
            verdict.close()
            raise ConfigurationError("may_answer returns a bool, and cannot be `async def`.")
        return bool(verdict)

    def version(self) -> str:
        """A text that changes whenever the status or the history does. It costs one row's read."""
        return _version(self.conversation.row())

    def status(self) -> tuple[ThreadStatus, Json]:
        """The conversation's status, and the browser's form of it."""
        # The version is read first, so that a change between the two reads is not missed.
        row, status, options = self.conversation.row(), self.conversation.status(), self.options
        detailed = bool(options.manage_threads or options.page)
        data = status_json(status, self.pending_json(status.pending), detailed=detailed)
        head = latest(row)
        if detailed and head and head.own:  # The application's ids are its own.
            data["request_id"] = None
        return status, {**data, "turn": head.turn if head else 0, "version": _version(row)}

    def history_json(self, messages: Sequence[Message]) -> list[Json]:
        held = holding_output(self.agent)
        return history_json(messages, self.options.reveal, held, self.agent.name)

    def files(self) -> Iterator[StoredFile]:
        return shown_files(self.conversation.history(), self.options.reveal)

    def pending_json(self, pending: Sequence[Pending]) -> list[Json]:
        asks, reveal = self.options.may_answer is not None, self.options.reveal
        return [
            pending_json(item, reveal, self.may_answer(item) if asks else None) for item in pending
        ]

    def encoder(self, protocol: Encoder) -> Encoder:
        """`protocol`, with pending items that say whether this visitor may answer them."""
        if self.options.may_answer is None:
            return protocol
        shown = self.request.for_later(self.pending_json)
        return _MayAnswerEncoder(protocol, self.options.reveal, shown)


def _version(row: Any) -> str:
    facts = [row.incarnation, row.last_seq, row.inbox_version, row.title, phase(row)]
    return hashlib.sha256(encode(facts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _MayAnswerEncoder(Encoder):
    protocol: Encoder
    reveal: Reveal
    pending_json: Callable[[Sequence[Pending]], list[Json]]

    def blocks(self, frames: Sequence[Frame]) -> bool:
        return bool(frames and frames[-1].pending) or self.protocol.blocks(frames)

    def encode(self, frames: Sequence[Frame]) -> bytes:
        if frames and (last := frames[-1]).pending:
            try:
                pending = self.pending_json(last.pending)
            except Exception:  # The stream must still end.
                logger.exception("may_answer failed")
                pending = [pending_json(item, self.reveal, False) for item in last.pending]
            frames = [*frames[:-1], last._replace(data={**last.data, "pending": pending})]
        return self.protocol.encode(frames)
