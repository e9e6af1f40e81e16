"""Run variants of an agent on the same cases, and see whether a change made it better."""

from agents_sync.evals.cases import Case
from agents_sync.evals.checks import Verdict, judge, matches_expected, tools_called
from agents_sync.evals.findings import Regression
from agents_sync.evals.report import Report
from agents_sync.evals.results import Result
from agents_sync.evals.running import evaluate
from agents_sync.evals.statistics import PassRate

__all__ = [
    "Case",
    "PassRate",
    "Regression",
    "Report",
    "Result",
    "Verdict",
    "evaluate",
    "judge",
    "matches_expected",
    "tools_called",
]
