"""The agent that both example apps serve. MODEL names its model, and STORE its store."""

import os

from agents_sync import Agent, Runtime, ToolError, tool
from agents_sync.web import Reveal

ORDERS = {1042: "Order 1042 is a blue kettle for 39 euros. It was delivered on Monday."}


def find_order(number: int) -> str:
    """Look up an order by its number."""
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number]


@tool(needs_approval=True)
def refund(number: int, euros: int) -> str:
    """Refund an order."""
    return f"Refunded {euros} euros on order {number}."  # Call your payment service here.


agent = Agent(
    "assistant",
    model=os.environ.get("MODEL") or "ollama:llama3.2",
    prompt="You help the customers of a small shop. Be brief.",
    tools=[find_order, refund],
    runtime=Runtime(os.environ.get("STORE") or "sqlite:///chat.db", lease=10),
)

reveal = Reveal(arguments=True, results=["find_order"])
