import re

from agents_sync import Agent, Block, GuardrailError, Runtime
from agents_sync.testing import ScriptedModel


def mask_cards(query: str) -> str:
    return re.sub(r"\d{16}", "[card]", query)


def no_promises(answer: str) -> None:
    if "guarantee" in answer:
        raise Block("It makes a promise.")


runtime = Runtime("sqlite:///runs.db")
agent = Agent(
    "support",
    model=ScriptedModel("Thank you.", "I guarantee it."),
    input_guardrails=[mask_cards],
    output_guardrails=[no_promises],
    hold_output=True,
    runtime=runtime,
)

agent.invoke("My card is 4111111111111111.", thread_id="chat-1")
try:
    agent.invoke("Will it come today?", thread_id="chat-1")
except GuardrailError as error:
    print(error.guardrail, error.phase, error.reason)

assert [each.text for each in runtime.history("chat-1")] == ["My card is [card].", "Thank you."]
