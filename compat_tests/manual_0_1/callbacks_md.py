from agents_sync import Agent, Token
from agents_sync.testing import ScriptedModel

agent = Agent("helper", model=ScriptedModel(lambda request: "It is sunny in Oslo."))


def show(event):
    if isinstance(event, Token):
        print(event.text, end="")


session = agent.stream("Weather in Oslo?", show)  # returns at once
assert session.result() == "It is sunny in Oslo."  # waits for the run, then for `show`


from agents_sync import Listener


class Transcript(Listener):
    def __init__(self):
        self.lines = []

    def on_complete(self, outcome):
        self.lines.append(outcome.output)

    def on_error(self, error):
        self.lines.append(f"No answer: {error}")


transcript = Transcript()
agent.stream("Weather in Oslo?", transcript).result()
assert transcript.lines == ["It is sunny in Oslo."]


from agents_sync import Completed, EventHandlers

words, others = [], []
handlers = (
    EventHandlers()
    .on(Token, lambda token: words.append(token.text))
    .on(Completed, lambda outcome: print(outcome.output))
    .otherwise(others.append)
)
agent.stream("Weather in Oslo?", handlers).result()
assert len(words) == 5


session = agent.session("Weather in Oslo?")
lengths = session.observe(EventHandlers().on(Token, lambda token: len(token.text)))
assert "".join(token.text for token in session.observe(Token)) == "It is sunny in Oslo."
assert sum(lengths) == 20


from dataclasses import dataclass

from agents_sync import EventType, RunContext
from agents_sync.testing import call


@dataclass
class Stock:
    item: str
    count: int


Checking = EventType("shop.checking", 1, str)
Checked = EventType("shop.checked", 1, Stock)


def check_stock(item: str, ctx: RunContext) -> int:
    """How many of an item are in stock."""
    Checking.progress(ctx, item)
    Checked.emit(ctx, Stock(item, 3))
    return 3


model = ScriptedModel(call("check_stock", item="tea"), "We have 3.")
shop = Agent("shop", model=model, tools=[check_stock])
assert list(shop.session("Any tea?").observe(Checking, Checked)) == ["tea", Stock("tea", 3)]


import threading

from agents_sync import LiveEvent, LiveGap

go_on, seen = threading.Event(), []


def stuck(event):
    go_on.wait()
    seen.append(event)


talker = Agent("talker", model=ScriptedModel(["word "] * 100))
session = talker.session("Talk.").start(stuck, capacity=10)
list(session.observe(Completed))  # the run ends while the listener is stuck
go_on.set()
session.result()

delivered = sum(isinstance(event, LiveEvent) for event in seen)
dropped = sum(event.dropped for event in seen if isinstance(event, LiveGap))
assert (delivered, dropped) == (10, 93)  # 100 tokens and 3 other live events
