"""A branch picks the kind of reply, and a pipeline streams a draft and then its edit.

MODEL=ollama:llama3.2 python examples/branch_and_pipeline.py
"""

import os
from typing import Literal

from agents_sync import Agent, Branch, Skill, SkillStarted, Token

MODEL = os.environ.get("MODEL") or "ollama:llama3.2"


def show(text: str) -> None:
    """Print a model's text at once, without the control codes that it might hold."""
    print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)


def sort(message: str) -> Literal["refund", "question"]:
    return "refund" if "refund" in message.casefold() else "question"


def refund(message: str) -> str:
    return "We have opened a refund request."


sorter = Agent(
    "sorter",
    skills=[Skill("sort", implemented_by=sort)],
    output_type=Literal["refund", "question"],
)
refunds = Agent("refunds", skills=[Skill("refund", implemented_by=refund)])
writer = Agent("writer", model=MODEL, prompt="Answer the customer's question.")
editor = Agent("editor", model=MODEL, prompt="Rewrite this as one friendly sentence.")

desk = Branch(sorter, {"refund": refunds, "question": writer | editor}, pass_input=True)

for message in "I want a refund.", "Do I need an umbrella in Oslo?":
    session = desk.session(message)
    for event in session.iter_events():
        match event:
            case SkillStarted():
                print(f"\n{'  ' * len(event.path)}{event.agent_id}: ", end="")
            case Token(text=text):
                show(text)
    show(f"\n=> {session.result()}\n")
