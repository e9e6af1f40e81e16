"""Running and scoring cases that were written by hand."""

import _thread
import threading
from dataclasses import dataclass
from enum import Enum

import pytest

from agents_sync import (
    Agent,
    ConfigurationError,
    File,
    InputError,
    Message,
    Price,
    ProviderError,
    RunContext,
    Usage,
    tool,
)
from agents_sync.evals import Case, Verdict, evaluate, judge, tools_called
from agents_sync.testing import ScriptedModel, call
from support.waiting import wait_until


def saying(reply, **options):
    """An agent whose model answers with `reply(the last message's text)`."""
    model = ScriptedModel(
        lambda request: reply(request.messages[-1].text), usage=Usage(1000, 0), price=Price(1, 1)
    )
    return Agent("a", model=model, **options)


def one(agent, case, **options):
    [result] = evaluate(agent, [case], **options).results
    return result


def test_variants_are_compared_with_the_first():
    cases = [Case(text, expected=text.upper()) for text in ("a", "b", "C", "D")]
    report = evaluate({"old": saying(str.upper), "new": saying(str)}, iter(cases), repeat=2)
    assert report.pass_rates == {"old": 1, "new": 0.5}
    assert report.regressions == [(cases[0], "new", 1, 0), (cases[1], "new", 1, 0)]
    assert [each.cost for each in report.results] == [0.001] * 16
    rate = report.pass_rates["new"]
    assert (rate.low, rate.high) == pytest.approx((0.15, 0.85), abs=0.001)


@dataclass
class Point:
    x: int


class Team(Enum):
    BILLING = "billing"


@pytest.mark.parametrize(
    ("kind", "reply", "right", "wrong"),
    [
        (str, "billing\n", " billing", "Billing"),
        (str, "7", 7, 8),
        (Point, '{"x": 1}', {"x": 1}, Point(2)),
        (Team, '{"value": "billing"}', "billing", "shipping"),
        (int, '{"value": 7}', "7", "seven"),
        (bool, '{"value": true}', "TRUE", "FALSE"),
        (Point | None, '{"value": null}', None, Point(1)),
    ],
)
def test_an_expected_answer_may_be_written_as_a_file_has_it(kind, reply, right, wrong):
    cases = [Case("Go.", expected=right), Case("Go.", expected=wrong), Case("Go.")]
    report = evaluate(saying(lambda text: reply, output_type=kind), cases)
    assert [each.error for each in report.results] == [None] * 3
    assert [each.passed for each in report.results] == [True, False, None]


def test_a_case_has_its_history_files_and_context():
    agent = saying(str, prompt=lambda ctx: f"{ctx.context} {ctx.tenant_id}")
    history, files = [{"role": "user", "content": "Hi."}, Message.assistant("Ho.")], [File(b"a")]
    one(agent, Case("Go.", history=history, attachments=files, context="for", tenant_id="acme"))
    [request] = agent.model.requests
    assert [each.text for each in request.messages] == ["Hi.", "Ho.", "Go."]
    assert (request.system, request.messages[-1].files) == ("for acme", (*files,))


def test_earlier_turns_are_answered_by_the_variant_and_read_by_the_judge():
    agent, strict = saying(str.upper), saying(lambda _: '{"reason": "Fine.", "passed": true}')
    case = Case(
        "three", earlier=["one", "two"], history=[Message.user("a"), Message.assistant("b")]
    )
    result = one(agent, Case.from_dict(case.to_dict()), checks=[judge(strict)])
    said = [each.text for each in agent.model.requests[-1].messages]
    assert said == ["a", "b", "one", "ONE", "two", "TWO", "three"]
    assert (result.output, result.usage) == ("THREE", Usage(3000, 0))
    assert result.cost == pytest.approx(0.003)
    assert "TWO" in strict.model.requests[0].messages[0].text


def test_an_earlier_turn_that_fails_fails_the_case():
    agent = saying(lambda text: ProviderError("No.", status=400) if text == "one" else text)
    result = one(agent, Case("two", earlier=["one"], expected="two"))
    assert (result.passed, result.output, len(agent.model.requests)) == (False, None, 1)


def test_a_number_for_a_name_is_refused_before_anything_is_paid_for():
    with pytest.raises(InputError, match="name"):
        Case("a", name=7)
    assert Case("a", tenant_id=7).to_dict() == {"input": "a", "tenant_id": "7"}


