"""The REPL: its commands, and running each turn to its end."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from agents_sync._text import cancelled_text, error_text, one_line
from agents_sync.cli import transcript
from agents_sync.cli.conversation import Conversation, new_thread_id, read_input
from agents_sync.cli.display import Display
from agents_sync.cli.prompts import Prompts
from agents_sync.cli.screen import Screen
from agents_sync.codec import to_text
from agents_sync.conversations import is_under_way
from agents_sync.errors import AgentsError, AnswerError
from agents_sync.events import Cancelled, Completed, Event, Failed, Suspended
from agents_sync.events.outcomes import error_of
from agents_sync.model import File
from agents_sync.sessions import Session
from agents_sync.streaming import Stream

#: A run of our own, or a turn that we only follow.
_Step = Session[Any] | Stream[Event]

_PROMPT = "› "
_HELP = """\
/attach FILE  Send an image, a PDF or text with the next message. /detach takes them off.
/history      Show the conversation so far.
/regenerate   Ask for the last answer again. No tool is run again.
/rewind       Take the last turn out of the conversation.
/retry        Go on with a failed or cancelled turn. No finished step is repeated.
/clear        Start a new conversation. A stored one is kept.
/help         Show this.
/quit         Leave. So does Ctrl-D.
Ctrl-C cancels the turn."""
_UNFINISHED = ("failed", "cancelled", "interrupted")


class Chat:
    def __init__(self, conversation: Conversation, files: Sequence[File] = ()) -> None:
        self._conversation = conversation
        self._screen = Screen()
        self._prompts = Prompts(self._screen)
        self._files = list(files)  # These go with the next message.

    def once(self, input: object) -> Any:
        """Show one turn, and return its output. If nobody answers it, it stays suspended."""
        self._prompts.echo(_PROMPT, to_text(input))
        self._show_files()
        outcome = self._play(self._conversation.turn(input, self._files))
        if isinstance(outcome, Completed):
            return outcome.output
        error = error_of(outcome)
        assert error is not None
        raise error

    def repl(self) -> None:
        self._greet()
        with suppress(EOFError):
            with self._reporting():
                self._join_open_turn()
            self._show_files()
            while True:
                self._screen.say()
                try:
                    line = self._prompts.read(_PROMPT).strip()
                    with self._reporting():
                        self._respond(line)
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
        if is_under_way(status):
            self._screen.say(f"Its last turn is {status.state}. Ctrl-C stops watching it.", "dim")
            self._attempt(self._conversation.follow, "Stopped watching.")
        elif status.pending:
            self._take_turn(self._retry)

    def _respond(self, line: str) -> None:
        match line.lower().split(maxsplit=1):
            case []:
                pass
            case ["/quit" | "/exit"]:
                raise EOFError
            case ["/help"]:
                self._screen.say(_HELP)
            case ["/attach"]:
                self._screen.say("Type /attach and the path of a file.", "yellow")
            case ["/attach", _]:
                paths = _typed_paths(line.split(maxsplit=1)[1])
                self._files += [File.from_path(path) for path in paths]
                self._show_files()
            case ["/detach"]:
                self._files = []
                self._screen.say("No files are attached.", "dim")
            case ["/history"]:
                name = self._conversation.runnable.name
                transcript.print_messages(self._screen, self._conversation.history(), name)
            case ["/regenerate"]:
                self._take_turn(self._conversation.regenerate)
            case ["/rewind"]:
                self._rewind()
            case ["/retry"]:
                self._take_turn(self._retry)
            case ["/clear"]:
                self._clear()
            case [word] if re.fullmatch(r"/[a-z]+", word):
                self._screen.say(f"There is no command {word}. /help lists them.", "yellow")
            case _:
                self._send(line)

    def _send(self, line: str) -> None:
        """Send a message with the attached files. They stay attached if the turn is refused."""
        conversation = self._conversation
        self._take_turn(
            lambda: conversation.turn(read_input(conversation.runnable, line), self._files)
        )
        self._files = []

    def _show_files(self) -> None:
        self._screen.print(map(transcript.file_line, self._files))

    def _rewind(self) -> None:
        self._wait_for_thread()
        if not self._conversation.history():
            raise AgentsError("There is no turn to take out.")
        transcript.print_removed(
            self._screen, self._conversation.rewind(), self._conversation.runnable.name
        )

    def _clear(self) -> None:
        thread_id = self._conversation.thread_id = new_thread_id()
        kept = f", in thread {thread_id}. The last one is kept" if self._conversation.stored else ""
        self._screen.say(f"This is a new conversation{kept}.", "dim")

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
        """Show a turn and say how it ended. Raises if the runtime refuses to start it."""
        try:
            outcome = self._play(begin())
        except KeyboardInterrupt:
            self._screen.say(after_ctrl_c, "yellow")
        else:
            match outcome:
                case Suspended():
                    raise EOFError
                case Cancelled(cancel_reason=reason):
                    self._screen.say(cancelled_text(reason), "yellow")
                case Failed(cause=cause):
                    self._report(cause)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Show a refusal, and let the REPL go on."""
        try:
            yield
        except AgentsError as refusal:
            self._report(refusal)
            self._show_files()

    def _report(self, error: BaseException) -> None:
        self._screen.say(f"Error: {error_text(error)}", "red")

    def _wait_for_thread(self) -> None:
        """Wait for another process's turn, or for the tool of a cancelled run to return."""
        status = self._conversation.status()
        if is_under_way(status):
            self._screen.say("Waiting for the last run to end. Ctrl-C gives up.", "dim")
            for _ in self._conversation.follow(status.last_seq):
                pass

    def _play(self, step: _Step) -> Event:
        """Show the turn, asking the user for each answer. It stays suspended if stdin ends."""
        display = Display(self._screen)
        outcome = _watch(display, step)
        while isinstance(outcome, Suspended):
            try:
                answers = [self._prompts.answer(item) for item in outcome.pending]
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


def _typed_paths(text: str) -> list[str]:
    """Read one path as typed, or several with a shell's quotes, as dragging files in gives."""
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    try:
        return shlex.split(text)
    except ValueError:  # A quotation mark is not closed, so it is part of the name.
        return [text]


def _watch(display: Display, step: _Step) -> Event:
    """Draw `step` until its outcome. Leaving early cancels a run of our own."""
    if isinstance(step, Stream):
        with closing(step):
            return display.watch(step)
    try:
        return display.watch(step.iter_events(nested=True))
    finally:
        step.cancel(wait=False)
