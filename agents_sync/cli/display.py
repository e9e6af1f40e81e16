"""One turn's events, drawn as they come."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.highlighter import ReprHighlighter
from rich.pretty import pretty_repr
from rich.text import Text

from agents_sync import events
from agents_sync._text import (
    call_text,
    compaction_text,
    cut_short_text,
    duration_text,
    file_text,
    one_line,
    source_text,
    terminal_safe,
)
from agents_sync.cli.markdown import MarkdownStream, markdown_lines
from agents_sync.cli.screen import Screen
from agents_sync.cli.spending import Spending
from agents_sync.errors import GuardrailError

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_THINKING = "dim italic"
_PROMPT = "dim"


@dataclass(eq=False)
class _Speaker:
    """An agent whose text is drawn. There is one for each path in the composition."""

    label: str
    #: Its reply is complete and called no tool, but may still be rewritten or asked for again.
    answered: bool = False
    #: In `a.wrap(b)`, a's text is b's prompt, and must not look like the answer.
    writes_prompt: bool = False


@dataclass
class _Call:
    speaker: _Speaker
    text: str
    began: float | None  # None once it has finished.
    result: str = ""


def _result_text(result: object) -> str:
    """A tool's result on one line. A file or a source is only named."""
    items = result if isinstance(result, list) else [result]
    names = list(map(_named, items))
    if not any(names):
        return one_line(result)
    return "  ".join([name or one_line(item) for name, item in zip(names, items, strict=True)])


def _named(item: object) -> str | None:
    match item:
        case {"file": str() | None as name, "media_type": str(kind), "size": int(size), **rest}:
            return None if rest else f"+ {file_text(name, kind, size)}"
        case {"cite": str(mark), "title": str(title)}:
            return one_line(f"{mark} {title}", 60)
    return None


