"""A report in the terminal: what needs a look, and then a table of the variants."""

import io
import shutil

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from agents_sync._text import one_line
from agents_sync.evals import wording
from agents_sync.evals.findings import Findings, Row, case_of

_STYLES = {"good": "green", "bad": "red", "warning": "yellow", "plain": ""}
#: The most cases that are shown of each section. The page has them all.
_MAX_CASES = 5
_SUMMARY_WIDTH = 76


def plain(report: Findings) -> str:
    out = io.StringIO()
    width = shutil.get_terminal_size((100, 24)).columns
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(
        drawn(report, width)
    )
    return "\n".join([line.rstrip() for line in out.getvalue().splitlines()])


def drawn(report: Findings, width: int) -> RenderableType:
    parts: list[RenderableType] = [
        Text(one_line(text, 300), f"{_STYLES[tone]} {'' if index else 'bold'}")
        for index, (text, tone) in enumerate(wording.headlines(report))
    ]
    for title, rows, leads in wording.sections(report):
        if leads:
            parts.append(Text(f"\n{title}", "bold"))
            parts += [_case(row) for row in rows[:_MAX_CASES]]
            if more := len(rows[_MAX_CASES:]):
                parts.append(Text(f"  and {more:,} more, which the saved report shows", "dim"))
    cells = wording.summary(report)
    if width < _SUMMARY_WIDTH:  # The variants go side by side.
        cells = [list(column) for column in zip(*cells, strict=True)]
    headings, *lines = cells
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        shown = Text(one_line(heading))  # It may be a variant's name.
        table.add_column(shown, justify="right" if index else "left", overflow="fold")
    for line in lines:
        table.add_row(*[Text(one_line(cell)) for cell in line])
    return Group(*parts, Text(), table)


def _case(row: Row) -> RenderableType:
    case = case_of(row)
    title = Text(one_line(wording.value_text(case.input)))
    if case.name:
        title = Text.assemble((f"{one_line(case.name)}: ", "bold"), title)
    grid = Table.grid(padding=(0, 2))
    for _ in range(2):
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    if case.expected is not ...:
        grid.add_row(Text("expected", "dim"), "", Text(one_line(wording.value_text(case.expected))))
    for name, runs in row.items():
        for index, answer in enumerate(wording.answers(runs)[:3]):
            word, tone = wording.mark(answer.result)
            times = f" {answer.times}/{len(runs)}" if len(runs) > 1 else ""
            lines = [Text(one_line(answer.text))] + [Text(one_line(n), "dim") for n in answer.notes]
            label = Text("" if index else one_line(name, 20))
            grid.add_row(
                label, Text(f"{word}{times}".strip(), _STYLES[tone]), Text("\n").join(lines)
            )
    return Group(
        Padding(title, (0, 0, 0, 2), expand=False), Padding(grid, (0, 0, 0, 4), expand=False)
    )
