"""The `log` command, which prints a conversation's durable events and can follow new ones."""

import queue
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from agents_sync._concurrency import waits
from agents_sync._text import error_text
from agents_sync.cli.pipes import on_hangup, write
from agents_sync.cli.screen import Screen
from agents_sync.cli.timeline import Timeline
from agents_sync.errors import AgentsError, ThreadNotFoundError
from agents_sync.events import Disconnected, DurableEvent, Event
from agents_sync.runtime import Runtime


def show_log(
    runtime: Runtime, thread_id: str, owner: Mapping[str, Any], *, as_json: bool, follow: bool
) -> None:
    screen, timeline = Screen(), Timeline()

    def show(batch: Sequence[DurableEvent]) -> None:
        if as_json:
            write(sys.stdout, "".join([f"{event.to_json()}\n" for event in batch]))
        else:
            screen.print(timeline.lines(batch))

    try:
        # Read the state before the log, or a run that ends in between would look interrupted.
        state = runtime.status(thread_id, **owner).state
    except ThreadNotFoundError:
        if not follow:
            raise
        write(sys.stderr, f"There is no thread {thread_id!r} yet. Waiting for it.\n")
    log = runtime.events(thread_id, **owner)
    show(log)
    if not follow:
        if not as_json:
            last = timeline.unfinished("interrupted" if state == "interrupted" else "running")
            screen.print([*last, Text(), timeline.total()])
        return

    inbox: queue.Queue[Event | None] = queue.Queue()
    with (
        runtime.subscribe(thread_id, inbox.put, log[-1].seq if log else 0, **owner),
        on_hangup(sys.stdout, lambda: inbox.put(None)),
    ):
        while event := waits.get(inbox):
            if isinstance(event, Disconnected):
                cause = f" {error_text(event.error)}" if event.error else ""
                reason = event.reason.replace("_", " ")
                raise AgentsError(f"Cannot follow {thread_id!r} any further: {reason}.{cause}")
            if isinstance(event, DurableEvent):
                show([event])
    raise BrokenPipeError
