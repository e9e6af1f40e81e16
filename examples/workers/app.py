"""A chat whose turns run on Celery workers. `run.py` starts it, with a worker and Redis."""

import os
import secrets

from celery import Celery
from flask import Flask, redirect, request

from agents_sync import Agent, RunContext, Runtime, tool
from agents_sync.celery import CeleryQueue
from agents_sync.web import Reveal
from agents_sync.web.flask import blueprint

REDIS_URL = os.environ["REDIS_URL"]

celery = Celery(broker=REDIS_URL)
celery.conf.worker_prefetch_multiplier = 1
celery.conf.broker_transport_options = {"socket_timeout": 5, "socket_connect_timeout": 5}
celery.conf.beat_schedule = {
    "sweep": {"task": "agents_sync.sweep", "schedule": 10, "options": {"expires": 10}}
}


def audit_orders(ctx: RunContext) -> str:
    """Check all of the customer's orders. This takes a while."""
    ctx.sleep(10)
    return "Order 1042 was charged twice, 39 euros each time."


@tool(needs_approval=True, idempotent=True)
def book_pickup(number: int, day: str, ctx: RunContext) -> str:
    """Book a courier to collect an order that the customer wants to return."""
    # Call the courier here. Given this key, a second try after a crash books nothing new.
    print(f"Booking order {number} for {day}, with the key {ctx.idempotency_key}")
    return f"A courier will collect order {number} on {day}."


store = os.environ.get("STORE") or "sqlite:///workers.db"
runtime = Runtime(store, relay=REDIS_URL, queue=CeleryQueue(celery), lease=10)
support = Agent(
    "support",
    model=os.environ.get("MODEL") or "ollama:llama3.2",
    prompt="You help the customers of a small shop. Be brief.",
    tools=[audit_orders, book_pickup],
    runtime=runtime,
)
runtime.register(support)


def authorize(request, thread_id):
    """Each browser is a tenant. With accounts, return the signed-in user's id instead."""
    return request.cookies.get("visitor")


web = Flask(__name__)
routes = blueprint(
    support,
    authorize=authorize,
    reveal=Reveal(arguments=True),
    submit=True,
    page=True,
    manage_threads=True,
)
web.register_blueprint(routes, url_prefix="/chat")


@web.get("/")
def home():
    response = redirect("/chat/ui")
    if "visitor" not in request.cookies:
        response.set_cookie("visitor", secrets.token_hex(16), httponly=True, samesite="Lax")
    return response
