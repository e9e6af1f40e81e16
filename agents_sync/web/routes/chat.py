"""What an authorised request may do with a conversation, in whichever protocol it came."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from agents_sync import Answer, errors
from agents_sync._log import logger
from agents_sync.agent.inspection import edited, reads_steers, submit_recovery
from agents_sync.compose.options import ContinueOptions
from agents_sync.conversations import IfBusy, ThreadStatus, is_under_way, new_id
from agents_sync.model import File
from agents_sync.sessions import Session
from agents_sync.web.replies import Refusal, is_refusal
from agents_sync.web.routes import follow_ups, uploads
from agents_sync.web.routes.follow_ups import FollowUps
from agents_sync.web.routes.history import check_removable
from agents_sync.web.routes.records import Delivery, delivery_of, visitors_items
from agents_sync.web.routes.visitor import Visitor
from agents_sync.web.sse.frames import Json
from agents_sync.web.sse.slots import Slots
from agents_sync.web.sse.source import FrameSource
from agents_sync.web.sse.streams import Streams


@dataclass(frozen=True)
class Post:
    """A visitor's message."""

    input: object
    request_id: str | None = None
    files: Sequence[File] = ()
    #: The id of the last message that the visitor has seen.
    last_seen: str | None = None


@dataclass(frozen=True)
class Chat(Visitor):
    """A visitor's actions. Those that run something give the frames to send, if there are any."""

    #: What a new conversation concerns.
    about: str | None
    streams: Streams
    slots: Slots
    follow_ups: FollowUps

    def status_json(self) -> Json:
        status, data = self.status()
        self.follow_ups.notice(self.conversation)
        self._adopt(status)
        return data

    def _adopt(self, status: ThreadStatus) -> None:
        """See that waiting messages are run, even if the process that took them has gone.

        Their requests' contexts went with that process. A message must not get the rights of
        whoever is looking, so it runs with `register`'s context or with that same user's.
        """
        if not (self._runs_follow_ups and (items := visitors_items(status))):
            return
        make_context = self.conversation.registered_context(self.agent)
        is_their_own = isinstance(self.conversation.user_id, str)
        if self.options.context is None or (make_context is None and is_their_own):
            make_context = _constant(self._run_options()["context"])
        if make_context is None:
            return
        # With no context to lose, it does not matter which process runs a message.
        patience = follow_ups.ORPHANED_SECONDS if self.options.context else 0.0
        for item in items:
            self.follow_ups.add(
                self.conversation, item.request_id, make_context, self.request, patience
            )

    def attachments(self, given: object) -> list[File]:
        """The files that a request's body describes."""
        if given and not self.options.uploads:
            raise Refusal(403, "forbidden", "This server takes no files. Send only text.")
        listed = [] if given is None else given
        read = partial(uploads.attachments, listed, self.files, self.options.max_upload)
        return self.conversation.reading_files(read) if listed else read()

    # Messages

    def send(self, post: Post, if_busy: IfBusy) -> FrameSource | Delivery | None:
        """Begin a turn with a message or, if that cannot be done now, see that it waits."""
        status = self._status_if_any()
        waits_as = self._waits_as(status, if_busy)
        if waits_as is None:
            pending = status.pending if status else ()
            try:
                return self._start(post, declines=[item.id for item in pending])
            except errors.ThreadStateError as error:
                # Another request came first, or the inbox has had this one already.
                if delivery := post.request_id and self._delivery(post.request_id):
                    return delivery
                waits_as = self._waits_as(status := self._status_if_any(), if_busy)
                if waits_as is None or isinstance(error, errors.MovedOnError):
                    if status:
                        self._adopt(status)  # A message that nobody runs would refuse all others.
                    raise
        return self._put_in_inbox(post, waits_as)

    def edit(self, post: Post, keep_turns: int) -> FrameSource | None:
        """Run a turn that takes the place of those after the first `keep_turns`."""
        if not (post.request_id and self.conversation.turn(post.request_id)):
            check_removable(self, keep_turns)  # A repeat removes nothing.
        return self._start(post, keep_turns=keep_turns, edited_by=self.name or "")

    def rewind(self, keep_turns: int, last_seen: str | None) -> None:
        check_removable(self, keep_turns)
        self.conversation.keep_turns(keep_turns, last_seen=last_seen, edited_by=self.name or "")

    def _status_if_any(self) -> ThreadStatus | None:
        try:
            return self.conversation.status()
        except errors.ThreadNotFoundError:
            return None

    def _waits_as(self, status: ThreadStatus | None, if_busy: IfBusy) -> IfBusy | None:
        """How a message goes into the inbox, or `None` if it should try to begin a turn."""
        if status is None:
            return None
        if status.taken_over_by or not all(map(self.may_answer, status.pending)):
            return "queue"
        is_busy = is_under_way(status) or visitors_items(status)
        if if_busy == "refuse" or status.pending or not is_busy:
            return None
        return if_busy if reads_steers(self.agent) else "queue"

    def _start(self, post: Post, **more: Any) -> FrameSource | None:
        turn: Json = {**self._turn_options(post), "last_seen": post.last_seen, **more}
        if not self.options.submit:
            return self._run(self.agent.session(post.input, **turn))
        turn["request_id"] = request_id = post.request_id or new_id()
        try:
            self.agent.submit(post.input, **turn)
        except errors.ThreadBusyError:
            if not self.conversation.has_taken(request_id):
                raise
        except Exception as error:
            # The turn may have ended already, as when a guardrail blocks it. Its stream says so.
            if is_refusal(error) or not self.conversation.turn(request_id):
                raise
            if not isinstance(error, errors.GuardrailError | errors.RunCancelledError):
                logger.exception("The turn on thread %r failed", self.conversation.thread_id)
        if (head := self.conversation.turn(request_id)) is None:
            raise errors.ThreadBusyError(f"Request {request_id!r} went into the inbox.")
        return self.streams.follow(self.conversation, turn=head)

    def _put_in_inbox(self, post: Post, if_busy: IfBusy) -> FrameSource | Delivery | None:
        conversation, request_id = self.conversation, post.request_id or new_id()
        turn = self._turn_options(replace(post, request_id=request_id))
        if post.request_id:
            conversation.latest_turn()  # A run that is starting may be this request's own.
        is_repeat = post.request_id and (
            self._delivery(request_id) or conversation.turn(request_id)
        )
        if post.last_seen is not None and not is_repeat:
            conversation.check_last_seen(post.last_seen)
        self.agent.submit(post.input, if_busy=if_busy, **turn)
        if self._runs_follow_ups:
            self.follow_ups.add(conversation, request_id, _constant(turn["context"]), self.request)
        if delivery := self._delivery(request_id):
            return delivery
        head = conversation.turn(request_id)
        return self.streams.follow(conversation, turn=head) if head else "stored"

    def _delivery(self, request_id: str) -> Delivery | None:
        """Whether the request's message waits in the inbox, or has joined another's turn."""
        if status := self._status_if_any():
            for item in visitors_items(status):
                if item.request_id == request_id:
                    return delivery_of(item, status)
        head = self.conversation.turn(request_id)
        return "steered" if head and head.key != request_id else None

    @property
    def _runs_follow_ups(self) -> bool:
        return not (self.options.submit or self.conversation.has_queue)

    # Going on with a turn

    def regenerate(self, request_id: str | None, last_seen: str | None) -> FrameSource | None:
        conversation = self.conversation
        options: Json = {"request_id": request_id, "last_seen": last_seen, **self._run_options()}
        if not self.options.submit:
            return self._run(self.agent.regenerate_session(conversation.thread_id, **options))
        request_id = self.agent.submit_regeneration(conversation.thread_id, **options)
        return self.streams.follow(conversation, turn=conversation.turn(request_id))

    def answer(self, answers: Sequence[Answer]) -> FrameSource | None:
        thread_id = self.conversation.thread_id
        if self.options.may_answer:
            self._check_may_answer(answers)
        answers = [replace(answer, by=self.name) for answer in answers]
        if not self.options.submit:
            return self._run(self.agent.resume_session(thread_id, answers, **self._run_options()))
        self.agent.submit_answers(thread_id, answers, **self._queue_options())
        return self.streams.follow(self.conversation)

    def _check_may_answer(self, answers: Sequence[Answer]) -> None:
        """Raise unless the visitor may give each of these answers.

        An item that is not pending is refused too, since it could become pending after the check.
        """
        status = self.conversation.status()
        if is_under_way(status):
            raise errors.ThreadBusyError(f"Thread {status.thread_id!r} is {status.state}.")
        if status.state != "suspended":
            raise errors.ThreadStateError(f"Thread {status.thread_id!r} waits for no answer.")
        for answer in answers:
            item = next((each for each in status.pending if each.id == answer.id), None)
            if item is None:
                raise errors.AnswerError("Nothing waits for that answer.")
            # An edit approves another call than the one that is pending, so both must be allowed.
            is_edit = answer.kind == "edit" and item.kind == "approval"
            if not self.may_answer(item) or (
                is_edit and not all(map(self.may_answer, edited(self.agent, item, answer.value)))
            ):
                raise Refusal(403, "forbidden", "Somebody else must answer this.")

    def recover(self) -> FrameSource | None:
        thread_id = self.conversation.thread_id
        if not self.options.submit:
            return self._run(self.agent.recover_session(thread_id, **self._run_options()))
        submit_recovery(self.agent, thread_id, **self._queue_options())
        return self.streams.follow(self.conversation)

    def _run(self, session: Session[Any]) -> FrameSource | None:
        source = self.streams.start(session, self.request, self.slots)
        self.follow_ups.notice(self.conversation)
        return source

    # The keywords of a run

    def _queue_options(self) -> ContinueOptions:
        tenant_id, user_id = self.conversation.tenant_id, self.conversation.user_id
        return {"tenant_id": tenant_id, "user_id": user_id, "timeout": self.options.timeout}

    def _run_options(self) -> ContinueOptions:
        context = self.options.context(self.request.native) if self.options.context else None
        return {**self._queue_options(), "context": context}

    def _turn_options(self, post: Post) -> Json:
        return {
            "thread_id": self.conversation.thread_id,
            "request_id": post.request_id,
            "attachments": post.files,
            "about": self.about,
            **self._run_options(),
        }


def _constant(value: object) -> Callable[[], object]:
    return lambda: value
