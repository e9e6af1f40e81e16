"""A conversation's messages and tasks, as a store keeps them. The keys are part of the format."""

import json
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from agents_sync.codec import encode
from agents_sync.codec.plain import from_fields
from agents_sync.conversations.files import ThreadFiles, digests_in
from agents_sync.conversations.parsed import ParsedHistories
from agents_sync.conversations.records import reading
from agents_sync.conversations.states import Head
from agents_sync.model import Message
from agents_sync.model.history import Cut, History
from agents_sync.model.messages import read_message
from agents_sync.store.base import Content, Store, ThreadRow

#: The prefix of the key of a task that only holds an appended message.
LATER = "~"
_FIRST_READ = 32

#: Says whether the last messages that have been read are all that a caller needs.
Enough = Callable[[Sequence[Message]], bool]


def task_record(order: int, result: object, messages: Sequence[Message]) -> dict[str, Any]:
    return {"order": order, "result": result, "said": messages}


def cuts_text(cuts: Mapping[str, Cut]) -> str:
    return encode(dict(cuts))


def cuts_before(cuts: Mapping[str, Cut], length: int) -> dict[str, Cut]:
    """The cuts that still hold for the first `length` messages."""
    return {
        agent: replace(cut, files_from=min(cut.files_from, length))
        for agent, cut in cuts.items()
        if cut.start <= length
    }


class Contents:
    """A conversation's earlier messages, and the results and messages of its latest turn.

    `head` is the parsed head of `row`. If `lazy`, earlier messages are read only when they are
    needed, so the caller must hold the claim, or check the row again afterwards.

    The messages that an unfinished edit replaces are left out. The answer that a regeneration
    replaces is left out only with `going_on`, which says that the turn is still under way.
    """

    def __init__(
        self,
        store: Store,
        row: ThreadRow,
        head: Head | None,
        *,
        lazy: bool = False,
        going_on: bool = False,
        parsed: ParsedHistories | None = None,
    ) -> None:
        self.store = store
        self.row = row
        self.head = head
        self.files = ThreadFiles(store, row.incarnation)
        hides = head and head.replaces and (going_on or not head.carried)
        stop = head.first_message if head and hides else None
        # The last message is always read, since the next turn's number follows from it.
        self.start = max((row.message_count if stop is None else stop) - 1, 0) if lazy else 0
        is_empty = not (head or row.message_count)
        stored = Content((), {}) if is_empty else store.content(row.incarnation, self.start, stop)
        self.task_digests = digests_in(stored.tasks.values())
        read = partial(parsed.read, row.incarnation, parse=self._read) if parsed else self._read
        self.messages = read(stored.messages)
        with reading():
            tasks = {key: json.loads(text) for key, text in stored.tasks.items()}
            in_order = sorted(tasks.items(), key=lambda pair: pair[1]["order"])
            self.results = {key: task["result"] for key, task in in_order}
            said = [(key, self._message(each)) for key, task in in_order for each in task["said"]]
            self.turn = tuple([message for key, message in said if not key.startswith(LATER)])
            #: What was appended while the turn could still go on. It comes after the turn.
            self.later = tuple([message for key, message in said if key.startswith(LATER)])
            self.last_order: int = in_order[-1][1]["order"] if in_order else 0
            records = json.loads(row.compaction or "{}")
            cuts = {agent: from_fields(Cut, cut) for agent, cut in records.items()}
        self.cuts = cuts if stop is None else cuts_before(cuts, stop)

    @property
    def last_turn_number(self) -> int:
        return next((each[-1].turn for each in (self.later, self.turn, self.messages) if each), 0)

    def as_ended(self) -> list[Message]:
        """All the messages, as they will be if the latest turn goes no further."""
        return [*self.messages, *(self.head.remains(self.turn) if self.head else ()), *self.later]

    def history(self, *more: Message) -> History:
        return History((*self.messages, *more), self.start, self.fetch, self.cuts)

    def read_back(self, tail: list[Message], before: float, is_enough: Enough) -> list[Message]:
        """Read backwards from the turn numbered `before`, until `is_enough` is satisfied.

        `tail` is the messages from `self.start` on, which have been read already.
        """

        def turn_at(index: int) -> float:
            return next((each.turn for each in self.fetch(index, index + 1)), before)

        found, size = [each for each in tail if each.turn < before], _FIRST_READ
        stop = self.start if found else bisect_left(range(self.start), before, key=turn_at)
        while stop and not is_enough(found):
            start = max(stop - size, 0)
            found, stop, size = [*self.fetch(start, stop), *found], start, size * 2
        return found

    def fetch(self, start: int, stop: int | None) -> tuple[Message, ...]:
        return self._read(self.store.content(self.row.incarnation, start, stop).messages)

    def _read(self, texts: Sequence[str]) -> tuple[Message, ...]:
        with reading():
            return tuple(map(self._message, json.loads(f"[{','.join(texts)}]")))

    def _message(self, data: Mapping[str, Any]) -> Message:
        return read_message(data, self.files.file)
