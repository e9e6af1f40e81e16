"""A real model calls a tool, then streams a typed answer. Run it with `make demo`."""

import os
import sys
from dataclasses import dataclass

from agents_sync import Agent, AgentsError
from agents_sync.cli import live_show

QUESTION = "What is the weather in Oslo?"


@dataclass
class Weather:
    city: str
    celsius: int
    conditions: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 7 degrees Celsius in {city}, with light rain."  # Call a weather service here.


def main(model: str) -> None:
    agent = Agent("forecaster", model=model, tools=[get_weather], output_type=Weather)
    print(f"Model: {model}\n")
    live_show(agent, QUESTION)  # Without the question, this is a chat.


if __name__ == "__main__":
    try:
        main(os.environ.get("MODEL") or sys.exit("Set MODEL=provider:name, or run `make demo`."))
    except AgentsError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
