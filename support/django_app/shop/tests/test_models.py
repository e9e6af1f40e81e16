import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from queue import SimpleQueue
from unittest import skipIf

from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.db import OperationalError, connections, router, transaction
from django.db.models.deletion import Collector
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils import timezone
from shop.agents import runtime, support, url
from shop.models import Ticket, User
from shop.tests.base import Shop

from agents_sync import (
    Agent,
    ClaimLostError,
    File,
    InputError,
    Price,
    RunCancelledError,
    Runtime,
    StoreError,
    TenantMismatchError,
    ThreadQueue,
    UsageError,
)
from agents_sync.django import models
from agents_sync.django.models import Conversation
from agents_sync.store import Write, open_store
from agents_sync.testing import ScriptedModel, call

ALIAS = router.db_for_write(Conversation)
one_database = skipIf(settings.DATABASE_ROUTERS, "Django cannot join two databases")


def content_rows():
    return sum(part.objects.count() for part in models.Part.__subclasses__())


class InATestCase(Shop, TestCase):
    def test_a_tool_sees_the_tests_rows_and_the_test_sees_the_tools(self):
        self.assertEqual((Conversation.objects.count(), models.ModelCall.objects.count()), (0, 0))
        with self.captureOnCommitCallbacks() as callbacks:
            self.assertEqual(self.post("count")["output"], "Result: 2")
            for thread in threading.enumerate():
                if thread.name == "agents_sync-worker":
                    thread.join(30)
        self.assertEqual((Ticket.objects.count(), len(callbacks)), (2, 1))

    def test_parallel_tools_share_the_connection(self):
        self.assertEqual(Conversation.objects.count(), 0)
        self.post("count 8")
        self.assertEqual(Ticket.objects.count(), 9)

    async def test_an_async_test_can_await_a_turn(self):
        ids = {"thread_id": "t1", "user_id": self.ann}
        self.assertEqual(await support.ainvoke("count", context=self.ann, **ids), "Result: 2")

    def with_async_tools(self):
        async def add() -> None:
            await Ticket.objects.acreate(user=await User.objects.aget())

        model = ScriptedModel([call("add"), call("add")], "Done.")
        return Agent("a", model=model, tools=[add], parallel_tools=True)

    def test_async_tools_see_the_tests_rows(self):
        self.with_async_tools().invoke("Go")
        self.assertEqual(Ticket.objects.count(), 3)

    async def test_async_tools_see_an_async_tests_rows(self):
        await self.with_async_tools().ainvoke("Go")
        self.assertEqual(await Ticket.objects.acount(), 3)

    def test_a_thread_queues_workers_see_the_tests_rows(self):
        with Runtime(url, queue=ThreadQueue(), poll_interval=0.02) as queued:
            queued.register(support, context=lambda status: User.objects.get(pk=status.user_id))
            support.with_runtime(queued).submit("count", thread_id="t1", user_id=self.ann)
            self.assertEqual(list(queued.follow("t1"))[-1].output, "Result: 2")

    def test_a_run_that_outlives_its_test_writes_nothing(self):
        began, go_on, errors = threading.Event(), threading.Event(), SimpleQueue()

        def late() -> None:
            began.set()
            go_on.wait(30)
            try:
                errors.put(Ticket.objects.create(user=self.ann, subject="Too late"))
            except OperationalError as error:
                errors.put(error)

        model = ScriptedModel(call("late"), "Done.", price=Price(0, 0))
        blocks = self._enter_atomics()  # As for a test of its own.
        session = Agent("a", model=model, tools=[late], runtime=runtime).stream("Go", thread_id="t")
        self.assertTrue(began.wait(30))
        self._rollback_atomics(blocks)
        go_on.set()
        self.assertIn("test that started this thread has ended", str(errors.get(timeout=30)))
        with self.assertRaises((StoreError, RunCancelledError)):
            session.result(30)
        self.assertEqual((Ticket.objects.count(), Conversation.objects.count()), (1, 0))

    def test_instances_and_keys_are_ids(self):
        self.post("My kettle \N{TEACUP WITHOUT HANDLE} leaks")
        status, conversation = self.status(), self.ann.agent_conversations.get()
        about = f"shop.ticket:{self.ticket.pk}"
        self.assertEqual((status.user_id, status.about), (str(self.ann.pk), about))
        self.assertEqual((conversation.user, conversation.title), (self.ann, status.title))
        self.assertLess(abs(conversation.created_at - timezone.now()), timedelta(minutes=5))
        for user in self.ann, self.ann.pk:
            self.assertEqual(
                runtime.threads(tenant_id="1", user_id=user, about=self.ticket), [status]
            )
            self.assertEqual(len(runtime.usage(tenant_id="1", user_id=user)), 1)
        with self.assertRaises(TenantMismatchError):
            runtime.history("t1", tenant_id="1", user_id=AnonymousUser())

    def test_an_instance_that_cannot_be_an_id_is_refused(self):
        with self.assertRaisesRegex(InputError, "takes a user, not a shop.ticket"):
            self.say("Hi", user_id=self.ticket)
        with self.assertRaisesRegex(InputError, "Save it first"):
            self.say("Hi", about=Ticket())

    def test_a_guests_conversation_gets_its_user_when_they_sign_in(self):
        conversation = self.say("Hi", user_id="session-key", about="order:7")
        self.assertEqual((conversation.user, conversation.about), (None, None))
        runtime.reassign("t1", tenant_id="1", to_user=self.ann)
        self.assertEqual(Conversation.objects.get().user, self.ann)

    @one_database
    def test_conversations_can_be_joined_and_pointed_at(self):
        conversation = self.say("Hi")
        self.assertEqual(conversation.about, self.ticket)
        self.assertEqual(Ticket.objects.get(conversations__title="Hi"), self.ticket)
        self.assertEqual(Conversation.objects.get(user__username="ann"), conversation)
        bookmarks = apps.get_model("bookmarks.Bookmark").objects
        bookmarks.create(conversation=conversation)
        runtime.delete_thread("t1", tenant_id="1")
        self.assertEqual((bookmarks.count(), content_rows()), (0, 0))

    def test_saving_a_conversation_is_refused(self):
        with self.assertRaisesRegex(UsageError, "update_thread"):
            self.say("Hi").save()

    @one_database
    def test_deleting_its_subject_deletes_a_conversation(self):
        self.say("Hi")
        self.ticket.delete()
        self.assertEqual((Conversation.objects.count(), content_rows()), (0, 0))

    def test_another_threads_queries_are_not_counted_as_the_tests(self):
        with self.assertNumQueries(0, using=ALIAS), ThreadPoolExecutor() as pool:
            self.assertEqual(pool.submit(runtime.threads).result(), [])

    def test_a_write_inside_atomic_is_refused_and_a_read_is_not(self):
        self.say("Hi")
        ids = {"thread_id": "t1", "tenant_id": "1"}
        calls = [
            lambda: support.invoke("Hi", **ids),
            lambda: support.stream("Hi", **ids),
            lambda: support.submit("Hi", **ids),
            lambda: support.invoke("Hi", tenant_id="1"),
            lambda: runtime.append(text="Hi", by="eva", **ids),
            lambda: runtime.update_thread(title="New", **ids),
            lambda: runtime.delete_thread(**ids),
        ]
        with transaction.atomic(ALIAS):
            for each in calls:
                with self.assertRaisesRegex(UsageError, "on_commit"):
                    each()
            self.assertEqual(len(runtime.history(**ids)), 2)

    def test_a_file_may_be_larger_than_a_statement(self):
        files = [File(bytes([65 + n]) * 2**20 * 9, "text/plain") for n in range(2)]
        with open_store(url) as store:
            claim = store.claim("t", None, 60, create=True)
            store.commit(claim, Write(files={str(n): f.data for n, f in enumerate(files)}))
            self.assertTrue(store.file(claim.thread.incarnation, "1") == files[1].data)


