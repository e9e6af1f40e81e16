"""Reading and changing one conversation for a member of staff, through its runtime."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from agents_sync import Answer, DurableEvent, File, Message, Pending
from agents_sync.conversations import digest_of, is_under_way, plain
from agents_sync.django import models, runtimes
from agents_sync.django.admin import display
from agents_sync.django.admin.transcript import Call, Entry, decisions, entries
from agents_sync.events import Event, ToolExecuted
from agents_sync.model.messages import files_in
from agents_sync.runtime import conversation_of, setup_of

#: How long a decision's request waits for a worker to run the tool. The page then follows it.
_RESULT_SECONDS = 8.0
_POLL_SECONDS = 0.1


class Case:
    """A conversation, with the runtime that serves it. Every method blocks on the store."""

    def __init__(self, conversation: models.Conversation) -> None:
        self.conversation = conversation
        self.status = display.status(conversation)
        self.runtime = runtimes.runtime_for(self.status.agent_id)
        self.ids: dict[str, Any] = {
            "thread_id": conversation.thread_id,
            "tenant_id": conversation.tenant_id,
        }

    @property
    def runnable(self) -> Any:
        """The runnable that ran the latest turn, or `None` if it is not registered."""
        return setup_of(self.runtime).runnables.get(self.status.agent_id or "")

    def history(self) -> list[Message]:
        return conversation_of(self.runtime, **self.ids).history()

    def file(self, digest: str) -> File | None:
        def read() -> File | None:
            files = (file for message in self.history() for file in files_in(message))
            return next((plain(file) for file in files if digest_of(file) == digest), None)

        return conversation_of(self.runtime, **self.ids).reading_files(read)

    def transcript(
        self, url_of: Callable[[File], str] = lambda file: ""
    ) -> tuple[list[Entry], list[Call]]:
        """The messages, and the calls that a person has answered."""
        shown = entries(self.history(), url_of)
        return shown, decisions(shown, self._answered())

    def answer(self, pending: Pending, answer: Answer) -> Callable[[], Call | None]:
        """Store an answer, and return a function that waits briefly for the tool call's result."""
        thread_id, tenant_id = self.ids.values()
        self.runnable.submit_answers(thread_id, [answer], tenant_id=tenant_id)

        def result() -> Call | None:
            if not setup_of(self.runtime).has_workers:
                self.runtime.work(thread_id, tenant_id)
            deadline = time.monotonic() + _RESULT_SECONDS
            while True:
                is_over = not is_under_way(self.runtime.status(**self.ids))
                log = self.runtime.events(**self.ids, after_seq=self.status.last_seq)
                if any(_ends(event, pending) for event in log):
                    calls = self.transcript()[1]
                    return next((call for call in calls if call.id == pending.call_id), None)
                if is_over or time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)

        return result

    def _answered(self) -> Iterator[ToolExecuted]:
        log = models.Event._base_manager.using(runtimes.database()).order_by("seq")
        rows = log.filter(conversation=self.conversation, body__contains='"answered_by"')
        for event in map(Event.from_json, rows.values_list("body", flat=True)):
            if isinstance(event, ToolExecuted) and event.answered_by:
                yield event


def _ends(event: DurableEvent, pending: Pending) -> bool:
    return isinstance(event, ToolExecuted) and event.call_id == pending.call_id
