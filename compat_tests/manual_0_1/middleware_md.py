from dataclasses import replace

from agents_sync import Agent, Deny, Middleware
from agents_sync.testing import ScriptedModel, call


class Policy(Middleware):
    def wrap_model(self, ctx, call, call_next):
        system = f"{call.request.system}\nThe user is a {ctx.context}."
        return call_next(replace(call, request=replace(call.request, system=system)))

    def wrap_tool(self, ctx, call, call_next):
        if call.name == "wipe" and ctx.context != "admin":
            raise Deny("Only an admin may do that.")
        return call_next(call)


def wipe() -> str:
    """Delete everything."""
    return "Gone."


model = ScriptedModel(call("wipe"), "I may not.")
agent = Agent("ops", model=model, tools=[wipe], middleware=[Policy()])
agent.invoke("Wipe it.", context="guest")
assert "Only an admin" in model.requests[1].messages[-1].tool_results[0].content


from agents_sync import Fallback, ModelCallCompleted, Price, ProviderError, Retry, Token, Usage

main = ScriptedModel(["Half an", ProviderError("Cut short.")], ProviderError("Down."))
spare = ScriptedModel("Hello.", usage=Usage(1000, 500), price=Price(input=2, output=8))
agent = Agent("helper", model=main, middleware=[Fallback(spare), Retry(2, delay=0.01)])

events = list(agent.session("Hi").iter_events())
tokens = [(event.attempt, event.text) for event in events if isinstance(event, Token)]
assert tokens == [(1, "Half an"), (3, "Hello.")]


[done] = [event for event in events if isinstance(event, ModelCallCompleted)]
assert (done.attempts, done.estimated_cost) == (3, 0.006)


from agents_sync import Message
from agents_sync.model import LlmRequest

translator = ScriptedModel("Good morning.", usage=Usage(20, 3))


def to_english(query, ctx):
    request = LlmRequest((Message.user(query),), system="Translate into English.")
    return ctx.accounted(translator).chat(request).message.text


agent = Agent("helper", model=ScriptedModel("Hello."), input_guardrails=[to_english])
session = agent.session("God morgen.")
session.result()
assert session.usage == Usage(20, 3)
