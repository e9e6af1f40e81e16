"""From format 2 to format 3, one thread at a time.

Messages get an id, a time and their turn's number, and can be searched. Every head gets the index
of its query, which a head from format 1 lacks. Tools' results and approvals get the fields that
format 2 left to be guessed from their English words, or did not keep.

The records are handled as plain JSON, so that a later change to their classes cannot change this.
"""

import hashlib
import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from typing import Any

from agents_sync.store.base import Write
from agents_sync.store.search import searchable
from agents_sync.store.sql import content, threads
from agents_sync.store.sql.dialect import Sql, insert, with_content
from agents_sync.store.sql.migrations import reading
from agents_sync.store.sql.migrations.reading import UNREADABLE

Json = dict[str, Any]

_DIGEST = re.compile(r'"digest":"([0-9a-f]{64})"')
_EDITED = re.compile(r"(The (?:user|approver) changed this call's arguments to [^\n]*\.)\n")
_OUTCOMES = {
    "The user rejected this call.": "rejected",
    "The approver rejected this call.": "rejected",
    "This call was denied.": "denied",
    "The turn ended before this call had a result.": "unfinished",
}
_ENDINGS = ("run_completed", "run_suspended", "run_failed", "run_cancelled", "run_timed_out")


def upgrade(sql: Sql) -> None:
    # The column held 1 for a request to cancel, and now holds the fence that was asked.
    sql.run("UPDATE agents_sync_threads SET cancel_requested = fence WHERE cancel_requested > 0")
    for id in reading.thread_ids(sql):
        [found] = threads.select(sql, "id = ?", [id])
        _Thread(sql, found).upgrade()


