"""Where a running agent gets the messages that correct it. `agent/steering.py` reads them."""

import threading
from collections.abc import Callable

from agents_sync.conversations.inbox import ClaimedInbox, Item, inbox_of
from agents_sync.conversations.states import Head
from agents_sync.frozen import copy_with
from agents_sync.model import Message


class Steering:
    """The steers of a run that is not stored, which only `Session.steer` can give."""

    def __init__(self, *, listening: bool) -> None:
        # Guards all below. The agent's last check for steers and `offer` each run under it, so
        # a steer is never accepted just after the agent has decided to answer.
        self._lock = threading.RLock()
        self._listening = listening
        self._waiting: list[Message] = []

    def offer(self, add: Callable[[], object]) -> bool:
        """Call `add` if the agent can still read a steer, and return whether it can."""
        with self._lock:
            if self._listening:
                add()
            return self._listening

    def add(self, message: Message) -> None:
        self._waiting.append(message)

    def has_next(self, *, last: bool) -> bool:
        """Whether a steer waits. If none does and this is the `last` check, accept no more."""
        with self._lock:
            found = self._has_next()
            self._listening = found or not last
            return found

    def _has_next(self) -> bool:
        return bool(self._waiting)

    def next(self) -> Message:
        return self._waiting[0]

    def take(self, task_key: str, *, rewritten: bool) -> None:
        """Remove the message that `next` gave. A stored one leaves in this task's commit."""
        del self._waiting[0]


class InboxSteering(Steering):
    """The steers of a stored turn, which are items of its conversation's inbox."""

    def __init__(
        self,
        inbox: ClaimedInbox,
        head: Head,
        taking: dict[str, tuple[Item, Head | None]],
        *,
        listening: bool,
    ) -> None:
        super().__init__(listening=listening)
        self._inbox = inbox
        self._head = head
        self._item: Item | None = None
        self._offered = False
        self._taking = taking

    def offer(self, add: Callable[[], object]) -> bool:
        with self._lock:
            self._offered = True
            return super().offer(add)

    def _has_next(self) -> bool:
        if self._offered:  # The last commit may have come before the offer.
            self._offered = False
            self._inbox.refresh()
        self._item = next(filter(self._may_join, inbox_of(self._inbox.row).of_kind("steer")), None)
        return self._item is not None

    def _may_join(self, item: Item) -> bool:
        store, incarnation = self._inbox.store, self._inbox.row.incarnation
        return item.agent_id == self._head.agent_id and not item.is_spent(store, incarnation)

    def next(self) -> Message:
        assert self._item is not None
        self._offered = True  # If the item turns out to be gone, the next check must reread.
        return self._item.read(self._inbox.store, self._inbox.row.incarnation)

    def take(self, task_key: str, *, rewritten: bool) -> None:
        assert self._item is not None
        receipt = self._item.receipt(self._head.turn, self._head.key)
        if rewritten:  # What a guardrail removed could be guessed from the digest.
            receipt = copy_with(receipt, input_digest="")
        self._taking[task_key] = self._item, receipt
