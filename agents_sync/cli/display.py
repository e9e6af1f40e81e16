"""One turn's events, drawn as they come."""

import time
from dataclasses import dataclass
from typing import Any

from rich.highlighter import ReprHighlighter
from rich.pretty import pretty_repr
from rich.text import Text

from agents_sync import events
from agents_sync.cli.prose import Prose, markdown_lines
from agents_sync.cli.screen import Screen
from agents_sync.cli.spending import Spending
from agents_sync.cli.text import (
    call_text,
    cut_short_text,
    duration_text,
    harmless,
    one_line,
)
from agents_sync.errors import GuardrailError
from agents_sync.runtime.session import Session

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_THINKING = "dim italic"


@dataclass(eq=False)
class _Voice:
    """The agent at one place in the composition."""

    label: str
    #: Its reply is whole and called no tool. It may yet be rewritten, or asked for again.
    answered: bool = False


@dataclass
class _Call:
    voice: _Voice
    text: str
    began: float | None  # while it runs
    result: str = ""


class Display:
    """Serves all the runs of a turn. Only `watch` may be called, from one thread."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._voices: dict[tuple[str, ...], _Voice] = {}
        self._writing: dict[_Voice, Prose] = {}
        self._calls: dict[str, _Call] = {}
        self._speaker: _Voice | None = None
        self._printed: set[str] = set()
        self._spending = Spending()
        self._began = self._paused = time.monotonic()

    def watch(self, session: Session[Any]) -> events.Event:
        """Start the run, block until it ends, and return its outcome. Ctrl-C cancels it."""
        self._began += time.monotonic() - self._paused
        screen = self._screen
        try:
            with screen.live(self._frame):
                for event in session.iter_events(nested=True):
                    with screen.lock:
                        self._show(event)
        finally:
            session.cancel(wait=False)
            self._paused = time.monotonic()
            self._calls.clear()
            for voice in list(self._writing):
                self._print_prose(voice)
        return event

    def _show(self, event: events.Event) -> None:
        parents = []
        while isinstance(event, events.Nested):
            parents.append(event.agent_id)
            event = event.event
        if not isinstance(event, events.RunEvent):
            return
        voice = self._voices.get(event.path)
        if voice is None:
            label = one_line(" › ".join([*parents, event.agent_id]))
            voice = self._voices[event.path] = _Voice(label)
        match event:
            case events.Token(text=text):
                self._write(voice, text, "")
            case events.ThinkingDelta(text=text):
                self._write(voice, text, _THINKING)
            case events.ModelCallStarted(attempt=attempt):
                if attempt > 1:
                    self._withdraw(voice, f"attempt {attempt}")
                elif voice.answered:
                    self._withdraw(voice, "asked again for a valid answer")
                elif voice in self._writing:
                    self._withdraw(voice, "starting again")
                self._print_answers()
            case events.ModelCallCompleted():
                self._spending.add(event)
                if event.tool_calls:
                    self._print_prose(voice)
                voice.answered = voice in self._writing
            case events.ToolCallReady(task_id=task_id):
                text = one_line(call_text(event.tool_name, event.arguments))
                self._calls[task_id] = _Call(voice, text, time.monotonic())
            case events.ToolCallFinished(task_id=task_id):
                text = one_line(call_text(event.tool_name, event.arguments))
                self._calls[task_id] = _Call(voice, text, None, one_line(event.result))
            case events.ToolExecuted(task_id=task_id):
                self._end_call(task_id, event.outcome, event.duration)
            case events.TaskFailed(task_id=task_id) if task_id in self._calls:
                self._end_call(task_id, one_line(event.error_type), event.duration)
            case events.HandedOff(target=target):
                self._note(voice, Text(f"→ hands over to {one_line(target)}", "cyan"))
            case events.UserEvent() | events.UserProgress():
                self._note(voice, Text(f"· {event.name} {one_line(event.payload)}", "dim"))
            case events.GuardrailBlocked() | events.Failed(cause=GuardrailError()):
                self._writing.clear()
            case events.Completed():
                self._complete(voice, event)

    # Text

    def _write(self, voice: _Voice, text: str, style: str) -> None:
        prose = self._writing.get(voice)
        if prose is None or prose.style != style:
            self._print_prose(voice)
            prose = self._writing[voice] = Prose(self._screen.console, style)
        prose.add(text)
        # Of several who write at once, the first goes on printing, so that no text is cut up.
        if next(iter(self._writing)) is voice:
            self._print(voice, prose.overflow())

    def _withdraw(self, voice: _Voice, why: str) -> None:
        prose = self._writing.pop(voice, None)
        voice.answered = False
        tail = ": the text above no longer counts" if prose and prose.partly_printed else ""
        self._note(voice, Text(f"↻ {why}{tail}", "yellow"))

    def _print_prose(self, voice: _Voice) -> None:
        voice.answered = False
        if prose := self._writing.pop(voice, None):
            self._printed.add(prose.text)
            self._print(voice, prose.finish())

    def _print_answers(self) -> None:
        for voice in [each for each in self._writing if each.answered]:
            self._print_prose(voice)

    def _complete(self, root: _Voice, outcome: events.Completed[Any]) -> None:
        output, console = outcome.output, self._screen.console
        draft = self._writing.get(root)
        if draft and not draft.style and draft.text != output:  # typed, or rewritten
            del self._writing[root]
            if draft.partly_printed:
                self._note(root, Text("↻ the answer, in place of the text above", "yellow"))
        for voice in list(self._writing):
            self._print_prose(voice)
        parts = output if isinstance(output, tuple) and output else (output,)
        if not all(isinstance(part, str) and part in self._printed for part in parts):
            if type(output) is str:
                self._print(root, markdown_lines(console, output))
            else:
                source = harmless(pretty_repr(output, max_width=console.width))
                self._print(root, [ReprHighlighter()(source)])
        if outcome.finish_reason != "stop":
            self._screen.say(cut_short_text(outcome.finish_reason), "yellow")
        self._screen.say(self._summary(), "dim")

    # Tools

    def _end_call(self, task_id: str, outcome: str, duration: float) -> None:
        call = self._calls.pop(task_id, None)
        if call is None or outcome in ("needs_approval", "asked"):  # the question comes next
            return
        took = duration_text(duration)
        if outcome == "succeeded":
            line = Text.assemble(("✓ ", "green"), call.text, (f"  {took}", "dim"))
        else:
            line = Text.assemble(("✗ ", "red"), call.text, (f"  {outcome}, {took}", "dim"))
        self._note(call.voice, line, *([Text(f"  {call.result}", "dim")] if call.result else []))

    # Drawing

    def _note(self, voice: _Voice, *lines: Text) -> None:
        self._print_answers()
        self._print(voice, list(lines))

    def _print(self, voice: _Voice, lines: list[Text]) -> None:
        if lines:
            heading = self._heading(voice, self._speaker)
            self._speaker = voice
            self._screen.print([*heading, *lines])

    @staticmethod
    def _heading(voice: _Voice, previous: _Voice | None) -> list[Text]:
        return [] if voice is previous else [Text(), Text(f"● {voice.label}", "bold cyan")]

    def _summary(self) -> str:
        return " · ".join([duration_text(time.monotonic() - self._began), *self._spending.words()])

    def _frame(self, rows: int) -> list[Text]:
        now = time.monotonic()
        spinner = _SPINNER[int(now * 12) % len(_SPINNER)]
        status = [
            Text.assemble(
                (f"{spinner} ", "yellow"),
                call.text,
                (f"  {duration_text(now - call.began)}", "dim"),
            )
            for call in self._calls.values()
            if call.began
        ]
        status.append(Text(f"{spinner} {self._summary()}", "dim"))
        share = max((rows - len(status)) // max(len(self._writing), 1) - 2, 1)
        lines, previous = [], self._speaker
        for voice, prose in self._writing.items():
            lines += [*self._heading(voice, previous), *prose.preview()[-share:]]
            previous = voice
        return [*lines, *status]
