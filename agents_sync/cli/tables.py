"""Lists of threads and of usage, as tables for people and as JSON lines for scripts."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from rich.text import Text

from agents_sync._text import clock_text, cost_text, one_line
from agents_sync.checks import MAX_ID_LENGTH
from agents_sync.cli.pipes import write
from agents_sync.cli.screen import Screen
from agents_sync.cli.timeline import STATE_COLOURS
from agents_sync.codec import encode, jsonable
from agents_sync.conversations import InboxItem, ThreadStatus
from agents_sync.store import UsageRow
from agents_sync.store.ledger import added_up


def print_json(items: Iterable[object]) -> None:
    for item in items:
        write(sys.stdout, f"{encode(jsonable(item))}\n")


def status_data(status: ThreadStatus) -> dict[str, Any]:
    """Every field but the latest output, which can be of any size."""
    return {f.name: getattr(status, f.name) for f in fields(status) if f.name != "output"}


def state_text(status: ThreadStatus) -> Text:
    reason = f" ({status.cancel_reason})" if status.cancel_reason else ""
    reason += " (taken over)" if status.taken_over_by else ""
    return Text(f"{status.state}{reason}", STATE_COLOURS.get(status.state, "red"))


def print_threads(threads: Sequence[ThreadStatus], *, with_tenants: bool) -> None:
    columns: dict[str, Sequence[str | Text]] = {
        "THREAD": [_id_text(each.thread_id) for each in threads],
        "TENANT": [_id_text(each.tenant_id) for each in threads],
        "USER": [_id_text(each.user_id) for each in threads],
        "STATE": [state_text(each) for each in threads],
        "AGENT": [_id_text(each.agent_id) for each in threads],
        "EVENTS": [str(each.last_seq) for each in threads],
        "UPDATED": [clock_text(each.updated_at) for each in threads],
        "TITLE": [one_line(each.title or "-", 80) for each in threads],
    }
    if not with_tenants:
        del columns["TENANT"]
    if not any(each.user_id for each in threads):
        del columns["USER"]
    _print_table(columns)


def print_inbox(items: Sequence[InboxItem]) -> None:
    def sender(item: InboxItem) -> str:
        return item.by or ("application" if item.hidden or item.timed else "user")

    _print_table(
        {
            "REQUEST": [_id_text(item.request_id) for item in items],
            "KIND": [item.kind for item in items],
            "FROM": [_id_text(sender(item)) for item in items],
            "DUE": [clock_text(item.due) for item in items],
            "TEXT": [one_line(item.text, 80) for item in items],
        }
    )


def print_usage(rows: Sequence[UsageRow], by: Sequence[str]) -> None:
    """A row for each tenant, group and model, and their total if there are several."""
    groups = {
        "day": [str(row.day) for row in rows],
        "user": [_id_text(row.user_id) for row in rows],
        "thread": [_id_text(row.thread_id) for row in rows],
    }
    labels = {
        "TENANT": [_id_text(row.tenant_id) for row in rows],
        **{name.upper(): cells for name, cells in groups.items() if name in by},
        "MODEL": [one_line(row.model) for row in rows],
    }
    if len(rows) > 1:
        ungrouped: dict[str, Any] = dict.fromkeys(["tenant_id", "user_id", "thread_id", "day"])
        rows = [*rows, *added_up(replace(row, model="", **ungrouped) for row in rows)]
        for heading, cells in labels.items():
            cells.append("total" if heading == "TENANT" else "")
    numbers = {
        "INPUT": [f"{row.usage.input_tokens:,}" for row in rows],
        "CACHED": [f"{row.usage.cached_tokens:,}" for row in rows],
        "OUTPUT": [f"{row.usage.output_tokens:,}" for row in rows],
        "COST": ["-" if row.cost is None else cost_text(row.cost) for row in rows],
    }
    # Say so if the cost leaves out calls that had no price, or includes estimates.
    if rows[-1].unpriced_calls and rows[-1].cost is not None:
        numbers["UNPRICED CALLS"] = [f"{row.unpriced_calls:,}" for row in rows]
    if rows[-1].estimated_calls:
        numbers["ESTIMATED CALLS"] = [f"{row.estimated_calls:,}" for row in rows]
    _print_table({**labels, **numbers}, right_aligned=tuple(numbers))


def _id_text(id: str | None) -> str:
    return one_line(id or "-", MAX_ID_LENGTH)


def _print_table(
    columns: Mapping[str, Sequence[str | Text]], right_aligned: Sequence[str] = ()
) -> None:
    """Print aligned columns. No cell is cut or wrapped, so ids can be copied and searched for."""
    aligned = []
    for heading, values in columns.items():
        cells = [Text(heading, "bold"), *[Text.assemble(value) for value in values]]
        width = max(cell.cell_len for cell in cells)
        for cell in cells:
            cell.align("right" if heading in right_aligned else "left", width)
        aligned.append(cells)
    lines = [Text("  ").join(row) for row in zip(*aligned, strict=True)]
    for line in lines:
        line.rstrip()
    Screen().print(lines)
