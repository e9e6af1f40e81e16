"""Types flow through the operators: mypy infers them, and rejects each marked line."""

import pytest

from support.type_checks import assert_rejects_only_marked_lines

PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from agents_sync import *

@dataclass
class Order:
    item: str

text = Agent("text")
parse = Agent("parse", output_type=Order)
price = Agent("price", input_type=Order, output_type=int)
show = Agent("show", input_type=int, output_type=str)

assert_type(parse | price, Runnable[str, int])
assert_type(parse.then(price), Runnable[str, int])
assert_type((parse | price | show | parse | price).invoke("x"), int)
assert_type(Pipeline(parse), Pipeline[str, Order])
assert_type(Pipeline(parse, price), Pipeline[str, int])
assert_type(Pipeline(price, show, parse), Pipeline[Order, Order])
assert_type(Pipeline(parse, price, show, parse, name="p"), Pipeline[str, Order])
Pipeline(parse, price, show, parse, price, show)
assert_type(Parallel(text, parse).invoke("x"), tuple[str, Order])
assert_type(Parallel(text, parse, parse | price).invoke("x"), tuple[str, Order, int])
assert_type(text.wrap(parse), Runnable[str, Order])
assert_type(Branch(parse, {Order: price}).invoke("x"), int)
assert_type(Forum([text, parse], parse).invoke("x"), Order)
assert_type(parse.absorb(price), Agent[str, Order])
assert_type((parse | price).session("x").result(), int)

def again(order: Order) -> str | None: ...
def node(order: Order, ctx: RunContext) -> Order: return order
assert_type(Loop(parse, again).invoke("x"), Order)
assert_type(Graph(Order, {"node": node}).invoke(Order("x")), Order)

class Twice(Runnable[Order, int]):
    def run(self, ctx: RunContext, input: Order) -> int:
        assert_type(ctx.task("name", lambda task: input.item, str), str)
        assert_type(ctx.run_all([(price, input)]), list[int])
        ctx.run(price, "text")  # rejected
        return ctx.run(price, input) * 2

assert_type(parse | Twice("twice", input_type=Order, output_type=int), Runnable[str, int])

parse | show  # rejected
parse.then(show)  # rejected
parse | price | price  # rejected
Pipeline(parse, show)  # rejected
Pipeline(parse, price, price)  # rejected
Pipeline(parse, price, show, show)  # rejected
(parse | price).invoke(3)  # rejected
parse.wrap(text)  # rejected
text.wrap(price)  # rejected
Forum([text], price)  # rejected
Loop(price, again)  # rejected
Graph(Order, {"node": text})  # rejected
"""


@pytest.mark.timeout(600)
def test_mypy_infers_what_fits_and_rejects_what_does_not(tmp_path):
    assert_rejects_only_marked_lines(PROGRAM, tmp_path, "--disable-error-code=empty-body")
