"""Read by mypy, never run. Each `type: ignore` is a wrong use, and fails if it is not needed."""

from dataclasses import dataclass
from typing import assert_type

from agents_sync import (
    Agent,
    Completed,
    EventHandlers,
    EventType,
    Listener,
    LiveGap,
    RunContext,
    Stream,
    Subscription,
    Token,
)


@dataclass
class Stock:
    count: int


Checked = EventType("shop.checked", 1, Stock)
Names = EventType("shop.names", 1, list[str])
session = Agent("shop", output_type=Stock).session("x")


def on_stock(stock: Stock) -> int:
    return stock.count


def on_token(token: Token) -> str:
    return token.text


handlers = EventHandlers().on(Token, on_token).on(Checked, on_stock)
assert_type(handlers, EventHandlers[str | int])
assert_type(handlers.dispatch(Token(text="")), str | int | None)
assert_type(handlers.otherwise(lambda event: event.name.encode()), EventHandlers[str | int | bytes])
assert_type(EventHandlers().on(Checked, lambda stock: stock.count), EventHandlers[int])
assert_type(Checked.decode(Token(text="")), Stock | None)

assert_type(session.observe(handlers), Stream[str | int])
assert_type(session.observe(Token, capacity=8), Stream[Token])
assert_type(session.observe(Token, Checked), Stream[Token | Stock])
assert_type(session.observe(Checked, Names, LiveGap), Stream[Stock | list[str] | LiveGap])
assert_type(session.start(handlers, Listener(), print).result(), Stock)
assert_type(session.subscribe(handlers), Subscription)


async def main() -> None:
    assert_type(await session, Stock)
    async for stock in session.observe(Checked):
        assert_type(stock, Stock)
    async for text in session.aiter_text():
        assert_type(text, str)
    async for event in session:
        if isinstance(event, Completed):
            assert_type(event.output, Stock)


def work(ctx: RunContext) -> None:
    Checked.emit(ctx, Stock(1))
    Checked.emit(ctx, 1)  # type: ignore
    Names.progress(ctx, [1])  # type: ignore


EventHandlers().on(Token, on_stock)  # type: ignore
EventHandlers().on(Checked, on_token)  # type: ignore
EventHandlers().on(Checked, lambda stock: stock.text)  # type: ignore
EventHandlers().on(Stock, on_stock)  # type: ignore
EventHandlers().otherwise(on_token)  # type: ignore
session.observe("agent.token")  # type: ignore
session.observe(Stock)  # type: ignore
session.subscribe(print, overflow="wait")  # type: ignore
