from agents_sync import Agent
from agents_sync.cli import live_show
from agents_sync.testing import ScriptedModel, call


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return "7 °C, light rain"


model = ScriptedModel(call("get_weather", city="Oslo"), "Take an **umbrella**.")
agent = Agent("helper", model=model, tools=[get_weather])

assert live_show(agent, "Weather in Oslo?") == "Take an **umbrella**."
