from django.contrib import admin
from django.shortcuts import get_object_or_404
from django.urls import include, path
from shop.agents import support

from agents_sync.web import Owner
from agents_sync.web.django import urls


def authorize(request, thread_id):
    if not request.user.is_authenticated:
        return None
    ticket = get_object_or_404(request.user.tickets, pk=request.resolver_match.kwargs["pk"])
    return Owner(request.user.organisation, request.user, about=ticket)


chat = urls(
    support, name="support", authorize=authorize, context=lambda request: request.user, page=True
)
urlpatterns = [path("tickets/<int:pk>/chat/", include(chat)), path("admin/", admin.site.urls)]
