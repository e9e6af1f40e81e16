"""The one handle on a stored conversation, which `Runtime`, the routes and the commands share."""

import math
import time
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import Any, TypeVar

from agents_sync._concurrency.event_loop import running_loop
from agents_sync.checks import (
    UserScope,
    check_id,
    check_limit,
    check_owner,
    check_rating,
    check_seq,
)
from agents_sync.codec import encode, jsonable
from agents_sync.conversations import editing, members, playing, rewinding, states
from agents_sync.conversations.admission import input_digest, next_work
from agents_sync.conversations.cancelling import cancel_thread
from agents_sync.conversations.contents import Contents, Enough
from agents_sync.conversations.files import loaded
from agents_sync.conversations.followers import LogFollower, TurnFollower
from agents_sync.conversations.inbox import Inbox, Item, change_inbox, inbox_of
from agents_sync.conversations.queue import worker_run
from agents_sync.conversations.records import filed_heads, latest, read_events, read_head
from agents_sync.conversations.states import Head
from agents_sync.conversations.status import InboxItem, ThreadStatus, inbox_item, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.conversations.submitting import add_item
from agents_sync.errors import InputError, StoreError, ThreadNotFoundError, ThreadStateError
from agents_sync.events import DurableEvent, StreamEvent
from agents_sync.kernel.context import Member
from agents_sync.kernel.journal import new_id
from agents_sync.kernel.run import Run
from agents_sync.model import Message
from agents_sync.store import rules
from agents_sync.store.base import Rating, ThreadRow
from agents_sync.streaming.listeners import CAPACITY, AnyListener, Subscription, wanted
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy
from agents_sync.streaming.playback import Playback
from agents_sync.streaming.stream import Stream
from agents_sync.streaming.tape import Cursor

T = TypeVar("T")

MAX_TITLE_LENGTH = 200
MAX_COMMENT_LENGTH = 2000
MAX_METADATA_BYTES = 16 * 1024

