"""A conversation's turns, by the ids that `useChat` has for their messages."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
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
        """The text and the files' digests, by which a sent query is compared with a stored one."""
        return [self.text.strip(), *map(digest_of, self.files)]


def retry_id(message_id: str, last_try: Head | None, query: Query) -> str:
    """A request id for another try at a message, whose own id would only get the old outcome.

    Two requests that follow the same try with the same query get the same id, and so run once.
    """
    key = encode([[last_try.turn_id, last_try.key] if last_try else new_id(), *query.content])
    return f"{message_id}~{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def answer_id(message_id: str) -> str:
    return f"{message_id}-answer"


@dataclass(frozen=True)
class StoredTurn:
    #: The browser's id for its query, or else the stored one.
    id: str
    number: int
    #: It is empty if a guardrail blocked the turn.
    messages: list[Message]
    #: The head of its query, and then those of its regenerations. It is empty if no agent ran.
    heads: list[Head]
    #: The head of the latest request for this message. It differs from `head` if that was blocked.
    last_try: Head | None

    @property
    def head(self) -> Head | None:
        return self.heads[-1] if self.heads else None

    @property
    def query(self) -> Query | None:
        """What the visitor said to begin it."""
        first = self.messages[0] if self.messages else None
        is_theirs = first and first.role == "user" and not first.hidden
        return Query(first.text, first.files) if first and is_theirs else None


def stored_turns(conversation: Conversation) -> dict[str, StoredTurn]:
    """The turns by their ids. Those that have messages come first, in order."""
    heads, history = conversation.turns(), conversation.history()
    last_tries = {id: head for head in heads if (id := _named(head))}
    by_number = defaultdict[int, list[Head]](list)
    for head in heads:
        if head.phase != "blocked":
            # A turn that left no message shares its number with the next, which replaces it here.
            by_number[head.turn] = [*by_number[head.turn], head] if head.carried else [head]
    turns: dict[str, StoredTurn] = {}
    for number, group in groupby(history, lambda message: message.turn):
        messages, own = list(group), by_number[number]
        id = _named(own[0]) if own and own[0].first_message < len(history) else None
        id = messages[0].id if id is None or id in turns else id
        turns[id] = StoredTurn(
            id, number, messages, own, last_tries.get(id, own[-1] if own else None)
        )
    for id, head in last_tries.items():
        turns.setdefault(id, StoredTurn(id, head.turn, [], [head], head))
    return turns


def turn_of(conversation: Conversation, head: Head) -> StoredTurn:
    """The turn that has this head."""
    for turn in stored_turns(conversation).values():
        if any(each.key == head.key for each in turn.heads):
            return turn
    return StoredTurn(_named(head) or head.turn_id, head.turn, [], [head], head)


def _named(head: Head) -> str | None:
    """The id of the message that a browser's request was for."""
    return _RETRY.sub("", head.request_id) if head.request_id and not head.own else None
