"""Suspension, and every kind of answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_sync import (
    Agent,
    Answer,
    AnswerError,
    Parallel,
    RunContext,
    RunSuspendedError,
    Runtime,
    Skill,
    ThreadStateError,
    ToolExecuted,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from support.stored import texts

pytest_plugins = ["support.stored"]


def pending_of(method, *args, **options):
    with pytest.raises(RunSuspendedError) as raised:
        method(*args, **options)
    return raised.value.pending


def bank(runtime, paid, *calls):
    @tool(needs_approval=True)
    def pay(amount: int, memo: str = "") -> str:
        """Pay."""
        paid.append(amount)
        return f"paid {100 // amount * amount}{memo}"

    def log(amount: int) -> str:
        """Log."""
        paid.append(amount)
        return "logged"

    def reply(request):
        results = [message for message in request.messages if message.role == "tool"]
        return "; ".join(texts(results)) or list(calls)

    return Agent("bank", model=ScriptedModel(reply), tools=[pay, log], runtime=runtime)


def test_any_subset_may_be_answered_in_any_order(runtime):
    paid, pays = [], [call("pay", amount=n, memo="!") for n in (1, 2, 4)]
    agent = bank(runtime, paid, call("log", amount=8), *pays, call("log", amount=9))
    one, two, four = pending_of(agent.invoke, "go", thread_id="t")
    assert paid == [8]
    assert pending_of(agent.resume, "t", [Answer.edit(four.id, {"amount": 5})]) == (one, two)
    assert (paid, runtime.status("t").pending) == ([8, 5], (one, two))
    answer = agent.resume("t", [Answer.reject(two.id), Answer.approve(one.id)])
    assert answer.split("; ") == [
        "logged",
        "paid 100!",
        "The user rejected this call.",
        """The user changed this call's arguments to {"amount": 5}.\npaid 100""",
        "logged",
    ]
    assert paid == [8, 5, 1, 9]
    executed = [event for event in runtime.events("t") if isinstance(event, ToolExecuted)]
    assert [[e.outcome for e in executed if e.call_id == p.call_id] for p in (one, two, four)] == [
        ["needs_approval", last] for last in ("succeeded", "rejected", "succeeded")
    ]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (lambda good, id: [], "one or more"),
        (lambda good, id: good, "one or more"),
        (lambda good, id: [good, id], "must be an Answer"),
        (lambda good, id: [good, Answer.approve(7)], "must be an Answer"),
        (lambda good, id: [good, Answer.approve("other")], "Nothing waits"),
        (lambda good, id: [good, good], "twice"),
        (lambda good, id: [good, Answer.reply(id, "yes")], "not Answer.reply"),
        (lambda good, id: [good, Answer.edit(id, {"amount": "lots"})], "amount"),
        (lambda good, id: [good, Answer.edit(id, {})], "amount"),
        (lambda good, id: [good, Answer.edit(id, '{"amount": 1}')], "as a dict"),
    ],
)
def test_a_bad_answer_changes_nothing(runtime, answers, message):
    paid = []
    agent = bank(runtime, paid, call("pay", amount=1), call("pay", amount=2))
    one, two = pending_of(agent.invoke, "go", thread_id="t")
    before = runtime.status("t")
    with pytest.raises(AnswerError, match=message):
        agent.resume("t", answers(Answer.approve(one.id), two.id))
    assert (runtime.status("t"), paid) == (before, [])


def test_an_answer_fits_no_other_turn_or_thread(runtime):
    agent = bank(runtime, [], call("pay", amount=1))
    [old] = pending_of(agent.invoke, "go", thread_id="t")
    runtime.delete_thread("t")
    for thread_id in ("t", "u"):
        pending_of(agent.invoke, "go", thread_id=thread_id)
        with pytest.raises(AnswerError, match="Nothing waits"):
            agent.resume(thread_id, [Answer.approve(old.id)])


def test_an_answer_outlives_a_failure(runtime):
    paid = []
    agent = bank(runtime, paid, call("pay", amount=1))
    [item] = pending_of(agent.invoke, "go", thread_id="t")
    with pytest.raises(ZeroDivisionError):
        agent.resume("t", [Answer.edit(item.id, {"amount": 0})])
    [again] = pending_of(agent.recover, "t")
    assert (again.arguments["amount"], again.may_have_run, paid) == (0, True, [0])


def test_a_cancelled_suspension_takes_no_answer_until_it_is_recovered(runtime):
    paid = []
    agent = bank(runtime, paid, call("pay", amount=1))
    pending = pending_of(agent.invoke, "go", thread_id="t")
    assert runtime.cancel("t")
    with pytest.raises(ThreadStateError, match="cancelled"):
        agent.resume("t", [Answer.approve(pending[0].id)])
    assert (pending_of(agent.recover, "t"), paid) == (pending, [])


def test_a_tool_starts_again_and_gets_its_answers_in_order(runtime):
    keys = []

    @tool(needs_approval=True)
    def book(ctx: RunContext) -> list[object]:
        """Book."""
        keys.append(ctx.idempotency_key)
        return [ctx.ask("Same?"), ctx.ask("Same?"), ctx.ask({"choose": [1, 2]})]

    model = ScriptedModel(call("book"), lambda request: texts(request.messages)[-1])
    agent = Agent("a", model=model, tools=[book], runtime=runtime)
    [item] = pending_of(agent.invoke, "go", thread_id="t")
    answer = Answer.approve(item.id)
    for question, value in [("Same?", None), ("Same?", False), ({"choose": [1, 2]}, 2)]:
        [item] = pending_of(agent.resume, "t", [answer])
        assert (item.kind, item.question, item.tool_name) == ("question", question, "book")
        for bad in (answer, Answer.approve(item.id)):
            with pytest.raises(AnswerError):
                agent.resume("t", [bad])
        answer = Answer.reply(item.id, value)
    assert agent.resume("t", [answer]) == "[null, false, 2]"
    assert keys == keys[:1] * 4


def test_members_of_one_name_are_answered_apart(runtime):
    paid = []
    member = bank(None, paid, call("pay", amount=1))
    both = Parallel(member, member).with_runtime(runtime)
    left, right = pending_of(both.invoke, "go", thread_id="t")
    assert left.path != right.path
    assert pending_of(both.resume, "t", [Answer.approve(right.id)]) == (left,)
    answers = both.resume("t", [Answer.reject(left.id, "No.")])
    assert (answers, paid) == (("The user rejected this call. No.", "paid 100"), [1])


json_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=40)
@given(json_data)
def test_questions_and_replies_come_back_from_the_store_unchanged(value):
    def ask(query, ctx):
        return repr([ctx.ask(value), ctx.ask("And?")])

    agent = Agent("a", skills=[Skill("s", implemented_by=ask)], runtime=Runtime("memory://"))
    pending_of(agent.invoke, "go", thread_id="t")
    [first] = agent.runtime.status("t").pending
    assert repr(first.question) == repr(value)
    [second] = pending_of(agent.resume, "t", [Answer.reply(first.id, value)])
    assert agent.resume("t", [Answer.reply(second.id, 1)]) == repr([value, 1])
