"""What one authorised request may do with a conversation, in whichever protocol it came."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agents_sync import Answer, errors
from agents_sync._log import logger
from agents_sync.agent.inspection import edited, holding_output, submit_recovery
from agents_sync.codec import encode
from agents_sync.compose.base import ContinueOptions
from agents_sync.compose.runnable import Runnable
from agents_sync.conversations import Conversation, StoredFile, new_id, phase
from agents_sync.events import Pending
from agents_sync.model import File, Message
from agents_sync.sessions import Session
from agents_sync.web.replies import Refusal, is_refusal
from agents_sync.web.requests import Request
from agents_sync.web.reveal import Reveal, pending_json
from agents_sync.web.routes import uploads
from agents_sync.web.routes.options import Options
from agents_sync.web.routes.records import history_json, shown_files, status_json
from agents_sync.web.sse.frames import Encoder, Frame, Json
from agents_sync.web.sse.slots import Slots
from agents_sync.web.sse.source import Source
from agents_sync.web.sse.streams import Streams


@dataclass(frozen=True)
class Chat:
    """Its methods block on the store. Those that run something give the frames to send."""

    agent: Runnable[Any, Any]
    options: Options
    streams: Streams
    slots: Slots
    request: Request
    conversation: Conversation
    #: What a new conversation concerns.
    about: str | None

    # Reading

    def version(self) -> str:
        """A text that changes whenever the status or the history does. It costs one row's read."""
        row = self.conversation.row()
        facts = [row.incarnation, row.last_seq, row.inbox_version, row.title, phase(row)]
        return hashlib.sha256(encode(facts).encode()).hexdigest()[:16]

    def status_json(self) -> Json:
        # The version is read first, so that a change between the two reads is not missed.
        version, status, options = self.version(), self.conversation.status(), self.options
        detailed = bool(options.manage_threads or options.page)
        data = status_json(status, self.pending_json(status.pending), detailed=detailed)
        return {**data, "version": version}

    def history_json(self, messages: Sequence[Message]) -> list[Json]:
        held = holding_output(self.agent)
        return history_json(messages, self.options.reveal, held, self.agent.name)

    def files(self) -> Iterator[StoredFile]:
        return shown_files(self.conversation.history(), self.options.reveal)

    def pending_json(self, pending: Sequence[Pending]) -> list[Json]:
        asks, reveal = self.options.may_answer is not None, self.options.reveal
        return [
            pending_json(item, reveal, self._may_answer(item) if asks else None) for item in pending
        ]

    def _may_answer(self, item: Pending) -> bool:
        ask = self.options.may_answer
        verdict: object = ask is None or ask(self.request.native, item)
        if inspect.iscoroutine(verdict):  # It would count as true.
            verdict.close()
            raise errors.ConfigurationError("may_answer returns a bool, and cannot be `async def`.")
        return bool(verdict)

    def encoder(self, protocol: Encoder) -> Encoder:
        """`protocol`, with pending items that say whether this request's user may answer them."""
        if self.options.may_answer is None:
            return protocol
        return _MayAnswerEncoder(
            protocol, self.options.reveal, self.request.for_later(self.pending_json)
        )

    # Running

    def attachments(self, given: object) -> list[File]:
        """The files that a request's body describes."""
        if given and not self.options.uploads:
            raise Refusal(403, "forbidden", "This server takes no files. Send only text.")
        listed = [] if given is None else given
        return uploads.attachments(listed, self.files, self.options.max_upload)

    def start(
        self, input: object, request_id: Any, files: Sequence[File], keep_turns: int | None
    ) -> Source | None:
        """Run a turn. With `keep_turns`, it takes the place of the turns after that many."""
        turn: Json = {
            "thread_id": self.conversation.thread_id,
            "request_id": request_id,
            "attachments": files,
        }
        turn |= {"keep_turns": keep_turns, "about": self.about, **self._run_options()}
        if self.options.submit:
            return self._submit_turn(input, turn)
        return self._run(self.agent.session(input, **turn))

    def _submit_turn(self, input: object, turn: Json) -> Source | None:
        request_id = turn["request_id"] or new_id()
        try:
            self.agent.submit(input, **{**turn, "request_id": request_id})
        except errors.ThreadBusyError:
            if not self.conversation.has_taken(request_id):
                raise
        except Exception as error:
            # The turn may have ended already, as when a guardrail blocks it. Its stream says so.
            if is_refusal(error) or not self.conversation.turn(request_id):
                raise
            if not isinstance(error, errors.GuardrailError | errors.RunCancelledError):
                logger.exception("The turn on thread %r failed", self.conversation.thread_id)
        return self.streams.follow(self.conversation, turn=self.conversation.turn(request_id))

    def answer(self, answers: Sequence[Answer]) -> Source | None:
        conversation, options = self.conversation, self.options
        if options.may_answer:
            self._check_may_answer(answers)
        if options.answered_by:
            name: object = options.answered_by(self.request.native)
            if not isinstance(name, str | None):
                raise errors.ConfigurationError(
                    f"answered_by returned a {type(name).__name__}. It must return a string."
                )
            answers = [replace(answer, by=name) for answer in answers]
        if not options.submit:
            return self._run(
                self.agent.resume_session(conversation.thread_id, answers, **self._run_options())
            )
        self.agent.submit_answers(conversation.thread_id, answers, **self._queue_options())
        return self.streams.follow(conversation)

    def _check_may_answer(self, answers: Sequence[Answer]) -> None:
        """Refuse an item that is not pending now: it could become pending after this check."""
        status = self.conversation.status()
        if status.state in ("running", "queued"):
            raise errors.ThreadBusyError(
                f"Thread {self.conversation.thread_id!r} is {status.state}."
            )
        if status.state != "suspended":
            raise errors.ThreadStateError(
                f"Thread {self.conversation.thread_id!r} waits for no answer."
            )
        for answer in answers:
            item = next((each for each in status.pending if each.id == answer.id), None)
            if item is None:
                raise errors.AnswerError("Nothing waits for that answer.")
            # An edit approves another call than the one that is pending, so both must be allowed.
            is_edit = answer.kind == "edit" and item.kind == "approval"
            if not self._may_answer(item) or (
                is_edit and not all(map(self._may_answer, edited(self.agent, item, answer.value)))
            ):
                raise Refusal(403, "forbidden", "Somebody else must answer this.")

    def recover(self) -> Source | None:
        if not self.options.submit:
            return self._run(
                self.agent.recover_session(self.conversation.thread_id, **self._run_options())
            )
        submit_recovery(self.agent, self.conversation.thread_id, **self._queue_options())
        return self.streams.follow(self.conversation)

    def _run(self, session: Session[Any]) -> Source | None:
        return self.streams.start(session, self.request, self.slots)

    def _queue_options(self) -> ContinueOptions:
        tenant_id, user_id = self.conversation.tenant_id, self.conversation.user_id
        return {"tenant_id": tenant_id, "user_id": user_id, "timeout": self.options.timeout}

    def _run_options(self) -> ContinueOptions:
        context = self.options.context(self.request.native) if self.options.context else None
        return {**self._queue_options(), "context": context}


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
