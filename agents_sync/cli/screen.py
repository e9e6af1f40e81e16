"""The terminal: finished lines that scroll, and below them a few lines that are redrawn.

`Screen.live` starts one thread, which redraws, and ends it.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from agents_sync.cli.keyboard import without_echo

_FRAME_SECONDS = 1 / 12


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit the process, with status 1


class Screen:
    def __init__(self, out: TextIO | None = None) -> None:
        self.console: Console = _Console(file=out, markup=False, emoji=False, highlight=False)
        # Hold this to draw, or to change anything that `frame` reads. rich works out how far to
        # move the cursor up before it locks the terminal, so two drawing threads would leave stale
        # lines.
        self.lock = threading.RLock()
        self._update: Callable[[], None] = lambda: None

    def print(self, lines: Iterable[Text]) -> None:
        """Print lines above the live frame. The terminal wraps those that are too long."""
        if lines := list(lines):
            with self.lock, self.console:  # One write, so that nothing flickers.
                self._update()
                self.console.print(Text("\n").join(lines), soft_wrap=True, end="\n")

    def say(self, text: str = "", style: str = "") -> None:
        self.print([Text(text, style)])

    @contextmanager
    def live(self, frame: Callable[[int], list[Text]]) -> Iterator[None]:
        """Keep `frame(rows)` below what is printed, if this is a terminal, and wipe it at the end.

        Only its last `rows` are shown: what has scrolled off the top can never be wiped.
        """
        if not self.console.is_interactive:
            yield
            return
        live = Live(
            console=self.console,
            auto_refresh=False,
            transient=True,
            # What others print goes above the frame, unless it is redirected to a file.
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        over = threading.Event()

        def update() -> None:
            rows = max(self.console.height - 2, 1)
            lines = frame(rows)[-rows:]
            for line in lines:
                line.no_wrap, line.overflow = True, "ellipsis"
            live.update(Group(*lines), refresh=True)

        def redraw() -> None:
            while not over.wait(_FRAME_SECONDS):
                with self.lock:
                    update()

        painter = threading.Thread(target=redraw, name="agents_sync-screen", daemon=True)
        with without_echo(self.console.file), live:
            painter.start()
            try:
                self._update = update
                yield
            finally:
                over.set()
                self._update = lambda: None
                painter.join()
                live.update(Group())
