"""Read by mypy, never run. Each `type: ignore` is a wrong use, and fails if it is not needed."""

from dataclasses import dataclass
from typing import assert_type

from agents_sync import Agent, Branch, Forum, Graph, Loop, Parallel, Pipeline, RunContext, Runnable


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


def again(order: Order) -> str | None:
    return None


def node(order: Order, ctx: RunContext) -> Order:
    return order


assert_type(Loop(parse, again).invoke("x"), Order)
assert_type(Graph(Order, {"node": node}).invoke(Order("x")), Order)


class Twice(Runnable[Order, int]):
    def run(self, ctx: RunContext, input: Order) -> int:
        assert_type(ctx.task("name", lambda task: input.item, str), str)
        assert_type(ctx.run_all([(price, input)]), list[int])
        ctx.run(price, "text")  # type: ignore
        return ctx.run(price, input) * 2


assert_type(parse | Twice("twice", input_type=Order, output_type=int), Runnable[str, int])

parse | show  # type: ignore
parse.then(show)  # type: ignore
parse | price | price  # type: ignore
Pipeline(parse, show)  # type: ignore
Pipeline(parse, price, price)  # type: ignore
Pipeline(parse, price, show, show)  # type: ignore
(parse | price).invoke(3)  # type: ignore
parse.wrap(text)  # type: ignore
text.wrap(price)  # type: ignore
Forum([text], price)  # type: ignore
Loop(price, again)  # type: ignore
Graph(Order, {"node": text})  # type: ignore
