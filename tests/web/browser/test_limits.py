"""The page shows a refusal's message as text, and does not ask again by itself."""

import pytest

from agents_sync import Agent, Block, Limit, Runtime
from agents_sync.testing import ScriptedModel

pytestmark = pytest.mark.browser

SORRY = "Come back <b>tomorrow</b>."


def test_a_limits_message_is_shown_once_and_the_text_comes_back(stack, store, chat_with):
    asked = []
    limit = Limit(turns=lambda tenant_id: asked.append(tenant_id) or 0, per="day", message=SORRY)
    runtime = stack.enter_context(Runtime(store, limits=[limit]))
    chat = chat_with(Agent("a", model=ScriptedModel(), runtime=runtime))
    chat.say("Kettle")
    chat.expect(".notice").to_contain_text(SORRY)
    chat.expect(chat.box).to_have_value("Kettle")
    assert asked == ["ann"]


def test_a_blocks_message_is_shown(make_agent, chat_with):
    def block(text):
        raise Block("Rude.", message=SORRY)

    chat = chat_with(make_agent(input_guardrails=[block]))
    chat.say("Darn")
    chat.expect(".notice").to_contain_text(SORRY)
