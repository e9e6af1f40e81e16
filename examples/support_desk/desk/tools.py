"""What the model can do. Each tool starts from the customer, and so sees only what is theirs."""

from typing import Literal

from django.db import transaction

from agents_sync import RunContext, Source, ToolError, tool
from agents_sync.django.models import Conversation
from desk.models import Article, Customer, Order, Refund

CARRIER_SECONDS = 5


def order_in_question(ctx: RunContext[Customer]) -> Order | None:
    """The order on whose page the conversation began, if it did."""
    return Conversation.objects.get(thread_id=ctx.thread_id).about if ctx.about else None


def my_orders(ctx: RunContext[Customer]):
    """List the customer's orders."""
    orders = ctx.context.orders.values("number", "item", "euros", "status")
    order = order_in_question(ctx)
    return orders.filter(number=order.number) if order else orders


def search_help(ctx: RunContext[Customer], words: str) -> list[Source]:
    """Search the help articles on returns, delivery and care."""
    found = Article.objects.visible_to(ctx.context).search(words)[:3]
    return [Source(each.title, each.get_absolute_url(), each.text) for each in found]


def remember(ctx: RunContext[Customer], name: Literal["language", "delivery"], value: str) -> str:
    """Remember a preference that the customer has stated."""
    if len(value) > 200:
        raise ToolError("That is too long. Use at most 200 characters.")
    ctx.context.preferences.update_or_create(name=name, defaults={"value": value})
    return "Remembered."


def track_parcels(ctx: RunContext[Customer]) -> list[str]:
    """Track the customer's parcels."""
    news = []
    for order in ctx.context.orders.filter(status=Order.Status.SHIPPED):
        ctx.sleep(CARRIER_SECONDS)  # Stands for a slow carrier. Stop ends the wait at once.
        news.append(f"Order {order.number} ({order.item}) arrives tomorrow.")
    return news


def own_order(ctx: RunContext[Customer], number: int) -> Order:
    order = ctx.context.orders.filter(number=number).first()
    if order is None:
        raise ToolError(f"The customer has no order {number}.")
    return order


def cancellable(ctx: RunContext[Customer], number: int) -> Order:
    order = own_order(ctx, number)
    if order.status != Order.Status.PLACED:
        raise ToolError(f"Order {number} is {order.status}. Only a new one can be cancelled.")
    return order


@tool(needs_approval=True)
@transaction.atomic
def cancel_order(ctx: RunContext[Customer], number: int) -> str:
    """Cancel an order that has not been shipped."""
    order = cancellable(ctx, number)
    order.status = Order.Status.CANCELLED
    order.save()
    return f"Order {number} is cancelled."


def refundable(ctx: RunContext[Customer], number: int) -> Order:
    order = own_order(ctx, number)
    # After a crash, this very call may have paid already. It must then succeed again.
    if order.status != Order.Status.DELIVERED and not paid(ctx):
        raise ToolError(f"Order {number} is {order.status}. Only a delivered one can be refunded.")
    return order


def paid(ctx: RunContext[Customer]) -> bool:
    return Refund.objects.filter(key=ctx.idempotency_key).exists()


@tool(needs_approval=True, idempotent=True)
@transaction.atomic
def refund(ctx: RunContext[Customer], number: int, reason: str) -> str:
    """Refund a delivered order."""
    order = refundable(ctx, number)
    # Give a payment service the same key, and it too pays only once.
    Refund.objects.get_or_create(
        key=ctx.idempotency_key,
        defaults={"order": order, "reason": reason, "approved_by": ctx.approved_by},
    )
    order.status = Order.Status.REFUNDED
    order.save()
    return f"Refunded {order.euros} euros for order {number}."
