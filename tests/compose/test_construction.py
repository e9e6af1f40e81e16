from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal, NewType

import pytest
from typing_extensions import TypedDict

from agents_sync import (
    Agent,
    Branch,
    ConfigurationError,
    Forum,
    Graph,
    Loop,
    Parallel,
    Pipeline,
)
from agents_sync.compose.types import fits
from agents_sync.testing import ScriptedModel
from tests.compose.parts import Named, Person, Right, Size, code


@dataclass
class Order:
    item: str


@dataclass
class RushOrder(Order):
    pass


@dataclass
class Invoice:
    total: int


class Numbered(TypedDict):
    name: int


UserId = NewType("UserId", int)

taker = code("taker", takes=Order, gives=Order)
biller = code("biller", takes=Invoice, gives=Invoice)


def handoff(target, **types):
    return Agent("taker", model=ScriptedModel(), handoffs=[target], **types)


@pytest.mark.parametrize(
    "build",
    [
        lambda: taker | biller,
        lambda: taker | taker | biller,
        lambda: taker.then(biller),
        lambda: Pipeline(taker, taker, biller),
        lambda: Parallel(taker, biller),
        lambda: Forum([taker, biller], code("captain")),
        lambda: code("taker", takes=Order).wrap(biller),
        lambda: Branch(taker, {Order: biller}),
        lambda: Branch(taker, {RushOrder: taker}, otherwise=biller),
        lambda: Branch(taker, {Order: biller}, pass_input=True),
        lambda: Graph(Order, {"bill": biller}, name="taker"),
        lambda: Graph(Order, {"bill": code("biller", takes=Order, gives=Invoice)}, name="taker"),
        lambda: handoff(biller, input_type=Order, output_type=Invoice),
        lambda: handoff(biller, input_type=Invoice, output_type=Order),
    ],
)
def test_a_mismatch_names_both_agents_and_both_types(build):
    with pytest.raises(ConfigurationError) as caught:
        build()
    assert all(word in str(caught.value) for word in ["'taker'", "'biller'", "Order", "Invoice"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: taker.wrap(taker), "gives Order, but the prompt for 'taker' must be str"),
        (lambda: Forum([taker], biller), "gives Discussion, but 'biller' takes Invoice"),
        (lambda: taker | str.upper, "For plain code, use Skill"),
        (lambda: Pipeline([taker, taker]), "not a list"),
        (lambda: Pipeline(), "at least one step"),
        (lambda: Parallel(), "at least one member"),
        (lambda: Forum([], code("captain")), "at least one member"),
        (lambda: Forum(taker, code("captain")), "must be a list"),
        (lambda: Branch(taker, [taker]), "must be a dict"),
        (lambda: Branch(taker, {}), "Order, which has no route"),
        (lambda: Graph(Order, [taker]), "must be a dict"),
        (lambda: Pipeline(taker, name=" "), "needs a name"),
        (lambda: Pipeline(taker, runtime="memory://"), "must be a Runtime"),
        (lambda: Loop(taker, None), "next_input must be a plain function"),
        (lambda: Loop(taker, lambda: None), "too many positional arguments"),
        (lambda: Loop(taker, lambda order: None, max_iterations=0), "max_iterations"),
    ],
)
def test_other_mistakes_are_refused_at_construction(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (RushOrder, Order),
        (Order, Order | None),
        (Order | None, Invoice | Order | None),
        (int, float),
        (bool, int),
        (Literal["a"], str),
        (Literal["a"], Literal["a", "b"]),
        (Literal[Size.S], Size),
        (Size, Enum),
        (Literal[Right.READ, Right.WRITE], Right),
        (UserId, int),
        (Annotated[RushOrder, "note"], Order),
        (list[RushOrder], Sequence[Order]),
        (dict[str, int], Mapping[str, float]),
        (tuple[int, int], tuple[int, ...]),
        (tuple[RushOrder, str], tuple[Order, str]),
        (Person, Named),
        (Order, object),
    ],
)
def test_a_narrower_type_fits_a_wider_one_and_not_the_reverse(narrow, wide):
    assert fits(narrow, wide)
    assert not fits(wide, narrow)


@pytest.mark.parametrize(
    ("one", "other"),
    [(list[int], list[str]), (tuple[int], tuple[int, int]), (Named, Numbered), (str, Size)],
)
def test_unrelated_types_do_not_fit(one, other):
    assert not fits(one, other)
    assert not fits(other, one)


def test_any_fits_both_ways():
    assert fits(Any, Order)
    assert fits(Order, Any)


def test_members_that_share_an_input_take_the_narrowest():
    members = [code("m", takes=kind) for kind in (Any, Order, RushOrder, Order | None)]
    assert Parallel(*members).input_type is RushOrder
