"""From format 1 to format 2.

Format 1 had no columns for a thread's state, title, age or usage, so they come from its records.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from agents_sync.events import Usage
from agents_sync.store.ledger import UsageRow
from agents_sync.store.record import Found, ThreadRecord
from agents_sync.store.sql import ledger, threads
from agents_sync.store.sql.dialect import Sql
from agents_sync.store.sql.migrations import reading
from agents_sync.store.sql.migrations.reading import UNREADABLE
from agents_sync.store.titles import title_of

#: The web routes of format 1 kept a row under this tenant for each watching browser.
_HIDDEN_TENANT = " web"
_STATES = ("running", "completed", "suspended", "failed", "cancelled", "blocked")


def upgrade(sql: Sql) -> None:
    sql.run("DELETE FROM agents_sync_threads WHERE tenant_id = ?", [_HIDDEN_TENANT])
    for id in reading.thread_ids(sql):
        [found] = threads.select(sql, "id = ?", [id])
        _describe(sql, found)
        for batch in reading.bodies(
            sql, "events", id, "seq", where=reading.is_event("model_call_completed")
        ):
            ledger.insert_calls(sql, [c for _, body in batch for c in _usage(body, found.record)])


def _describe(sql: Sql, found: Found) -> None:
    """Give the thread its state, its time of creation and its title."""
    [(event, message, task)] = sql.run(
        """SELECT (SELECT body FROM agents_sync_events WHERE thread = ? AND seq = 1),
            (SELECT body FROM agents_sync_messages WHERE thread = ? AND seq = 1),
            (SELECT body FROM agents_sync_tasks WHERE thread = ? AND task_key = 'input')""",
        [found.id] * 3,
    )
    head, created_at = found.record.head or "", found.record.updated_at
    with suppress(*UNREADABLE):
        created_at = min(float(json.loads(event)["time"]), created_at)
    state = next((state for state in _STATES if head.startswith(f'{{"state":"{state}"')), "new")
    title = _title(message, task)
    changes = {"state": state, "created_at": created_at, "title": title and json.dumps(title)}
    threads.update(sql, found, changes)


def _title(first_message: str | None, input_task: str) -> str | None:
    """A title from the first message or, if the first turn is unfinished, from its input."""
    with suppress(*UNREADABLE):
        message = json.loads(first_message) if first_message else json.loads(input_task)["said"][0]
        if message["role"] == "user":
            return title_of("".join(part.get("text", "") for part in message["content"]))
    return None


def _usage(model_call: str, thread: ThreadRecord) -> Iterator[tuple[float, UsageRow]]:
    """When a model call was made and what it used, if its provider said."""
    with suppress(*UNREADABLE):
        event = json.loads(model_call)
        row = UsageRow(
            tenant_id=thread.tenant_id,
            thread_id=thread.thread_id,
            model=str(event["model"]),
            usage=Usage(**event["usage"]),
            cost=event.get("estimated_cost"),
        )
        yield float(event["time"]), row
