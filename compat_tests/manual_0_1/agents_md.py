from agents_sync import Agent


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return f"7 °C and raining in {city}"


agent = Agent("helper", model="ollama:llama3.2", prompt="Be brief.", tools=[get_weather])
print(agent.invoke("Weather in Oslo?"))


from datetime import date
from typing import Annotated

from pydantic import Field

from agents_sync import RunContext, tool
from agents_sync.testing import ScriptedModel, call


@tool(name="book", timeout=10)
def book_table(day: date, ctx: RunContext, seats: Annotated[int, Field(le=8)] = 2) -> dict:
    """Book a table.

    Args:
        day: The day of the visit.
    """
    return {"guest": ctx.context, "weekday": day.isoweekday(), "seats": seats}


model = ScriptedModel(call("book", day="2030-01-04"), "Booked for Friday.")
Agent("host", model=model, tools=[book_table]).invoke("A table, please.", context="Ada")

told = model.requests[1].messages[-1].tool_results[0].content
assert told == '{"guest": "Ada", "weekday": 5, "seats": 2}'


def stock(item: str) -> int:
    return {"tea": 3}[item]


def explain(error, call):
    if isinstance(error, KeyError):
        return f"We do not sell {call.arguments['item']}."
    raise error


model = ScriptedModel(call("stock", item="gin"), "We have no gin.")
assert (
    Agent("shop", model=model, tools=[stock], on_error=explain).invoke("Gin?") == "We have no gin."
)


from dataclasses import dataclass


@dataclass
class Order:
    item: str
    count: int


model = ScriptedModel("Two teas, then.", '{"item": "tea", "count": 2}')
assert Agent("clerk", model=model, output_type=Order).invoke("Two teas.") == Order("tea", 2)


from agents_sync import Skill

counter = Agent(
    "counter",
    model=ScriptedModel("About 8 million"),
    output_type=int,
    skills=[
        Skill("words", "Count words.", implemented_by=lambda text: len(text.split())),
        Skill("guess", "Estimate.", transform_output=lambda text: int(text.split()[1])),
    ],
    select_skill=lambda text: "guess" if text.endswith("?") else "words",
)
assert counter.invoke("one two three") == 3
assert counter.invoke("How many millions live in London?") == 8


from agents_sync import Budget, BudgetExceededError

restless = ScriptedModel(lambda request: call("stock", item="tea"))
try:
    Agent("shop", model=restless, tools=[stock], budget=Budget(max_model_calls=3)).invoke("Tea?")
except BudgetExceededError as error:
    print(error.limit)  # max_model_calls
