import math
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, ConfigDict, PrivateAttr

from agents_sync import OutputError
from agents_sync.compose.merge import merge


@pytest.mark.parametrize(
    ("before", "results", "merged"),
    [
        (1, [1, 1], 1),
        (1, [1, 2, 1], 2),
        ([0], [[0, 1], [0], [0, 1, 2]], [0, 1, 1, 2]),
        ((0,), [(0, 1), (0, 2)], (0, 1, 2)),
        ({0}, [{0, 1}, {0, 2}], {0, 1, 2}),
        ({"a": 1, "b": 1}, [{"a": 2, "b": 1}, {"a": 1}], {"a": 2}),
        ({}, [{"new": [1]}, {"new": [2]}], {"new": [1, 2]}),
        ({"in": {}}, [{"in": {"a": 1}}, {"in": {"b": None}}], {"in": {"a": 1, "b": None}}),
    ],
)
def test_separate_changes_are_all_kept(before, results, merged):
    original = deepcopy(before)
    assert merge(before, results) == merged
    assert before == original


@pytest.mark.parametrize(
    ("before", "results", "where"),
    [
        (0, [1, 1], "state"),
        ("a", ["ab", "ac"], "state"),
        ([0], [[9], [0, 1]], "state"),
        ([0], [[], [0, 1]], "state"),
        ({0}, [set(), {0, 1}], "state"),
        ({"a": 1}, [{}, {"a": 2}], "state.a"),
        ({}, [{"a": {"b": 1}}, {"a": {"b": 2}}], "state.a.b"),
    ],
)
def test_changes_that_collide_are_refused_by_name(before, results, where):
    with pytest.raises(OutputError, match=rf"both changed {where}\. "):
        merge(before, results)


@dataclass(frozen=True)
class Quiet:
    a: int = 0
    b: int = field(default=0, compare=False)


@dataclass(eq=False, slots=True)
class Late:
    a: int = 0
    b: int = field(default=0, init=False)


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)
    a: int = 0


class Private(BaseModel):
    a: int = 0
    _b: int = PrivateAttr(0)


def changed(state, **fields):
    for name, value in fields.items():
        setattr(state, name, value)
    return state


@pytest.mark.parametrize(
    ("kind", "second", "name"),
    [
        (Quiet, Quiet(b=2), "b"),
        (Late, changed(Late(), b=2), "b"),
        (Loose, Loose(b=2), "b"),
        (Private, changed(Private(), _b=2), "_b"),
    ],
)
def test_no_kind_of_field_loses_its_update(kind, second, name):
    before = kind()
    merged = merge(before, [kind(a=1), second])
    assert (type(merged), merged.a, getattr(merged, name)) == (kind, 1, 2)
    assert (before.a, getattr(before, name, 0)) == (0, 0)


def test_untouched_values_that_do_not_equal_their_copies_are_no_collision():
    def state(**changes):
        return {"score": float("nan"), "items": [Late()], **changes}

    merged = merge(state(), [state(a=1), state(b=2)])
    assert math.isnan(merged["score"])
    assert (len(merged["items"]), merged["a"], merged["b"]) == (1, 1, 2)
