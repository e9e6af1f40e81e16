import json
import threading

from django.contrib.auth.models import Permission
from django.test import Client
from shop.agents import runtime, support, waiting
from shop.models import User

from agents_sync import RunSuspendedError
from agents_sync.django.models import Conversation


class Shop:
    """For test cases: the user `ann`, who is logged in and has a ticket."""

    databases = "__all__"

    def setUp(self):
        waiting.clear()
        self.ann = User.objects.create_user("ann", "ann@example.com")
        self.ticket = self.ann.tickets.create(subject="Leak")
        self.client.force_login(self.ann)

    def tearDown(self):
        """A worker that is still paying for a call could deadlock with the flush."""
        for thread in threading.enumerate():
            if thread.name == "agents_sync-worker" and thread.is_alive():
                thread.join(30)

    def post(self, text, thread_id="t1"):
        """Send a message through the routes, and return the stream's last frame."""
        url = f"/tickets/{self.ticket.pk}/chat/{thread_id}/turns"
        response = self.client.post(url, {"input": text}, "application/json")
        self.assertEqual(response.status_code, 200)
        return json.loads(response.getvalue().rsplit(b"data:", 1)[1])

    def say(self, text, thread_id="t1", tenant_id="1", **options):
        """Run a turn in this thread, and return its conversation."""
        options = {"user_id": self.ann, "about": self.ticket, "context": self.ann} | options
        try:
            support.invoke(text, thread_id=thread_id, tenant_id=tenant_id, **options)
        except RunSuspendedError:
            pass
        return Conversation.objects.get(thread_id=thread_id)

    def start_waiting(self, **options):
        """Start a turn that goes on until it is stopped."""
        session = support.stream("wait", thread_id="t1", tenant_id="1", user_id=self.ann, **options)
        self.assertTrue(waiting.wait(30))
        return session

    def status(self, thread_id="t1"):
        return runtime.status(thread_id, tenant_id="1")

    def staff(self, *actions, name="eva", **fields):
        user = User.objects.create_user(name, is_staff=True, **fields)
        names = [
            each if "_" in each.removeprefix("take_") else f"{each}_conversation"
            for each in actions
        ]
        user.user_permissions.set(Permission.objects.filter(codename__in=names))
        client = Client()
        client.force_login(user)
        return client
