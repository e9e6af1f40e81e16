"""What `evaluate` returns. `terminal.py` and `page.py` draw it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from agents_sync.evals.findings import Findings

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult


class Report(Findings):
    """The results of `evaluate`. Print it for a table, or `save` it as a page.

    It has `results`, `errors`, `pass_rates` by variant, and `regressions` against the first.
    """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which needs no network. It holds the cases' texts, unmasked."""
        from agents_sync.evals.page import page

        Path(path).expanduser().write_text(page(self), encoding="utf-8", errors="replace")

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from agents_sync.evals.terminal import drawn

        yield drawn(self, options.max_width)

    def __str__(self) -> str:
        from agents_sync.evals.terminal import plain

        return plain(self)

    def __repr__(self) -> str:
        return f"<Report: {self.pass_rates}, {len(self.regressions)} got worse>"
