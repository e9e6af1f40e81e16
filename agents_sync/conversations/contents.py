"""A thread's messages and tasks, as a store keeps them. Every name here is part of the format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agents_sync.codec import encode
from agents_sync.codec.plain import from_fields
from agents_sync.conversations.files import ThreadFiles, digests_in
from agents_sync.conversations.records import reading
from agents_sync.kernel.history import Cut, History
from agents_sync.model import Message
from agents_sync.model.messages import read_message
from agents_sync.store.base import Content, Store, ThreadRow


def task_record(order: int, result: object, messages: Sequence[Message]) -> dict[str, Any]:
    return {"order": order, "result": result, "said": messages}


def cuts_text(cuts: Mapping[str, Cut]) -> str:
    return encode(dict(cuts))


class Contents:
    """A thread's earlier messages, and its current turn's results and messages.

    It reads the messages from `start` on. One that is not 0 needs a claim on the thread.
    """

    def __init__(self, store: Store, row: ThreadRow, start: int = 0) -> None:
        self._store = store
        self._row = row
        self.start = start
        self.files = ThreadFiles(store, row.incarnation)
        # The head comes with a thread's first commit.
        stored = Content((), {}) if row.head is None else store.content(row.incarnation, start)
        self.task_digests = digests_in(stored.tasks.values())
        self.messages = self._read(stored.messages)
        with reading():
            tasks = {key: json.loads(text) for key, text in stored.tasks.items()}
            in_order = sorted(tasks.values(), key=lambda task: task["order"])
            self.results = {key: task["result"] for key, task in tasks.items()}
            self.turn = tuple(self._message(each) for task in in_order for each in task["said"])
            self.last_order: int = in_order[-1]["order"] if in_order else 0
            cuts = json.loads(row.compaction or "{}")
            self.cuts = {agent: from_fields(Cut, cut) for agent, cut in cuts.items()}

    def history(self, *more: Message) -> History:
        return History((*self.messages, *more), self.start, self._fetch, self.cuts)

    def history_digests(self) -> set[str]:
        """Those of the files that the earlier messages have."""
        return digests_in(self._store.content(self._row.incarnation).messages)

    def _fetch(self, start: int, stop: int) -> tuple[Message, ...]:
        return self._read(self._store.content(self._row.incarnation, start, stop).messages)

    def _read(self, texts: Sequence[str]) -> tuple[Message, ...]:
        with reading():
            return tuple(map(self._message, json.loads(f"[{','.join(texts)}]")))

    def _message(self, data: Mapping[str, Any]) -> Message:
        return read_message(data, self.files.file)
