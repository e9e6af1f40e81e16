"""A thread's log as lines of text: a block for each run, and a row for each event."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from rich.text import Text

from agents_sync import events
from agents_sync._text import clock_text, compaction_text, count_text, duration_text, one_line
from agents_sync.cli.spending import Spending

_LABEL_CELLS, _BAR_CELLS = 28, 16
_OPENINGS: dict[type, str] = {
    events.RunQueued: "queued",
    events.RunStarted: "started",
    events.RunResumed: "resumed",
    events.RunRecovered: "recovered",
}
_ENDINGS = {
    events.RunCompleted: "completed",
    events.RunSuspended: "suspended",
    events.RunFailed: "failed",
    events.RunCancelled: "cancelled",
    events.RunTimedOut: "timed out",
}
#: These open a block, but no run follows them under their `run_id`.
_OUTSIDE_RUNS = (events.RunQueued, events.ThreadRewound, events.MessageAppended)
STATE_COLOURS = {
    "completed": "green",
    "queued": "cyan",
    "running": "cyan",
    "suspended": "yellow",
    "cancelled": "yellow",
}


@dataclass
class _Run:
    id: str
    began: float
    #: How long it took, if that was known when its first row was drawn.
    length: float | None
    ended: bool = False
    spending: Spending = field(default_factory=Spending)


class Timeline:
    """Turns a log into lines. Pass `lines` the events in order, in one batch or many."""

    def __init__(self) -> None:
        self._run: _Run | None = None
        self._runs = 0
        self._spending = Spending()

    def lines(self, batch: Sequence[events.DurableEvent]) -> Iterator[Text]:
        for run_id, group in groupby(batch, lambda event: event.run_id):
            part = list(group)
            run = self._run
            if run is None or run.id != run_id:
                if run:
                    yield from self.unfinished("interrupted")
                    yield Text()
                began = min(event.time - _duration(event) for event in part)
                is_over = isinstance(part[-1], events.RunEnded) or part[-1] is not batch[-1]
                length = max(event.time for event in part) - began if is_over else None
                run = self._run = _Run(run_id, began, length)
                if isinstance(part[0], _OUTSIDE_RUNS):
                    run.ended = True
                else:
                    self._runs += 1
                yield _heading(part[0], began)
            for event in part:
                if isinstance(event, events.ModelCallCompleted):
                    run.spending.add(event)
                    self._spending.add(event)
                if isinstance(event, events.RunEnded):
                    run.ended = True
                    yield _ending(run, event)
                elif type(event) not in _OPENINGS:
                    yield _row(run, event)

    def unfinished(self, state: str) -> Iterator[Text]:
        """The last line of a run that has no ending in the log."""
        if self._run and not self._run.ended:
            yield _last_line(state, self._run.spending.words())

    def total(self) -> Text:
        runs = count_text(self._runs, "run")
        return Text(" · ".join([runs, *self._spending.words()]), "bold")


def _duration(event: events.DurableEvent) -> float:
    return getattr(event, "duration", 0.0)


def _heading(first: events.DurableEvent, began: float) -> Text:
    when = f"{_OPENINGS.get(type(first), 'at')} {clock_text(began)}"
    run_id = f"  {one_line(first.run_id)}" if first.run_id else ""
    return Text.assemble((one_line(first.agent_id), "bold cyan"), f" {when}", (run_id, "dim"))


def _ending(run: _Run, event: events.RunEnded) -> Text:
    named = [event.error_type, event.error_kind] if isinstance(event, events.RunFailed) else []
    cause = [one_line(each) for each in named if each]
    took = duration_text(event.time - run.began)
    return _last_line(_ENDINGS[type(event)], [*cause, took, *run.spending.words()])


def _last_line(state: str, details: list[str]) -> Text:
    return Text.assemble(
        "  ", (state, STATE_COLOURS.get(state, "red")), *[f" · {each}" for each in details]
    )


def _describe(event: events.DurableEvent) -> tuple[str, str, list[str]]:
    """A label, a colour and details."""
    match event:
        case events.ModelCallCompleted(attempts=attempt):
            retried = [f"attempt {attempt}"] if attempt > 1 else []
            return f"model {event.model}", "blue", [*Spending().add(event).words(), *retried]
        case events.ToolExecuted(outcome=outcome):
            who = [f"answered by {event.answered_by}"] if event.answered_by else []
            if outcome == "succeeded":
                return f"tool {event.tool_name}", "green", who
            colour = "yellow" if outcome in ("needs_approval", "asked") else "red"
            return f"tool {event.tool_name}", colour, [outcome.replace("_", " "), *who]
        case events.SubagentEnded(status=status):
            return f"subagent {event.child}", "magenta", [] if status == "completed" else [status]
        case events.TaskFailed(tool_name=tool):
            label = f"tool {tool}" if tool else f"task {event.task.rpartition('/')[2]}"
            return label, "red", [f"raised {event.error_type}"]
        case events.HandedOff():
            return f"handoff to {event.target}", "cyan", []
        case events.HistoryCompacted():
            return "history compacted", "cyan", [compaction_text(event)]
        case events.Steered():
            return "read a steer", "cyan", []
        case events.MessageAppended():
            return "message appended", "cyan", []
        case events.ThreadRewound(turns=turns):
            return f"rewound by {count_text(turns, 'turn')}", "yellow", []
        case events.GuardrailBlocked():
            return f"guardrail {event.guardrail}", "red", [f"blocked the {event.phase}"]
        case events.UserEvent():
            return f"event {event.name}", "", [one_line(event.payload, 80)]
    return event.name, "", []


def _row(run: _Run, event: events.DurableEvent) -> Text:
    label, colour, details = _describe(event)
    row = Text(f"  {one_line(f'{event.agent_id}: {label}' if event.path else label)}")
    row.pad_right(max(_LABEL_CELLS + 2 - row.cell_len, 0))
    seconds = _duration(event)
    row.append(" ").append(_bar(run, event.time - seconds, seconds).ljust(_BAR_CELLS), colour)
    row.append(f" {duration_text(seconds) if seconds else '':>7}  ")
    row.append(" · ".join(map(one_line, details)), "dim")
    row.rstrip()
    return row


def _bar(run: _Run, start: float, seconds: float) -> str:
    """A bar for when a step ran. While the run's length is unknown, a cell is one second."""
    if run.length is None:
        return "▒" * min(math.ceil(seconds), _BAR_CELLS)
    per_second = _BAR_CELLS / run.length if run.length else 0
    left = min(round((start - run.began) * per_second), _BAR_CELLS - 1)
    cells = min(round(seconds * per_second), _BAR_CELLS - left)
    return " " * left + ("█" * cells or "▏")
