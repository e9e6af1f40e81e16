"""The admin's three pages: conversations, what waits for approval, and usage.

Subclass `ConversationAdmin` to limit what a member of staff sees or decides. The other two pages
ask the one that is registered with their site.
"""

from typing import Any

from django.contrib import admin

from agents_sync.django.admin.approvals import ApprovalAdmin
from agents_sync.django.admin.conversations import ConversationAdmin
from agents_sync.django.admin.usage import UsageAdmin
from agents_sync.django.models import Approval, Conversation, ModelCall

__all__ = ["ConversationAdmin", "register"]


def register(
    site: admin.AdminSite, conversations: type[ConversationAdmin] = ConversationAdmin
) -> None:
    """Add the three pages to an admin site, in place of any that it has."""
    pages: dict[Any, Any] = {
        Conversation: conversations,
        Approval: ApprovalAdmin,
        ModelCall: UsageAdmin,
    }
    for model, page in pages.items():
        if site.is_registered(model):
            site.unregister(model)
        site.register(model, page)


register(admin.site)
