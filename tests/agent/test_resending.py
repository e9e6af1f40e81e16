"""A refusal that nobody recognises does not leave a conversation failing."""

from dataclasses import replace

import pytest

from agents_sync import Agent, File, Message, ProviderError, Retry, Summarize, tool
from agents_sync.model import LlmResponse, Text, Thinking, ToolCall
from agents_sync.model.sizes import tokens
from agents_sync.testing import ScriptedModel, call
from support.provider_server import HttpError
from support.stored import texts

ODD = ProviderError("Computer says no.", status=400)
OVERFLOW = ProviderError("Too long.", status=400, kind="context_overflow")
SIGNED = {"openai": {"signature": "c2ln"}}
HISTORY = [Message.user("I am Ada."), Message.assistant("Hello.")]


def refusing(dislikes, error=ODD, *script):
    replies = list(script)
    return ScriptedModel(
        lambda request: (
            error if dislikes(request.messages) else replies.pop(0) if replies else "Fine."
        )
    )


def said(model):
    return " ".join(texts(model.requests[-1].messages))


def is_signed(messages):
    return any(getattr(part, "provider_data", None) for m in messages for part in m.content)


@pytest.mark.parametrize("status", [400, 413, 422])
def test_an_overflow_in_unknown_words_is_survived(runtime, status):
    model = refusing(lambda sent: tokens(sent) > 1000, ProviderError("No room.", status=status))
    agent = Agent("a", model=model, runtime=runtime)
    for number in range(12):
        assert agent.invoke(f"Part {number}: " + "word " * 150, thread_id="t") == "Fine."
    assert "Part 10" in said(model) and len(model.requests) <= 12 + 2


@pytest.mark.parametrize("part", [Thinking("Hm.", SIGNED), Text("", provider_data=SIGNED)])
def test_reasoning_that_is_refused_goes_and_the_turns_stay(part):
    history = [HISTORY[0], replace(HISTORY[1], content=(part, Text("Hello.")))]
    model = refusing(is_signed)
    assert Agent("a", model=model).invoke("Who am I?", history=history) == "Fine."
    assert said(model) == "I am Ada. Hello. Who am I?" and len(model.requests) == 2


def test_a_signature_of_this_turn_goes_too():
    signed = LlmResponse(Message("assistant", (ToolCall("1", "look", "{}", SIGNED),)))
    model = refusing(is_signed, ODD, signed)
    agent = Agent("a", model=model, tools=[tool(lambda: "Seen.", name="look")])
    assert agent.invoke("Look.", history=HISTORY) == "Fine."
    assert "I am Ada." in said(model) and "Seen." in said(model)


def test_this_turns_reasoning_comes_back_if_it_was_not_the_cause():
    def dislikes(sent):
        return len(sent) > 1 and (tokens(sent) > 1000 or not is_signed(sent))

    signed = LlmResponse(Message("assistant", (Thinking("", SIGNED), ToolCall("1", "look"))))
    tools = [tool(lambda: "word " * 5000, name="look")]
    assert Agent("a", model=refusing(dislikes, ODD, signed), tools=tools).invoke("Go.") == "Fine."


def test_an_old_file_that_is_refused_goes_and_the_turns_stay():
    history = [Message.user("I am Ada.", [File(b"a,b", "text/csv", "a.csv")]), HISTORY[1]]
    model = refusing(lambda sent: any(each.files for each in sent))
    assert Agent("a", model=model).invoke("Who am I?", history=history) == "Fine."
    assert "I am Ada." in said(model) and "'a.csv' was left out" in said(model)


def test_a_passing_refusal_costs_no_turns():
    model = ScriptedModel(ODD, "Ada.")
    assert Agent("a", model=model).invoke("Who am I?", history=HISTORY) == "Ada."
    assert "I am Ada." in said(model)


def test_a_fault_in_the_set_up_is_raised_after_few_requests_and_forgets_nothing(runtime):
    broken = []
    agent = Agent("a", model=(model := refusing(lambda sent: broken)), runtime=runtime)
    for number in range(30):
        agent.invoke(f"Part {number}: " + "word " * 150, thread_id="t")
    broken.append(True)
    with pytest.raises(ProviderError, match="Computer says no"):
        agent.invoke("Hi", thread_id="t")
    assert len(model.requests) <= 30 + 6
    broken.clear()
    agent.invoke("Hi", thread_id="t")
    assert "Part 0" in said(model)


def test_after_a_huge_result_later_turns_are_not_refused_again(runtime):
    model = refusing(lambda sent: tokens(sent) > 128_000, OVERFLOW, call("dump"))
    tools = [tool(lambda: "x" * 8_000_000, name="dump")]
    agent = Agent("a", model=model, tools=tools, runtime=runtime)
    agent.invoke("Dump it.", thread_id="t")
    assert (first := len(model.requests)) == 5
    for _ in range(3):
        agent.invoke("And?", thread_id="t")
    assert len(model.requests) == first + 3 and "Dump it." in said(model)


def test_a_refused_size_is_not_held_against_another_model(runtime):
    small = refusing(lambda sent: tokens(sent) > 1000, OVERFLOW)
    large = ScriptedModel("Fine.")
    large.model = "large"
    for number, model in enumerate([small] * 8 + [large]):
        agent = Agent("a", model=model, runtime=runtime)
        agent.invoke(f"Part {number}: " + "word " * 150, thread_id="t")
    assert "Part 0" in said(large) and "Part 0" not in said(small)


@pytest.mark.parametrize("blanks", [1, 99])
def test_a_blank_summary_forgets_nothing_and_fails_no_turn(runtime, blanks):
    def summarise(request):
        if len(summariser.requests) <= blanks:
            return " "
        return "The locker is 4417." if "4417" in request.messages[0].text else "Small talk."

    model, summariser = ScriptedModel(lambda r: "Noted. " + "la " * 60), ScriptedModel(summarise)
    agent = Agent("a", model=model, runtime=runtime, compaction=Summarize(400, model=summariser))
    agent.invoke("My locker is 4417.", thread_id="t")
    for _ in range(8):
        agent.invoke("Go on. " + "hm " * 60, thread_id="t")
        assert "4417" in said(model)
    assert ("A summary" in said(model)) == (blanks == 1)


def test_retry_replaces_the_clients_own_retries(provider_server):
    provider_server.respond = lambda request: [HttpError(429, headers={"retry-after-ms": "1"})]
    client = provider_server.client("openai", max_retries=2)
    with pytest.raises(ProviderError):
        Agent("a", model=client, middleware=[Retry(3)]).invoke("Hi")
    assert len(provider_server.requests) == 3
