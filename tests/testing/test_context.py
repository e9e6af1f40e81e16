"""`fake_context`, and what a type checker makes of `RunContext[T]`."""

from dataclasses import dataclass

import pytest

from agents_sync import Agent, File, InputError, RunContext, UsageError
from agents_sync.model import LlmRequest, Message
from agents_sync.testing import ScriptedModel, call, fake_context
from support.consumers import runtime_threads


@dataclass
class Customer:
    balance: float


def test_it_has_what_it_was_given():
    ctx = fake_context(customer := Customer(1), thread_id="t", tenant_id="ann")
    assert isinstance(ctx, RunContext) and ctx.context is customer
    assert (ctx.thread_id, ctx.tenant_id, ctx.cancelled) == ("t", "ann", False)
    assert ctx.idempotency_key == ctx.idempotency_key != fake_context().idempotency_key
    assert fake_context().context is None
    assert not runtime_threads()


def test_it_can_say_who_approved_and_what_was_attached():
    note = File(b"Broken.", "text/plain")
    ctx = fake_context(approved_by="ann", attachments=[note])
    assert (ctx.approved_by, ctx.attachments) == ("ann", (note,))
    assert (fake_context().approved_by, fake_context().attachments) == (None, ())


def test_a_tool_may_do_all_that_it_does_in_a_run():
    ctx, member = fake_context(), Agent("a", model=ScriptedModel(lambda request: "Hi."))
    with ctx.skill("work"), ctx.on_cancel(pytest.fail):
        ctx.sleep(0)
        ctx.progress("step", 1, {"done": 1})
        ctx.emit("paid", 1, 12)
    assert [ctx.task("count", lambda _, n=n: n, int) for n in (1, 2)] == [1, 2]
    assert [ctx.run(member, "go"), *ctx.run_all([(member, "go")] * 2)] == ["Hi."] * 3
    reply = ctx.accounted(member.model).chat(LlmRequest((Message.user("go"),)))
    assert reply.message.text == "Hi."


def test_it_refuses_what_a_run_would_and_cannot_ask():
    with pytest.raises(InputError, match="no JSON form"):
        fake_context().emit("paid", 1, object())
    with pytest.raises(UsageError, match="nobody to ask"):
        fake_context().ask("Sure?")


def typed(ctx: RunContext[Customer]) -> float:
    return ctx.context.balance


def quoted(ctx: "RunContext[Customer]") -> float:
    return ctx.context.balance


def only_for_the_checker(ctx: "RunContext[Unimported | None] | None" = None) -> float:  # noqa: F821
    return ctx.context.balance


def inner_quotes(ctx: RunContext["Unimported"]) -> float:  # noqa: F821
    return ctx.context.balance


@pytest.mark.parametrize("function", [typed, quoted, only_for_the_checker, inner_quotes])
def test_a_typed_context_is_injected_and_is_not_shown_to_the_model(function):
    def guard(ctx, value):
        return f"{value} {function(ctx)}"

    guard.__annotations__ = {"ctx": function.__annotations__["ctx"]}
    model = ScriptedModel(call(function.__name__), "Done.")
    agent = Agent("a", model=model, tools=[function], output_guardrails=[guard])
    assert agent.invoke("go", context=Customer(12.5)) == "Done. 12.5"
    assert not model.requests[0].tools[0].parameters["properties"]
    assert model.requests[1].messages[-1].tool_results[0].content == "12.5"
    assert function(fake_context(Customer(12.5))) == 12.5
