"""What one variant did with one case."""

from dataclasses import dataclass, field
from typing import Any

from agents_sync.evals.cases import Case
from agents_sync.events import ToolCallFinished, Usage
from agents_sync.model import Message


@dataclass(eq=False)
class Result:
    """One run of a case. Checks get it before `passed` and `reasons` are set."""

    case: Case = field(repr=False)
    variant: str
    output: Any = None
    #: What was said before the last turn: the case's history, and then its `earlier` turns.
    history: list[Message] = field(default_factory=list, repr=False, kw_only=True)
    #: Why the run gave no output.
    error: BaseException | None = None
    #: Every agent's calls, in the order in which they ended.
    tool_calls: list[ToolCallFinished] = field(default_factory=list)
    #: Those of them that the case's record has no result for. They did not run.
    unrecorded: list[ToolCallFinished] = field(default_factory=list)
    usage: Usage | None = None
    cost: float | None = None
    seconds: float = 0.0
    #: `None` if there was nothing to check, or if `scoring_error` kept the run from being scored.
    passed: bool | None = None
    #: What the checks said.
    reasons: list[str] = field(default_factory=list)
    #: What a check raised, or the provider's outage. Neither is the variant's fault.
    scoring_error: BaseException | None = None
