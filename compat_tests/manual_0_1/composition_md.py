from dataclasses import dataclass, field, replace
from typing import Literal

from agents_sync import Agent, Skill, Token
from agents_sync.testing import ScriptedModel, call


def says(text):
    """Stands in for a real model, such as "ollama:llama3.2"."""
    return ScriptedModel(lambda request: text)


writer = Agent("writer", model=says("Cats are good"))
editor = Agent("editor", model=says("Cats are splendid."))

for event in (writer | editor).session("Write about cats.").iter_events():
    if isinstance(event, Token):
        print(event.agent_id, event.path, event.text)  # writer ('0',) Cats ...


from agents_sync import ConfigurationError

count = Agent("count", skills=[Skill("count", implemented_by=len)], output_type=int)
assert (writer | count).invoke("Write about cats.") == 13

try:
    count | editor
except ConfigurationError as error:
    print(error)  # 'count' gives int, but 'editor' takes str. ...


from agents_sync import Branch


@dataclass
class Refund:
    order: int


def refund(request: Refund) -> str:
    return f"Order {request.order} is refunded."


sorter = Agent("sorter", model=says('{"order": 7}'), output_type=Refund)
refunds = Agent("refunds", skills=[Skill("refund", implemented_by=refund)], input_type=Refund)
assert Branch(sorter, {Refund: refunds}).invoke("Refund order 7.") == "Order 7 is refunded."


def size(text: str) -> Literal["short", "long"]:
    return "long" if len(text) > 40 else "short"


sizer = Agent(
    "sizer", skills=[Skill("size", implemented_by=size)], output_type=Literal["short", "long"]
)
desk = Branch(sizer, {"short": writer, "long": editor}, pass_input=True)
assert desk.invoke("Cats?") == "Cats are good"


from agents_sync import Forum, Loop, Parallel

# The coach's text is the writer's prompt, for this call alone.
coach = Agent("coach", model=says("Write like a poet."))
coach.wrap(writer).invoke("Write about cats.")

# All at once. A failure cancels the others, and is raised when they have stopped.
assert Parallel(writer, count).invoke("Cats?") == ("Cats are good", 5)

# The captain reads the input and each contribution: as text, or with input_type=Discussion.
judge = Agent("judge", model=says("The editor wins."))
Forum([writer, editor], judge).invoke("Write about cats.")

# next_input returns None to stop.
drafts = Agent("drafts", model=ScriptedModel("Cats are rather good, on the whole.", "Cats rule."))
shorten = Loop(drafts, lambda text: f"Shorten: {text}" if len(text) > 20 else None)
assert shorten.invoke("Write about cats.") == "Cats rule."


from agents_sync import EventHandlers, Runtime

runtime = Runtime("memory://")
billing = Agent("billing", model=says("Billing here."), handoffs=[lambda: triage])
triage = Agent(
    "triage", model=ScriptedModel(call("transfer_to_billing")), handoffs=[billing], runtime=runtime
)
triage.invoke("About my invoice.", thread_id="chat")
assert triage.invoke("Still there?", thread_id="chat") == "Billing here."

researcher = Agent("researcher", model=says("Cats purr."), description="Looks things up.")
script = ScriptedModel(call("researcher", task="Find a fact about cats."), "They purr.")
lead = Agent("lead", model=script, subagents=[researcher])

asides = EventHandlers().on(Token, lambda token: print("researcher:", token.text))
lead.stream("Tell me about cats.", EventHandlers().on_child("researcher", asides)).result()


from agents_sync import EventType, Graph, RunContext


@dataclass
class Article:
    text: str = ""
    notes: list[str] = field(default_factory=list)
    rounds: int = 0


Reviewed = EventType("press.reviewed", 1, int)


def draft(article: Article, ctx: RunContext) -> Article:
    return replace(article, text=ctx.run(writer, "Write about cats."))


def spelling(article: Article) -> Article:
    return replace(article, notes=[*article.notes, "spelling is fine"])


def facts(article: Article) -> Article:
    return replace(article, notes=[*article.notes, "facts are fine"])


def review(article: Article, ctx: RunContext) -> Article:
    Reviewed.progress(ctx, article.rounds)  # live: sent now
    Reviewed.emit(ctx, article.rounds)  # durable: committed with this node, or not at all
    return replace(article, rounds=article.rounds + 1)


press = Graph(
    Article,
    nodes={"draft": draft, "spelling": spelling, "facts": facts, "review": review},
    edges={
        "draft": ["spelling", "facts"],
        "spelling": "review",
        "facts": "review",
        "review": lambda article: "draft" if article.rounds < 2 else None,
    },
)
assert press.invoke(Article()).notes == ["spelling is fine", "facts are fine"] * 2


import random

from agents_sync import Runnable


class BestOf(Runnable[str, str]):
    """Asks one member several times at once, and picks one of the longest answers."""

    def __init__(self, member: Runnable[str, str], tries: int) -> None:
        super().__init__("best-of", input_type=str, output_type=str, members=[member] * tries)

    def run(self, ctx: RunContext, input: str) -> str:
        with ctx.skill("choose"):
            answers = ctx.run_all([(member, input) for member in self.members], history=True)
            best = [answer for answer in answers if len(answer) == max(map(len, answers))]
            return ctx.task("pick", lambda task: random.choice(best), str)


best = (BestOf(writer, 3) | editor).with_runtime(runtime)
assert best.invoke("Write about cats.", thread_id="essay") == "Cats are splendid."
runtime.close()
