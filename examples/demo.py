"""A real model calls a tool, then streams a typed answer. Run it with `make demo`."""

import os
import sys
from dataclasses import dataclass

from agents_sync import (
    Agent,
    AgentsError,
    ModelCallCompleted,
    Token,
    ToolCallFinished,
    ToolCallReady,
)

QUESTION = "What is the weather in Oslo?"


@dataclass
class Weather:
    city: str
    celsius: int
    conditions: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 7 degrees Celsius in {city}, with light rain."  # Call a weather service here.


def show(text: str) -> None:
    """Print a model's text at once, without the control codes that it might hold."""
    print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)


def main(model: str) -> None:
    agent = Agent("forecaster", model=model, tools=[get_weather], output_type=Weather)
    print(f"Asking {model}: {QUESTION}\n", flush=True)
    with agent.session(QUESTION) as session:
        for event in session.iter_events():
            match event:
                case ToolCallReady(tool_name=name, arguments=arguments):
                    show(f"calls {name} with {arguments}\n")
                case ToolCallFinished(result=result):
                    show(f"  -> {result}\n\n")
                case Token(text=text):
                    show(text)
                case ModelCallCompleted(tool_calls=0):
                    show("\n\n")
        print(repr(session.result()))
        print(session.usage)


if __name__ == "__main__":
    try:
        main(os.environ.get("MODEL") or sys.exit("Set MODEL=provider:name, or run `make demo`."))
    except AgentsError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
