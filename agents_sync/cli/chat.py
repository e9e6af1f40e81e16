"""The REPL: reading a line, running its turn, and asking what the turn waits for."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from rich.text import Text

from agents_sync.cli.conversation import Conversation, new_thread_id
from agents_sync.cli.display import Display
from agents_sync.cli.keyboard import discard_typeahead
from agents_sync.cli.pipes import read_input, write
from agents_sync.cli.screen import Screen
from agents_sync.cli.text import cancelled_text, error_text, one_line, pending_text, terminal_safe
from agents_sync.codec import to_text
from agents_sync.errors import AgentsError, AnswerError
from agents_sync.events import Cancelled, Completed, Event, Failed, Pending, Suspended
from agents_sync.events.outcomes import error_of
from agents_sync.runtime.answers import Answer
from agents_sync.runtime.delivery.stream import Stream
from agents_sync.runtime.session import Session

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

#: A run of our own, or a turn that we only follow.
_Step = Session[Any] | Stream[Event]

_PROMPT = "› "
_HELP = """\
/clear   Start a new conversation. A stored one is kept.
/retry   Go on with a failed or cancelled turn. No finished step is repeated.
/help    Show this.
/quit    Leave. So does Ctrl-D.
Ctrl-C cancels the turn."""
_CHOICES = "y to approve, n [reason] to reject, or e {arguments as JSON} to edit"
_UNDER_WAY = ("queued", "running")
_UNFINISHED = ("failed", "cancelled", "interrupted")


class Chat:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._screen = Screen()
        self._editor: PromptSession[str] | None = None

    def once(self, input: object) -> Any:
        """Show one turn, and return its output. If nobody answers it, it stays suspended."""
        self._echo(_PROMPT, to_text(input))
        outcome = self._play(self._conversation.turn(input))
        if isinstance(outcome, Completed):
            return outcome.output
        error = error_of(outcome)
        assert error is not None
        raise error

    def repl(self) -> None:
        self._greet()
        with suppress(EOFError):
            self._join_open_turn()
            while True:
                self._screen.say()
                try:
                    self._respond(self._read(_PROMPT).strip())
                except KeyboardInterrupt:
                    self._screen.say("Ctrl-D or /quit leaves.", "dim")

    def _greet(self) -> None:
        conversation, say = self._conversation, self._screen.say
        say(f"Talking to {one_line(conversation.runnable.name)}. /help lists the commands.", "dim")
        if conversation.stored:
            state = conversation.status().state
            verb = "Starting" if state == "new" else "Continuing"
            say(f"{verb} thread {conversation.thread_id}.", "dim")
            if state in _UNFINISHED:
                say(f"Its last turn is unfinished ({state}). /retry goes on with it.", "yellow")

    def _join_open_turn(self) -> None:
        """Show a turn that is under way in another process, or ask what one is waiting for."""
        status = self._conversation.status()
        if status.state in _UNDER_WAY:
            self._screen.say(f"Its last turn is {status.state}. Ctrl-C stops watching it.", "dim")
            self._attempt(self._conversation.follow, "Stopped watching.")
        elif status.pending:
            self._take_turn(self._retry)

    def _respond(self, line: str) -> None:
        conversation = self._conversation
        match line.lower():
            case "":
                pass
            case "/quit" | "/exit":
                raise EOFError
            case "/help":
                self._screen.say(_HELP)
            case "/clear":
                conversation.thread_id = new_thread_id()
                where = (
                    f", in thread {conversation.thread_id}. The last one is kept"
                    if conversation.stored
                    else ""
                )
                self._screen.say(f"This is a new conversation{where}.", "dim")
            case "/retry":
                self._take_turn(self._retry)
            case word if re.fullmatch(r"/[a-z]+", word):
                self._screen.say(f"There is no command {word}. /help lists them.", "yellow")
            case _:
                self._take_turn(lambda: conversation.turn(conversation.read(line)))

    def _retry(self) -> _Step:
        status = self._conversation.status()
        if status.pending:
            return self._conversation.follow(status.last_seq)
        if status.state not in _UNFINISHED:
            raise AgentsError("There is no failed or cancelled turn to go on with.")
        return self._conversation.recover()

    def _take_turn(self, begin: Callable[[], _Step]) -> None:
        def begin_when_free() -> _Step:
            self._wait_for_thread()
            return begin()

        self._attempt(begin_when_free, "Cancelled.")

    def _attempt(self, begin: Callable[[], _Step], after_ctrl_c: str) -> None:
        """Play a turn and say how it ended. The REPL goes on, unless its input has ended."""
        try:
            outcome = self._play(begin())
        except KeyboardInterrupt:
            self._screen.say(after_ctrl_c, "yellow")
        except AgentsError as refusal:
            self._report(refusal)
        else:
            match outcome:
                case Suspended():
                    raise EOFError
                case Cancelled(cancel_reason=reason):
                    self._screen.say(cancelled_text(reason), "yellow")
                case Failed(cause=cause):
                    self._report(cause)

    def _report(self, error: BaseException) -> None:
        self._screen.say(f"Error: {error_text(error)}", "red")

    def _wait_for_thread(self) -> None:
        """Wait for another process's turn, or for the tool of a cancelled run to return."""
        status = self._conversation.status()
        if status.state in _UNDER_WAY:
            self._screen.say("Waiting for the last run to end. Ctrl-C gives up.", "dim")
            for _ in self._conversation.follow(status.last_seq):
                pass

    def _play(self, step: _Step) -> Event:
        """Run and answer until the turn ends. It is left suspended only if the input ends."""
        display = Display(self._screen)
        outcome = _watch(display, step)
        while isinstance(outcome, Suspended):
            try:
                answers = [self._answer(item) for item in outcome.pending]
            except EOFError:
                break
            except KeyboardInterrupt:
                self._conversation.cancel()
                raise
            try:
                outcome = _watch(display, self._conversation.resume(answers))
            except AnswerError as error:
                # The answer was invalid, or somebody else answered first.
                self._report(error)
                now = self._conversation.follow(self._conversation.status().last_seq)
                outcome = _watch(display, now)
        return outcome

    # Asking

    def _answer(self, item: Pending) -> Answer:
        discard_typeahead()  # What was typed before the question was shown must not answer it.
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
        self._screen.print([Text.assemble((prompt, "bold"), terminal_safe(text))])


def _watch(display: Display, step: _Step) -> Event:
    """Draw `step` until its outcome. Leaving early cancels a run of our own."""
    if isinstance(step, Stream):
        with closing(step):
            return display.watch(step)
    try:
        return display.watch(step.iter_events(nested=True))
    finally:
        step.cancel(wait=False)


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
