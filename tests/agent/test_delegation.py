import threading

import pytest

from agents_sync import (
    Agent,
    Answer,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    EventHandlers,
    HandedOff,
    Message,
    ModelCallCompleted,
    Nested,
    Parallel,
    RunSuspendedError,
    SubagentEnded,
    SubagentStarted,
    Token,
    ToolExecuted,
    Usage,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from support import PATIENCE
from tests.compose.parts import code, of, says


def delegates(*calls):
    """Makes the calls, and then answers with their results."""

    def reply(request):
        results = [m.content[0].content for m in request.messages if m.role == "tool"]
        return "+".join(results) if results else list(calls)

    return reply


def lead(name, *children, **options):
    calls = [call(child.name, task="go") for child in children]
    return says(name, delegates(*calls), subagents=children, **options)


# Handoffs


def test_the_target_sees_the_conversation_with_its_own_prompt_and_answers():
    billing = says("billing", "Refunded.", prompt="Bill.", description="Does refunds.")
    triage = says("triage", call("transfer_to_billing"), handoffs=[billing])
    earlier = [Message.user("hi"), Message.assistant("hello")]
    events = list(triage.session("Refund?", history=earlier).iter_events())
    assert [(e.source, e.target) for e in of(HandedOff, events)] == [("triage", "billing")]
    assert events[-1].output == "Refunded."
    assert "Does refunds." in triage.model.requests[0].tools[0].description
    (request,) = billing.model.requests
    assert request.system == "Bill."
    assert [message.text for message in request.messages[:3]] == ["hi", "hello", "Refund?"]


def desk(runtime):
    def billing_reply(request):
        return call("transfer_to_triage") if request.messages[-1].text == "back" else "billing"

    def triage_reply(request):
        return call("transfer_to_billing") if request.messages[-1].text == "pay" else "triage"

    billing = says("billing", billing_reply, handoffs=[lambda: triage])
    triage = says("triage", triage_reply, handoffs=[billing], runtime=runtime)
    return triage


def test_the_target_stays_active_on_its_thread_until_it_hands_back(runtime):
    turns = [("t", "hi"), ("t", "pay"), ("t", "hi"), ("u", "hi"), ("t", "back"), ("t", "hi")]
    answers = [desk(runtime).invoke(query, thread_id=thread) for thread, query in turns]
    assert answers == ["triage", "billing", "billing", "triage", "triage", "triage"]


def test_the_target_stays_active_in_a_history_that_the_caller_keeps():
    triage = desk(None)
    session = triage.session("pay")
    session.result()
    assert triage.invoke("hi", history=session.messages) == "billing"
    assert triage.invoke("hi") == "triage"


def test_a_target_that_no_longer_exists_leaves_the_conversation_to_the_first_agent(runtime):
    desk(runtime).invoke("pay", thread_id="t")
    changed = says("triage", "triage", handoffs=[says("other")], runtime=runtime)
    assert changed.invoke("hi", thread_id="t") == "triage"


def test_the_active_target_is_resumed_in_a_later_turn(runtime):
    @tool(needs_approval=True)
    def refund() -> str:
        return "sent"

    billing = says("billing", "Hello.", call("refund"), "Refunded.", tools=[refund])
    triage = says("triage", call("transfer_to_billing"), handoffs=[billing], runtime=runtime)
    triage.invoke("pay", thread_id="t")
    with pytest.raises(RunSuspendedError) as caught:
        triage.invoke("refund", thread_id="t")
    (item,) = caught.value.pending
    assert (item.agent_id, triage.resume("t", [Answer.approve(item.id)])) == (
        "billing",
        "Refunded.",
    )


def test_a_handoff_beside_other_calls_runs_nothing():
    ran, billing = [], says("billing")

    def note() -> None:
        ran.append(1)

    reply = [call("note"), call("transfer_to_billing")]
    triage = says("triage", reply, "Sorry.", tools=[note], handoffs=[billing])
    events = list(triage.session("q").iter_events())
    assert [event.outcome for event in of(ToolExecuted, events)] == ["errored", "errored"]
    assert (ran, of(HandedOff, events), events[-1].output) == ([], [], "Sorry.")


def test_a_cycle_of_handoffs_ends_at_the_first_agents_limit():
    pong = says("pong", lambda request: call("transfer_to_ping"), handoffs=[lambda: ping])
    budget = Budget(max_handoffs=3)
    ping = says("ping", lambda request: call("transfer_to_pong"), handoffs=[pong], budget=budget)
    events = list(ping.session("q").iter_events())
    assert len(of(HandedOff, events)) == 3
    assert "'ping' reached its limit of max_handoffs=3" in str(events[-1].cause)


def test_only_an_agent_takes_a_handoff():
    with pytest.raises(ConfigurationError, match="Only an Agent can take a handoff"):
        says("triage", handoffs=[code("a") | code("b")])


# Subagents and siblings


def test_only_the_task_and_the_report_cross(runtime):
    child = says("child", "report")
    parent = lead("parent", child, runtime=runtime)
    assert parent.invoke("secret", thread_id="t") == "report"
    assert [message.text for message in child.model.requests[0].messages] == ["go"]
    assert [m.role for m in runtime.history("t")] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(("takes", "task"), [(str, " "), (int, "many")])
def test_the_model_is_told_of_a_task_that_does_not_fit(takes, task):
    child = code("child", lambda value: pytest.fail("It ran."), takes=takes)
    parent = says("parent", call("child", task=task), "Sorry.", subagents=[child])
    events = list(parent.session("q").iter_events())
    assert [event.outcome for event in of(ToolExecuted, events)] == ["errored"]
    assert (of(SubagentStarted, events), events[-1].output) == ([], "Sorry.")


def family():
    grandchild = Agent("grandchild", model=ScriptedModel(lambda _: "deep", usage=Usage(3, 4)))
    return lead("parent", lead("child", grandchild))


def test_nested_wraps_live_events_once_for_each_level_and_durable_ones_never():
    events = list(family().session("q").iter_events(nested=True))
    inner = [e for e in of(Nested, events) if isinstance(e.event, Nested)]
    (outer,) = [e for e in inner if isinstance(e.event.event, Token)]
    assert (outer.agent_id, outer.child, outer.path) == ("parent", "child", ())
    assert (outer.event.agent_id, outer.event.child) == ("child", "grandchild")
    assert (outer.event.event.agent_id, outer.event.event.text) == ("grandchild", "deep")
    assert "grandchild" in [event.agent_id for event in of(ModelCallCompleted, events)]
    assert [(e.agent_id, e.child, e.status, e.usage) for e in of(SubagentEnded, events)] == [
        ("child", "grandchild", "completed", Usage(3, 4)),
        ("parent", "child", "completed", Usage(3, 4)),
    ]


def test_on_child_unwraps_one_childs_events_while_other_listeners_see_none():
    heard, plain = [], []

    def tokens(label):
        return EventHandlers().on(Token, lambda token: heard.append((label, token.agent_id)))

    child = tokens("middle").on_child("grandchild", tokens("bottom"))
    handlers = tokens("top").on_child("child", child).on_child("stranger", heard.append)
    family().stream("q", handlers, plain.append).result()
    assert heard == [("bottom", "grandchild"), ("middle", "child"), ("top", "parent")]
    assert not of(Nested, plain)
    assert [event.agent_id for event in of(Token, plain)] == ["parent"]


def test_a_childs_failure_fails_the_run_and_cancels_its_siblings():
    error, begun = RuntimeError("broken"), threading.Event()
    stalled, failing = (
        says("stalled", [begun.set, threading.Event()]),
        says("failing", [begun, error]),
    )
    events = list(lead("parent", stalled, failing).session("q").iter_events())
    assert events[-1].cause is error
    ended = {event.child: event.status for event in of(SubagentEnded, events)}
    assert ended == {"stalled": "cancelled", "failing": "failed"}


def test_on_error_turns_a_childs_failure_into_a_report():
    children = says("failing", RuntimeError("broken")), says("fine", "fine")
    parent = lead("parent", *children, on_error=lambda error, call: f"{call.name} {error}")
    assert parent.invoke("q") == "failing broken+fine"


def test_absorb_makes_a_new_agent_whose_siblings_run_at_once_in_the_open():
    barrier = threading.Barrier(2, timeout=PATIENCE)
    left, right = [says(name, [barrier.wait, name]) for name in ("left", "right")]
    captain = says("captain", delegates(call("left", task="x"), call("right", task="x")))
    events = list(captain.absorb(left).absorb(right).session("q").iter_events())
    assert events[-1].output == "left+right"
    assert {event.agent_id for event in of(Token, events)} == {"left", "right", "captain"}
    assert not of(SubagentStarted | SubagentEnded, events)
    assert not captain.members


def test_two_delegates_of_one_name_are_refused():
    with pytest.raises(ConfigurationError, match="two tools named 'twin'"):
        says("captain").absorb(code("twin"), code("twin"))


# Limits


def hydra(heads, **options):
    model = ScriptedModel(lambda request: [call("hydra", task="go")] * heads)
    agent = Agent("hydra", model=model, subagents=[lambda: agent], **options)
    return agent


def test_a_cycle_of_subagents_ends_at_max_depth():
    agent = hydra(1, budget=Budget(max_depth=3))
    with pytest.raises(BudgetExceededError, match="'hydra' reached its limit of max_depth=3"):
        agent.invoke("q")
    assert len(agent.model.requests) == 4


@pytest.mark.parametrize("on_error", [None, lambda error, call: "Try again."])
def test_a_cycle_that_fans_out_at_every_level_ends_soon_whatever_on_error_says(on_error):
    agent, budget = hydra(16, on_error=on_error), Budget()
    with pytest.raises(BudgetExceededError) as caught:
        agent.invoke("q")
    assert caught.value.limit == "max_depth"
    assert len(agent.model.requests) <= 1 + budget.max_parallel * budget.max_depth


def test_max_depth_holds_for_all_below_and_counts_from_the_agent_that_has_it():
    def chain(top, middle):
        bottom = lead("middle", lead("low", code("leaf")), budget=Budget(max_depth=middle))
        return lead("top", bottom, budget=Budget(max_depth=top))

    assert chain(top=3, middle=2).invoke("q") == "go"
    for name, agent in ("top", chain(top=2, middle=9)), ("middle", chain(top=9, middle=1)):
        with pytest.raises(BudgetExceededError, match=f"'{name}' reached its limit of max_depth"):
            agent.invoke("q")


def test_a_cycle_through_handoffs_and_operators_ends_too():
    helper = says("helper", lambda request: call("transfer_to_boss"), handoffs=[lambda: boss])
    boss = says("boss", lambda request: call("parallel", task="go"), subagents=[Parallel(helper)])
    with pytest.raises(BudgetExceededError, match="max_depth=5"):
        boss.invoke("q")


@pytest.mark.parametrize("widths", [(3, 3, 3), (1, 3, 9)])
def test_max_parallel_bounds_all_levels_together(widths):
    barrier, lock, running, peak = threading.Barrier(3, timeout=PATIENCE), threading.Lock(), [], []

    def leaf(text):
        with lock:
            running.append(text)
            peak.append(sum(t.name == "agents_sync-worker" for t in threading.enumerate()))
            assert len(running) <= 3
        barrier.wait()  # so the limit is reached, too
        with lock:
            running.pop()
        return "."

    agent = code("leaf", leaf)
    for level, width in reversed(list(enumerate(widths))):
        budget = Budget(max_parallel=16 if level else 3)
        script = delegates(*[call(agent.name, task="go")] * width)
        agent = says(f"level{level}", script, subagents=[agent], budget=budget)
    assert agent.invoke("q").count(".") == 27
    assert max(peak) <= 3 * len(widths)


def test_subagents_that_ask_side_by_side_get_their_own_replies_in_any_order(runtime):
    children = [code(name, lambda task, ctx: ctx.ask("1?") + ctx.ask("2?")) for name in "ab"]
    parent = lead("lead", *children, runtime=runtime)
    *_, outcome = parent.session("go", thread_id="t").iter_events()
    for reply in "wxyz":
        answer = Answer.reply(outcome.pending[-1].id, reply)
        *_, outcome = parent.resume_session("t", [answer]).iter_events()
    assert outcome.output == "yz+wx"
