"""Read by mypy, never run. Each `type: ignore` is a wrong use, and fails if it is not needed."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

from agents_sync import Agent, Completed, Failed, RunContext, Session, Token, tool
from agents_sync.testing import fake_context


@dataclass
class Order:
    item: str


@dataclass
class Refusal:
    reason: str


@tool(timeout=5)
def price(item: str, ctx: RunContext) -> float:
    return 1.0


def defaults() -> None:
    agent = Agent("a", model="ollama:m", tools=[price])
    assert_type(agent, Agent[str, str])
    assert_type(agent.invoke("Hi."), str)
    for text in agent.session("Hi.").iter_text():
        assert_type(text, str)


def typed() -> None:
    agent = Agent("a", model="ollama:m", output_type=Order)
    assert_type(agent, Agent[str, Order])
    assert_type(agent.invoke("Tea."), Order)
    assert_type(agent.stream("Tea.", print).result(), Order)
    session = agent.session("Tea.")
    assert_type(session, Session[Order])
    for event in session.iter_events():
        match event:
            case Token(text=text):
                assert_type(text, str)
            case Completed(output=output):
                assert_type(output, Order)
            case Failed(cause=cause):
                assert_type(cause, BaseException)
    assert_type(session.result(), Order)


async def awaited(agent: Agent[str, Order]) -> None:
    assert_type(await agent.ainvoke("Tea."), Order)
    async for event in agent.session("Tea."):
        if isinstance(event, Completed):
            assert_type(event.output, Order)


def contexts(typed: RunContext[Order], quoted: "RunContext[Order]", bare: RunContext) -> None:
    assert_type(typed.context.item, str)
    assert_type(bare.context, Any)
    assert_type(fake_context(Order("tea")), RunContext[Order])
    print(typed.context.itme)  # type: ignore[attr-defined]
    print(quoted.context.itme)  # type: ignore[attr-defined]
    contexts(fake_context(Refusal("no")), quoted, typed)  # type: ignore[arg-type]


def forms() -> None:
    either = Agent("a", model="ollama:m", input_type=Order, output_type=Order | Refusal)
    assert_type(either.invoke(Order("tea")), Order | Refusal)
    assert_type(Agent("a", output_type=list[Order]).invoke("Tea."), list[Order])
    assert_type(Agent("a", output_type=Order | None).invoke("Tea."), Order | None)
    assert_type(Agent("a", output_type=Literal["y", "n"]).invoke("Tea?"), Literal["y", "n"])


def wrong_uses(agent: Agent[Order, Order | Refusal], ctx: RunContext) -> str:
    agent.invoke("Tea.")  # type: ignore[arg-type]
    agent.invoke(Order("tea"), time_out=1)  # type: ignore[call-arg]
    agent.session(Order("tea")).result().item  # type: ignore[union-attr]  # noqa: B018
    price(1, ctx)  # type: ignore[arg-type]
    for event in agent.session(Order("tea")).iter_events():
        match event:
            case Completed(output=output):
                return output  # type: ignore[return-value]
    return ""
