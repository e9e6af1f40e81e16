from agents_sync import Agent, Completed, Failed, Token, ToolCallReady
from agents_sync.testing import ScriptedModel, call


def get_weather(city: str) -> str:
    return "7 °C"


model = ScriptedModel(call("get_weather", city="Oslo"), "It is 7 °C in Oslo.")
session = Agent("helper", model=model, tools=[get_weather]).session("Weather in Oslo?")

for event in session.iter_events():
    match event:
        case Token(text=text):
            print(text, end="", flush=True)
        case ToolCallReady(tool_name=name, arguments=arguments):
            print(f"[{name} {arguments}]")
        case Completed(usage=usage):
            print(f"\n{usage}")
        case Failed(cause=error):
            print(f"\nFailed: {error}")


from agents_sync import Event

token = Token(agent_id="helper", text="Hi")
assert token.to_dict()["type"] == "agent.token"
assert Event.from_json(token.to_json()) == token


talker = Agent("talker", model=ScriptedModel(["Once ", "upon ", 60.0, "a time."]))

with talker.session("A story?") as session:
    for text in session.iter_text():
        if text == "upon ":
            break

assert session.status == "cancelled"
