"""The checks that come with the package. A check is any function of a case and its result."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agents_sync._text import one_line
from agents_sync.agent.agent import Agent
from agents_sync.checks import check_list
from agents_sync.codec import jsonable, to_text
from agents_sync.errors import ConfigurationError
from agents_sync.evals.cases import Case
from agents_sync.evals.results import Result


@dataclass(frozen=True)
class Verdict:
    """Whether an answer passes, and why."""

    reason: str
    passed: bool


#: A check returns `None` for a case that it does not apply to.
Check = Callable[[Case, Result], bool | Verdict | None]


def matches_expected(case: Case, result: Result) -> bool | None:
    """Whether the output equals `case.expected` as JSON data, ignoring space around a text.

    If the output is not text, `expected` may be its JSON text, such as "3" from a CSV file.
    """
    if case.expected is ...:
        return None
    if type(result.output) is type(case.expected) and result.output == case.expected:
        return True
    output, expected = jsonable(result.output), jsonable(case.expected)
    if isinstance(output, str):
        return output.strip() == to_text(expected).strip()
    if isinstance(expected, str):
        with suppress(ValueError):
            expected = json.loads(expected.lower() if isinstance(output, bool) else expected)
    return bool(output == expected)


def tools_called(*names: str, never: tuple[str, ...] | list[str] = ()) -> Check:
    """A check that the model called these tools in this order, and none of those in `never`.

    Calls of other tools may come in between.
    """
    check_list("A tool's name", names, str)
    check_list("never", never, str)

    def tools_called(case: Case, result: Result) -> bool | Verdict:
        called = [each.tool_name for each in result.tool_calls]
        rest = iter(called)
        if all(name in rest for name in names) and not any(name in called for name in never):
            return True
        return Verdict(f"It called {one_line(', '.join(called)) or 'no tool'}.", False)

    return tools_called


def judge(agent: Agent[Any, Any]) -> Check:
    """A check that asks `agent`, whose prompt says what a good answer is, for a `Verdict`.

    It reads the conversation, the tool calls, the answer and any expected answer, as JSON.
    """
    if not isinstance(agent, Agent):
        raise ConfigurationError(
            "judge takes an agent, as in judge(Agent('polite', model=..., prompt='Pass if ...'))."
        )
    judging = agent.replace(input_type=str, output_type=Verdict)

    def check(case: Case, result: Result) -> Verdict:
        # As JSON, an answer cannot pass itself off as another part, or as the instructions.
        facts = {
            "earlier_messages": [{m.role: m.text} for m in result.history if m.text],
            "input": case.input,
            "tool_calls": [
                {"name": each.tool_name, "arguments": each.arguments, "result": each.result}
                for each in result.tool_calls
            ],
            "answer": result.output,
        } | ({} if case.expected is ... else {"expected_answer": case.expected})
        task = "Judge the answer below. Give your reason, and then say whether it has passed."
        verdict: Verdict = judging.invoke(
            f"{task}\n\n{to_text(facts)}", attachments=case.attachments
        )
        return verdict

    check.__name__ = agent.name
    return check
