"""The agent that both example apps serve. MODEL names its model, and STORE its store."""

import os

from agents_sync import Agent, RunContext, Runtime, ToolError, tool
from agents_sync.web import Reveal

ORDERS = {1042: "Order 1042 is a blue kettle for 39 euros. It was delivered on Monday."}


def find_order(number: int) -> str:
    """Look up an order by its number."""
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number]


@tool(needs_approval=True, idempotent=True)
def book_pickup(number: int, day: str, ctx: RunContext) -> str:
    """Book a courier to collect an order that the customer wants to return."""
    # Call the courier here. Given this key, a second try after a crash books nothing new.
    print(f"Booking order {number} for {day}, with the key {ctx.idempotency_key}")
    return f"A courier will collect order {number} on {day}."


agent = Agent(
    "assistant",
    model=os.environ.get("MODEL") or "ollama:llama3.2",
    prompt="You help the customers of a small shop. Be brief.",
    tools=[find_order, book_pickup],
    runtime=Runtime(os.environ.get("STORE") or "sqlite:///chat.db", lease=10),
)

reveal = Reveal(arguments=True, results=["find_order"])
