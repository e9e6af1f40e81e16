"""An agent whose model does what it is told: "close 7", "count", "wait", or else it echoes."""

import threading

from django.db import router, transaction
from shop.models import Ticket, User

from agents_sync import Agent, Limit, Price, RunContext, Runtime, ToolError, Usage, tool
from agents_sync.django.models import Conversation
from agents_sync.testing import ScriptedModel, call

waiting = threading.Event()


def count(ctx: RunContext[User]) -> int:
    """Count the user's tickets, and add one."""
    with transaction.atomic():
        transaction.on_commit(lambda: None)
        ctx.context.tickets.create(subject="From a tool")
    return ctx.context.tickets.count()


@tool(needs_approval=True)
def close(number: int) -> str:
    """Close a ticket."""
    if not Ticket.objects.filter(pk=number, closed=False).update(closed=True):
        raise ToolError(f"Ticket {number} is already closed.")
    return f"Closed ticket {number}."


def wait(ctx: RunContext) -> None:
    """Wait until the run is stopped."""
    waiting.set()
    ctx.sleep(60)


def reply(request):
    last = request.messages[-1]
    match last.text.split():
        case _ if last.tool_results:
            return f"Result: {last.tool_results[0].content}"
        case ["close", *numbers]:
            return [call("close", number=int(each)) for each in numbers]
        case ["count", times]:
            return [call("count") for _ in range(int(times))]
        case ["count" | "wait" as name]:
            return call(name)
    return f"You said: {last.text}"


url = f"django://{router.db_for_write(Conversation)}"
runtime = Runtime(url, poll_interval=0.02, limits=[Limit(cost=50, per="month")])
model = ScriptedModel(reply, usage=Usage(1000, 500), price=Price(input=2, output=10))
support = Agent(
    "support", model=model, tools=[count, close, wait], parallel_tools=True, runtime=runtime
)
runtime.register(support, context=lambda status: User.objects.filter(pk=status.user_id).first())