_FIRST_COMMIT_SECONDS = 5.0
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Conversation:
    """A stored conversation as one tenant, or one of its users, sees it. It need not exist yet.

    Each method reads the store afresh and blocks on it. For anyone else's conversation it raises
    `TenantMismatchError`. A method that `Runtime` also has is documented there.
    """

    storage: Storage
    thread_id: str
    tenant_id: str | None
    user_id: UserScope = ...

    def __post_init__(self) -> None:
        check_id("thread_id", self.thread_id, optional=False)
        check_owner(self.tenant_id, self.user_id)

    @property
    def has_queue(self) -> bool:
        return self.storage.has_queue

    # Reading

    def find(self) -> ThreadRow | None:
        return self.storage.find(self.thread_id, self.tenant_id, self.user_id)

    def row(self) -> ThreadRow:
        """Like `find`, but raises `ThreadNotFoundError`."""
        row = self.find()
        if row is None:
            raise rules.not_found(self.thread_id)
        return row

    def status(self) -> ThreadStatus:
        while True:
            row = self.row()
            status = status_of(self.storage.store, row)
            try:
                return replace(status)  # Copying reads the lazy `output` now.
            except ThreadStateError:  # A rewind may have come between the two reads.
                if self._is_current(row):
                    raise

    def _is_current(self, row: ThreadRow) -> bool:
        now = self.find()
        return now is not None and now.same_log(row)

    def events(
        self, after_seq: int = 0, up_to: float = math.inf, row: ThreadRow | None = None
    ) -> list[DurableEvent]:
        """Return part of the log. With a `row`, later events than that row's are left out."""
        up_to = min(up_to, row.last_seq) if row else up_to
        row = row or self.find()
        check_seq(after_seq)
        store = self.storage.store
        return list(read_events(store, row.incarnation, after_seq, up_to)) if row else []

    def history(self) -> list[Message]:
        """The messages, with their ratings. A file's bytes are read only when they are used."""
        return self._history()[1]

    def last_messages(self, is_enough: Enough, before: int | None = None) -> list[Message]:
        """Read the history backwards, from its end or from turn `before`, until `is_enough`."""
        return self._history(is_enough, before or math.inf)[1]

    def _history(
        self, is_enough: Enough | None = None, before: float = math.inf
    ) -> tuple[ThreadRow | None, list[Message]]:
        """The history, and a row that was read before it."""
        row = self.find()
        while row:
            head = read_head(row.head)
            is_live = states.is_held(row) or (head and head.phase in ("queued", "suspended"))
            goes_on = bool(head and head.is_open and is_live)
            lazy = is_enough is not None
            contents = Contents(self.storage.store, row, head, lazy=lazy, going_on=goes_on)
            so_far = [*contents.messages, *contents.turn, *contents.later]
            messages = so_far if goes_on else contents.as_ended()
            if is_enough:
                messages = contents.read_back(messages, before, is_enough)
            ratings = self.storage.store.ratings(row.incarnation)
            now = self.find()
            # The head says how to read the contents, so it must not have changed meanwhile.
            if now and _has_same_turns(row, now):
                return row, [_rated(each, ratings.get(each.id)) for each in messages]
            row = now
        return None, []

    def reading_files(self, read: Callable[[], T]) -> T:
        """Call `read`, which finds files in the conversation and reads them, and return its result.

        Without a claim, an edit, a rewind, a block or a deletion may erase a file between those
        two steps. `read` is then called again, and finds the conversation as it has become.
        """
        while True:
            row = self.find()
            try:
                return read()
            except StoreError:
                if self._is_current(row) if row else not self.find():
                    raise

    def history_with_files(self) -> list[Message]:
        return self.reading_files(lambda: list(map(loaded, self.history())))

    def members_calls(self, turn: int) -> list[Message]:
        """The tool calls and results of a composition's members. Only the latest turn has them."""
        return self.reading_files(partial(self._members_calls, turn))

    def _members_calls(self, turn: int) -> list[Message]:
        row = self.find()
        while row and (head := latest(row)) and head.turn == turn:
            start = min(each.seq_before_turn for each in (head, *self.turns({turn})))
            contents = Contents(self.storage.store, row, head, lazy=True)
            messages = members.tool_messages(contents, self.events(start))
            if (now := self.find()) and _has_same_turns(row, now):
                return messages
            row = now
        return []

    def check_last_seen(self, message_id: str) -> None:
        """Raise `MovedOnError` if more has been said since that message."""
        editing.check_last_seen(self.thread_id, self.history(), message_id)

    # Turns

    def turn(self, request_id: str) -> Head | None:
        """The turn that a user's request began or joined, if the conversation has one."""
        row = self.find()
        key = request_id
        while row and (head := read_head(self.storage.store.request(row.incarnation, key))):
            if not head.is_receipt:
                return head
            key = head.joined
        return None

    def coming_turn(self, request_id: str) -> Head | None:
        """Return the turn of a user's queued message, or a placeholder until that begins."""
        row = self.row()
        if item := inbox_of(row).find(request_id):
            stand_in = replace(item.receipt(0), seq_before_turn=row.last_seq)
            return stand_in if item.kind == "queue" else None
        head = self.turn(request_id)
        return head if head and head.key == request_id else None

    def turns(self, numbers: Set[int] | None = None) -> list[Head]:
        """The heads of all its turns, or of those with these numbers, in order."""
        row = self.find()
        if row is None:
            return []
        heads, last = filed_heads(self.storage.store, row.incarnation, numbers), latest(row)
        heads = [turn for turn in heads if not turn.is_receipt]
        if last and last.replaces and not last.carried:
            heads = [turn for turn in heads if turn.first_message < last.first_message]
        if last and (numbers is None or last.turn in numbers):
            return [*[turn for turn in heads if turn.key != last.key], last]
        return heads

    def latest_turn(self) -> Head | None:
        """The latest turn. If a run is starting, this waits for it to say which turn it is on."""
        limit = time.monotonic() + _FIRST_COMMIT_SECONDS
        while (row := self.find()) and states.phase(row) == "starting" and time.monotonic() < limit:
            if (head := latest(row)) and head.phase == "queued":
                break
            time.sleep(_POLL_SECONDS)
        return latest(row) if row else None

    def is_under_way(self, turn: Head) -> bool:
        """Whether a run has the turn, or a worker will run it."""
        row = self.row()
        head = latest(row)
        if head is None or head.turn_id != turn.turn_id:
            return False
        return states.phase(row) == "running" or head.awaits_worker

    def has_taken(self, request_id: str) -> bool:
        """Whether the latest turn is that request's, and needs no new run."""
        head = self.latest_turn()
        if head is None or head.key != request_id:
            return False
        if self.is_under_way(head):
            return True
        if states.is_held(self.row()):
            return False
        return not ((turn := self.turn(request_id)) and turn.can_continue)

    # Following

    def subscribe(
        self, listener: AnyListener, after_seq: int, policy: MailboxPolicy
    ) -> Subscription:
        self.find()
        check_seq(after_seq)
        storage, subscriptions = self.storage, self.storage.subscriptions
        follower = LogFollower(
            storage.store,
            storage.feed,
            self.thread_id,
            (self.tenant_id, self.user_id),
            policy,
            after_seq,
        )
        subscriptions.add(follower)
        on_end = partial(subscriptions.remove, follower)
        subscription = Subscription(follower.mailbox, listener, on_end)
        subscription._start()
        return subscription

    def follow(
        self, request_id: str | None = None, *, after_seq: int = 0, nested: bool = False
    ) -> Stream[StreamEvent[Any]]:
        check_id("request_id", request_id)
        check_seq(after_seq)
        storage, thread_id = self.storage, self.thread_id
        storage.check_open()
        mailbox = Mailbox(MailboxPolicy(CAPACITY, None, "drop", wanted(nested)), None, after_seq)
        follower = TurnFollower(
            storage.store,
            storage.feed,
            thread_id,
            (self.tenant_id, self.user_id),
            mailbox,
            request_id,
        )
        return storage.subscriptions.stream(follower, blocking=running_loop() is None)

    def play(self, cursor: Cursor | None, turn: Head | None = None) -> Playback | None:
        """Replay for a browser what follows `cursor`, or else `turn`, or else the latest run."""
        return playing.play(self.storage, self.row(), cursor, turn)

    def mark_watched(self, seconds: float) -> None:
        """Note that a browser is reading, so that no process abandons the run for `seconds`."""
        if row := self.find():
            self.storage.store.mark_watched(row.incarnation, seconds)

    def is_watched(self) -> bool:
        row = self.find()
        return row is not None and row.watched

    # Changing

    def cancel(self, *, wait: bool = True) -> bool:
        stopped, withdrawn = self.stop(wait=wait)
        return stopped or bool(withdrawn)

    def stop(self, *, wait: bool = True) -> tuple[bool, list[InboxItem]]:
        """Withdraw the user's waiting messages, and then cancel the turn.

        Returns whether there was a turn, and those messages.
        """
        row = self.find()
        if row is None:
            return False, []
        withdrawn = self._withdraw(row, lambda item: not item.own and item.kind != "append")
        if row.inbox:  # A worker may have taken a message first, and begun its turn.
            now = self.find()
            row = now if now and now.incarnation == row.incarnation else row
        return cancel_thread(self.storage, row, wait), withdrawn

    def rewind(self, turns: int = 1) -> list[Message]:
        check_limit("turns", turns, InputError)
        return rewinding.rewind(self.storage, self.row(), lambda messages: turns)

    def keep_turns(
        self, turns: int, *, last_seen: str | None = None, edited_by: str | None = None
    ) -> None:
        """Remove all later turns. If there are none, the conversation may be busy or missing."""

        def count_later(messages: Sequence[Message]) -> int:
            return len(editing.turn_starts(messages, after=turns))

        if count_later(self.history()):
            rewinding.rewind(self.storage, self.row(), count_later, last_seen, edited_by)

    def update(
        self, *, title: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> ThreadStatus:
        line = None if title is None else _checked_title(title)
        text = None if metadata is None else _metadata_text(metadata)
        self.storage.store.update_thread(self.row().incarnation, title=line, metadata=text)
        return self.status()

    def rate(self, message_id: str, rating: int | None, comment: str | None = None) -> None:
        check_id("message_id", message_id, optional=False)
        new = _checked_rating(rating, comment)
        while True:  # The store refuses if the log has moved on, since the message may be gone.
            row, messages = self._history()
            if row is None:
                raise rules.not_found(self.thread_id)
            if not any(each.id == message_id and each.role == "assistant" for each in messages):
                raise InputError(
                    f"Thread {self.thread_id!r} has no answer with the id {message_id!r}. "
                    "Pass the id of an assistant's message in its history."
                )
            if self.storage.store.rate(row, message_id, new):
                return

    def reassign(self, tenant_id: UserScope, user_id: UserScope) -> ThreadStatus:
        """Change the conversation's tenant and user. One that is given as `...` is kept."""
        if tenant_id is ... and user_id is ...:
            raise InputError("Say where the thread goes, with to_tenant=, to_user= or both.")
        row = self.row()
        tenant = row.tenant_id if isinstance(tenant_id, EllipsisType) else tenant_id
        user = row.user_id if isinstance(user_id, EllipsisType) else user_id
        check_id("to_tenant", tenant)
        check_id("to_user", user)
        self.storage.store.update_thread(row.incarnation, owner=(tenant, user))
        self.storage.subscriptions.refresh(self.thread_id)  # Its earlier owner's followers must go.
        # Earlier messages name the old tenant, and a turn far back in its owner's line had none.
        has_work = row.due_at or states.allows(states.phase(row), "work")
        if states.is_queued(row) or (has_work and tenant != row.tenant_id):
            self.storage.tell_queue(self.thread_id, tenant)
        self.storage.note_dequeued([row])
        return Conversation(self.storage, self.thread_id, tenant, user).status()

    def delete(self) -> bool:
        row = self.find()
        if row is None:
            return False
        # Followers must first learn which incarnation is deleted.
        self.storage.subscriptions.refresh(self.thread_id)
        self.storage.store.delete(row.incarnation)
        self.storage.note_deleted([row])
        return True

    # The inbox

    def withdraw(self, request_id: str, *, users_only: bool = False) -> InboxItem | None:
        """Remove a waiting item, and return it. The application's id comes before a user's."""
        check_id("request_id", request_id, optional=False)
        for own in (False,) if users_only else (True, False):
            if (row := self.find()) is None:
                break
            key = states.request_key(request_id, own)
            if withdrawn := self._withdraw(row, lambda item: item.key == key):  # noqa: B023
                return withdrawn[0]
        return None

    def _withdraw(self, row: ThreadRow, matches: Callable[[Item], bool]) -> list[InboxItem]:
        def change(row: ThreadRow, inbox: Inbox) -> Inbox | None:
            items = list(filter(matches, inbox.items))
            return inbox.without(items) if items else None

        try:
            items = change_inbox(self.storage.store, row, change)
        except ThreadNotFoundError:
            return []
        if items:
            self.storage.subscriptions.refresh(self.thread_id)
        return list(map(inbox_item, items))

    def next_run(
        self, member: Member[Any, Any], request_id: str, make_context: Callable[[], object]
    ) -> Run | None:
        """Make a run for a user's submitted request, if its turn is the next one.

        It is for a caller that has no queue. Another worker may still take the turn first, and
        starting the run then raises `ThreadBusyError`.
        """
        row = self.find()
        plan = next_work(row, states.phase(row)) if row else None
        turn = plan and (plan.item or plan.head)
        if row is None or turn is None or (turn.key, turn.agent_id) != (request_id, member.name):
            return None
        return worker_run(self.storage, row, member, turn, make_context)

    def registered_context(self, member: Member[Any, Any]) -> Callable[[], object] | None:
        """Return the function that makes a worker's `context`, if `member` is registered."""
        make_context = self.storage.context_maker(member.name)
        return (lambda: make_context(self.status())) if make_context else None

    # People

    def append(self, text: str, *, by: str, request_id: str | None = None) -> str:
        check_id("by", by, optional=False)
        check_id("request_id", request_id)
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"A message needs some text, not {text!r}.")
        row, store = self.row(), self.storage.store
        message = replace(Message.assistant(text), by=by, id=new_id(), time=time.time())
        item = Item(
            kind="append",
            request_id=request_id or message.id,
            message=message.to_dict(),
            due=row.now,
            own=True,
            input_digest=input_digest(text, ()),
        )
        add_item(self.storage, row, item, {})
        if request_id is None:
            return message.id
        if waiting := inbox_of(self.row()).find(item.key):  # A repeat gets the first one's id.
            return str(waiting.message["id"])
        receipt = read_head(store.request(row.incarnation, item.key))
        return receipt.turn_id if receipt else message.id

    def take_over(self, by: str) -> None:
        check_id("by", by, optional=False)
        change_inbox(self.storage.store, self.row(), lambda row, inbox: inbox.taken_over(by))
        before = self.row()
        self.latest_turn()  # Wait for the first commit of a run that was just admitted.
        row = self.row()
        in_guardrails = states.phase(row) == "starting" and row.same_claim(before)
        if in_guardrails or ((head := latest(row)) and head.is_unfinished):
            cancel_thread(self.storage, row, wait=True)
        self.storage.advance(self.thread_id)

    def hand_back(self) -> None:
        def change(row: ThreadRow, inbox: Inbox) -> Inbox | None:
            return inbox.taken_over(None) if inbox.taken_over_by else None

        change_inbox(self.storage.store, self.row(), change)
        self.storage.advance(self.thread_id)


