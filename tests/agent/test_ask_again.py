"""An answer that a guardrail or a transform sends back to the model."""

import pytest

from agents_sync import (
    Agent,
    Answer,
    AskAgain,
    Budget,
    ConfigurationError,
    OutputError,
    RunSuspendedError,
    Runtime,
    Skill,
    tool,
)
from agents_sync.testing import ScriptedModel, call


def polite(answer):
    if "please" not in str(answer):
        raise AskAgain("Say please.")


def look() -> str:
    return "Seen."


def texts(messages):
    return [message.text for message in messages]


TOLD = "Your answer was not accepted: Say please.\nAnswer again."


@pytest.mark.parametrize(
    "options",
    [
        {"output_guardrails": [polite]},
        {"skills": [Skill("s", transform_output=lambda text: polite(text) or text)]},
    ],
)
def test_the_model_is_told_and_the_refused_answer_is_not_kept(runtime, options):
    model = ScriptedModel("Sit.", "Sit, please.")
    agent = Agent("a", model=model, runtime=runtime, hold_output=True, **options)
    assert "".join(agent.session("Go.", thread_id="t").iter_text()) == "Sit, please."
    assert texts(model.requests[1].messages) == ["Go.", "Sit.", TOLD]
    assert texts(runtime.history("t")) == ["Go.", "Sit, please."]


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_it_shares_the_tries_of_an_invalid_answer(retries):
    model = ScriptedModel('["Sit."]', "Broken", '["Sit."]', '["Sit."]')
    budget = Budget(max_output_retries=retries)
    agent = Agent(
        "a", model=model, output_type=list[str], output_guardrails=[polite], budget=budget
    )
    with pytest.raises(OutputError, match=f"no usable .* in {retries + 1} tr"):
        agent.invoke("Go.")
    assert [each.allow_tools for each in model.requests] == [True, True, False, True][: retries + 1]


def test_the_model_may_use_a_tool_to_mend_it_but_gains_no_tries():
    model = ScriptedModel(*["Sit.", call("look")] * 3)
    with pytest.raises(OutputError, match=r"3 tries \(Say please") as caught:
        Agent("a", model=model, tools=[look], output_guardrails=[polite]).invoke("Go.")
    assert isinstance(caught.value.__cause__, AskAgain)
    assert texts(model.requests[2].messages) == ["Go.", "Sit.", TOLD, "", ""]


def test_a_resumed_turn_keeps_the_count_and_the_reason_but_no_byte_of_the_answer(tmp_path):
    model = ScriptedModel("Sit, 4111.", call("look"), "Stand.")
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        agent = Agent(
            "a",
            model=model,
            tools=[tool(look, needs_approval=True)],
            output_guardrails=[polite],
            budget=Budget(max_output_retries=1),
            runtime=runtime,
        )
        with pytest.raises(RunSuspendedError) as caught:
            agent.invoke("Go.", thread_id="t")
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert b"Say please" in stored
        assert b"Sit, 4111" not in stored
        with pytest.raises(OutputError, match="2 tries"):
            agent.resume("t", [Answer.approve(caught.value.pending[0].id)])
    assert texts(model.requests[2].messages)[:2] == ["Go.", TOLD]


def test_the_first_agents_guardrail_asks_a_handoffs_target_again():
    target = Agent("b", model=ScriptedModel("Sit.", "Sit, please."))
    model = ScriptedModel(call("transfer_to_b"))
    agent = Agent("a", model=model, handoffs=[target], output_guardrails=[polite])
    assert agent.invoke("Go.") == "Sit, please."


def test_code_cannot_be_asked_again():
    agent = Agent("a", skills=[Skill("s", implemented_by=str.upper)], output_guardrails=[polite])
    with pytest.raises(OutputError, match=r"Say please.*no model to ask again"):
        agent.invoke("Go.")


def test_in_a_tool_it_is_a_tool_error():
    model = ScriptedModel(call("check"), "Done.")
    Agent("a", model=model, tools=[tool(lambda: polite(""), name="check")]).invoke("Go.")
    [result] = model.requests[1].messages[-1].tool_results
    assert (result.content, result.is_error) == ("Say please.", True)


@pytest.mark.parametrize("value", [-1, None, 1.0, True])
def test_the_number_of_retries_is_checked(value):
    with pytest.raises(ConfigurationError, match="max_output_retries"):
        Budget(max_output_retries=value)
