"""The program that wrote runs.db, whose agents go on with it in test_durable_format.py.

Every release must open, read, resume and continue that file, so never make it again. A new
format gets a new folder.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from agents_sync import (
    Agent,
    AgentsError,
    Answer,
    Block,
    Branch,
    Discussion,
    Forum,
    Graph,
    Loop,
    Parallel,
    Price,
    ProviderError,
    RunContext,
    Runtime,
    Skill,
    StoreError,
    Usage,
    tool,
)
from agents_sync.model import LlmResponse, Message, Text, Thinking
from agents_sync.store import SqliteStore
from agents_sync.testing import ScriptedModel, call


@dataclass
class Refund:
    order: int


@dataclass
class Exchange:
    order: int


@dataclass
class Notes:
    lines: list[str] = field(default_factory=list)


def agents(runtime, ran, down=False):
    """Each task adds its name to `ran`. If `down`, the model fails where the query says "fail"."""

    def look(order: int, ctx: RunContext) -> str:
        """Look an order up."""
        ran.append("look")
        ctx.emit("shop.looked", 1, {"order": order})
        return f"order {order} ✓"

    @tool(needs_approval=True)
    def pay(amount: int, ctx: RunContext) -> str:
        """Pay a refund."""
        ran.append(ctx.idempotency_key)
        return f"paid {amount} to {ctx.ask('Which account?')}"

    def polite(text):
        if "rude" in text:
            raise Block("Rude.")

    def serve(request):
        ran.append("model")
        query = [message.text for message in request.messages if message.role == "user"][-1]
        last = request.messages[-1]
        if last.role == "user" or last.tool_results[0].name == "transfer_to_clerk":
            return [call("look", order=7), *[call("pay", amount=5)] * query.count("pay")]
        if down and "fail" in query:
            raise ProviderError("The model is down.")
        thought = Thinking("Done.", {"anthropic": {"signature": "abc"}})
        answer = Message("assistant", (thought, Text(last.tool_results[0].content)))
        return LlmResponse(answer, usage=Usage(10, 5, cached_tokens=2))

    def code(name, function, **types):
        def work(value):
            ran.append(name)
            return function(value)

        return Agent(name, skills=[Skill(name, implemented_by=work)], **types)

    def delegating(name, delegate, **delegates):
        def reply(request):
            ran.append(name)
            last = request.messages[-1]
            return delegate if last.role == "user" else last.tool_results[0].content

        return Agent(name, model=ScriptedModel(reply), **delegates)

    def write(notes: Notes) -> Notes:
        ran.append("write")
        return Notes([*notes.lines, "line"])

    def sign(notes: Notes, ctx: RunContext) -> Notes:
        return Notes([*notes.lines, ctx.ask("Who signs?")])

    model = ScriptedModel(serve, usage=Usage(10, 5), price=Price(1, 2))
    clerk = Agent("clerk", model=model, tools=[look, pay], input_guardrails=[polite])
    shout = code("shout", lambda text: text.upper())
    count = code("count", lambda n: n + 1, input_type=int, output_type=int)
    sort = code("sort", lambda text: Exchange(7), output_type=Refund | Exchange)
    routes = {
        Refund: code("refund", lambda case: 0, input_type=Refund, output_type=int),
        Exchange: code("exchange", lambda case: case.order, input_type=Exchange, output_type=int),
    }
    composed = (
        Forum([shout, shout.wrap(shout)], code("captain", lambda talk: "go", input_type=Discussion))
        | Branch(sort, routes)
        | Loop(count, lambda n: n if n < 9 else None)
        | code("word", lambda n: f"pay {n}", input_type=int)
        | Parallel(shout, clerk)
    )
    edges = {"write": lambda notes: "write" if len(notes.lines) < 2 else "sign"}
    desk = delegating("desk", call("transfer_to_clerk"), handoffs=[clerk])
    every = {
        "clerk": clerk,
        "sort": sort,
        "composed": composed,
        "graph": Graph(Notes, {"write": write, "sign": sign}, edges),
        "desk": desk,
        "boss": delegating("boss", call("clerk", task="pay"), subagents=[clerk]),
    }
    return SimpleNamespace(**{name: each.with_runtime(runtime) for name, each in every.items()})


class Store(SqliteStore):
    """Leaves the thread "interrupted" as a crash would: without its last commit."""

    def commit(self, claim, write):
        if claim.thread.thread_id == "interrupted" and write.release and write.events:
            raise StoreError("A crash.")
        super().commit(claim, write)


def unfinished(method, *args, **options):
    try:
        method(*args, **options)
    except AgentsError:
        return
    raise AssertionError("The turn finished.")


def main(path):
    if path.exists():
        sys.exit(f"{path} exists, and must stay as it is.")
    with Store(path) as store, Runtime(store) as runtime:
        ran = []
        shop = agents(runtime, ran, down=True)
        shop.clerk.invoke("first", thread_id="finished", request_id="r1")
        shop.clerk.invoke("second", thread_id="finished")
        shop.sort.invoke("sort", thread_id="typed", tenant_id="acme", request_id="r1")
        unfinished(shop.clerk.invoke, "pay pay", thread_id="suspended", request_id="r1")
        first, _ = runtime.status("suspended").pending
        unfinished(shop.clerk.resume, "suspended", [Answer.edit(first.id, {"amount": 4})])
        print("The key of the call that asked:", ran[-1])
        unfinished(shop.clerk.invoke, "fail", thread_id="failed", request_id="r1")
        unfinished(shop.clerk.invoke, "crash", thread_id="interrupted")
        unfinished(shop.clerk.invoke, "rude", thread_id="blocked", request_id="r1")
        unfinished(shop.clerk.invoke, "pay", thread_id="cancelled")
        runtime.cancel("cancelled")
        unfinished(shop.composed.invoke, "hello", thread_id="composed")
        unfinished(shop.graph.invoke, Notes(), thread_id="graph")
        unfinished(shop.desk.invoke, "pay", thread_id="desk")
        unfinished(shop.boss.invoke, "hello", thread_id="boss")


if __name__ == "__main__":
    main(Path(__file__).with_name("runs.db"))
