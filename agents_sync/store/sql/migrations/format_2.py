"""From format 2 to format 3, one thread at a time.

Messages get an id, a time, their turn's number and how it ended, and can be searched. Heads get
their turn's number, who answered in it, and the index of its query, which format 1 did not keep.
Tools' results and approvals get the fields that format 2 left in their English words, or lacked.
The skill that a function chose for an unfinished turn is stored as a model's choice is.

The records are handled as plain JSON, so that a later change to their classes cannot change this.
"""

import hashlib
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, pairwise, takewhile
from typing import Any, NamedTuple

from agents_sync.store.base import Write
from agents_sync.store.record import Found
from agents_sync.store.search import searchable
from agents_sync.store.sql import content, threads
from agents_sync.store.sql.dialect import Sql, insert, with_content
from agents_sync.store.sql.migrations import reading
from agents_sync.store.sql.migrations.reading import UNREADABLE

Json = dict[str, Any]

_DIGEST = re.compile(r'"digest":"([0-9a-f]{64})"')
_EDITED = re.compile(r"(The (?:user|approver) changed this call's arguments to [^\n]*\.)\n")
# The task "select" of the outermost agent or of a member, or a finished task within it.
_SELECT = re.compile(r"(?P<member>(?:.*/)?\d+/|)select(?P<nth>#\d+|)(?P<inner>/.*[^?]|)")
_CHOICE = r"\g<member>choice-0\g<nth>\g<inner>"
_OUTCOMES = {
    "The user rejected this call.": "rejected",
    "The approver rejected this call.": "rejected",
    "This call was denied.": "denied",
    "The turn ended before this call had a result.": "unfinished",
}
#: What each event that ends a run makes of `Message.ending`, if the turn went no further.
_ENDINGS = {
    "run_completed": None,
    "run_suspended": "stopped",
    "run_cancelled": "stopped",
    "run_failed": "failed",
    "run_timed_out": "failed",
}
_OPENINGS = ("run_queued", "run_started", "run_resumed", "run_recovered")


class _Event(NamedTuple):
    seq: int
    kind: str
    time: float
    answered_by: str | None


def upgrade(sql: Sql) -> None:
    # The column held 1 for a request to cancel, and now holds the fence of the claim to cancel.
    sql.run("UPDATE agents_sync_threads SET cancel_requested = fence WHERE cancel_requested > 0")
    for id in reading.thread_ids(sql):
        [found] = threads.select(sql, "id = ?", [id])
        _Thread(sql, found).upgrade()


