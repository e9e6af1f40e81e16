"""The soak's storm on the inbox: senders, staff and Stop at once, on conversations that are busy.

Whatever the schedule, each accepted message must be delivered exactly once or else withdrawn, and
one sender's messages of one kind must keep their order.
"""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from random import Random

from soak_runs import Violation

from agents_sync import Agent, InboxFullError, MessageAppended, Runtime, ThreadQueue, tool
from agents_sync.runtime import conversation_of
from agents_sync.testing import ScriptedModel, call

SENDERS = 3
ACTIONS = {"queue": 5, "steer": 5, "timer": 2, "append": 2, "withdraw": 2, "stop": 1, "staff": 1}

pay = tool(lambda: "Paid.", name="pay", needs_approval=True, expires=timedelta(milliseconds=5))
look = tool(lambda: "Seen.", name="look")


def reply(request):
    last = request.messages[-1]
    if last.text in ("look", "pay"):
        return call(last.text)
    choice = sum(last.text.encode()) % 4 if last.role == "user" else 0
    return [0.002, {1: call("look"), 2: call("pay")}.get(choice, "Noted.")]


class Storm:
    """One conversation, and what its senders were told."""

    def __init__(self, agent, thread_id):
        self.agent, self.runtime, self.thread_id = agent, agent.runtime, thread_id
        self.accepted, self.withdrawn, self.staff = [], [], threading.Lock()
        agent.submit("Hello", thread_id=thread_id)

    def rehearse(self, patience, random):
        """Use each tool and action in turn, so that none is left to the luck of the schedule."""
        for text in ("look", "pay"):
            self.wait_until_idle(patience)
            self.agent.submit(text, thread_id=self.thread_id)
        for action in ACTIONS:
            self.wait_until_idle(patience)
            self.act(action, f"0 {action} 0", random)
        self.check(patience)

    def send(self, sender, count, random):
        for number in range(count):
            [action] = random.choices(list(ACTIONS), ACTIONS.values())
            try:
                self.act(action, f"{sender} {action} {number}", random)
            except InboxFullError:
                time.sleep(0.01)

    def act(self, action, text, random):
        runtime, id = self.runtime, self.thread_id
        if action == "withdraw":
            text = random.choice(self.accepted or ["none"])
            self.withdrawn += [text] * runtime.withdraw(id, text)
        elif action == "stop":
            _, items = conversation_of(runtime, id, None).stop()
            self.withdrawn += [item.text for item in items]
        elif action == "staff":
            with self.staff:
                runtime.take_over(id, by="eva")
                runtime.hand_back(id)
        else:
            if action == "append":
                runtime.append(id, text, by="eva", request_id=text)
            else:
                how = (
                    {"after": timedelta(milliseconds=5)}
                    if action == "timer"
                    else {"if_busy": action}
                )
                self.agent.submit(text, thread_id=id, request_id=text, **how)
            self.accepted.append(text)

    def wait_until_idle(self, patience):
        give_up = time.monotonic() + patience
        while True:
            status = self.runtime.status(self.thread_id)
            if not status.inbox and status.state not in ("queued", "running", "suspended"):
                return
            if time.monotonic() > give_up:
                raise Violation("inbox empties", str(status))
            time.sleep(0.01)

    def check(self, patience):
        self.wait_until_idle(patience)
        messages = [m for m in self.runtime.history(self.thread_id) if m.text[:1].isdigit()]
        delivered = [message.text for message in messages]
        if (seen := Counter(delivered + self.withdrawn)) != (wanted := Counter(self.accepted)):
            raise Violation("delivered once", f"lost {wanted - seen}, extra {seen - wanted}")
        # A steer may overtake one that was only stored, during a take-over.
        log, last = self.runtime.events(self.thread_id), {}
        stored = {event.message_id for event in log if type(event) is MessageAppended}
        for message in messages:
            sender, action, number = message.text.split()
            kind = sender, action, action == "steer" and message.id in stored
            if int(number) < last.get(kind, -1):
                raise Violation("delivered in order", str(delivered))
            last[kind] = int(number)
        self.runtime.delete_thread(self.thread_id)


def storm(store, messages, random, patience):
    """Raises `Violation`, or returns how many messages were accepted and how many withdrawn."""
    with Runtime(store, queue=ThreadQueue(), lease=5, poll_interval=0.01) as runtime:
        agent = Agent("inbox", model=ScriptedModel(reply), tools=[look, pay], runtime=runtime)
        runtime.register(agent)
        Storm(agent, "rehearsal").rehearse(patience, random)
        accepted = withdrawn = 0
        with ThreadPoolExecutor(SENDERS) as pool:
            for number in range(max(messages // (10 * SENDERS), 1)):
                each = Storm(agent, f"inbox {number}")
                randoms = [Random(random.random()) for _ in range(SENDERS)]
                list(pool.map(each.send, range(SENDERS), [10] * SENDERS, randoms))
                each.check(patience)
                agent.model.requests.clear()
                accepted, withdrawn = accepted + len(each.accepted), withdrawn + len(each.withdrawn)
    return accepted, withdrawn
