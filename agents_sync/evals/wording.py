"""What a report says, in the terminal and on the page alike. All of it is plain text."""

from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

from agents_sync._text import call_text, cost_text, count_text, duration_text, error_text
from agents_sync.codec import to_text
from agents_sync.evals.findings import Findings, Row, case_of, score_of
from agents_sync.evals.results import Result

Tone = Literal["good", "bad", "warning", "plain"]


class Section(NamedTuple):
    title: str
    rows: list[Row]
    #: Whether it is printed in the terminal, and open on the page.
    leads: bool


class Answer(NamedTuple):
    """One variant's runs of a case that ended alike."""

    times: int
    result: Result
    text: str
    notes: tuple[str, ...]


def headlines(report: Findings) -> list[tuple[str, Tone]]:
    lines: list[tuple[str, Tone]] = []
    first, *others = report._variants
    if not report.pass_rates:
        lines.append(("No run was scored.", "plain"))
    elif not others:
        failed = sum(map(_has_failure, report._rows))
        said = f"{failed:,} of {count_text(len(report._rows), 'case')} failed."
        lines.append((said, "bad") if failed else ("No case failed.", "good"))
    elif worse := len({id(each.case) for each in report.regressions}):
        lines.append((f"{count_text(worse, 'case')} got worse.", "bad"))
    else:
        lines.append(("No regressions.", "good"))
    for name, each in report._comparisons.items():
        counts = f"{count_text(each.better, 'case')} scored higher, {each.worse:,} lower"
        if not (each.better or each.worse):
            lines.append((f"{name} scored the same as {first} on every case.", "plain"))
        elif not each.beyond_noise:
            lines.append((f"{name} is within the noise of {first}: {counts}.", "plain"))
        elif each.change > 0:
            lines.append((f"{name} is better than {first}, beyond the noise: {counts}.", "good"))
        else:
            lines.append((f"{name} is worse than {first}, beyond the noise: {counts}.", "bad"))
    if errors := report.errors:
        cause = error_text(errors[0].scoring_error or Exception())
        lines.append((f"{count_text(len(errors), 'run')} could not be checked: {cause}", "warning"))
    if unrecorded := sum(bool(each.unrecorded) for each in report.results):
        said = (
            f"{count_text(unrecorded, 'run')} made a tool call that the record has no result for."
        )
        lines.append((said, "warning"))
    return lines


def summary(report: Findings) -> list[list[str]]:
    """A row of headings, and one for each variant."""
    table = [["Variant", "Passed", "95% interval", "Cases", "Tokens", "Cost", "Median time"]]
    for name in report._variants:
        runs = [each for row in report._rows for each in row[name]]
        rate = report.pass_rates.get(name)
        tokens = [each.usage.total_tokens for each in runs if each.usage]
        costs = [each.cost for each in runs if each.cost is not None]
        table.append([
            name,
            "-" if rate is None else _percent(rate),
            "-" if rate is None else f"{rate.low:.0%} to {rate.high:.0%}",
            f"{sum(bool(score_of(row[name]).runs) for row in report._rows):,}",
            f"{sum(tokens):,}" if tokens else "-",
            cost_text(sum(costs)) if costs else "-",
            duration_text(median([each.seconds for each in runs])),
        ])  # fmt: skip
    return table


def _percent(rate: float) -> str:
    """A rate as a percentage, with decimals where rounding would give 0% or 100%."""
    return f"{rate:.0%}" if rate in (0, 1) or 0.01 <= rate <= 0.99 else f"{rate:.2%}"


def sections(report: Findings) -> list[Section]:
    """Each case in the first group that it belongs to."""
    first, *others = report._variants
    regressed = {id(each.case) for each in report.regressions}

    def changes(row: Row) -> list[float]:
        old, new = score_of(row[first]), [score_of(row[name]) for name in others]
        return [each.share - old.share for each in new if each.runs and old.runs]

    def title_of(row: Row) -> str:
        runs = [each for variant in row.values() for each in variant]
        if id(case_of(row)) in regressed:
            return "Got worse"
        if any(each.scoring_error for each in runs):
            return "Could not be checked"
        if any(each.unrecorded for each in runs):
            return "Left the record"
        if any(change < 0 for change in changes(row)):
            return "A little worse, within the noise"
        if any(changes(row)):
            return "Got better"
        if _has_failure(row):
            return "Failed"
        return "Passed" if any(each.passed for each in runs) else "Not scored"

    leads = {
        "Got worse": True,
        "Could not be checked": True,
        "Left the record": True,
        "A little worse, within the noise": False,
        "Got better": False,
        "Failed": not others,
        "Not scored": True,
        "Passed": False,
    }
    found = {title: Section(title, [], each) for title, each in leads.items()}
    for row in report._rows:
        found[title_of(row)].rows.append(row)
    return [each for each in found.values() if each.rows]


def _has_failure(row: Row) -> bool:
    return any(each.passed is False for runs in row.values() for each in runs)


def answers(runs: Sequence[Result]) -> list[Answer]:
    """The distinct ways in which the runs ended, failures first."""
    found: dict[object, Answer] = {}
    for each in sorted(runs, key=lambda result: result.passed is not False):
        text = error_text(each.error) if each.error else value_text(each.output)
        notes = [
            f"Not in the record: {call_text(c.tool_name, c.arguments)}" for c in each.unrecorded
        ]
        if each.scoring_error and each.scoring_error is not each.error:
            notes.append(f"A check raised {error_text(each.scoring_error)}")
        calls = [call_text(call.tool_name, call.arguments) for call in each.tool_calls]
        key = text, each.passed, *notes, *calls
        answer = found.get(key) or Answer(0, each, text, (*each.reasons, *notes))
        found[key] = answer._replace(times=answer.times + 1)
    return list(found.values())


def mark(result: Result) -> tuple[str, Tone]:
    if result.passed is None:
        return ("?", "warning") if result.scoring_error or result.error else ("", "plain")
    return ("pass", "good") if result.passed else ("FAIL", "bad")


def value_text(value: object) -> str:
    try:
        return to_text(value)
    except ValueError:
        return repr(value)
