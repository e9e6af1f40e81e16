"""A refund waits in a SQLite file for a member of staff, who answers from a second runtime.

The model is scripted, so this runs anywhere. Use model="ollama:llama3.2" for a real one.
"""

import tempfile

from agents_sync import Agent, Answer, RunContext, RunSuspendedError, Runtime, tool
from agents_sync.testing import ScriptedModel, call


@tool(needs_approval=lambda call: call.arguments["euros"] > 50, idempotent=True)
def refund(order: int, euros: int, ctx: RunContext) -> str:
    """Pay part or all of an order back."""
    # A tool can run again after a crash. With this key, the bank pays only once.
    print(f"Paying {euros} euros, with idempotency key {ctx.idempotency_key}")
    return f"Refunded {euros} euros on order {order}."


def reply(request):
    results = request.messages[-1].tool_results
    return results[0].content.splitlines()[-1] if results else call("refund", order=17, euros=120)


clerk = Agent("clerk", model=ScriptedModel(reply), tools=[refund])

with tempfile.TemporaryDirectory() as folder:
    url = f"sqlite:///{folder}/runs.db"

    with Runtime(url) as runtime:
        try:
            clerk.with_runtime(runtime).invoke("Order 17 came broken.", thread_id="ticket-17")
        except RunSuspendedError as suspension:
            print("Waiting:", [(item.tool_name, item.arguments) for item in suspension.pending])

    # Days later, in the staff's own process.
    with Runtime(url) as runtime:
        [item] = runtime.status("ticket-17").pending
        answer = Answer.edit(item.id, {**item.arguments, "euros": 80}, by="sam")
        print(clerk.with_runtime(runtime).resume("ticket-17", [answer]))
        for event in runtime.events("ticket-17"):
            print(event.seq, event.name)
