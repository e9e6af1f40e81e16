"""Stream one answer in an event loop, while two more are fetched beside it.

MODEL=ollama:llama3.2 python examples/async_streams.py
"""

import asyncio
import os
import sys

from agents_sync import Agent, AgentsError


def show(text: str) -> None:
    """Print a model's text at once, without the control codes that it might hold."""
    print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)


async def stream(agent: Agent, city: str) -> None:
    show(f"{city}: ")
    async for text in agent.session(city).aiter_text():
        show(text)


async def main(model: str) -> None:
    agent = Agent("guide", model=model, prompt="Describe the city in one sentence.")
    async with asyncio.timeout(120):  # Cancels all three runs, and closes their sockets.
        _, lima, hanoi = await asyncio.gather(
            stream(agent, "Oslo"), agent.ainvoke("Lima"), agent.ainvoke("Hanoi")
        )
    show(f"\nLima: {lima}\nHanoi: {hanoi}\n")


if __name__ == "__main__":
    name = os.environ.get("MODEL") or sys.exit("Set MODEL, for example to ollama:llama3.2.")
    try:
        asyncio.run(main(name))
    except AgentsError as error:
        sys.exit(f"error: {error}")
    except TimeoutError:
        sys.exit("error: the answers took over two minutes. Try a smaller model.")
    except KeyboardInterrupt:
        sys.exit(130)
