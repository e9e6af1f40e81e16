"""A report as one HTML file. It has no script and loads nothing, and all its text is escaped."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files

from agents_sync._text import call_text, count_text, file_text
from agents_sync.evals import wording
from agents_sync.evals.findings import Findings, Row, case_of
from agents_sync.evals.results import Result

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""


class _Html(str):
    """Markup that `_tag` has made. Any other string is text."""


def _tag(name: str, *children: str, **attributes: str) -> _Html:
    said = "".join([f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items()])
    inner = "".join([each if isinstance(each, _Html) else escape(each) for each in children])
    return _Html(f"<{name}{said}>{inner}</{name}>")


def _text(text: str, kind: str = "text") -> _Html:
    return _tag("div", text, class_=kind, dir="auto")


def page(report: Findings) -> str:
    (first, tone), *others = wording.headlines(report)
    headings, *variants = wording.summary(report)
    repeat = len(report.results) // len(report._rows) // len(variants)
    size = f"{count_text(len(report._rows), 'case')}, {count_text(repeat, 'run')} of each"
    table = _tag(
        "table",
        _tag("tr", *[_tag("th", each) for each in headings]),
        *[_tag("tr", *[_tag("td", each) for each in cells]) for cells in variants],
    )
    body = _tag(
        "main",
        _tag("p", f"Evaluation: {size}", class_="quiet"),
        _tag("h1", first, class_=tone),
        *[_tag("p", text, class_=each) for text, each in others],
        _tag("div", table, class_="summary"),
        *map(_section, wording.sections(report)),
    )
    style = _Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    return f"{_HEAD}{_tag('title', f'Evaluation: {first}')}\n{_tag('style', style)}\n{body}\n"


def _section(section: wording.Section) -> _Html:
    count = _tag("span", f"{len(section.rows):,}", class_="quiet")
    heading = _tag("summary", _tag("h2", f"{section.title} ", count))
    is_open = {"open": ""} if section.leads else {}
    return _tag("details", heading, *map(_case, section.rows), **is_open)


def _case(row: Row) -> _Html:
    case = case_of(row)
    about = [_text(case.name, "quiet")] if case.name else []
    if earlier := [_text(f"{each.role}: {each.text}") for each in case.history if each.text]:
        heading = _tag("summary", count_text(len(earlier), "earlier message"))
        about.append(_tag("details", heading, *earlier, class_="quiet"))
    about += [_text(wording.value_text(each), "text input") for each in [*case.earlier, case.input]]
    about += [_text(file_text(f.name, f.media_type, f.size), "quiet") for f in case.attachments]
    columns = [_variant(name, runs) for name, runs in row.items()]
    if case.expected is not ...:
        expected = _text(wording.value_text(case.expected))
        columns.insert(0, _tag("div", _tag("h3", "expected", class_="quiet"), expected))
    return _tag("article", _tag("header", *about), _tag("div", *columns, class_="answers"))


def _variant(name: str, runs: Sequence[Result]) -> _Html:
    parts = []
    for answer in wording.answers(runs):
        word, tone = wording.mark(answer.result)
        times = f" {answer.times}/{len(runs)}" if len(runs) > 1 else ""
        label = f"{word}{times}".strip()
        calls = [
            _text(call_text(each.tool_name, each.arguments), "call")
            for each in answer.result.tool_calls
            if each not in answer.result.unrecorded
        ]
        badge = [_tag("span", label, class_=f"badge {tone}")] if label else []
        notes = [_text(each, "text quiet") for each in answer.notes]
        parts.append(_tag("section", *badge, *calls, _text(answer.text), *notes))
    return _tag("div", _tag("h3", name), *parts)
