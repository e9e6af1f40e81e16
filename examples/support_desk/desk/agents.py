"""The agent, the rules that hold for every run, and where its turns run."""

from dataclasses import replace
from functools import cache
from itertools import takewhile

from django.conf import settings

from agents_sync import (
    Agent,
    Limit,
    Middleware,
    RunContext,
    Runtime,
    Summarize,
    ThreadQueue,
    ThreadStatus,
)
from agents_sync.celery import CeleryQueue
from agents_sync.model import ModelClient, Price
from agents_sync.providers import client_for
from desk import tools
from desk.cards import mask_cards
from desk.celery import app
from desk.models import Customer

PROMPT = """You are the support desk of a kitchenware shop. Use the functions to look up, track, \
cancel and refund the customer's orders. Never invent an order. Be brief."""


def prompt_for(ctx: RunContext[Customer]) -> str:
    prompt = PROMPT
    if order := tools.order_in_question(ctx):
        prompt += f" This conversation is about order {order.number} ({order.item})."
    preferences = dict(ctx.context.preferences.order_by("name").values_list("name", "value"))
    return f"{prompt} The customer's preferences: {preferences}" if preferences else prompt


def model_for(ctx: RunContext[Customer]) -> ModelClient:
    return client(settings.PREMIUM_MODEL if ctx.context.premium else settings.MODEL)


@cache
def client(name: str) -> ModelClient:
    if name.startswith("ollama:"):  # It has no list price, and screenshots are left to staff.
        return client_for(name, price=Price(input=1, output=4), vision=False)
    return client_for(name, price="auto")


class DeskRules(Middleware):
    def wrap_tool(self, ctx, call, call_next):
        """This runs before a call waits, so nobody is asked to approve what cannot be done."""
        if check := {"refund": tools.refundable, "cancel_order": tools.cancellable}.get(call.name):
            check(ctx, call.arguments["number"])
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
    return Customer.objects.get(pk=thread.user_id)


broker = settings.CELERY_BROKER_URL
runtime = Runtime(
    "django://default",
    limits=[Limit(turns=60, per="hour", by="user", message="Please try again later.")],
    input_guardrails=[mask_cards],
    middleware=[DeskRules()],
    queue=CeleryQueue(app) if broker else ThreadQueue(),
    relay=broker,
)

support = Agent(
    "support",
    model=model_for,
    prompt=prompt_for,
    tools=[
        tools.my_orders,
        tools.track_parcels,
        tools.cancel_order,
        tools.refund,
        tools.search_help,
        tools.remember,
    ],
    compaction=Summarize(max_tokens=2000),
    runtime=runtime,
)
runtime.register(support, context=customer_of)
