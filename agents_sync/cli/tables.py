"""Lists of threads and of usage, as tables for people and as JSON lines for scripts."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from rich.text import Text

from agents_sync.checks import MAX_ID_LENGTH
from agents_sync.cli.pipes import write
from agents_sync.cli.screen import Screen
from agents_sync.cli.text import clock_text, cost_text, one_line
from agents_sync.cli.timeline import STATE_COLOURS
from agents_sync.codec import encode, jsonable
from agents_sync.conversations import ThreadStatus
from agents_sync.events import Usage
from agents_sync.store import UsageRow


def print_json(items: Iterable[object]) -> None:
    for item in items:
        write(sys.stdout, f"{encode(jsonable(item))}\n")


def status_data(status: ThreadStatus) -> dict[str, Any]:
    """Every field but the latest output, which can be of any size."""
    return {f.name: getattr(status, f.name) for f in fields(status) if f.name != "output"}


def state_text(status: ThreadStatus) -> Text:
    reason = f" ({status.cancel_reason})" if status.cancel_reason else ""
    return Text(f"{status.state}{reason}", STATE_COLOURS.get(status.state, "red"))


def print_threads(threads: Sequence[ThreadStatus], *, with_tenants: bool) -> None:
    columns: dict[str, Sequence[str | Text]] = {
        "THREAD": [_id_text(each.thread_id) for each in threads],
        "TENANT": [_id_text(each.tenant_id) for each in threads],
        "STATE": [state_text(each) for each in threads],
        "AGENT": [_id_text(each.agent_id) for each in threads],
        "EVENTS": [str(each.last_seq) for each in threads],
        "UPDATED": [clock_text(each.updated_at) for each in threads],
        "TITLE": [one_line(each.title or "-", 80) for each in threads],
    }
    if not with_tenants:
        del columns["TENANT"]
    _print_table(columns)


def print_usage(rows: Sequence[UsageRow]) -> None:
    """A row for each tenant and model, and their total if there are several."""
    tenants = [_id_text(row.tenant_id) for row in rows]
    if len(rows) > 1:
        costs = [row.cost for row in rows if row.cost is not None]
        usage = sum((row.usage for row in rows), Usage())
        rows = [*rows, UsageRow(model="", usage=usage, cost=sum(costs) if costs else None)]
        tenants.append("total")
    numbers = {
        "INPUT": [f"{row.usage.input_tokens:,}" for row in rows],
        "CACHED": [f"{row.usage.cached_tokens:,}" for row in rows],
        "OUTPUT": [f"{row.usage.output_tokens:,}" for row in rows],
        "COST": ["-" if row.cost is None else cost_text(row.cost) for row in rows],
    }
    models = [one_line(row.model) for row in rows]
    _print_table({"TENANT": tenants, "MODEL": models, **numbers}, right_aligned=tuple(numbers))


def _id_text(id: str | None) -> str:
    return one_line(id or "-", MAX_ID_LENGTH)


def _print_table(
    columns: Mapping[str, Sequence[str | Text]], right_aligned: Sequence[str] = ()
) -> None:
    """No cell is cut or wrapped, so that an id can be copied and a line searched."""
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
