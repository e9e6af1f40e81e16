"""Reading a format 1 database, for the migration.

This is the one place where a store looks into the JSON that it keeps. Format 1 had no columns
for a thread's state, title, age or usage, so they come from the records that its runtime wrote.
"""

import json
from contextlib import suppress

from agents_sync.events import Usage
from agents_sync.store.base import UsageRow
from agents_sync.store.titles import title_of

#: The web routes of format 1 kept a row under this tenant for each watching browser.
HIDDEN_TENANT = " web"


def _begins(column: str, prefix: str) -> str:
    return f"substr({column}, 1, {len(prefix)}) = '{prefix}'"


#: A thread's state, in SQL. It is the first field of every head.
STATE = "CASE {} ELSE 'new' END".format(
    " ".join(
        "WHEN {} THEN '{}'".format(_begins("head", f'{{"state":"{state}"'), state)
        for state in ("running", "completed", "suspended", "failed", "cancelled", "blocked")
    )
)

#: Whether an event's row is that of a model call, in SQL.
IS_MODEL_CALL = _begins("body", '{"type":"agent.model_call_completed"')

# A record that cannot be read adds nothing, and must not keep the other threads from opening.
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError)


def title(first_message: str | None, input_task: str | None) -> str | None:
    """From the thread's first message or, if its first turn is unfinished, from that input."""
    with suppress(*_UNREADABLE):
        if first_message:
            message = json.loads(first_message)
        else:
            message = json.loads(input_task or "")["said"][0]
        if message["role"] == "user":
            return title_of("".join(part.get("text", "") for part in message["content"]))
    return None


def time_of(event: str | None) -> float | None:
    with suppress(*_UNREADABLE):
        return float(json.loads(event or "")["time"])
    return None


def usage(model_call: str, tenant_id: str | None) -> tuple[float, UsageRow] | None:
    """When a model call was made, and what it used, if its provider said."""
    with suppress(*_UNREADABLE):
        event = json.loads(model_call)
        return float(event["time"]), UsageRow(
            tenant_id=tenant_id,
            model=event["model"],
            usage=Usage(**event["usage"]),
            cost=event.get("estimated_cost"),
        )
    return None
