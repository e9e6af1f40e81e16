"""Run with `python manage.py test`. Only the model is scripted."""

import json
from unittest.mock import patch

from django.contrib.auth.models import User
from django.test import Client, TestCase, override_settings

from agents_sync import ToolError, ToolExecuted
from agents_sync.django.models import Conversation
from agents_sync.testing import ScriptedModel, block_real_models, call, fake_context
from desk import tools
from desk.agents import model_for, runtime, support
from desk.cards import mask_cards
from desk.management.commands.demo import fill_the_shop
from desk.models import Article, Customer, Order, Refund

REFUND = call("refund", number=1001, reason="It leaks.")
QUEUE = "/admin/agents_sync/approval/"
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
        self.client, self.staff = logged_in("customer"), logged_in("staff")
        self.enterContext(block_real_models())

    def script(self, *replies, **options):
        model = ScriptedModel(*replies, **options)
        self.enterContext(support.override(model=model))
        return model

    def post(self, route, thread="t1", **body):
        """Post as the page does, and give the stream's last frame."""
        response = self.client.post(f"/chat/{thread}/{route}", body, "application/json")
        self.assertEqual(response.status_code, 200)
        return json.loads(response.getvalue().rsplit(b"data:", 1)[1])

    def ask_for_a_refund(self, **body):
        [item] = self.post("turns", input="My kettle leaks.", **body)["pending"]
        return item

    def decide(self, action, item, thread="t1", by=None, **fields):
        """Press a button in the admin, and let the turn end."""
        url = (
            f"/admin/agents_sync/conversation/{Conversation.objects.get(thread_id=thread).pk}/act/"
        )
        form = {"action": action, "id": item["id"], **fields}
        response = (by or self.staff).post(url, form, follow=True)
        list(runtime.follow(thread, tenant_id="shop"))
        return response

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

    def test_an_answer_links_to_the_article_that_it_cites(self):
        self.script(call("search_help", words="returning"), "Within 30 days [1] [2].")
        [source] = self.post("turns", input="Can I send it back?")["sources"]
        self.assertEqual((source["number"], source["title"]), (1, "Returns"))
        self.assertContains(self.client.get(source["url"]), "within 30 days")
        staff_page = f"/admin/agents_sync/conversation/{Conversation.objects.get().pk}/change/"
        link = f'<a href="{source["url"]}" rel="noreferrer">[1] Returns</a>'
        self.assertContains(self.staff.get(staff_page), link)

    def test_a_customer_finds_only_public_articles_and_their_own(self):
        def titles(words, customer=self.customer):
            return [each.title for each in tools.search_help(fake_context(customer), words)]

        terms = Article.objects.get(title="Your premium terms")
        self.assertEqual(titles("premium returns", terms.customer), [terms.title, "Returns"])
        self.assertEqual(titles('premium" OR (returns*'), ["Returns"])
        self.assertEqual(titles("?"), [])
        self.assertEqual(self.client.get(terms.get_absolute_url()).status_code, 404)
        Article.objects.filter(title="Returns").update(title="Gifts", text="We wrap them.")
        self.assertEqual((titles("returns"), titles("wrapping")), ([], ["Gifts"]))

    def test_a_preference_reaches_that_customers_other_conversations(self):
        wishes = [call("remember", name="language", value=each) for each in ("Dutch", "German")]
        model = self.script(wishes, "Gut.", "Hallo.", "Hello.")
        self.post("turns", input="Dutch, please. No, German.")
        self.post("turns", "t2", input="Hi.")
        self.assertIn("{'language': 'German'}", model.requests[-1].system)
        self.client = logged_in("premium")
        self.post("turns", "t3", input="Hi.")
        self.assertNotIn("German", model.requests[-1].system)

    @patch.object(tools, "CARRIER_SECONDS", 0)
    def test_only_shipped_orders_are_tracked(self):
        news = tools.track_parcels(fake_context(self.customer))
        self.assertEqual(news, ["Order 1002 (Iron pan) arrives tomorrow."])

    def test_a_customer_confirms_a_cancellation(self):
        self.script(call("cancel_order", number=1003), "Cancelled.")
        [item] = self.post("turns", input="Cancel the knife.")["pending"]
        self.assertEqual(Order.objects.get(number=1003).status, "placed")
        self.assertContains(self.staff.get(QUEUE), "Nothing is waiting")
        self.post("answers", answers=[{"id": item["id"], "kind": "approve"}])
        self.assertEqual(Order.objects.get(number=1003).status, "cancelled")
        events = runtime.events("t1", tenant_id="shop")
        *_, cancellation = [event for event in events if isinstance(event, ToolExecuted)]
        self.assertEqual(cancellation.answered_by, "customer")

    def test_nobody_is_asked_to_cancel_a_shipped_order_or_another_customers(self):
        for number, why in (1002, "is shipped"), (2003, "no order 2003"):
            model = self.script(call("cancel_order", number=number), "Sorry.")
            self.assertEqual(self.post("turns", input="Cancel it.")["output"], "Sorry.")
            self.assertIn(why, self.last_result(model))
            with self.assertRaises(ToolError):
                tools.cancel_order(fake_context(self.customer), number)

    def test_staff_approve_a_refund(self):
        self.script(REFUND, "Here is the news.")
        item = self.ask_for_a_refund(attachments=[{"name": "leak.gif", "data": SCREENSHOT}])
        self.assertContains(self.staff.get(QUEUE), "It leaks.")
        response = self.decide("approve", item)
        self.assertContains(response, "and it ran: Refunded 39.00 euros")
        self.assertContains(response, 'alt="leak.gif"')
        self.assertEqual(self.client.get("/chat/t1/status").json()["output"], "Here is the news.")
        refund = Refund.objects.get()
        self.assertEqual((refund.order.status, refund.approved_by), ("refunded", "staff"))

    def test_staff_are_told_if_the_order_was_refunded_meanwhile(self):
        self.script(REFUND, REFUND, "Refunded.", "Sorry.")
        first, second = self.ask_for_a_refund(), self.ask_for_a_refund(thread="t2")
        self.decide("approve", first)
        response = self.decide("approve", second, "t2")
        self.assertRegex(response.text, "but it failed: .*Order 1001 is refunded")
        self.assertEqual(Refund.objects.count(), 1)

    def test_staff_reject_and_the_model_learns_why_and_cannot_ask_again(self):
        model = self.script(REFUND, REFUND, "Sorry.")
        self.decide("reject", self.ask_for_a_refund(), reason="It was dropped.")
        self.assertIn("It was dropped.", model.requests[1].messages[-1].tool_results[0].content)
        self.assertEqual([each.allow_tools for each in model.requests], [True, False, False])
        self.assertEqual(self.client.get("/chat/t1/status").json()["output"], "Sorry.")
        self.assertFalse(Refund.objects.exists())

    def test_a_model_that_repeats_a_call_has_to_answer(self):
        model = self.script(lambda request: call("my_orders") if request.allow_tools else "Three.")
        for _ in range(2):
            self.assertEqual(self.post("turns", input="My orders?")["output"], "Three.")
        self.assertEqual([each.allow_tools for each in model.requests], [True, True, False] * 2)

    def test_nobody_approves_their_own_refund(self):
        self.script(REFUND)
        item = self.ask_for_a_refund()
        self.assertIs(item["may_answer"], False)
        body = {"answers": [{"id": item["id"], "kind": "approve"}]}
        response = self.client.post("/chat/t1/answers", body, "application/json")
        self.assertEqual(response.status_code, 403)
        User.objects.filter(pk=self.customer.pk).update(is_staff=True, is_superuser=True)
        self.assertEqual(self.decide("approve", item, by=self.client).status_code, 403)
        self.assertEqual(self.client.get("/chat/t1/status").json()["state"], "suspended")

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

    def test_other_numbers_are_left_alone(self):
        for text in "1001 1002 1003 2001", "+49 30 1234 5678 9012", "0049 151 2345 6789":
            self.assertEqual(mask_cards(text), text)
        self.assertEqual(mask_cards("1001 5555 5555 5555 4444 123"), "1001 [card] 123")

    def test_deleting_a_customer_deletes_their_conversations(self):
        self.script("Hello.")
        self.post("turns", input="Hi.")
        self.assertEqual(Conversation.objects.get().user, self.customer.user)
        self.customer.user.delete()
        self.assertEqual(runtime.threads(tenant_id="shop"), [])

    def test_a_long_conversation_is_summarised(self):
        model = self.script(lambda request: "Noted.")
        for turn in range(6):
            self.post("turns", input=f"Complaint {turn}. " + "It leaks. " * 200)
        self.assertNotIn("Complaint 0", str(model.requests[-1].messages))
        self.assertContains(self.client.get("/chat/t1/history"), "Complaint 0")

    @override_settings(MODEL="ollama:small", PREMIUM_MODEL="ollama:large")
    def test_a_premium_customer_gets_the_other_model(self):
        customers = Customer.objects.order_by("premium")
        models = [model_for(fake_context(each)).model for each in customers]
        self.assertEqual(models, ["small", "large"])
