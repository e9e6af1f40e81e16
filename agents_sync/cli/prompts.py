"""Reading from the user: a line, an approval, or the reply to a question."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.text import Text

from agents_sync import Answer
from agents_sync._text import pending_text, terminal_safe
from agents_sync.cli.keyboard import discard_typeahead
from agents_sync.cli.pipes import read_line, write
from agents_sync.cli.screen import Screen
from agents_sync.events import Pending

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

_CHOICES = "y to approve, n [reason] to reject, or e {arguments as JSON} to edit"


class Prompts:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._editor: PromptSession[str] | None = None

    def answer(self, item: Pending) -> Answer:
        discard_typeahead()  # What was typed before the question was shown must not answer it.
        self._screen.say()
        self._screen.say(f"? {pending_text(item)}", "bold yellow")
        if item.kind == "question":
            return Answer.reply(item.id, self.read("Reply: ").strip())
        while (answer := _decision(item.id, self.read("Approve? [y/n/e] "))) is None:
            self._screen.say(f"Type {_CHOICES}.", "dim")
        return answer

    def read(self, prompt: str) -> str:
        """A line from the user. Raises `EOFError` when there are no more."""
        if sys.stdin is None:
            raise EOFError
        is_typed = sys.stdin.isatty()
        if is_typed and sys.stdout.isatty() and not self._screen.console.is_dumb_terminal:
            if self._editor is None:
                from prompt_toolkit import PromptSession

                self._editor = PromptSession()
            return self._editor.prompt([("bold", prompt)])
        if is_typed:
            write(sys.stdout, prompt)
        line = read_line()
        if not line:
            raise EOFError
        if not is_typed:
            self.echo(prompt, line.rstrip())
        return line

    def echo(self, prompt: str, text: str) -> None:
        self._screen.print([Text.assemble((prompt, "bold"), terminal_safe(text))])


def _decision(id: str, line: str) -> Answer | None:
    """Parse a typed decision. Only a bare yes approves, so "yes, but only one" gives `None`."""
    word, _, rest = line.strip().partition(" ")
    match word.lower().rstrip(",.:"), rest.strip():
        case "y" | "yes", "":
            return Answer.approve(id)
        case "n" | "no", reason:
            return Answer.reject(id, reason)
        case "e" | "edit", arguments:
            with suppress(ValueError, RecursionError):
                if isinstance(data := json.loads(arguments), dict):
                    return Answer.edit(id, data)
    return None
