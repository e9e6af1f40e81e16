"""What we aim for. A target that names rivals is a ratio within one run."""

from itertools import repeat
from statistics import median
from typing import NamedTuple

from contenders import FLOOR, OURS, PEERS


class Target(NamedTuple):
    figure: str
    #: The best of these is the one to beat. With none, `factor` is a limit in the figure's unit.
    rivals: tuple[str, ...]
    factor: float
    at_most: bool = False


TARGETS = [
    Target("token", (FLOOR,), 1, at_most=True),
    Target("flask.burst", (FLOOR,), 1.3, at_most=True),
    Target("flask.paced", (FLOOR,), 1.3, at_most=True),
    Target("flask.slow", (FLOOR,), 1.3, at_most=True),
    Target("django.burst", (FLOOR,), 1.3, at_most=True),
    Target("django.paced", (FLOOR,), 1.3, at_most=True),
    Target("django.slow", (FLOOR,), 1.3, at_most=True),
    Target("turn", (FLOOR,), 1.4, at_most=True),
    Target("cold", PEERS, 6),
    Target("crowd.late", (FLOOR,), 2.5, at_most=True),
    Target("crowd.memory", (FLOOR,), 1.4, at_most=True),
    Target("stored.time", ("agno",), 3),
    Target("stored.time", ("openai_agents", "langgraph"), 4),
    Target("long.cpu", (FLOOR,), 1.3, at_most=True),
    Target("stored.size", ("langgraph",), 10),
    Target("burst.late", (), 1000, at_most=True),
    Target("cancel.p99", (), 10, at_most=True),
    Target("crowd_cancel.p99", (), 100, at_most=True),
]


def judge(samples):
    """A verdict on each target that `samples` has enough for.

    A ratio is taken within each round, whose samples were made one after another. Its `value` is
    the median over the rounds, and its `spread` the least and the greatest.
    """
    verdicts = []
    for figure, rivals, factor, at_most in TARGETS:
        row = samples.get(figure, {})
        ours = row.get(OURS)
        rival = min(row.keys() & rivals, key=lambda name: median(row[name]), default=None)
        if not ours or (rivals and not rival):
            continue
        shares = [a / b for a, b in zip(ours, row.get(rival, repeat(1)), strict=False)]
        ratios = shares if at_most else [1 / share for share in shares]
        value = median(ratios)
        met = value <= factor if at_most else value >= factor
        aim = {"figure": figure, "rival": rival, "target": factor, "at_most": at_most}
        verdicts.append(aim | {"value": value, "spread": [min(ratios), max(ratios)], "met": met})
    return verdicts
