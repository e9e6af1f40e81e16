"""A thread's turns, by the ids that `useChat` has for their messages."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agents_sync.codec import encode
from agents_sync.conversations import Conversation, Head, digest_of, new_id
from agents_sync.model import File, Message

_RETRY = re.compile(r"~[0-9a-f]{24}\Z")


class Query(NamedTuple):
    text: str
    files: Sequence[File]

    @property
    def content(self) -> list[str]:
        """It is the same for a query as sent and as stored, unless a guardrail has changed it."""
        return [self.text.strip(), *map(digest_of, self.files)]


def retry_id(message_id: str, last_try: Head | None, query: Query) -> str:
    """A request id for another try at a message, whose own id would only get the old outcome.

    Two requests that follow the same try with the same query get the same id, and so run once.
    """
    key = encode([last_try.turn_id if last_try else new_id(), *query.content])
    return f"{message_id}~{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def message_id(head: Head) -> str:
    """The id of the turn's query."""
    if head.request_id and head.first_message is not None:
        return _RETRY.sub("", head.request_id)
    return _by_place(head.first_message)


def answer_id(message_id: str) -> str:
    return f"{message_id}-answer"


def _by_place(index: int | None) -> str:
    """For a turn that no browser has named."""
    return f"stored-message-{index}"


@dataclass(frozen=True)
class StoredTurn:
    #: How many turns of the history come before it.
    number: int
    #: The first is its query. There are none if a guardrail blocked the turn.
    messages: list[Message]
    head: Head | None
    #: That of the latest request for this message. It is not `head` if that request was blocked.
    last_try: Head | None


def stored_turns(conversation: Conversation) -> dict[str, StoredTurn]:
    """By the ids of their queries. Those that have messages come first, in order."""
    heads, history = conversation.turns(), conversation.history()
    starts = [index for index, message in enumerate(history) if message.role == "user"]
    # A turn that left no message shares its index with the next one, which replaces it here.
    by_start = {head.first_message: head for head in heads if head.phase != "blocked"}
    last_tries = {message_id(head): head for head in heads}
    turns = {}
    for number, (start, stop) in enumerate(zip(starts, [*starts[1:], None], strict=False)):
        head = by_start.get(start)
        id = message_id(head) if head else _by_place(start)
        id = _by_place(start) if id in turns else id
        turns[id] = StoredTurn(number, history[start:stop], head, last_tries.get(id, head))
    for head in reversed(heads):
        if message_id(head) not in turns:
            number = len([start for start in starts if start < head.first_message])
            turns[message_id(head)] = StoredTurn(number, [], head, head)
    return turns
