"""The shop's own pages. Conversations, approvals and usage come with `agents_sync.django`."""

from django.contrib import admin

from agents_sync.django.admin import ConversationAdmin, register
from desk.models import Article, Customer, Order, Preference, Refund


class DeskConversations(ConversationAdmin):
    def is_for_staff(self, pending):
        """Customers confirm their own cancellations."""
        return pending.tool_name == "refund"


register(admin.site, DeskConversations)
admin.site.register(Customer, list_display=["user", "premium"])
admin.site.register(Order, list_display=["number", "customer", "item", "euros", "status"])
admin.site.register(Article, list_display=["title", "customer"])
admin.site.register(Preference, list_display=["customer", "name", "value"])
admin.site.site_header = admin.site.site_title = "Kitchen shop"


@admin.register(Refund)
class RefundAdmin(admin.ModelAdmin):
    list_display = ["order", "reason", "approved_by", "paid"]

    def has_add_permission(self, request):
        return False  # Only the tool pays refunds.

    def has_change_permission(self, request, obj=None):
        return False
