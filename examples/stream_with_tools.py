"""Stream a turn and its tool calls.

MODEL=ollama:llama3.2 python examples/stream_with_tools.py
"""

import os
from datetime import date

from agents_sync import Agent, Token, ToolCallFinished


def days_until(day: date) -> int:
    """The number of days from today until a date."""
    return (day - date.today()).days


model = os.environ.get("MODEL") or "ollama:llama3.2"
agent = Agent("calendar", model=model, prompt="Be brief.", tools=[days_until])

with agent.session("How many days is it until 1 January 2040?", timeout=120) as session:
    for event in session.iter_events():
        match event:
            case Token(text=text):
                # A model's text may hold terminal control codes.
                print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)
            case ToolCallFinished(tool_name=name, arguments=arguments, result=result):
                print(f"[{name!r} with {arguments} gave {result!r}]")
    session.result()  # raises, if the run failed
    print(f"\n{session.usage}")
