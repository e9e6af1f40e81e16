"""The agent, the rules that hold for every run, and where its turns run."""

import re
from dataclasses import replace
from functools import cache
from itertools import takewhile

from django.conf import settings

from agents_sync import Agent, Middleware, RunContext, Runtime, Summarize, ThreadQueue, ThreadStatus
from agents_sync.celery import CeleryQueue
from agents_sync.model import ModelClient, Price
from agents_sync.providers import client_for
from desk import tools
from desk.celery import app
from desk.models import Customer

PROMPT = """You are the support desk of a kitchenware shop. Use the functions to look up, track, \
cancel and refund the customer's orders. Never invent an order. Be brief."""


def model_for(ctx: RunContext[Customer]) -> ModelClient:
    return client(settings.PREMIUM_MODEL if ctx.context.premium else settings.MODEL)


@cache
def client(name: str) -> ModelClient:
    if name.startswith("ollama:"):  # It has no list price, and screenshots are left to staff.
        return client_for(name, price=Price(input=1, output=4), vision=False)
    return client_for(name, price="auto")


def mask_cards(query: str) -> str:
    """Keep card numbers from the store and the model. They have 13 to 19 digits."""
    return re.sub(r"(?<!\d)\d([\s-]*\d){12,18}(?!\d)", "[card]", query)


class DeskRules(Middleware):
    def wrap_tool(self, ctx, call, call_next):
        """This runs before a call waits, so staff never get a refund that cannot be paid."""
        if call.name == "refund":
            tools.refundable(ctx, call.arguments["number"])
        return call_next(call)

    def wrap_model(self, ctx, call, call_next):
        """The model must answer once a refund is decided, or once it has repeated a call."""
        messages = call.request.messages
        turn = takewhile(lambda message: message.role != "user", reversed(messages))
        calls = [(each.name, each.arguments) for message in turn for each in message.tool_calls]
        is_decided = any(result.name == "refund" for result in messages[-1].tool_results)
        if is_decided or len(set(calls)) < len(calls):
            call = replace(call, request=replace(call.request, allow_tools=False))
        return call_next(call)


def customer_of(thread: ThreadStatus) -> Customer:
    return Customer.objects.get(pk=thread.tenant_id)


broker = settings.CELERY_BROKER_URL
runtime = Runtime(
    settings.STORE,
    input_guardrails=[mask_cards],
    middleware=[DeskRules()],
    queue=CeleryQueue(app) if broker else ThreadQueue(),
    relay=broker,
)

support = Agent(
    "support",
    model=model_for,
    prompt=PROMPT,
    tools=[tools.my_orders, tools.track_parcels, tools.cancel_order, tools.refund],
    compaction=Summarize(max_tokens=2000),
    runtime=runtime,
)
runtime.register(support, context=customer_of)
