"""The pass rates and regressions that follow from an evaluation's results. It does no I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agents_sync.evals.cases import Case
from agents_sync.evals.results import Result
from agents_sync.evals.statistics import PassRate, Score, beyond_noise

#: One case's runs, by variant.
Row = Mapping[str, Sequence[Result]]


class Regression(NamedTuple):
    """A case on which `variant` did worse than the first. The shares are of runs that passed."""

    case: Case
    variant: str
    before: float
    after: float


class Comparison(NamedTuple):
    """A variant beside the first, on the cases that were scored for both."""

    better: int
    worse: int
    #: The change in the pass rate.
    change: float
    beyond_noise: bool


class Findings:
    """The pass rates of the variants, and the cases on which they differ."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._variants = rows, list(rows[0])
        #: Every run, by case and then by variant.
        self.results = [each for row in rows for runs in row.values() for each in runs]
        #: The runs in which a check raised or the provider was down. They do not count as failed.
        self.errors = [each for each in self.results if each.scoring_error]
        #: Each variant's pass rate. One that has no scored run is left out.
        self.pass_rates: dict[str, PassRate] = {}
        #: The cases that got worse: those that lost more than half of their runs, or more than
        #: chance explains. If a variant is worse on the whole, it is every case that lost any.
        self.regressions: list[Regression] = []
        self._comparisons: dict[str, Comparison] = {}
        for name in self._variants:
            if scores := [score for row in rows if (score := score_of(row[name])).runs]:
                self.pass_rates[name] = PassRate._of(scores)
        for name in self._variants[1:]:
            self._compare(name)

    def _compare(self, name: str) -> None:
        first = self._variants[0]
        every = [(case_of(row), score_of(row[first]), score_of(row[name])) for row in self._rows]
        scored = [(case, old, new) for case, old, new in every if old.runs and new.runs]
        if not scored:
            return
        changes = [new.share - old.share for _, old, new in scored]
        whole = self._comparisons[name] = Comparison(
            better=sum(change > 0 for change in changes),
            worse=sum(change < 0 for change in changes),
            change=sum(changes) / len(changes),
            beyond_noise=beyond_noise((old, new) for _, old, new in scored),
        )
        is_worse = whole.beyond_noise and whole.change < 0
        for (case, old, new), change in zip(scored, changes, strict=True):
            if change < 0 and (change < -0.501 or is_worse or beyond_noise([(old, new)])):
                self.regressions.append(Regression(case, name, old.share, new.share))


def case_of(row: Row) -> Case:
    return next(iter(row.values()))[0].case


def score_of(runs: Sequence[Result]) -> Score:
    verdicts = [each.passed for each in runs if each.passed is not None]
    return Score(sum(verdicts), len(verdicts))
