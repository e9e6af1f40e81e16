"""A conversation's messages and tasks, as a store keeps them. The keys are part of the format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from agents_sync.codec import encode
from agents_sync.codec.plain import from_fields
from agents_sync.conversations.files import ThreadFiles, digests_in
from agents_sync.conversations.records import reading
from agents_sync.conversations.states import Head
from agents_sync.kernel.history import Cut, History
from agents_sync.model import Message
from agents_sync.model.messages import read_message
from agents_sync.store.base import Content, Store, ThreadRow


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

    `head` is that of `row`. If `lazy`, the earlier messages are read only when they are wanted, so
    the caller must hold the claim.
    """

    def __init__(self, store: Store, row: ThreadRow, head: Head | None, lazy: bool = False) -> None:
        self.store = store
        self.row = row
        self.head = head
        self.files = ThreadFiles(store, row.incarnation)
        stop = head.first_message if head and head.replaces else None
        self.start = 0 if not lazy else row.message_count if stop is None else stop
        # The head comes with a conversation's first commit.
        stored = store.content(row.incarnation, self.start, stop) if head else Content((), {})
        self.task_digests = digests_in(stored.tasks.values())
        self.messages = self._read(stored.messages)
        with reading():
            tasks = {key: json.loads(text) for key, text in stored.tasks.items()}
            in_order = sorted(tasks.values(), key=lambda task: task["order"])
            self.results = {key: task["result"] for key, task in tasks.items()}
            self.turn = tuple(self._message(each) for task in in_order for each in task["said"])
            self.last_order: int = in_order[-1]["order"] if in_order else 0
            records = json.loads(row.compaction or "{}")
            cuts = {agent: from_fields(Cut, cut) for agent, cut in records.items()}
        self.cuts = cuts if stop is None else cuts_before(cuts, stop)

    def ended_turn(self) -> tuple[Message, ...]:
        """The latest turn's messages as they go into the history, unless they are there already."""
        return self.head.ending.applied_to(self.turn) if self.head else ()

    def history(self, *more: Message) -> History:
        return History((*self.messages, *more), self.start, self.fetch, self.cuts)

    def history_digests(self, stop: int | None = None) -> set[str]:
        """The digests of the files in the stored messages before `stop`."""
        return digests_in(self.store.content(self.row.incarnation, 0, stop).messages)

    def fetch(self, start: int, stop: int) -> tuple[Message, ...]:
        return self._read(self.store.content(self.row.incarnation, start, stop).messages)

    def _read(self, texts: Sequence[str]) -> tuple[Message, ...]:
        with reading():
            return tuple(map(self._message, json.loads(f"[{','.join(texts)}]")))

    def _message(self, data: Mapping[str, Any]) -> Message:
        return read_message(data, self.files.file)
