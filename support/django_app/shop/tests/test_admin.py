import re
from contextlib import ExitStack
from unittest import skipIf
from unittest.mock import patch

from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.db import connections
from django.test import TestCase
from django.test.utils import CaptureQueriesContext
from shop.agents import runtime, support
from shop.models import Ticket, User
from shop.tests.base import Shop

from agents_sync import File, RunCancelledError
from agents_sync.django.admin import approvals, display
from agents_sync.django.models import Conversation

LIST = "/admin/agents_sync/conversation/"
QUEUE = "/admin/agents_sync/approval/"
USAGE = "/admin/agents_sync/modelcall/"
GIF = bytes.fromhex(
    "47494638396101000100800000000000ffffff21f90401000000002c000000000100010000020144003b"
)


def page(conversation):
    return f"{LIST}{conversation.pk}/change/"


def act(client, conversation, action, **fields):
    return client.post(f"{LIST}{conversation.pk}/act/", {"action": action, **fields}, follow=True)


def logged():
    return [entry.get_change_message() for entry in LogEntry.objects.order_by("pk")]


class Admin(Shop, TestCase):
    def ask_to_close(self, thread_id="t1"):
        conversation = self.say(f"close {self.ticket.pk}", thread_id)
        return conversation, {"id": self.status(thread_id).pending[0].id}

    def test_staff_approve_from_the_queue_and_are_told_what_happened(self):
        (first, one), (second, two) = self.ask_to_close(), self.ask_to_close("t2")
        eva = self.staff("view", "decide")
        for text in "ann", "Ticket: Leak", "<code>close</code>", "<dt>number</dt>", "Waiting for 0":
            self.assertContains(eva.get(QUEUE), text, count=2)
        self.assertContains(
            act(eva, first, "approve", queue="", **one), "and it ran: Closed ticket"
        )
        self.assertContains(act(eva, first, "approve", **one), "no longer waits")
        response = act(eva, second, "approve", **two)
        self.assertRegex(response.text, 'class="error".*but it failed: .*already closed')
        self.assertRegex(response.text, r"(?s)Earlier decisions.*Failed.*<dt>number.*eva")
        self.assertContains(eva.get(QUEUE), "Nothing is waiting")
        self.assertEqual((logged(), self.status().state), (["Approved close."] * 2, "completed"))

    def test_staff_are_told_if_the_turn_fails_before_the_tool_runs(self):
        (conversation, item), eva = self.ask_to_close(), self.staff("view", "decide")
        with patch.object(User.objects, "filter", side_effect=User.DoesNotExist), self.assertLogs():
            response = act(eva, conversation, "approve", **item)
        self.assertRegex(response.text, 'class="error".*This turn failed')

    def test_each_of_two_calls_is_decided_by_itself(self):
        other = self.ann.tickets.create(subject="Other")
        conversation = self.say(f"close {self.ticket.pk} {other.pk}")
        eva, (one, two) = self.staff("view", "decide"), self.status().pending
        self.assertContains(act(eva, conversation, "approve", id=two.id), f"ticket {other.pk}.")
        act(eva, conversation, "reject", id=one.id, reason="Too soon.")
        self.assertIn("Too soon.", str(runtime.history("t1", tenant_id="1")))
        self.assertEqual(logged(), ["Approved close.", "Rejected close."])
        self.assertEqual(list(Ticket.objects.filter(closed=True)), [other])

    def test_nobody_decides_their_own_request(self):
        conversation, item = self.ask_to_close()
        User.objects.update(is_staff=True, is_superuser=True)
        self.assertNotContains(self.client.get(QUEUE), 'value="approve"')
        self.assertEqual(act(self.client, conversation, "approve", **item).status_code, 403)
        self.assertEqual(self.status().state, "suspended")

    def test_a_request_is_ones_own_by_name_or_where_each_user_is_a_tenant(self):
        User.objects.update(is_staff=True, is_superuser=True)
        owners = [("1", "ann"), ("1", "ann@example.com"), (str(self.ann.pk), None), ("ann", None)]
        for number, (tenant, user) in enumerate(owners):
            conversation = self.say("close 1", f"t{number}", tenant, user_id=user)
            [item] = runtime.status(f"t{number}", tenant_id=tenant).pending
            self.assertEqual(act(self.client, conversation, "approve", id=item.id).status_code, 403)

    def test_a_stale_page_cannot_approve_what_the_user_has_since_changed(self):
        eva, other = self.staff("view", "decide"), self.ann.tickets.create(subject="Other")
        conversation, seen = self.ask_to_close()
        runtime.cancel("t1", tenant_id="1")
        self.say(f"close {other.pk}", keep_turns=0)
        self.assertContains(act(eva, conversation, "approve", **seen), "no longer waits")
        self.assertFalse(Ticket.objects.filter(closed=True))

    def test_an_agent_that_is_not_registered_is_named(self):
        conversation, item = self.ask_to_close()
        with patch.dict(runtime._queue.registered, clear=True):
            response = act(self.staff("view", "decide"), conversation, "approve", **item)
        self.assertContains(response, "runtime.register")
        self.assertEqual((self.status().state, logged()), ("suspended", []))

    def test_each_action_needs_its_own_permission(self):
        conversation, item = self.ask_to_close()
        needs = {"decide": ["approve", "reject"], "take_over": ["take_over", "hand_back"]}
        needs |= {"reply": ["reply"], "stop": ["stop"]}
        for lacking, actions in needs.items():
            client = self.staff("view", *needs.keys() - {lacking}, name=lacking)
            for action in actions:
                self.assertNotContains(client.get(page(conversation)), f'value="{action}"')
                response = act(client, conversation, action, text="Hi", **item)
                self.assertEqual(response.status_code, 403)
        self.assertEqual(client.post(f"{LIST}{conversation.pk}/delete/").status_code, 403)
        self.assertEqual(client.get(USAGE).status_code, 403)
        blind = self.staff(*needs)
        for url in LIST, QUEUE, page(conversation):
            self.assertEqual(blind.get(url).status_code, 403)
        self.assertEqual(act(blind, conversation, "stop").status_code, 403)
        self.assertEqual((self.status().state, logged()), ("suspended", []))

    def test_staff_take_over_reply_and_hand_back_even_with_atomic_requests(self):
        conversation, eva = self.say("Hi"), self.staff("view", "take_over", "reply")
        self.say("Hi", "other")
        with ExitStack() as stack:
            for alias in settings.DATABASES:
                stack.enter_context(patch.dict(connections.settings[alias], ATOMIC_REQUESTS=True))
            act(eva, conversation, "take_over")
            self.assertContains(act(eva, conversation, "reply", text="Eva\r\nhere."), "Eva\nhere.")
            self.assertEqual(self.status().taken_over_by, "eva")
            self.assertContains(eva.get(LIST, {"is": "taken_over"}), "1 conversation\n")
            self.assertContains(act(eva, conversation, "reply", text=" "), 'class="error"')
            act(eva, conversation, "hand_back")
        self.assertEqual(runtime.history("t1", tenant_id="1")[-1].by, "eva")
        self.assertEqual(logged(), ["Took over.", "Replied.", "Handed back."])

    def test_staff_stop_and_delete_and_the_log_keeps_no_words(self):
        session, eva = self.start_waiting(), self.staff("view", "stop", "delete")
        conversation = Conversation.objects.get()
        self.assertContains(eva.get(LIST, {"is": "running"}), page(conversation))
        act(eva, conversation, "stop")
        with self.assertRaises(RunCancelledError):
            session.result(30)
        eva.post(f"{LIST}{conversation.pk}/delete/", {"post": "yes"})
        self.assertEqual(Conversation.objects.count(), 0)
        self.assertEqual([each.object_repr for each in LogEntry.objects.all()], ["t1", "t1"])

    def test_staff_see_only_their_tenants(self):
        conversation = self.say(f"close {self.ticket.pk}", attachments=[File(GIF, name="a.gif")])
        actions = ("view", "stop", "delete", "view_modelcall")
        ours, theirs = self.staff(*actions), self.staff(*actions, name="bo", organisation=2)
        [file] = set(re.findall(r'"(/admin/[^"]+/files/[^"]+)"', ours.get(page(conversation)).text))
        for url in LIST, f"{LIST}?q=close", f"{LIST}?tenant_id=1", QUEUE, USAGE, page(conversation):
            self.assertContains(ours.get(url), "ann")
            self.assertNotRegex(theirs.get(url, follow=True).text, r"\bann\b|close \d")
        self.assertEqual((ours.get(file).content, theirs.get(file).status_code), (GIF, 404))
        act(theirs, conversation, "stop")
        theirs.post(f"{LIST}{conversation.pk}/delete/", {"post": "yes"})
        self.assertEqual(self.status().state, "suspended")

    @skipIf(settings.DATABASE_ROUTERS, "Django lists only the rows of the user's database.")
    def test_deleting_a_user_does_not_show_or_delete_another_tenants_conversations(self):
        self.say("A secret")
        actions = ("view", "delete", "delete_user", "delete_ticket")
        theirs, ours = self.staff(*actions, organisation=2), self.staff(*actions, name="bo")
        url = f"/admin/shop/user/{self.ann.pk}/delete/"
        self.assertNotContains(theirs.get(url), "A secret")
        self.assertEqual(theirs.post(url, {"post": "yes"}).status_code, 403)
        ours.post(url, {"post": "yes"})
        self.assertEqual(Conversation.objects.count(), 0)

    def test_the_list_is_not_filtered_by_what_only_the_store_reads(self):
        self.say("Hi")
        eva = self.staff("view")
        for column in "head", "inbox", "metadata", "compaction", "search":
            self.assertEqual(eva.get(LIST, {f"{column}__contains": "a"}).status_code, 400)
        self.assertContains(eva.get(LIST, {"user_key": self.ann.pk}), "1 conversation\n")

    def test_no_text_breaks_a_page_or_reorders_what_staff_approve(self):
        conversation = self.say("close 1")
        support.submit("Then \ud800", thread_id="t1", tenant_id="1", if_busy="queue")
        self.assertContains(self.staff("view").get(page(conversation)), "Then ")
        shown = display.named_values({"to": "\u202e0001 ann\u200b", "lines": ["a\u2066"]})
        self.assertEqual(shown, [("to", r"\u202e0001 ann\u200b"), ("lines", r'["a\u2066"]')])

    def test_an_id_may_be_a_number_that_no_column_can_hold(self):
        conversation = self.say("Hi", about=f"shop.ticket:{10**21}")
        eva = self.staff("view")
        for url in LIST, page(conversation):
            self.assertContains(eva.get(url), f"shop.ticket:{10**21}")

    def test_what_an_unfinished_edit_replaces_is_not_found(self):
        self.say("First"), self.say("Mistake")
        runtime.rate("t1", runtime.history("t1", tenant_id="1")[-1].id, -1, tenant_id="1")
        self.say("close 1", keep_turns=1)
        eva = self.staff("view")
        for query, count in {"q=mistake": 0, "rated=down": 0, "q=first": 1, "q=ann": 1}.items():
            self.assertEqual(eva.get(f"{LIST}?{query}").context["cl"].result_count, count, query)

    def test_text_stays_text_and_a_page_is_only_a_download(self):
        text = "<b>x</b> **bold** ![](http://127.0.0.1/i.png) [a](javascript:f()) \0\ud800 [b](http://\ud800/\ud800)"
        conversation = self.say(text, attachments=[File(b"<p>", "text/html", "a.html")])
        eva = self.staff("view")
        html = eva.get(page(conversation)).text
        self.assertIn("<strong>bold</strong>", html)
        self.assertNotRegex(html + eva.get(LIST).text, '<b>x|src="http|href="javascript')
        file = eva.get(re.search(r'"(/admin/[^"]+/files/[^"]+)"', html)[1])
        self.assertEqual(file["Content-Type"], "application/octet-stream")
        self.assertEqual(file["Content-Disposition"], 'attachment; filename="a.html"')

    def test_the_list_is_searched_and_filtered_and_shows_ratings_and_cost(self):
        rated, _ = self.say("Straße in МОСКВА"), self.say("Other", "t2", user_id=None)
        answer = runtime.history("t1", tenant_id="1")[-1]
        runtime.rate("t1", answer.id, -1, "Wrong street.", tenant_id="1")
        eva = self.staff("view")
        for query in "q=москва+STRASSE", "q=Ann@example.com", "q=t1", "rated=down":
            response = eva.get(f"{LIST}?{query}")
            self.assertEqual(list(response.context["cl"].result_list), [rated], query)
        for text in "▼\xa01", "$0.0070":
            self.assertContains(response, text)
        self.assertContains(eva.get(page(rated)), "Wrong street.")
        self.assertContains(eva.get(f"{LIST}?q=nowhere"), "0 conversations")

    def test_usage_is_charted_by_day(self):
        self.say("Hi"), self.say("Hi", "t2")
        response = self.staff("view_modelcall").get(USAGE, {"days": 7})
        self.assertEqual([bar.height for bar in response.context["bars"]], ["0.00"] * 6 + ["70.00"])
        self.assertContains(response, "<b>$0.0140</b>")

    def test_the_queue_has_pages_with_the_longest_wait_first(self):
        first, second = self.ask_to_close()[0], self.ask_to_close("t2")[0]
        eva = self.staff("view")
        with patch.object(approvals, "_PAGE_SIZE", 1):
            self.assertContains(eva.get(QUEUE), page(first))
            self.assertContains(eva.get(QUEUE), "?skip=1")
            self.assertContains(eva.get(QUEUE, {"skip": 1}), page(second))

    def test_the_pages_are_translated(self):
        self.ask_to_close()
        eva = self.staff("view", "decide")
        for language, approve in {"de": "Genehmigen", "fr": "Approuver", "es": "Aprobar"}.items():
            with self.settings(LANGUAGE_CODE=language):
                self.assertContains(eva.get(QUEUE), approve)

    def test_a_page_takes_a_fixed_number_of_queries(self):
        eva, conversation = self.staff("view", "decide", "view_modelcall"), self.say("count")

        def queries():
            counts = []
            for url in LIST, f"{LIST}?q=close", QUEUE, USAGE, page(conversation):
                with CaptureQueriesContext(connections[conversation._state.db]) as captured:
                    self.assertEqual(eva.get(url).status_code, 200)
                counts.append(len(captured))
            return counts

        self.ask_to_close("first")
        few = queries()
        for name in "abc":
            self.say("count")
            user = User.objects.create_user(name)
            self.say("close 1", name, user_id=user, about=user.tickets.create(subject=name))
        self.assertEqual(queries(), few)
