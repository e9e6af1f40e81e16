"""`threads` and `log`: looking at a store from outside its runs."""

import queue
import sys
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from agents_sync.checks import MAX_ID_LENGTH
from agents_sync.cli.pipes import on_hangup, write
from agents_sync.cli.screen import Screen
from agents_sync.cli.text import error_text, one_line
from agents_sync.cli.timeline import STATE_COLOURS, Timeline, clock_text
from agents_sync.codec import encode
from agents_sync.errors import AgentsError, ThreadNotFoundError
from agents_sync.events import Disconnected, DurableEvent, Event
from agents_sync.runtime.runtime import Runtime

_THREAD_FIELDS = ("thread_id", "state", "agent_id", "run_id", "last_seq", "updated_at")


def list_threads(runtime: Runtime, tenant_id: str | None, *, as_json: bool) -> None:
    threads = runtime.threads(tenant_id=tenant_id)
    if as_json:
        for thread in threads:
            write(sys.stdout, encode({key: getattr(thread, key) for key in _THREAD_FIELDS}) + "\n")
        return
    if not threads:
        whose = "without a tenant. For a tenant's, pass --tenant"
        if tenant_id is not None:
            whose = f"of tenant {tenant_id!r}"
        write(sys.stderr, f"There are no threads {whose}.\n")
        return
    rows = [("THREAD", "STATE", "AGENT", "EVENTS", "UPDATED")]
    for thread in threads:
        id, agent = one_line(thread.thread_id, MAX_ID_LENGTH), one_line(thread.agent_id or "-")
        rows.append((id, thread.state, agent, str(thread.last_seq), clock_text(thread.updated_at)))
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines: list[Text] = []
    for row in rows:
        cells = [Text(cell) for cell in row]
        for cell, width in zip(cells[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
        if lines:
            cells[1].stylize(STATE_COLOURS.get(row[1], "red"))
        lines.append(Text("  ", "" if lines else "bold").join(cells))
    Screen().print(lines)


def show_log(
    runtime: Runtime, thread_id: str, tenant_id: str | None, *, as_json: bool, follow: bool
) -> None:
    screen, timeline = Screen(), Timeline()

    def show(batch: Sequence[DurableEvent]) -> None:
        if as_json:
            write(sys.stdout, "".join([f"{event.to_json()}\n" for event in batch]))
        else:
            screen.print(timeline.lines(batch))

    try:
        # Before the log, so that a run that ends in between does not pass for interrupted.
        state = runtime.status(thread_id, tenant_id=tenant_id).state
    except ThreadNotFoundError:
        if not follow:
            raise
        write(sys.stderr, f"There is no thread {thread_id!r} yet. Waiting for it.\n")
    log = runtime.events(thread_id, tenant_id=tenant_id)
    show(log)
    if not follow:
        if not as_json:
            last = timeline.unfinished("interrupted" if state == "interrupted" else "running")
            screen.print([*last, Text(), timeline.total()])
        return

    inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    with (
        runtime.subscribe(thread_id, inbox.put, log[-1].seq if log else 0, tenant_id),
        on_hangup(sys.stdout, lambda: inbox.put(None)),
    ):
        while event := inbox.get():
            if isinstance(event, Disconnected):
                cause = f" {error_text(event.error)}" if event.error else ""
                reason = event.reason.replace("_", " ")
                raise AgentsError(f"Cannot follow {thread_id!r} any further: {reason}.{cause}")
            if isinstance(event, DurableEvent):
                show([event])
    raise BrokenPipeError
