from agents_sync import Agent, ProviderError, RunContext, Runtime
from agents_sync.testing import ScriptedModel, call

charges = []


def charge(euros: int, ctx: RunContext) -> str:
    """Charge the customer's card."""
    charges.append((euros, ctx.idempotency_key))
    return "Charged."


runtime = Runtime("sqlite:///runs.db")
model = ScriptedModel(call("charge", euros=30), ProviderError("Overloaded."), "All paid.")
agent = Agent("cashier", model=model, tools=[charge], runtime=runtime)

try:
    agent.invoke("Pay my bill.", thread_id="bill-4")
except ProviderError:
    assert runtime.status("bill-4").state == "failed"

assert agent.recover("bill-4") == "All paid."
assert len(charges) == 1


for status in runtime.threads():
    if status.state == "interrupted":
        agent.recover(status.thread_id)
