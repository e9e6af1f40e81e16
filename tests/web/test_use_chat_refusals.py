"""The real `useChat` gets the application's message for each kind of refusal."""

import json

import pytest

from agents_sync import Agent, Block, Limit, Price, Runtime, Usage
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Refuse
from support.use_chat import Page

pytestmark = pytest.mark.servers
SORRY = "Bitte <später> wieder."


@pytest.fixture
def framework():
    return "flask"


@pytest.fixture(scope="module", params=[6, 7])
def page(request):
    with Page(request.param) as page:
        yield page


@pytest.mark.parametrize(
    ("text", "dollars", "error"),
    [
        ("Hi", 0, "limit_reached"),
        ("Hi", 1, "LimitExceededError"),
        ("Darn", 1, "GuardrailError"),
        ("Unwelcome", 1, "refused"),
    ],
)
def test_the_error_has_the_message(page, serve, stack, store, text, dollars, error):
    def look() -> str:
        return "Seen."

    def polite(query):
        if query == "Darn":
            raise Block("SECRET", message=SORRY)

    def authorize(request, thread_id):
        if text == "Unwelcome" and request.method == "POST":
            raise Refuse(SORRY)
        return "ann"

    limits = [Limit(cost=dollars, per="month", message=SORRY)]
    runtime = stack.enter_context(Runtime(store, limits=limits))
    model = ScriptedModel(call("look"), usage=Usage(0, 1), price=Price(input=0, output=1e6))
    agent = Agent("a", model=model, tools=[look], input_guardrails=[polite], runtime=runtime)
    page.open(serve(agent, ai_sdk=True, authorize=authorize))
    page.send(text)
    assert json.loads(page.error) == {"error": error, "message": SORRY}
