"""The agent, the rules that hold for every run, and where its turns run."""

import re
import threading
from dataclasses import replace
from functools import cache

from django.conf import settings
from django.db import connections

from agents_sync import Agent, Middleware, RunContext, Runtime, Summarize, ThreadStatus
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
    """Keep card numbers from the store and the model."""
    return re.sub(r"\b\d{4}([ -]?\d{4}){3}\b", "[card]", query)


class RefundRules(Middleware):
    def wrap_tool(self, ctx, call, call_next):
        """This runs before a call waits, so staff never get a refund that cannot be paid."""
        if call.name == "refund":
            tools.refundable(ctx, call.arguments["number"])
        return call_next(call)

    def wrap_model(self, ctx, call, call_next):
        """Once a refund is decided, the model must say so. It cannot ask for it again."""
        if any(result.name == "refund" for result in call.request.messages[-1].tool_results):
            call = replace(call, request=replace(call.request, allow_tools=False))
        return call_next(call)


def make_runtime(store: str, **options) -> Runtime:
    return Runtime(store, input_guardrails=[mask_cards], middleware=[RefundRules()], **options)


def customer_of(thread: ThreadStatus) -> Customer:
    return Customer.objects.get(pk=thread.tenant_id)


def work_here(thread_id: str, tenant_id: str | None) -> None:
    """With no broker, the web server runs each turn in a thread."""

    def work():
        try:
            runtime.work(thread_id, tenant_id)
        finally:
            connections.close_all()

    threading.Thread(target=work, daemon=True).start()


broker = settings.CELERY_BROKER_URL
runtime = make_runtime(
    settings.STORE, queue=CeleryQueue(app) if broker else work_here, relay=broker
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
