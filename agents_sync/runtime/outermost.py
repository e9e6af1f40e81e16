"""The outermost runnable, whose input and output open and close the turn's messages."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agents_sync.codec import to_text
from agents_sync.errors import GuardrailError
from agents_sync.model import Message
from agents_sync.runtime.admission import INPUT_TASK
from agents_sync.runtime.journal import Entry
from agents_sync.runtime.scope import Scope

if TYPE_CHECKING:
    from agents_sync.runtime.run import Run


def run_turn(run: "Run") -> Entry:
    """Run the outermost runnable from the top, and return its answer."""
    member, journal = run.job.member, run.journal
    root = Scope(run, run.token, member.name, history=journal.history, speaks=True)

    def open_turn(task: Scope) -> Any:
        value = member._screen(task, run.job.input)
        task.say(Message.user(to_text(value)))
        return value

    try:
        input = root.perform(INPUT_TASK, open_turn, member._input)
        run.token.check()
        output = member._deliver(member.run(root, input))
    except GuardrailError as error:
        if journal.is_block(error):
            journal.blocked_by = error
        raise
    last = journal.said[-1]
    if last.role == "assistant" and not last.tool_calls:
        return journal.entry(output, member._output)
    answer = replace(Message.assistant(to_text(output)), agent=last.agent)
    return journal.entry(output, member._output, [answer])