class _Thread:
    def __init__(self, sql: Sql, found: threads.Found) -> None:
        self._sql, self._found, self._id = sql, found, found.id
        self._head = _parsed(found.record.head)
        #: The `seq` and time of each event that begins or ends a run.
        self._seqs: list[int] = []
        self._times: list[float] = []
        #: The `seq` at which each turn with a query began, with no regard to rewinds.
        self._starts: list[int] = []
        #: The heads that say where their query is, by its index.
        self._heads: dict[int, Json] = {}
        #: The index of each query seen so far, and how many messages have been.
        self._queries: list[int] = []
        self._count = 0
        #: When the turn of the latest of those queries began, and when it ended.
        self._span = (found.record.created_at,) * 2
        #: The digests of the files that the messages and the tasks name.
        self._digests: set[str] = set()
        #: The `added` of each item that the latest turn has waited for, by its id.
        self._added: dict[str, list[str]] = {}

    def upgrade(self) -> None:
        self._read_log()
        self._read_heads()
        self._upgrade_messages()
        self._upgrade_tasks()
        for batch in self._bodies("requests", "request_id"):
            heads = {key: _rewritten(body, self._upgrade_head) for key, body in batch}
            content.set_requests(self._sql, self._id, {k: v for k, v in heads.items() if v})
        head = self._found.record.head
        head = _rewritten(head, self._upgrade_head) or head
        threads.update(self._sql, self._found, {"head": head})

    def _bodies(self, table: str, key: str, **options: str) -> Iterator[list[tuple[Any, str]]]:
        return reading.bodies(self._sql, table, self._id, key, **options)

    def _read_log(self) -> None:
        wanted = reading.is_event("run_started", "guardrail_blocked", "task_failed", *_ENDINGS)
        blocked = False
        for batch in self._bodies("events", "seq", where=wanted):
            for seq, body in batch:
                event = _parsed(body)
                match event:
                    case {"type": "agent.run_started"}:
                        self._starts.append(seq)
                        blocked = False
                    case {"type": "agent.guardrail_blocked"}:
                        blocked = True
                    case {"type": "agent.run_failed", "error_type": "GuardrailError"} if blocked:
                        del self._starts[-1:]
                    case {"type": "agent.task_failed", "task": "input"}:
                        del self._starts[-1:]
                if "time" in event:
                    self._seqs.append(seq)
                    self._times.append(event["time"])

    def _read_heads(self) -> None:
        heads = []
        for batch in self._bodies("requests", "request_id"):
            heads += [_parsed(body) | {"output": None} for _, body in batch]
        # A turn that left no message shares its index with the next one, which replaces it here.
        for head in sorted([*heads, self._head], key=lambda head: head.get("seq_before_turn", 0)):
            if "first_message" in head and head.get("state") not in ("blocked", "new"):
                self._heads[head["first_message"]] = head

    def _upgrade_messages(self) -> None:
        for batch in self._bodies("messages", "seq"):
            rows = []
            for seq, body in batch:
                texts, searches = [], []
                for text in body.split(content.SEPARATOR):
                    new = _rewritten(text, self._upgrade_message)
                    texts.append(new or text)
                    searches.append(searchable(new) if new else "")
                    self._count += 1
                self._digests.update(_DIGEST.findall(body))
                joined, search = content.SEPARATOR.join(texts), " ".join(searches).encode()
                key = {"thread": self._id, "seq": seq}
                rows.append(with_content(self._sql, key, body=joined, search=search))
            insert(self._sql, "messages", rows, replacing="thread, seq")

    def _upgrade_message(self, message: Json) -> None:
        """Call it for each message in the order of the history."""
        if is_query := message["role"] == "user":
            self._span = self._span_of_turn()
            self._queries.append(self._count)
        message["id"] = os.urandom(12).hex()
        message["time"] = self._span[0 if is_query else 1]
        message["turn"] = max(len(self._queries), 1)
        for part in message["content"]:
            _upgrade_part(part)

    def _span_of_turn(self) -> tuple[float, float]:
        """When the turn of the next query began and ended. No message had a time of its own."""
        number, end = len(self._queries), self._found.record.last_seq
        if head := self._heads.get(self._count):
            before, end = head["seq_before_turn"], head.get("last_seq") or end
        elif number < len(self._starts):  # Format 1 filed a head only under a request's id.
            before = self._starts[number] - 1
            end = self._starts[number + 1] - 1 if number + 1 < len(self._starts) else end
        else:
            return self._span
        times = self._times[bisect_right(self._seqs, before) : bisect_right(self._seqs, end)]
        return (times[0], times[-1]) if times else (self._found.record.updated_at,) * 2

    def _upgrade_tasks(self) -> None:
        """The tasks are those of the latest turn, if it is unfinished."""
        keys, orders, calls, waits, answers = set(), [0], {}, {}, {}
        for batch in self._bodies("tasks", "digest", name="task_key"):
            for key, body in batch:
                keys.add(key)
                if key != "~replaced":
                    self._digests.update(_DIGEST.findall(body))
                with suppress(*UNREADABLE):
                    task = json.loads(body)
                    orders.append(task["order"])
                    if key.endswith("?"):
                        waits[key[:-1]] = task["result"]["id"]
                    elif key.startswith("!"):
                        answers[key[1:]] = task["result"]["kind"]
                    else:
                        for part in task["result"]["message"]["content"]:
                            if part["kind"] == "tool_call":
                                calls[part["id"]] = _fingerprints(_parsed(part["arguments"]))
        if not keys:
            return
        if "~replaced" in keys:
            self._drop_replaced()
        self._rewrite_tasks(calls)
        began = {
            f"{key}/began!": _text({"order": max(orders), "result": {"value": rounds}, "said": []})
            for key, pending_id in waits.items()
            if key not in keys and answers.get(pending_id) not in (None, "reject")
            if (rounds := self._approvals_spent(key, answers))
        }
        content.set_tasks(self._sql, self._id, began)

    def _drop_replaced(self) -> None:
        """An unfinished edit kept the turns that it had replaced, although they were shown gone."""
        self._sql.run(
            "DELETE FROM agents_sync_tasks WHERE thread = ? AND task_key = '~replaced'", [self._id]
        )
        content.write(self._sql, self._found, Write(keep_files=self._digests))

    def _rewrite_tasks(self, calls: dict[str, dict[str, int]]) -> None:
        def upgrade(key: str, task: Json) -> None:
            for message in task["said"]:
                self._upgrade_message(message)
            result = task["result"]
            if key.endswith("?"):
                written, shown = (
                    calls.get(result["call_id"], {}),
                    _fingerprints(result["arguments"]),
                )
                result["added"] = sorted(name for name, _ in shown.items() - written.items())
                self._added[result["id"]] = result["added"]
            elif isinstance(result, dict):
                _upgrade_part(result)

        # The task with the query comes first, since it begins the turn.
        for where in ("task_key = 'input'", "task_key <> 'input'"):
            for batch in self._bodies("tasks", "digest", name="task_key", where=where):
                tasks = {key: _rewritten(body, partial(upgrade, key)) for key, body in batch}
                content.set_tasks(self._sql, self._id, {k: v for k, v in tasks.items() if v})

    def _approvals_spent(self, key: str, answers: dict[str, str]) -> int:
        """How many approvals the task has had, if it may have begun to run on the last of them.

        Format 2 did not record that a tool had begun, and ran it again after a crash.
        """
        state = self._head.get("state")
        if state == "suspended" or (state == "queued" and self._head.get("queued_as") == "resume"):
            return 0
        slots = (f"approval-{round}" if round else "approval" for round in count())
        names = (f"{self._head.get('turn_id')}:{key}?{slot}" for slot in slots)
        ids = (hashlib.sha256(name.encode()).hexdigest()[:16] for name in names)
        return len(list(takewhile(answers.__contains__, ids)))

    def _upgrade_head(self, head: Json) -> None:
        if "first_message" not in head:
            # Format 1 had no rewinds, so its turns are the first ones in both the log and history.
            number = bisect_right(self._starts, head["seq_before_turn"])
            known = head["state"] != "new" and number < len(self._queries)
            head["first_message"] = self._queries[number] if known else self._count
        for item in head.get("pending", ()):
            item["added"] = self._added.get(item["id"], sorted(item["arguments"]))


def _upgrade_part(part: Json) -> None:
    """Take a tool result's note and outcome out of its text. Other parts stay as they are."""
    if part.get("kind") != "tool_result":
        return
    if edited := _EDITED.match(part["content"]):
        part["note"], part["content"] = edited[1], part["content"][edited.end() :]
    for words, outcome in _OUTCOMES.items():
        if part["is_error"] and part["content"].startswith(words):
            part["outcome"] = outcome


def _fingerprints(arguments: Json) -> dict[str, int]:
    """Enough of each argument to tell whether another has the same value."""
    return {name: hash(json.dumps(value, sort_keys=True)) for name, value in arguments.items()}


def _parsed(text: str | None) -> Json:
    """A JSON object, or an empty one if the text is missing or damaged."""
    with suppress(*UNREADABLE):
        return dict(json.loads(text or ""))
    return {}


def _rewritten(text: str | None, change: Callable[[Json], None]) -> str | None:
    """The record once `change` has been made to it, or `None` if it is missing or damaged."""
    with suppress(*UNREADABLE):
        record = json.loads(text or "")
        change(record)
        searchable(new := _text(record))
        return new
    return None


def _text(record: Json) -> str:
    return json.dumps(record, separators=(",", ":"))
