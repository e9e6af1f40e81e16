from agents_sync import Agent
from agents_sync.testing import ScriptedModel, call


def get_weather(city: str) -> str:
    return f"7 °C in {city}"


def forecaster(model):
    return Agent("forecaster", model=model, prompt="Be brief.", tools=[get_weather])


model = ScriptedModel(call("get_weather", city="Oslo"), "Chilly.")
assert forecaster(model).invoke("Weather in Oslo?") == "Chilly."

first, second = model.requests
assert first.system == "Be brief."
assert second.messages[-1].tool_results[0].content == "7 °C in Oslo"


import threading

from agents_sync import Cancelled, ProviderError, Token

session = forecaster(ScriptedModel(["It is ", threading.Event()])).session("Weather?")
for event in session.iter_events():
    if isinstance(event, Token):
        session.cancel()
assert isinstance(event, Cancelled) and event.partial_text == "It is "

failing = ScriptedModel(["It is ", ProviderError("Overloaded.")])
*_, outcome = forecaster(failing).session("Weather?").iter_events()
assert str(outcome.cause) == "Overloaded."
