"""`evaluate`: each run of a case, with its checks, is one row of a `map`."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from agents_sync._concurrency.workers import within
from agents_sync._text import pending_text
from agents_sync.agent.tools.calls import stand_in
from agents_sync.checks import check_function, check_limit, check_list, check_seconds
from agents_sync.codec import to_text
from agents_sync.compose.mapping.pool import cancelled_with_caller, stops_every_row
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError, InputError, ProviderError, UsageError
from agents_sync.evals.cases import Case
from agents_sync.evals.checks import Check, Verdict, matches_expected
from agents_sync.evals.replaying import UNRECORDED, Replay, check_replayable
from agents_sync.evals.report import Report
from agents_sync.evals.results import Result
from agents_sync.events import Event, Nested, Pending, ToolCallFinished
from agents_sync.events.outcomes import error_of
from agents_sync.hooks.callbacks import name_of
from agents_sync.kernel import turn
from agents_sync.kernel.answers import Answer
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.journal import Journal, answer_key
from agents_sync.kernel.request import RunRequest
from agents_sync.kernel.run import Registry, Run
from agents_sync.model import Message
from agents_sync.streaming.listeners import CAPACITY, listener_policy

#: How many times one case may pause. A tool that fails after each approval could go on for ever.
_MAX_PAUSES = 100


def evaluate(
    variants: Mapping[str, Runnable[Any, Any]] | Runnable[Any, Any],
    cases: Iterable[Case],
    *,
    checks: Sequence[Check] | None = None,
    repeat: int = 1,
    concurrency: int = 8,
    timeout: float | None = None,
    run_code: bool = False,
) -> Report:
    """Run every variant on every case `repeat` times, and block until all have been checked.

    The first variant is the one that the others are compared with. A run passes if all the checks
    that apply to it do, and the default is `matches_expected`. Runs have their runtime's middleware
    and guardrails, and none of its store, limits or listeners. `timeout` is for each turn. A wrong
    key or a spent quota is raised.

    A stored turn has no record of code skills, graph nodes or a `Runnable` of your own. To replay
    one through such code, and so run it, pass `run_code=True`.
    """
    if isinstance(variants, Runnable):
        variants = {variants.name: variants}
    if not (isinstance(variants, Mapping) and variants):
        raise ConfigurationError('variants is an agent, or a dict such as {"old": a, "new": b}.')
    check_list("A variant's name", list(variants), str)
    check_list("variants", list(variants.values()), Runnable)
    cases = check_list("cases", list(cases), Case)
    if not cases:
        raise InputError("There are no cases, so nothing would be tested.")
    checks = [matches_expected] if checks is None else check_list("checks", checks)
    for check in checks:
        check_function("A check", check, "case", "result")
    check_limit("repeat", repeat)
    if timeout is not None:
        check_seconds("timeout", timeout, InputError)
    if not run_code and any(case.record is not None for case in cases):
        for variant in variants.values():
            check_replayable(variant)

    table = [{n: [Result(case, n) for _ in range(repeat)] for n in variants} for case in cases]
    # The variants alternate, so that a spell when the provider is slow affects them equally.
    results = [each for row in table for runs in zip(*row.values(), strict=True) for each in runs]
    trials = _Trials(variants, results, checks, timeout)
    for _, outcome in trials.map(range(len(results)), concurrency=concurrency):
        if error := error_of(outcome):
            raise error
    return Report(table)


class _Trials(Runnable[int, str]):
    """Runs and scores the result at an index. Cancelling it stops the variant or the judge."""

    def __init__(
        self,
        variants: Mapping[str, Runnable[Any, Any]],
        results: Sequence[Result],
        checks: Sequence[Check],
        timeout: float | None,
    ) -> None:
        super().__init__("evaluate", input_type=int)
        self._variants, self._results = variants, results
        self._checks, self._timeout = checks, timeout

    def run(self, ctx: RunContext, index: int) -> str:
        result = self._results[index]
        variant, case = self._variants[result.variant], result.case
        policy = replace(variant.runtime._policy, listeners=())
        with within(policy.worker_contexts):
            reset = stand_in.set(None if case.record is None else Replay(case))
            try:
                _converse(Registry(policy), variant, self._timeout, result)
            finally:
                stand_in.reset(reset)
            if result.error and stops_every_row(result.error):
                raise result.error
            if not ctx.cancelled:
                _score(result, self._checks, ctx)
        return ""


def _converse(
    registry: Registry, variant: Runnable[Any, Any], timeout: float | None, result: Result
) -> None:
    """Run the case's turns in order, until one fails."""
    case, began = result.case, time.monotonic()
    turns = [*[(input, ()) for input in case.earlier], (case.input, case.attachments)]
    replies, said = iter(case.replies), list(case.history)
    try:
        for input, attachments in turns:
            result.history = said
            request = RunRequest(
                member=variant,
                kind="new",
                input=_input_for(variant, case, input),
                attachments=attachments,
                history=said,
                context=case.context,
                tenant_id=case.tenant_id,
                user_id=case.user_id,
                about=case.about,
                timeout=timeout,
            )
            output, messages = _run(registry, request, replies, result)
            said = [*said, *messages]
        result.output = output
    except Exception as error:
        result.error = error
    result.seconds = time.monotonic() - began


