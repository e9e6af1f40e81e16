"""The REPL: reading a line, running its turn, and asking what the turn waits for."""

import json
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rich.text import Text

from agents_sync.cli.display import Display
from agents_sync.cli.keyboard import forget_typing
from agents_sync.cli.pipes import read_input, write
from agents_sync.cli.screen import Screen
from agents_sync.cli.target import Conversation, new_thread_id
from agents_sync.cli.text import error_text, harmless, one_line, pending_text
from agents_sync.codec import to_text
from agents_sync.errors import AgentsError, AnswerError
from agents_sync.events import Completed, Event, Pending, Suspended
from agents_sync.events.outcomes import error_of
from agents_sync.runtime.answers import Answer
from agents_sync.runtime.session import Session

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

_PROMPT = "› "
_HELP = """\
/clear   Start a new conversation. A stored one is kept.
/retry   Go on with a failed or cancelled turn. No finished step is repeated.
/help    Show this.
/quit    Leave. So does Ctrl-D.
Ctrl-C cancels the turn."""
_CHOICES = "y to approve, n [reason] to reject, or e {arguments as JSON} to edit"
_UNFINISHED = ("failed", "cancelled", "interrupted")
_LOOK_SECONDS = 0.05


class Chat:
    def __init__(self, talk: Conversation) -> None:
        self._talk = talk
        self._screen = Screen()
        self._editor: PromptSession[str] | None = None

    def once(self, input: object) -> Any:
        """Show one turn, and return its output. If nobody answers it, it stays suspended."""
        self._echo(_PROMPT, to_text(input))
        outcome = self._play(self._talk.turn(input))
        if isinstance(outcome, Completed):
            return outcome.output
        error = error_of(outcome)
        assert error is not None
        raise error

    def repl(self) -> None:
        self._greet()
        with suppress(EOFError):
            if pending := self._talk.status().pending:
                self._take_turn(lambda: Suspended(pending=pending))
            while True:
                self._screen.say()
                try:
                    self._respond(self._read(_PROMPT).strip())
                except KeyboardInterrupt:
                    self._screen.say("Ctrl-D or /quit leaves.", "dim")

    def _greet(self) -> None:
        talk, say = self._talk, self._screen.say
        say(f"Talking to {one_line(talk.runnable.name)}. /help lists the commands.", "dim")
        if talk.stored:
            state = talk.status().state
            say(f"{'Starting' if state == 'new' else 'Continuing'} thread {talk.thread_id}.", "dim")
            if state in _UNFINISHED:
                say(f"Its last turn is unfinished ({state}). /retry goes on with it.", "yellow")

    def _respond(self, line: str) -> None:
        talk = self._talk
        match line.lower():
            case "":
                pass
            case "/quit" | "/exit":
                raise EOFError
            case "/help":
                self._screen.say(_HELP)
            case "/clear":
                talk.thread_id = new_thread_id()
                where = f", in thread {talk.thread_id}. The last one is kept" if talk.stored else ""
                self._screen.say(f"This is a new conversation{where}.", "dim")
            case "/retry":
                self._take_turn(self._retry)
            case word if re.fullmatch(r"/[a-z]+", word):
                self._screen.say(f"There is no command {word}. /help lists them.", "yellow")
            case _:
                self._take_turn(lambda: talk.turn(talk.read(line)))

    def _retry(self) -> Session[Any] | Suspended:
        status = self._talk.status()
        if status.pending:
            return Suspended(pending=status.pending)
        if status.state not in _UNFINISHED:
            raise AgentsError("There is no failed or cancelled turn to go on with.")
        return self._talk.recover()

    def _take_turn(self, begin: Callable[[], Session[Any] | Suspended]) -> None:
        """However the turn ends, the REPL goes on, unless its input has ended."""
        error: BaseException | None
        try:
            self._wait_for_thread()
            outcome = self._play(begin())
        except KeyboardInterrupt:
            self._screen.say("Cancelled.", "yellow")
            return
        except AgentsError as refusal:
            error = refusal
        else:
            if isinstance(outcome, Suspended):
                raise EOFError
            error = error_of(outcome)
        if error:
            self._screen.say(f"Error: {error_text(error)}", "red")

    def _wait_for_thread(self) -> None:
        """A cancelled run holds its thread until its tool returns."""
        looks = 0
        while self._talk.status().state == "running":
            if looks == 1:
                self._screen.say("Waiting for the last run to end. Ctrl-C gives up.", "dim")
            looks += 1
            time.sleep(_LOOK_SECONDS)

    def _play(self, step: Session[Any] | Suspended) -> Event:
        """Run and answer until the turn ends. It is left suspended only if the input ends."""
        display = Display(self._screen)
        outcome = step if isinstance(step, Suspended) else display.watch(step)
        while isinstance(outcome, Suspended):
            try:
                answers = [self._answer(item) for item in outcome.pending]
            except EOFError:
                break
            except KeyboardInterrupt:
                self._talk.cancel()
                raise
            try:
                outcome = display.watch(self._talk.resume(answers))
            except AnswerError as error:
                if not (pending := self._talk.status().pending):  # answered from elsewhere
                    raise
                self._screen.say(f"Error: {error_text(error)}", "red")
                outcome = Suspended(pending=pending)
        return outcome

    # Asking

    def _answer(self, item: Pending) -> Answer:
        forget_typing()  # what was typed before a question was shown is no answer to it
        self._screen.say()
        self._screen.say(f"? {pending_text(item)}", "bold yellow")
        if item.kind == "question":
            return Answer.reply(item.id, self._read("Reply: ").strip())
        while (answer := _decision(item.id, self._read("Approve? [y/n/e] "))) is None:
            self._screen.say(f"Type {_CHOICES}.", "dim")
        return answer

    def _read(self, prompt: str) -> str:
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
        line = read_input(sys.stdin.readline)
        if not line:
            raise EOFError
        if not is_typed:
            self._echo(prompt, line.rstrip())
        return line

    def _echo(self, prompt: str, text: str) -> None:
        self._screen.print([Text.assemble((prompt, "bold"), harmless(text))])


def _decision(id: str, line: str) -> Answer | None:
    """Only a bare yes approves: "yes, but only the first" is not one."""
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
