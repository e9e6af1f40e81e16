"""Run with `python manage.py test`. Only the model is scripted."""

import json
from base64 import b64encode
from unittest.mock import patch

from django.contrib.auth.models import Permission, User
from django.test import Client, TestCase, override_settings
from django.urls import reverse

from agents_sync import ToolError, ToolExecuted, Usage
from agents_sync.model import Price
from agents_sync.testing import ScriptedModel, block_real_models, call, fake_context
from desk import tools
from desk.agent import model_for, support
from desk.management.commands.demo import fill_the_shop
from desk.models import Customer, Order, Refund

REFUND = call("refund", number=1001, reason="It leaks.")
SCREENSHOT = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"  # one pixel


def logged_in(username):
    client = Client()
    client.force_login(User.objects.get(username=username))
    return client


@override_settings(PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"])
class DeskTest(TestCase):
    def setUp(self):
        fill_the_shop()
        self.customer = Customer.objects.get(user__username="customer")
        self.tenant = str(self.customer.pk)
        self.client, self.staff = logged_in("customer"), logged_in("staff")
        # This copy has no queue, so `sweep` runs submitted turns here, in the test's transaction.
        self.enterContext(support.override(store="memory://"))
        self.runtime = support.runtime
        self.enterContext(block_real_models())

    def script(self, *replies, **options):
        model = ScriptedModel(*replies, **options)
        self.enterContext(support.override(model=model))
        return model

    def post(self, route, **body):
        """Post as the page does, let the turn run, and give the stream's last frame."""
        response = self.client.post(f"/chat/t1/{route}", body, "application/json")
        self.assertEqual(response.status_code, 200)
        self.runtime.sweep()
        return json.loads(response.getvalue().rsplit(b"data:", 1)[1])

    def ask_for_a_refund(self, **body):
        self.model = self.script(REFUND, "Here is the news.")
        [item] = self.post("turns", input="My kettle leaks.", **body)["pending"]
        return item, reverse("admin:review_refund", args=[item["id"]])

    def last_result(self, model):
        return model.requests[-1].messages[-1].tool_results[0].content

    def test_only_a_customer_may_chat_and_only_in_their_own_conversations(self):
        self.script("Hello.")
        self.post("turns", input="Hi.")
        for other in Client(), self.staff, logged_in("premium"):
            self.assertEqual(other.get("/chat/t1/history").status_code, 403)
        self.assertContains(self.client.get("/chat/"), "Hi.")
        self.assertNotContains(logged_in("premium").get("/chat/"), "Hi.")

    def test_the_model_reads_only_the_customers_orders(self):
        model = self.script(call("my_orders"), "You have three.")
        self.assertEqual(self.post("turns", input="My orders?")["output"], "You have three.")
        orders = json.loads(self.last_result(model))
        self.assertEqual([order["number"] for order in orders], [1001, 1002, 1003])

    @patch.object(tools, "CARRIER_SECONDS", 0)
    def test_only_shipped_orders_are_tracked(self):
        news = tools.track_parcels(fake_context(self.customer))
        self.assertEqual(news, ["Order 1002 (Iron pan) arrives tomorrow."])

    def test_a_customer_confirms_a_cancellation(self):
        self.script(call("cancel_order", number=1003), "Cancelled.")
        [item] = self.post("turns", input="Cancel the knife.")["pending"]
        self.assertEqual(Order.objects.get(number=1003).status, "placed")
        self.post("answers", answers=[{"id": item["id"], "kind": "approve"}])
        self.assertEqual(Order.objects.get(number=1003).status, "cancelled")
        events = self.runtime.events("t1", tenant_id=self.tenant)
        *_, cancellation = [event for event in events if isinstance(event, ToolExecuted)]
        self.assertEqual(cancellation.answered_by, "customer")

    def test_a_shipped_order_or_another_customers_cannot_be_cancelled(self):
        for number in 1002, 2003:
            with self.assertRaises(ToolError):
                tools.cancel_order(fake_context(self.customer), number)

    def test_staff_see_the_screenshot_and_approve(self):
        _, review = self.ask_for_a_refund(attachments=[{"name": "leak.gif", "data": SCREENSHOT}])
        self.assertContains(self.staff.get("/admin/desk/refund/"), review)
        self.assertContains(self.staff.get(review), f'<img src="data:image/gif;base64,{SCREENSHOT}')
        self.staff.post(review, {"approve": "Approve"})
        self.assertContains(self.staff.post(review, {"approve": "1"}, follow=True), "no longer")
        self.runtime.sweep()
        self.assertEqual(self.client.get("/chat/t1/status").json()["output"], "Here is the news.")
        refund = Refund.objects.get()
        self.assertEqual((refund.order.status, refund.approved_by), ("refunded", "staff"))

    def test_staff_get_a_customers_html_only_as_a_download(self):
        page = {"name": "a.html", "media_type": "text/html", "data": b64encode(b"<p>").decode()}
        _, review = self.ask_for_a_refund(attachments=[page])
        self.assertContains(self.staff.get(review), '<a href="data:application/octet-stream;')

    def test_staff_decline_and_the_model_learns_why(self):
        _, review = self.ask_for_a_refund()
        self.staff.post(review, {"decline": "Decline", "why": "It was dropped."})
        self.runtime.sweep()
        self.assertIn("It was dropped.", self.last_result(self.model))
        self.assertFalse(Refund.objects.exists())

    def test_the_model_cannot_ask_staff_again_when_they_have_declined(self):
        model = self.script(REFUND, REFUND, "Sorry.")
        [item] = self.post("turns", input="My kettle leaks.")["pending"]
        self.staff.post(reverse("admin:review_refund", args=[item["id"]]), {"decline": "Decline"})
        self.runtime.sweep()
        self.assertEqual([each.allow_tools for each in model.requests], [True, False, False])
        self.assertEqual(self.client.get("/chat/t1/status").json()["output"], "Sorry.")

    def test_a_model_that_repeats_a_call_has_to_answer(self):
        model = self.script(lambda request: call("my_orders") if request.allow_tools else "Three.")
        for _ in range(2):
            self.assertEqual(self.post("turns", input="My orders?")["output"], "Three.")
        self.assertEqual([each.allow_tools for each in model.requests], [True, True, False] * 2)

    def test_nobody_approves_their_own_refund(self):
        item, review = self.ask_for_a_refund()
        self.assertIs(item["may_answer"], False)
        body = {"answers": [{"id": item["id"], "kind": "approve"}]}
        response = self.client.post("/chat/t1/answers", body, "application/json")
        self.assertEqual(response.status_code, 403)
        self.assertIn("/admin/login/", self.client.post(review, {"approve": "1"}).url)
        User.objects.filter(pk=self.customer.pk).update(is_staff=True, is_superuser=True)
        self.assertEqual(self.client.post(review, {"approve": "1"}).status_code, 403)
        self.assertEqual(self.client.get("/chat/t1/status").json()["state"], "suspended")

    def test_staff_need_the_permission_to_add_refunds(self):
        _, review = self.ask_for_a_refund()
        clerk = User.objects.create_user("clerk", is_staff=True)
        self.assertEqual(logged_in("clerk").get(review).status_code, 403)
        clerk.user_permissions.add(Permission.objects.get(codename="add_refund"))
        self.assertEqual(logged_in("clerk").get(review).status_code, 200)

    def test_a_refund_that_cannot_be_paid_never_reaches_staff(self):
        for number, why in (2001, "no order 2001"), (1002, "is shipped"):
            model = self.script(call("refund", number=number, reason="No."), "Sorry.")
            self.assertEqual(self.post("turns", input="Refund it.")["output"], "Sorry.")
            self.assertIn(why, self.last_result(model))

    def test_a_refund_that_runs_again_after_a_crash_pays_once(self):
        ctx = fake_context(self.customer)
        ctx.approved_by = "staff"
        self.assertEqual(tools.refund(ctx, 1001, "It leaks."), tools.refund(ctx, 1001, "It leaks."))
        self.assertEqual(Refund.objects.count(), 1)
        with self.assertRaisesRegex(ToolError, "is refunded"):
            tools.refund(fake_context(self.customer), 1001, "Once more.")

    def test_a_card_number_is_neither_stored_nor_sent(self):
        model = self.script(lambda request: "Thank you.")
        for card in "4111 1111 1111 1111", "3782-822463-10005", "4111\xa01111  1111\n1111":
            self.post("turns", input=f"I paid order 1001 with {card}.")
            self.assertEqual(model.requests[-1].messages[-1].text, "I paid order 1001 with [card].")
            self.assertNotContains(self.client.get("/chat/t1/history"), card[:5])

    def test_a_long_conversation_is_summarised(self):
        model = self.script(lambda request: "Noted.")
        for turn in range(6):
            self.post("turns", input=f"Complaint {turn}. " + "It leaks. " * 200)
        self.assertNotIn("Complaint 0", str(model.requests[-1].messages))
        self.assertContains(self.client.get("/chat/t1/history"), "Complaint 0")

    def test_the_admin_shows_cost_by_customer_even_after_a_conversation_is_deleted(self):
        self.script("Hello.", usage=Usage(1000, 500), price=Price(input=2, output=10))
        self.post("turns", input="Hi.")
        self.assertContains(self.client.post("/chat/t1/delete", {}, "application/json"), "true")
        customers = self.staff.get("/admin/desk/customer/")
        self.assertContains(customers, "$0.0070", count=1)
        self.assertContains(customers, "$0.0000", count=1)

    @override_settings(MODEL="ollama:small", PREMIUM_MODEL="ollama:large")
    def test_a_premium_customer_gets_the_other_model(self):
        customers = Customer.objects.order_by("premium")
        models = [model_for(fake_context(each)).model for each in customers]
        self.assertEqual(models, ["small", "large"])
