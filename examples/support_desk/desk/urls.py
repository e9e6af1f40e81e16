from dataclasses import replace

from django.contrib import admin
from django.contrib.auth.decorators import login_required
from django.contrib.auth.views import LoginView, logout_then_login
from django.shortcuts import get_object_or_404, render
from django.templatetags.static import static
from django.urls import include, path, reverse_lazy
from django.utils.functional import lazy
from django.views.generic import TemplateView

from agents_sync.web import Owner, Page, Reveal
from agents_sync.web.django import urls
from desk.agents import support
from desk.models import Article, Order


def authorize(request, thread_id):
    """A customer reaches their own conversations. Anyone else is refused."""
    return Owner("shop", request.user) if hasattr(request.user, "customer") else None


def authorize_order(request, thread_id):
    """The chat on an order's page reaches only the conversations about that order."""
    number = request.resolver_match.kwargs["number"]
    found = Order.objects.filter(customer=request.user.pk, number=number).first()
    return found and Owner("shop", request.user, about=found)


@login_required
def order(request, number):
    found = get_object_or_404(Order, customer=request.user.pk, number=number)
    return render(request, "order.html", {"order": found})


@login_required
def article(request, pk):
    articles = Article.objects.visible_to(getattr(request.user, "customer", None))
    return render(request, "article.html", {"article": get_object_or_404(articles, pk=pk)})


def log_out(request):
    """Also erase the chat's unsent text, which the next customer in this tab would find."""
    response = logout_then_login(request)
    if not request.user.is_authenticated:
        response["Clear-Site-Data"] = '"storage"'
    return response


options = {
    # Customers confirm their own cancellations. Anything else waits for staff, in the admin.
    "may_answer": lambda request, pending: pending.tool_name == "cancel_order",
    "answered_by": lambda request: request.user.get_username(),
    "submit": True,
    "manage_threads": True,
    "uploads": True,
    "feedback": True,
    "reveal": Reveal(arguments=True, results=True),
}
page = Page(
    title="Kitchen shop",
    greeting="How can we help with your orders?",
    suggestions=["List my orders.", "Track my parcels.", "Refund order 1001. It leaks."],
    accent="#0f766e",
    links={"My orders": reverse_lazy("orders")},
    sign_in_url=reverse_lazy("login"),
    script=lazy(static, str)("desk/chat.js"),
    stylesheet=lazy(static, str)("desk/orders.css"),
)
order_page = replace(
    page,
    greeting="How can we help with this order?",
    suggestions=["Where is my order?", "Can I return it?"],
)
chat = urls(support, authorize=authorize, page=page, **options)
order_chat = urls(support, name="order_chat", authorize=authorize_order, page=order_page, **options)

urlpatterns = [
    path("", login_required(TemplateView.as_view(template_name="orders.html")), name="orders"),
    path("orders/<int:number>/", order, name="order"),
    path("orders/<int:number>/chat/", include(order_chat)),
    path("help/<int:pk>/", article, name="article"),
    path("login/", LoginView.as_view(), name="login"),
    path("logout/", log_out, name="logout"),
    path("chat/", include(chat)),
    path("admin/", admin.site.urls),
]
