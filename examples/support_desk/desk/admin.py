"""What staff see: refunds that wait for them, and what each customer's conversations cost.

Both are read from the runtime, so there is no copy to keep in step.
"""

from base64 import b64encode

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.shortcuts import redirect, render
from django.urls import path

from agents_sync import Answer, AnswerError, ThreadNotFoundError, ThreadStateError
from desk.agent import support
from desk.models import Customer, Order, Refund


@admin.register(Customer)
class CustomerAdmin(admin.ModelAdmin):
    list_display = ["user", "premium", "tokens", "cost"]

    def tokens(self, customer):
        rows = support.runtime.usage(tenant_id=str(customer.pk))
        return sum(row.usage.total_tokens for row in rows)

    def cost(self, customer):
        costs = [row.cost for row in support.runtime.usage(tenant_id=str(customer.pk))]
        return "unknown" if None in costs else f"${sum(costs):.4f}"


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ["number", "customer", "item", "euros", "status"]


def waiting_refunds():
    """Each refund that waits, as its conversation's status and its pending item."""
    threads = support.runtime.threads(all_tenants=True, state="suspended")
    return [(t, item) for t in threads for item in t.pending if item.tool_name == "refund"]


@admin.register(Refund)
class RefundAdmin(admin.ModelAdmin):
    list_display = ["order", "reason", "approved_by", "paid"]
    actions = None

    def has_add_permission(self, request):
        return False  # Only the tool pays refunds.

    def has_change_permission(self, request, obj=None):
        return False

    def changelist_view(self, request, extra_context=None):
        return super().changelist_view(request, {"title": "Refunds", "waiting": waiting_refunds()})

    def get_urls(self):
        review = self.admin_site.admin_view(self.review)
        return [path("review/<item_id>/", review, name="review_refund"), *super().get_urls()]

    def review(self, request, item_id):
        """Show one refund with its conversation, and take the decision."""
        if not request.user.has_perm("desk.add_refund"):
            raise PermissionDenied
        found = [(thread, item) for thread, item in waiting_refunds() if item.id == item_id]
        if not found:
            messages.warning(request, "That refund no longer waits for a decision.")
            return redirect("admin:desk_refund_changelist")
        [(thread, item)] = found
        if thread.tenant_id == str(request.user.pk):
            raise PermissionDenied("Staff cannot decide on their own refunds.")
        if request.method == "POST":
            decide(request, thread, item)
            return redirect("admin:desk_refund_changelist")
        history = support.runtime.history(thread.thread_id, tenant_id=thread.tenant_id)
        context = {
            "title": "Review a refund",
            "order": Order.objects.filter(number=item.arguments["number"]).first(),
            "reason": item.arguments["reason"],
            "conversation": [
                (each, [(file, data_url(file)) for file in each.files])
                for each in history
                if each.text or each.files
            ],
        }
        return render(request, "admin/review.html", self.admin_site.each_context(request) | context)


def decide(request, thread, item):
    """Store the answer. A worker goes on with the turn, and the customer's page follows it."""
    by = request.user.get_username()
    if "approve" in request.POST:
        answer = Answer.approve(item.id, by=by)
    else:
        answer = Answer.reject(item.id, f"Staff declined. {request.POST.get('why', '')}", by=by)
    try:
        support.submit_answers(thread.thread_id, [answer], tenant_id=thread.tenant_id)
    except (AnswerError, ThreadStateError, ThreadNotFoundError):
        messages.warning(request, "The conversation changed meanwhile, so nothing was decided.")
    else:
        messages.success(request, "Your decision is on its way to the customer.")


def data_url(file):
    """Only an image keeps its type, so that a customer's HTML cannot open as a page."""
    media_type = file.media_type if file.is_image else "application/octet-stream"
    return f"data:{media_type};base64,{b64encode(file.data).decode()}"
