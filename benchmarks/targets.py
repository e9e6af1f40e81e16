"""What we aim for. All but the cancellation times are ratios within one run."""

from typing import NamedTuple

from contenders import FLOOR, OURS, PEERS


class Target(NamedTuple):
    figure: str
    #: The best of these is the one to beat. With none, `factor` is a limit in the figure's unit.
    rivals: tuple[str, ...]
    factor: float
    at_most: bool = False


TARGETS = [
    Target("token", (FLOOR,), 1.6, at_most=True),
    Target("token", PEERS, 3),
    Target("turn", PEERS, 2),
    Target("cold", PEERS, 4),
    Target("crowd.late", PEERS, 5),
    Target("crowd.memory", PEERS, 1.6),
    Target("stored.time", PEERS, 3),
    Target("stored.size", ("langgraph",), 10),
    Target("cancel.p99", (), 10, at_most=True),
    Target("crowd_cancel.p99", (), 100, at_most=True),
]


def judge(figures):
    """A verdict on each target that `figures` has enough for."""
    verdicts = []
    for figure, rivals, factor, at_most in TARGETS:
        row = figures.get(figure, {})
        rival = min((name for name in rivals if name in row), key=row.get, default=None)
        if OURS not in row or (rivals and not rival):
            continue
        share = row[OURS] / row.get(rival, 1)
        value = share if at_most else 1 / share
        met = value <= factor if at_most else value >= factor
        aim = {"figure": figure, "rival": rival, "target": factor, "at_most": at_most}
        verdicts.append(aim | {"value": value, "met": met})
    return verdicts