def _input_for(variant: Runnable[Any, Any], case: Case, input: Any) -> Any:
    if case.record is not None and variant.input_type is not str:
        with suppress(ValueError):  # A stored query is text: the JSON of a typed input.
            return variant._input.parse(to_text(input))
    return deepcopy(input)  # One run must not change the input of the next.


def _run(
    registry: Registry, request: RunRequest, replies: Iterator[Any], result: Result
) -> tuple[Any, list[Message]]:
    """Run one turn to its end, answering whatever it waits for. Return its output and messages."""

    def listener(event: Event) -> None:
        while isinstance(event, Nested):
            event = event.event
        if isinstance(event, ToolCallFinished):
            result.tool_calls.append(event)
            if event.is_error and event.result == UNRECORDED:
                result.unrecorded.append(event)

    journal = _PausingJournal()
    try:
        for _ in range(_MAX_PAUSES):
            run = Run(registry, request, journal)
            run.consumers.subscribe(listener, listener_policy(listener, CAPACITY, "block", True))
            try:
                with cancelled_with_caller(run):
                    return turn.invoke(run), journal.messages
            except UsageError:  # A run that is not stored fails when it has to pause.
                if not (pending := journal.pending()):
                    raise
            journal = journal.resumed([_answer(each, result.case, replies) for each in pending])
        raise UsageError(f"The turn has paused {_MAX_PAUSES} times, and has not ended.")
    finally:
        result.usage = _sum(result.usage, journal.spent.usage())
        result.cost = _sum(result.cost, journal.spent.cost())


def _sum(one: Any, other: Any) -> Any:
    """The sum of two amounts, either of which may be `None`."""
    return other if one is None else one if other is None else one + other


def _answer(item: Pending, case: Case, replies: Iterator[Any]) -> Answer:
    if item.kind == "approval":
        return Answer.approve(item.id) if case.approve else Answer.reject(item.id)
    for reply in replies:
        return Answer.reply(item.id, reply)
    raise UsageError(f"The case has no reply left. Add one to its replies=. {pending_text(item)}")


class _PausingJournal(Journal):
    """A turn's journal in memory, from which another run can go on once the turn has paused."""

    def pending(self) -> list[Pending]:
        items = [each for each in self._results.values() if isinstance(each, Pending)]
        return [item for item in items if answer_key(item.id) not in self._results]

    def resumed(self, answers: Sequence[Answer]) -> "_PausingJournal":
        other = _PausingJournal()
        other.turn_id, other.messages = self.turn_id, list(self.messages)
        other.spent = self.spent
        other._results = self._results | {answer_key(each.id): each for each in answers}
        return other


def _score(result: Result, checks: Sequence[Check], ctx: RunContext) -> None:
    case, error = result.case, result.error
    if isinstance(error, ProviderError) and error.retryable:
        result.scoring_error = error
    elif error:
        has_checks = any(
            each is not matches_expected or case.expected is not ... for each in checks
        )
        result.passed = False if has_checks else None
    else:
        verdicts = [_verdict(check, result) for check in checks if not ctx.cancelled]
        if False in verdicts:
            result.passed = False
        elif True in verdicts and not result.scoring_error:
            result.passed = True


def _verdict(check: Check, result: Result) -> bool | None:
    name = name_of(check).replace("<lambda>", "A check")
    try:
        verdict = check(result.case, result)
        if verdict not in (True, False, None) and not isinstance(verdict, Verdict):
            raise TypeError(
                f"{name} must return True, False, None or a Verdict, not {type(verdict).__name__}"
            )
    except Exception as error:
        if stops_every_row(error):
            raise
        result.scoring_error = error
        return None
    if isinstance(verdict, Verdict):
        result.reasons.append(f"{name}: {verdict.reason}")
        return bool(verdict.passed)
    if verdict is not None and not verdict and check is not matches_expected:
        result.reasons.append(f"{name}: failed")
    return None if verdict is None else bool(verdict)
