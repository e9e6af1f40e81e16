"""Small members and types for tests of composition."""

from enum import Enum, Flag
from typing import TypedDict

import pytest

from agents_sync import Agent, Answer, RunSuspendedError, Skill
from agents_sync.testing import ScriptedModel


class Size(Enum):
    S = "s"
    L = "l"


class Right(Flag):
    READ = 1
    WRITE = 2


class Named(TypedDict):
    name: str


class Person(Named):
    age: int


def code(name, function=lambda value: value, takes=str, gives=str, **options):
    skill = Skill(name, implemented_by=function)
    return Agent(name, skills=[skill], input_type=takes, output_type=gives, **options)


def says(name, *replies, **options):
    return Agent(name, model=ScriptedModel(*replies), **options)


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def suspend(runnable, input):
    """Start thread "t", and return a reply to each question that it then waits for."""
    with pytest.raises(RunSuspendedError) as caught:
        runnable.invoke(input, thread_id="t")
    return [Answer.reply(item.id, "yes") for item in caught.value.pending]
