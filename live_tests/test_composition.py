"""A pipeline and a branch on a real model."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import pytest

from agents_sync import Agent, Branch, Completed, ModelCallCompleted, Skill, SkillStarted, Token
from support.provider_server import client_for

# The limit covers the download.
pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

QUESTION = "What is the capital of France?"


@dataclass
class Capital:
    city: Literal["London", "Paris", "Rome"]


@pytest.fixture
def model(small_model):
    return client_for("ollama", small_model.url, small_model.model, temperature=0, max_tokens=60)


def text_of(name, events):
    return "".join(e.text for e in events if isinstance(e, Token) and e.agent_id == name)


def test_a_pipeline_streams_each_step_and_sums_their_usage(model):
    extract = Agent("extract", model=model, prompt="Name the city.", output_type=Capital)
    *events, outcome = (Agent("answer", model=model) | extract).session(QUESTION).iter_events()
    assert isinstance(outcome, Completed), outcome
    speakers = groupby((e.agent_id, e.path) for e in events if isinstance(e, Token))
    assert [speaker for speaker, _ in speakers] == [("answer", ("0",)), ("extract", ("1",))]
    assert "Paris" in text_of("answer", events)
    assert outcome.output == Capital("Paris")
    calls = [event.usage for event in events if isinstance(event, ModelCallCompleted)]
    assert outcome.usage.output_tokens == sum(usage.output_tokens for usage in calls) > 0


def test_a_branch_follows_the_models_choice(model):
    city = Literal["London", "Paris", "Rome"]
    pick = Skill("pick", implemented_by=lambda capital: capital.city)
    source = Agent("choose", model=model, output_type=Capital) | Agent(
        "pick", skills=[pick], input_type=Capital, output_type=city
    )
    guides = {name: Agent(name, model=model) for name in ("London", "Paris", "Rome")}
    *events, outcome = Branch(source, guides, pass_input=True).session(QUESTION).iter_events()
    assert isinstance(outcome, Completed), outcome
    started = [event.agent_id for event in events if isinstance(event, SkillStarted)]
    assert [name for name in started if name in guides] == ["Paris"]
    assert outcome.output == text_of("Paris", events)