class WithRealTransactions(Shop, TransactionTestCase):
    def test_the_routes_and_parallel_tools_work(self):
        self.post("count 4")
        self.assertEqual(Ticket.objects.count(), 5)

    def test_deleting_a_user_stops_their_run_and_leaves_only_usage(self):
        session = self.start_waiting()
        with open_store(url) as store:
            store.save_result("k", "1", tenant_id="1", user_id=str(self.ann.pk))
            self.say("Hi", "other", user_id=None, about=None)
            with transaction.atomic():
                self.ann.delete()
            self.assertIsNone(store.saved_result("k"))
        with self.assertRaises(ClaimLostError):
            session.result(30)
        Conversation.objects.get(thread_id="other").delete()
        self.assertEqual((Conversation.objects.count(), content_rows()), (0, 0))
        self.assertEqual(len(runtime.usage(tenant_id="1", by="thread")), 2)

    def test_deleting_a_user_deletes_a_conversation_that_the_cascade_missed(self):
        """It begins after Django has listed what to delete."""
        collector = Collector("default")
        collector.collect([self.ann])
        self.say("Hi", about=None)
        collector.delete()
        self.assertEqual((Conversation.objects.count(), content_rows()), (0, 0))

    def test_a_user_can_be_deleted_while_their_run_commits_without_pause(self):
        committed, ended = threading.Event(), []

        def commit(store, claim):
            try:
                while True:
                    store.commit(claim, Write(messages=["1"]))
                    committed.set()
            except StoreError as error:
                ended.append(type(error))

        with open_store(url) as store:
            claim = store.claim("t", None, 60, create=True, user_id=str(self.ann.pk))
            (thread := threading.Thread(target=commit, args=[store, claim])).start()
            committed.wait(30)
            self.ann.delete()
            thread.join(30)
        self.assertEqual((ended, content_rows()), ([ClaimLostError], 0))

    def test_a_turn_can_begin_on_commit(self):
        with transaction.atomic(ALIAS):
            with self.assertRaises(UsageError):
                self.say("Hi")
            transaction.on_commit(lambda: self.say("Hi"), ALIAS)
        self.assertEqual(self.status().state, "completed")
        self.assertFalse(connections[ALIAS].in_atomic_block)


class WithNoDatabase(SimpleTestCase):
    def test_the_store_is_refused_like_any_query(self):
        with self.assertRaisesRegex(Exception, "not allowed"):
            support.invoke("Hi", thread_id="t1")