def _has_same_turns(row: ThreadRow, now: ThreadRow) -> bool:
    is_same_head = (now.incarnation, now.head) == (row.incarnation, row.head)
    return is_same_head and now.message_count >= row.message_count


def _rated(message: Message, rating: Rating | None) -> Message:
    if rating is None:
        return message
    return replace(message, rating=rating.value, rating_comment=rating.comment)


def _checked_rating(rating: int | None, comment: object) -> Rating | None:
    if not (comment is None or (isinstance(comment, str) and len(comment) <= MAX_COMMENT_LENGTH)):
        raise InputError(f"A comment is text of up to {MAX_COMMENT_LENGTH} characters.")
    text = (comment or "").strip() or None
    if rating is not None:
        check_rating(rating)
        return Rating(rating, text)
    if text:
        raise InputError("A comment needs a rating of 1 or -1.")
    return None


def _checked_title(title: object) -> str:
    if (
        not isinstance(title, str)
        or not 0 < len(line := " ".join(title.split())) <= MAX_TITLE_LENGTH
    ):
        raise InputError(f"A title is text of 1 to {MAX_TITLE_LENGTH} characters.")
    return line


def _metadata_text(metadata: object) -> str:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    try:
        text = encode(jsonable(dict(metadata)))
    except ValueError as error:
        raise InputError(f"The metadata has no JSON form: {error}") from error
    if len(text) > MAX_METADATA_BYTES:
        raise InputError(f"The metadata is over the limit of {MAX_METADATA_BYTES} bytes as JSON.")
    return text
