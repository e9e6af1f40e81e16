"""A live preview for `run` in a terminal, of text that may not turn out to be the answer."""

from collections.abc import Iterable
from typing import TextIO

from rich.text import Text

from agents_sync.cli.markdown import MarkdownStream
from agents_sync.cli.screen import Screen
from agents_sync.events import Event, ModelCallCompleted, ModelCallStarted, Token


def show_drafts(stream: Iterable[Event], out: TextIO) -> Event:
    """Show the answering member's replies as they come, wipe them, and return the outcome."""
    screen = Screen(out)
    drafts: dict[tuple[str, ...], MarkdownStream] = {}

    def frame(rows: int) -> list[Text]:
        return [line for draft in drafts.values() for line in draft.preview()]

    with screen.live(frame):
        for event in stream:
            with screen.lock:
                match event:
                    case Token(path=path, text=text, is_answer=True):
                        if path not in drafts:
                            drafts[path] = MarkdownStream(screen.console, "dim")
                        drafts[path].add(text)
                    case ModelCallStarted(path=path) | ModelCallCompleted(path=path):
                        drafts.pop(path, None)
    return event
