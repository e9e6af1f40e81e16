"""The body of a run: its outermost runnable, whose input and output open and close the turn."""

from dataclasses import replace
from typing import Any

from agents_sync.codec import Storable, to_text
from agents_sync.conversations.journal import INPUT_TASK
from agents_sync.errors import GuardrailError, InputError, StoreError
from agents_sync.frozen import frozen
from agents_sync.hooks.guardrails import apply_all
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.journal import TaskResult
from agents_sync.kernel.run import Run
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message


def run_turn(run: Run) -> TaskResult:
    """Run the outermost runnable from the top, and return its answer."""
    run.commit_opening()
    request, member, journal = run.request, run.request.member, run.journal
    root = Scope(run, run.token, member.name, history=journal.history, writes_history=True)
    root.attachments = journal.messages[0].files if journal.messages else (*request.attachments,)

    def store_input(task: Scope) -> Any:
        checks = run.registry.policy.input_guardrails
        value = apply_all(checks, task, request.input, member._receive)
        value = member._guard_input(task, value)
        task.add_message(Message.user(to_text(value), root.attachments))
        return value

    def run_member(root: Scope) -> Any:
        input = root.perform(INPUT_TASK, store_input, _InputCodec(member._input))
        run.token.check()
        if request.queue:
            raise Suspension  # A worker does the rest.
        return member._deliver(member.run(root, input))

    try:
        output = root.call(run_member)
    except GuardrailError as error:
        if journal.is_block(error):
            journal.blocked_by = error
        raise
    last = journal.messages[-1]
    if last.role == "assistant" and not last.tool_calls:
        return journal.result(output, member._output)
    answer = replace(Message.assistant(to_text(output)), agent=last.agent)
    return journal.result(output, member._output, [answer])


class UnstorableInputError(InputError, StoreError):
    """The input has no stored form. Either base class catches it."""


@frozen()
class _InputCodec:
    codec: Storable[Any]

    def store(self, value: Any) -> Any:
        try:
            return self.codec.store(value)
        except StoreError as error:
            raise UnstorableInputError(str(error)) from error

    def restore(self, data: Any) -> Any:
        return self.codec.restore(data)