class Display:
    """Draws all the runs of one turn. Only `watch` may be called, from one thread."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._speakers: dict[tuple[str, ...], _Speaker] = {}
        self._writing: dict[_Speaker, MarkdownStream] = {}
        self._calls: dict[str, _Call] = {}
        self._last_speaker: _Speaker | None = None
        self._printed: set[str] = set()
        self._spending = Spending()
        self._began = self._paused = time.monotonic()

    def watch(self, run: Iterable[events.Event]) -> events.Event:
        """Draw a run's events until it ends, and return its outcome."""
        self._began += time.monotonic() - self._paused
        screen = self._screen
        try:
            with screen.live(self._frame):
                for event in run:
                    with screen.lock:
                        self._show(event)
        finally:
            self._paused = time.monotonic()
            self._calls.clear()
            for speaker in list(self._writing):
                self._print_text(speaker)
        return event

    def _show(self, event: events.Event) -> None:
        parents = []
        while isinstance(event, events.Nested):
            parents.append(event.agent_id)
            event = event.event
        if not isinstance(event, events.RunEvent):
            return
        speaker = self._speakers.get(event.path)
        if speaker is None:
            label = one_line(" › ".join([*parents, event.agent_id]))
            speaker = self._speakers[event.path] = _Speaker(label)
        match event:
            case events.Token(text=text, is_prompt=is_prompt):
                speaker.writes_prompt = is_prompt
                self._write(speaker, text, _PROMPT if is_prompt else "")
            case events.ThinkingDelta(text=text, is_prompt=is_prompt):
                speaker.writes_prompt = is_prompt
                self._write(speaker, text, _THINKING)
            case events.ModelCallStarted(attempt=attempt):
                if attempt > 1:
                    self._withdraw(speaker, f"attempt {attempt}")
                elif speaker.answered:
                    self._withdraw(speaker, "asked again for a valid answer")
                elif speaker in self._writing:
                    self._withdraw(speaker, "starting again")
                self._print_answers()
            case events.ModelCallCompleted():
                self._spending.add(event)
                if event.tool_calls:
                    self._print_text(speaker)
                speaker.answered = speaker in self._writing
            case events.ToolCallReady(task_id=task_id):
                text = one_line(call_text(event.tool_name, event.arguments))
                self._calls[task_id] = _Call(speaker, text, time.monotonic())
            case events.ToolCallFinished(task_id=task_id):
                text = one_line(call_text(event.tool_name, event.arguments))
                self._calls[task_id] = _Call(speaker, text, None, _result_text(event.result))
            case events.ToolExecuted(task_id=task_id):
                # Only the name is known of a call that another process made.
                self._calls.setdefault(task_id, _Call(speaker, one_line(event.tool_name), None))
                self._end_call(task_id, event.outcome, event.duration, event.answered_by)
            case events.TaskFailed(task_id=task_id) if task_id in self._calls:
                self._end_call(task_id, one_line(event.error_type), event.duration)
            case events.WebSearchFinished(query=query, error_code=error):
                said = f"· searched the web: {query}{f' ({error})' if error else ''}"
                self._note(speaker, Text(one_line(said), "dim"))
            case events.HandedOff(target=target):
                self._note(speaker, Text(f"→ hands over to {one_line(target)}", "cyan"))
            case events.HistoryCompacted():
                self._note(speaker, Text(f"· history compacted: {compaction_text(event)}", "dim"))
            case events.UserEvent() | events.UserProgress():
                self._note(speaker, Text(f"· {event.name} {one_line(event.payload)}", "dim"))
            case events.GuardrailBlocked() | events.Failed(cause=GuardrailError()):
                self._writing.clear()
            case events.Completed():
                self._complete(speaker, event)

    # Text

    def _write(self, speaker: _Speaker, text: str, style: str) -> None:
        stream = self._writing.get(speaker)
        if stream is None or stream.style != style:
            self._print_text(speaker)
            stream = self._writing[speaker] = MarkdownStream(self._screen.console, style)
        stream.add(text)
        # If several agents write at once, only the first prints, so that texts are not mixed.
        if next(iter(self._writing)) is speaker:
            self._print(speaker, stream.overflow())

    def _withdraw(self, speaker: _Speaker, why: str) -> None:
        stream = self._writing.pop(speaker, None)
        speaker.answered = False
        tail = ": the text above no longer counts" if stream and stream.partly_printed else ""
        self._note(speaker, Text(f"↻ {why}{tail}", "yellow"))

    def _print_text(self, speaker: _Speaker) -> None:
        speaker.answered = False
        if stream := self._writing.pop(speaker, None):
            if not stream.style:  # Thinking or a prompt cannot stand in for the answer.
                self._printed.add(stream.text)
            self._print(speaker, stream.finish())

    def _print_answers(self) -> None:
        for speaker in [each for each in self._writing if each.answered]:
            self._print_text(speaker)

    def _complete(self, root: _Speaker, outcome: events.Completed[Any]) -> None:
        output, console = outcome.output, self._screen.console
        draft = self._writing.get(root)
        # The output is not text, or a guardrail rewrote it.
        if draft and not draft.style and draft.text != output:
            del self._writing[root]
            if draft.partly_printed:
                self._note(root, Text("↻ the answer, in place of the text above", "yellow"))
        for speaker in list(self._writing):
            self._print_text(speaker)
        parts = output if isinstance(output, tuple) and output else (output,)
        if not all(isinstance(part, str) and part in self._printed for part in parts):
            if type(output) is str:
                self._print(root, markdown_lines(console, output))
            else:
                source = terminal_safe(pretty_repr(output, max_width=console.width))
                self._print(root, [ReprHighlighter()(source)])
        for each in outcome.sources:
            self._screen.say(source_text(each), "cyan")
        if outcome.finish_reason != "stop":
            self._screen.say(cut_short_text(outcome.finish_reason), "yellow")
        self._screen.say(self._summary(), "dim")

    # Tools

    def _end_call(
        self, task_id: str, outcome: str, duration: float, answered_by: str | None = None
    ) -> None:
        call = self._calls.pop(task_id)
        if outcome in ("needs_approval", "asked"):  # The question is shown next.
            return
        took = duration_text(duration)
        if answered_by:
            took += f", answered by {one_line(answered_by)}"
        if outcome == "succeeded":
            line = Text.assemble(("✓ ", "green"), call.text, (f"  {took}", "dim"))
        else:
            line = Text.assemble(("✗ ", "red"), call.text, (f"  {outcome}, {took}", "dim"))
        self._note(call.speaker, line, *([Text(f"  {call.result}", "dim")] if call.result else []))

    # Drawing

    def _note(self, speaker: _Speaker, *lines: Text) -> None:
        self._print_answers()
        self._print(speaker, list(lines))

    def _print(self, speaker: _Speaker, lines: list[Text]) -> None:
        if lines:
            heading = self._heading(speaker, self._last_speaker)
            self._last_speaker = speaker
            self._screen.print([*heading, *lines])

    @staticmethod
    def _heading(speaker: _Speaker, previous: _Speaker | None) -> list[Text]:
        if speaker is previous:
            return []
        role = " (writing a prompt)" if speaker.writes_prompt else ""
        return [Text(), Text.assemble((f"● {speaker.label}", "bold cyan"), (role, "dim"))]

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
        lines, previous = [], self._last_speaker
        for speaker, stream in self._writing.items():
            lines += [*self._heading(speaker, previous), *stream.preview()[-share:]]
            previous = speaker
        return [*lines, *status]
