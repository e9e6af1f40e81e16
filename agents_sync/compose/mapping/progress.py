"""The progress bar of `map`. rich starts one thread, which draws, and ends it with the bar."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from agents_sync._concurrency.waits import in_main_thread
from agents_sync._concurrency.workers import calling_scope
from agents_sync._text import cost_text, duration_text, one_line

if TYPE_CHECKING:
    from rich.table import Table

# Held while a bar is shown. A second one, as of a `map` over another's rows, would overwrite it.
_terminal = threading.Lock()


@dataclass
class Tally:
    """How many rows have ended, of which some `failed` and some were `resumed` from the store."""

    done: int = 0
    failed: int = 0
    resumed: int = 0
    cost: float | None = None

    def add(self, completed: bool, cost: float | None) -> None:
        self.done += 1
        self.failed += not completed
        if cost is not None:
            self.cost = cost + (self.cost or 0)


@contextmanager
def showing(name: str, total: int | None, tally: Tally) -> Iterator[None]:
    """Show `tally` on standard error, if that is a terminal and the caller is a script."""
    is_script = in_main_thread() and calling_scope.get() is None
    if not (is_script and _is_terminal(sys.stderr) and _terminal.acquire(blocking=False)):
        yield
        return
    try:
        from rich.console import Console
        from rich.live import Live

        console, began, ended = Console(stderr=True, highlight=False), monotonic(), False

        def frame() -> "Table":
            line = _bar(name, total, tally, monotonic() - began, ended)
            line.width = console.width - 3  # Room for an echoed ^C, which must not wrap the line.
            return line

        with Live(
            console=console,
            get_renderable=frame,
            # What the loop prints goes above the bar, unless it is bound for a file.
            redirect_stdout=_is_terminal(sys.stdout),
        ):
            try:
                yield
            finally:
                ended = True
    finally:
        _terminal.release()


def _is_terminal(stream: object) -> bool:
    return hasattr(stream, "isatty") and bool(stream.isatty())


def _bar(name: str, total: int | None, tally: Tally, seconds: float, ended: bool) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    done, ran = tally.done, tally.done - tally.resumed
    words = [Text(f"{done:,}/{total:,}" if total else f"{done:,} done")]
    if tally.resumed:
        words.append(Text(f"{tally.resumed:,} resumed", "dim"))
    if tally.failed:
        words.append(Text(f"{tally.failed:,} failed", "red"))
    if tally.cost is not None:
        words.append(Text(cost_text(tally.cost)))
    if total and ran and done < total and not ended:
        left = max(seconds / ran * (total - done), 1)
        words.append(Text(f"{duration_text(left)} left", "dim"))
    elif ended or seconds >= 1:
        words.append(Text(duration_text(seconds), "dim"))
    bar = ProgressBar(total or (done if ended else None), done)
    line = Table.grid(padding=(0, 1), expand=True)
    line.add_column(no_wrap=True)
    line.add_column(ratio=1)
    line.add_column(no_wrap=True)
    line.add_row(Text(one_line(name, 20), "bold"), bar, Text("  ").join(words))
    return line
