"""A pass rate's confidence interval, and whether two variants differ by more than chance."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

_Z = 1.96  # For 95% confidence.


class Score(NamedTuple):
    """How many of one variant's runs of one case passed, of those that were scored."""

    passed: int
    runs: int

    @property
    def share(self) -> float:
        return self.passed / self.runs


class PassRate(float):
    """The share of runs that passed, with each case counted once. It is a float from 0 to 1.

    `low` and `high` are its 95% Wilson interval. That goes by the number of cases, since repeating
    a case says nothing of other cases.
    """

    low: float
    high: float

    @classmethod
    def _of(cls, scores: Sequence[Score]) -> Self:
        count = len(scores)
        rate = cls(math.fsum([each.share for each in scores]) / count)
        middle = (count * rate + _Z**2 / 2) / (count + _Z**2)
        half = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
        rate.low, rate.high = max(middle - half, 0), min(middle + half, 1)
        return rate


def beyond_noise(pairs: Iterable[tuple[Score, Score]]) -> bool:
    """Whether two variants' scores on the same cases differ, with 95% confidence.

    This is the Cochran-Mantel-Haenszel test, with a continuity correction. With one run of each
    case it is McNemar's, so it takes six cases that all changed in one direction.
    """
    excess = variance = 0.0
    for old, new in pairs:
        runs, passed = old.runs + new.runs, old.passed + new.passed
        excess += new.passed - new.runs * passed / runs
        variance += old.runs * new.runs * passed * (runs - passed) / (runs**2 * (runs - 1))
    return abs(excess) - 0.5 > _Z * math.sqrt(variance)
