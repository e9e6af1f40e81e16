from agents_sync import Agent, Answer, RunContext, RunSuspendedError, Runtime, tool
from agents_sync.testing import ScriptedModel, call


@tool(needs_approval=lambda call: call.arguments["euros"] > 50)
def refund(euros: int) -> str:
    """Pay a customer back."""
    return f"Paid {euros}."


runtime = Runtime("sqlite:///runs.db")
model = ScriptedModel(call("refund", euros=120), "It is on its way.")
clerk = Agent("clerk", model=model, tools=[refund], runtime=runtime)

try:
    clerk.invoke("It came broken.", thread_id="ticket-17")
except RunSuspendedError as suspension:
    [item] = suspension.pending

assert (item.tool_name, item.arguments) == ("refund", {"euros": 120})
assert clerk.resume("ticket-17", [Answer.approve(item.id)]) == "It is on its way."


def book(ctx: RunContext) -> str:
    """Book a table."""
    return f"Booked for {ctx.ask('How many people?')}."


model = ScriptedModel(call("book"), "See you then.")
host = Agent("host", model=model, tools=[book], runtime=runtime)
*_, outcome = host.session("A table, please.", thread_id="table-3").iter_events()

[item] = outcome.pending
assert item.question == "How many people?"
assert host.resume("table-3", [Answer.reply(item.id, 4)]) == "See you then."
