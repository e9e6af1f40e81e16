"""What a `Runtime` applies to every run. The kernel knows it as `kernel.run.Policy`."""

from dataclasses import replace
from typing import Any

from agents_sync._concurrency.workers import WorkerContext
from agents_sync.codec import to_text
from agents_sync.frozen import frozen
from agents_sync.hooks.accounting import AccountedClient
from agents_sync.hooks.callbacks import Guardrail
from agents_sync.hooks.citations import Citations, still_cited
from agents_sync.hooks.guardrails import guard_query
from agents_sync.hooks.middleware import Middleware
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message, ModelClient
from agents_sync.streaming.listeners import AnyListener
from agents_sync.streaming.mailbox import MailboxPolicy


@frozen()
class RuntimePolicy:
    worker_contexts: tuple[WorkerContext, ...]
    middleware: tuple[Middleware, ...]
    input_guardrails: tuple[Guardrail, ...]
    listeners: tuple[tuple[AnyListener, MailboxPolicy], ...]

    def guard_input(self, task: Scope, input: Any) -> Any:
        if not self.input_guardrails:
            return input
        return guard_query(self.input_guardrails, task, input, task.outermost._receive)

    def answer_message(self, root: Scope, output: Any) -> Message:
        """Make the history's message for an output, with the members' sources that it cites."""
        agent, cited = (
            root.journal.messages[-1].agent,
            still_cited(output, Citations(root).answers()),
        )
        return replace(Message.assistant(to_text(output)), agent=agent, sources=cited)

    def accounted(self, scope: Scope, client: ModelClient) -> ModelClient:
        return AccountedClient(client, scope, self.middleware)