class _Thread:
    def __init__(self, sql: Sql, found: Found) -> None:
        self._sql, self._found, self._id = sql, found, found.id
        self._head = _parsed(found.record.head)
        #: The events that begin or end a run, or that name who answered.
        self._log: list[_Event] = []
        #: The `seq` at which each turn with a query began, with no regard to rewinds.
        self._starts: list[int] = []
        #: The `seq` after which each turn began, with or without a query, rewound or not.
        self._turns_after: list[int] = []
        #: The heads that say where their query is, by its index.
        self._heads: dict[int, Json] = {}
        #: The index of each query among the stored messages.
        self._queries: list[int] = []
        #: The digests of the files that the messages and the tasks name.
        self._digests: set[str] = set()
        #: The `added` of each item that the latest turn has waited for, by its id.
        self._added: dict[str, list[str]] = {}

    def upgrade(self) -> None:
        self._read_log()
        self._read_heads()
        self._find_queries()
        self._upgrade_messages()
        self._upgrade_tasks()
        for batch in self._bodies("requests", "request_id"):
            heads = {key: _rewritten(body, self._upgrade_head) for key, body in batch}
            content.set_requests(self._sql, self._id, {k: v for k, v in heads.items() if v})
        head = self._found.record.head
        head = _rewritten(head, self._upgrade_own_head) or head
        threads.update(self._sql, self._found, {"head": head})

    def _bodies(self, table: str, key: str, **options: str) -> Iterator[list[tuple[Any, str]]]:
        return reading.bodies(self._sql, table, self._id, key, **options)

    def _read_log(self) -> None:
        runs = (*_OPENINGS, *_ENDINGS)
        wanted = reading.is_event(*runs, "guardrail_blocked", "task_failed", "tool_executed")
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
                kind, by = event.get("type", "").removeprefix("agent."), event.get("answered_by")
                if kind in runs or by:
                    self._log.append(_Event(seq, kind, event["time"], by))

    def _read_heads(self) -> None:
        heads = []
        for batch in self._bodies("requests", "request_id"):
            heads += [_parsed(body) | {"output": None} for _, body in batch]
        # A turn begins with the event of its start or, if it was submitted, the one before that.
        openings = [event for event in self._log if event.kind in _OPENINGS]
        starts = {
            (before if before.kind == "run_queued" else event).seq - 1
            for before, event in pairwise([*openings[:1], *openings])
            if event.kind == "run_started"
        }
        known = {head.get("seq_before_turn", 0) for head in [*heads, self._head]}
        self._turns_after = sorted(starts | known)
        # A turn that left no message shares its index with the next one, which replaces it here.
        for head in sorted([*heads, self._head], key=lambda head: head.get("seq_before_turn", 0)):
            if "first_message" in head and head.get("state") not in ("blocked", "new"):
                self._heads[head["first_message"]] = head

    def _find_queries(self) -> None:
        """Find the user's messages, each of which began a turn. The role is the first field."""
        texts = (
            text
            for batch in self._bodies("messages", "seq")
            for _, body in batch
            for text in body.split(content.SEPARATOR)
        )
        self._queries = [n for n, text in enumerate(texts) if text.startswith('{"role":"user"')]

    def _upgrade_messages(self) -> None:
        indexes = count()
        for batch in self._bodies("messages", "seq"):
            rows = []
            for seq, body in batch:
                texts, searches = [], []
                for text in body.split(content.SEPARATOR):
                    new = _rewritten(text, partial(self._upgrade_stored, next(indexes)))
                    texts.append(new or text)
                    searches.append(searchable(new) if new else "")
                self._digests.update(_DIGEST.findall(body))
                joined, search = content.SEPARATOR.join(texts), " ".join(searches).encode()
                key = {"thread": self._id, "seq": seq}
                rows.append(with_content(self._sql, key, body=joined, search=search))
            insert(self._sql, "messages", rows, replacing="thread, seq")

    def _upgrade_stored(self, index: int, message: Json) -> None:
        turn = max(bisect_right(self._queries, index), 1)
        events = self._events_of_turn(turn)
        self._upgrade_message(message, turn, events)
        [next_query] = self._queries[turn : turn + 1] or [self._found.record.message_count]
        ending = _ENDINGS.get(events[-1].kind, "failed") if events else None
        if message.get("stopped"):
            message["ending"] = "stopped"
        elif ending and index + 1 == next_query:
            message["ending"] = ending

    def _upgrade_message(self, message: Json, turn: int, events: list[_Event]) -> None:
        """Add an id, a turn and a time.

        A query gets its turn's start time, and the rest its end.
        """
        times = [event.time for event in events] or [self._found.record.created_at]
        message["id"] = os.urandom(12).hex()
        message["time"] = times[0 if message["role"] == "user" else -1]
        message["turn"] = turn
        for part in message["content"]:
            _upgrade_part(part)

    def _events_of_turn(self, turn: int) -> list[_Event]:
        head = self._heads.get(self._queries[turn - 1]) if self._queries else None
        if head:
            return self._events_after(head["seq_before_turn"])
        # Format 1 filed a head only under a request's id.
        return self._events_after(self._starts[turn - 1] - 1) if turn <= len(self._starts) else []

    def _events_after(self, seq: int) -> list[_Event]:
        """The events of the turn that began after `seq`."""
        later = bisect_right(self._turns_after, seq)
        [last] = self._turns_after[later : later + 1] or [self._found.record.last_seq]
        start, stop = (bisect_right(self._log, n, key=lambda e: e.seq) for n in (seq, last))
        return self._log[start:stop]

    def _upgrade_tasks(self) -> None:
        """Upgrade the tasks. A thread has some only if its latest turn is unfinished."""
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
        self._copy_choices(keys)
        began = {
            f"{key}/began!": _text({"order": max(orders), "result": {"value": rounds}, "said": []})
            for key, pending_id in waits.items()
            if key not in keys and answers.get(pending_id) not in (None, "reject")
            if (rounds := self._approvals_spent(key, answers))
        }
        content.set_tasks(self._sql, self._id, began)

    def _drop_replaced(self) -> None:
        """Delete the turns that an unfinished edit had replaced.

        Format 2 hid them but kept them.
        """
        self._sql.run(
            "DELETE FROM agents_sync_tasks WHERE thread = ? AND task_key = '~replaced'", [self._id]
        )
        content.write(self._sql, self._found, Write(keep_files=self._digests))

    def _rewrite_tasks(self, calls: dict[str, dict[str, int]]) -> None:
        turn, events = (
            len(self._queries) + 1,
            self._events_after(self._head.get("seq_before_turn", 0)),
        )

        def upgrade(key: str, task: Json) -> None:
            for message in task["said"]:
                self._upgrade_message(message, turn, events)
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

        for batch in self._bodies("tasks", "digest", name="task_key"):
            tasks = {key: _rewritten(body, partial(upgrade, key)) for key, body in batch}
            content.set_tasks(self._sql, self._id, {k: v for k, v in tasks.items() if v})

    def _copy_choices(self, keys: set[str]) -> None:
        """Copy what `select_skill` chose from the task "select" to a step in "choice-0".

        The old task stays too, since it may be one that a user's code gave that name.
        """
        for batch in self._bodies("tasks", "digest", name="task_key"):
            copies = {}
            for key, body in batch:
                if (found := _SELECT.fullmatch(key)) and (new := found.expand(_CHOICE)) not in keys:
                    copies[new] = body if found["inner"] else _rewritten(body, _as_step)
            content.set_tasks(self._sql, self._id, {k: v for k, v in copies.items() if v})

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

    def _upgrade_own_head(self, head: Json) -> None:
        """Upgrade the thread's current head, and move its output to the copy under `requests`.

        Format 1 made that copy only for a turn that had a request id.
        """
        self._upgrade_head(head)
        if head.get("output") is not None:
            key = head.get("request_id") or f" {head['turn_id']}"
            content.set_requests(self._sql, self._id, {key: _text(head)})
            del head["output"]

    def _upgrade_head(self, head: Json) -> None:
        if "first_message" not in head:
            # Format 1 had no rewinds, so its turns are the first ones in both the log and history.
            number = bisect_right(self._starts, head["seq_before_turn"])
            known = head["state"] != "new" and number < len(self._queries)
            head["first_message"] = (
                self._queries[number] if known else self._found.record.message_count
            )
        if head["state"] != "new":
            head["turn"] = bisect_left(self._queries, head["first_message"]) + 1
        names = [
            e.answered_by for e in self._events_after(head["seq_before_turn"]) if e.answered_by
        ]
        if names:
            head["answered_by"] = list(dict.fromkeys(names))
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


def _as_step(task: Json) -> None:
    message = {"role": "assistant", "content": []}
    answer = [task["result"]]
    task["result"] = {"message": message, "finish_reason": "stop", "answer": answer, "fault": None}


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
