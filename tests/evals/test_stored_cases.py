"""A stored turn as a case: taking it, replaying it with no effect, and exporting it."""

import json
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Answer,
    ConfigurationError,
    File,
    Graph,
    InputError,
    Limit,
    Middleware,
    Parallel,
    RunSuspendedError,
    Runtime,
    Skill,
    TenantMismatchError,
    tool,
)
from agents_sync.evals import Case, Report, evaluate
from agents_sync.model import Message, ThinkingChunk
from agents_sync.testing import ScriptedModel, call

ANN = {"thread_id": "t", "tenant_id": "acme"}
EMAIL = "ånn@example.com"


class Shop:
    """A stored conversation of two turns. The second has a file, a look-up and an approval."""

    def __init__(self, url):
        self.effects = effects = []

        def find(email: str, limit: int = 5) -> dict:
            effects.append("find")
            return {EMAIL: {"order": 7, "phone": 4712345678}}

        @tool(needs_approval=True)
        def refund(order: int) -> str:
            effects.append("refund")
            return f"Refunded to {EMAIL}."

        class Audit(Middleware):
            def wrap_tool(self, ctx, call, call_next):
                effects.append("audit")
                return call_next(call)

        options = {"listeners": [effects.append], "limits": [Limit(turns=2, per="month")]}
        self.runtime = Runtime(url, middleware=[Audit()], **options)
        hello = [ThinkingChunk(f"It is {EMAIL}."), f"Hello, {EMAIL}."]
        model = ScriptedModel(hello, call("find", email=EMAIL), call("refund", order=7), "Done.")
        self.agent = Agent("support", model=model, tools=[find, refund], runtime=self.runtime)
        self.agent.invoke(f"I am {EMAIL}.", user_id="ann", **ANN)
        receipt = File(f"Sold to {EMAIL}".encode("utf-16"), name=f"{EMAIL}.txt")
        with pytest.raises(RunSuspendedError) as caught:
            self.agent.invoke("Refund me.", attachments=[receipt], **ANN)
        self.agent.resume(answers=[Answer.approve(caught.value.pending[0].id)], **ANN)
        effects.clear()

    def case(self, **options):
        return Case.from_thread(self.runtime, **ANN, **options)

    def replay(self, case, *replies):
        self.model = ScriptedModel(*replies)
        return evaluate(self.agent.replace(model=self.model), [case]).results[0]


@pytest.fixture
def shop(tmp_path):
    shop = Shop(f"sqlite:///{tmp_path}/runs.db")
    with shop.runtime:
        yield shop


def test_a_replay_has_no_effect(shop):
    def stored():
        runtime = shop.runtime
        return runtime.events(**ANN), runtime.history(**ANN), runtime.usage(all_tenants=True)

    before = stored()
    calls = call("find", limit=5, email=EMAIL), call("refund", order=7)
    result = shop.replay(shop.case(), *calls, "Done.")
    assert (result.passed, result.unrecorded, shop.effects) == (True, [], [])
    assert stored() == before
    sent, said = shop.model.requests[-1].messages, before[1][:-1]
    assert [(each.text, each.files) for each in sent] == [(each.text, each.files) for each in said]
    assert sent[-1].tool_results[0].content == f"Refunded to {EMAIL}."


def test_a_call_that_was_not_recorded_is_reported_and_does_not_run(shop):
    result = shop.replay(shop.case(), call("refund", order=8), "Sorry.")
    assert [each.arguments for each in result.unrecorded] == [{"order": 8}]
    assert (result.passed, shop.effects) == (False, [])
    printed = str(Report([{result.variant: [result]}]))
    assert "1 run made a tool call" in printed and "Not in the record: refund(order=8)" in printed


@pytest.mark.parametrize("way", ["subagents", "handoffs"])
def test_no_other_agents_tool_runs_either(shop, way):
    inner = shop.agent.replace(name="inner", model=ScriptedModel(call("find", email="b"), "Done."))
    first = call("inner", task="Go.") if way == "subagents" else call("transfer_to_inner")
    outer = Agent("outer", model=ScriptedModel(first, "Done."), **{way: [inner]})
    [result] = evaluate(outer, [shop.case()]).results
    assert (result.passed, len(result.unrecorded)) == (True, 1)
    assert shop.effects == ["audit"]  # Of the delegation, which is real.


def test_equal_calls_get_their_results_in_turn():
    numbers = iter(range(9))

    def count() -> int:
        return next(numbers)

    with Runtime("memory://") as runtime:
        agent = Agent("a", model=ScriptedModel(*[call("count")] * 2, "Ok."), tools=[count])
        agent.with_runtime(runtime).invoke("Go.", thread_id="t")
        case = Case.from_thread(runtime, "t")
    again = agent.replace(model=ScriptedModel(*[call("count")] * 3, "Ok."))
    assert [each.result for each in evaluate(again, [case]).results[0].tool_calls] == [0, 1, 1]


