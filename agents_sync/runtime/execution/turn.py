"""The body of a run: its outermost runnable, whose input and output open and close the turn."""

from dataclasses import replace
from typing import Any

from agents_sync.codec import to_text
from agents_sync.errors import GuardrailError
from agents_sync.model import Message
from agents_sync.runtime.execution.guardrails import apply_all
from agents_sync.runtime.execution.run import Run
from agents_sync.runtime.execution.scope import Scope
from agents_sync.runtime.persistence.admission import INPUT_TASK
from agents_sync.runtime.persistence.journal import TaskResult


def run_turn(run: Run) -> TaskResult:
    """Run the outermost runnable from the top, and return its answer."""
    member, journal = run.request.member, run.journal
    root = Scope(run, run.token, member.name, history=journal.history, writes_history=True)

    def store_input(task: Scope) -> Any:
        checks = run.registry.policy.input_guardrails
        value = apply_all(checks, task, run.request.input, member._receive)
        value = member._guard_input(task, value)
        task.add_message(Message.user(to_text(value)))
        return value

    def run_member(root: Scope) -> Any:
        input = root.perform(INPUT_TASK, store_input, member._input)
        run.token.check()
        return member._deliver(member.run(root, input))

    try:
        if run.request.kind != "new":
            run.commit([], journal.new_answers)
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