@pytest.mark.parametrize("approve", [False, True])
def test_approvals_and_questions_are_answered_from_the_case(approve):
    ran = []

    def look() -> str:
        ran.append("look")
        return "Seen."

    @tool(needs_approval=True)
    def refund(ctx: RunContext) -> str:
        ran.append(f"refund to {ctx.ask('Where?')}")
        return "Done."

    model = ScriptedModel(call("look"), call("refund"), "Over.", usage=Usage(1, 1))
    agent = Agent("a", model=model, tools=[look, refund])
    result = one(agent, Case("Go.", approve=approve, replies=["card"]))
    assert (result.output, result.usage) == ("Over.", Usage(3, 3))
    assert ran == ["look", "refund to card"][: 1 + approve]
    outcomes = [each.outcome for each in result.tool_calls]
    assert outcomes == ["succeeded", "succeeded" if approve else "rejected"]


def test_a_question_with_no_reply_fails_the_case():
    def ask(ctx: RunContext) -> str:
        return ctx.ask("Where?")

    agent = Agent("a", model=ScriptedModel(call("ask")), tools=[ask])
    result = one(agent, Case("Go.", expected="Over."))
    assert result.passed is False
    assert "replies=" in str(result.error) and "Where?" in str(result.error)


def test_checks_see_a_subagents_calls():
    def look(city: str) -> str:
        return "Seen."

    helper = Agent("helper", model=ScriptedModel(call("look", city="Oslo"), "Ok."), tools=[look])
    agent = Agent("a", model=ScriptedModel(call("helper", task="Look."), "Ok."), subagents=[helper])
    result = one(agent, Case("Go."), checks=[tools_called("look", "helper", never=["refund"])])
    assert (result.passed, result.tool_calls[0].arguments) == (True, {"city": "Oslo"})
    for check in (tools_called("helper", "look"), tools_called(never=["look"])):
        assert check(result.case, result) == Verdict("It called look, helper.", False)


def test_a_judge_reads_the_answer_and_gives_its_reason():
    model = ScriptedModel('{"reason": "It is rude.", "passed": false}')
    polite = judge(Agent("polite", model=model, prompt="Pass if it is polite."))
    result = one(saying(lambda text: "Go away."), Case("Help?"), checks=[polite])
    assert (result.passed, result.reasons) == (False, ["polite: It is rude."])
    assert '"answer": "Go away."' in model.requests[0].messages[-1].text


@pytest.mark.parametrize("check", [lambda case, result: 1 / 0, lambda case, result: "no"])
def test_a_broken_check_is_not_a_failed_case(check):
    report = evaluate(saying(str), [Case("a")], checks=[lambda case, result: True, check])
    assert (report.pass_rates, report.errors) == ({}, report.results)
    assert "1 run could not be checked" in str(report)


def test_an_outage_is_not_a_failed_case_and_a_bad_answer_is():
    errors = {"down": ProviderError("Busy.", retryable=True), "bad": ProviderError("Filtered.")}
    report = evaluate(saying(errors.get), [Case(text, expected="ok") for text in errors])
    assert [each.passed for each in report.results] == [None, False]
    assert report.errors == report.results[:1]


def test_a_judges_wrong_key_stops_the_evaluation():
    agent, refusal = saying(str), ProviderError("Who?", kind="auth")
    with pytest.raises(ProviderError, match="Who"):
        evaluate(agent, [Case("a")] * 9, checks=[judge(saying(lambda _: refusal))], concurrency=1)
    assert len(agent.model.requests) == 1


def test_ctrl_c_stops_the_runs_under_way():
    model = ScriptedModel(lambda request: threading.Event())

    def interrupt():
        wait_until(lambda: len(model.requests) == 2)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        evaluate(Agent("a", model=model), [Case("a")] * 9, concurrency=2)
    assert [each.cancel.cancelled for each in model.requests] == [True, True]


def test_ctrl_c_during_one_judge_does_not_go_on_to_the_next():
    def interrupt(text):
        _thread.interrupt_main()
        return threading.Event()

    second = saying(str)
    with pytest.raises(KeyboardInterrupt):
        one(saying(str), Case("a"), checks=[judge(saying(interrupt)), judge(second)])
    wait_until(lambda: not any("-map" in each.name for each in threading.enumerate()))
    assert not second.model.requests


@pytest.mark.parametrize(
    ("cases", "options", "error"),
    [
        ([], {}, InputError),
        (["text"], {}, ConfigurationError),
        ([Case("a")], {"repeat": 0}, ConfigurationError),
        ([Case("a")], {"checks": [lambda result: True]}, ConfigurationError),
    ],
)
def test_a_wrong_call_is_refused_before_any_run(cases, options, error):
    agent = saying(str)
    with pytest.raises(error):
        evaluate(agent, cases, **options)
    assert not agent.model.requests