def test_each_member_of_a_composition_gets_its_own_recorded_results():
    ran = []

    def reply(request):
        results = request.messages[-1].tool_results
        return f"{results[0].content}" if results else call("search", word="tea")

    def member(name):
        def search(word: str) -> list:
            ran.append(name)
            return [name, File(word.encode(), name="found.txt")]

        return Agent(name, model=ScriptedModel(reply), tools=[search])

    with Runtime("memory://") as runtime:
        stored = Parallel(member("shop"), member("wiki")).with_runtime(runtime)
        stored.invoke("Hello.", thread_id="t")
        answers = stored.invoke("Tea?", thread_id="t")
        case = Case.from_dict(Case.from_thread(runtime, "t").to_dict(mask=str))
        assert not Case.from_thread(runtime, "t", turn=1).record
    ran.clear()
    [result] = evaluate(Parallel(member("shop"), member("wiki")), [case]).results
    assert (result.output, result.passed, result.unrecorded, ran) == (answers, True, [], [])
    assert [file.text() for each in case.record[1::2] for file in each.tool_results[0].files] == [
        "tea"
    ] * 2
    [result] = evaluate(member("wiki") | member("shop"), [case]).results
    assert "shop" in result.output and "wiki" in result.tool_calls[0].result


def test_code_that_no_record_covers_runs_only_if_asked(shop):
    def send(text: str) -> str:
        shop.effects.append("sent")
        return text

    skill = Agent("mail", skills=[Skill("s", implemented_by=send)])
    graph = Graph(str, {"send": send})
    for variant in (skill, graph):
        with pytest.raises(ConfigurationError, match="run_code=True"):
            evaluate(shop.agent | variant, [shop.case()])
    assert not shop.effects
    evaluate(skill, [shop.case()], run_code=True)
    assert shop.effects == ["sent"]


def test_a_disliked_turn_is_chosen_and_its_answer_is_not_expected(shop):
    assert (shop.case().expected, shop.case(turn=1).expected) == ("Done.", f"Hello, {EMAIL}.")
    shop.runtime.rate("t", shop.runtime.history(**ANN)[1].id, -1, tenant_id="acme")
    case = shop.case()
    assert (case.name, case.expected, case.history, case.user_id) == ("t, turn 1", ..., (), "ann")
    assert shop.case(expected="Hi.").expected == "Hi."


def test_a_turn_that_is_missing_or_another_tenants_is_refused(shop):
    with pytest.raises(InputError, match="no turn 3"):
        shop.case(turn=3)
    with pytest.raises(TenantMismatchError):
        Case.from_thread(shop.runtime, "t")


@dataclass
class Order:
    number: int


def test_typed_inputs_and_outputs_are_replayed():
    model = ScriptedModel(lambda request: '{"value": [7]}')
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=model, input_type=Order, output_type=list[int], runtime=runtime)
        agent.invoke(Order(7), thread_id="t")
        case = Case.from_dict(Case.from_thread(runtime, "t").to_dict(mask=None))
        assert evaluate(agent, [case]).pass_rates == {"a": 1}


def mask(text):
    return text.replace(EMAIL, "EMAIL").replace("4712345678", "PHONE")


def test_an_export_is_masked_throughout_and_still_replays(shop):
    text = json.dumps(shop.case().to_dict(mask=mask))
    assert "example.com" not in text and "4712345678" not in text
    case = Case.from_dict(json.loads(text))
    assert [(f.name, f.text()) for f in case.attachments] == [("EMAIL.txt", "Sold to EMAIL")]
    result = shop.replay(case, call("find", email="EMAIL"), "Done.")
    assert result.tool_calls[0].result == {"EMAIL": {"order": 7, "phone": "PHONE"}}
    assert (result.passed, shop.effects) == (True, [])


def test_a_turn_with_no_calls_is_still_a_record_after_export(shop):
    case = Case.from_dict(shop.case(turn=1).to_dict(mask=mask))
    assert shop.replay(case, call("find", email="b"), "Hi.").unrecorded and not shop.effects


def test_a_customers_words_are_not_exported_by_accident(shop):
    with pytest.raises(InputError, match="mask="):
        shop.case().to_dict()
    scan = Message.user("Look.", [File(b"%PDF-1.4\n", name="scan.pdf")])
    with pytest.raises(InputError, match="cannot read scan.pdf"):
        Case("a", history=[scan]).to_dict(mask=mask)


def test_a_case_of_ones_own_is_a_small_dict():
    case = Case(Order(7), expected=None, context="secret")
    assert case.to_dict() == {"input": {"number": 7}, "expected": None}
    with pytest.raises(InputError, match="no 'expect'"):
        Case.from_dict({"input": "a", "expect": "b"})


def test_keys_are_masked_too_and_none_is_lost():
    data = Case({"Ann": 1, "Bob": 2}).to_dict(mask=lambda text: "NAME" if text.isalpha() else text)
    assert data == {"input": {"NAME": 1, "NAME 2": 2}}
