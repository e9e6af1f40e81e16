"""Each shortcut that is there for speed gives what the ordinary way would."""

import copy
import dataclasses
import inspect
import json
import pickle
import signal
import subprocess
import sys
from typing import get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_sync import Token
from agents_sync.agent.tools.arguments import ModelArguments, PlainArguments
from agents_sync.codec import explain
from agents_sync.frozen import copy_with, frozen
from support.processes import run_python

NAMES = st.sampled_from(["a", "b", "model_config", "type", "_x"])
PARAMETERS = st.sampled_from(
    [(form, default) for form in (str, int, float, bool) for default in (..., form(), form(2))]
)
VALUES = st.sampled_from([None, 1, 2.0, 2.5, "3", "x", "true", True, [], {}, "", 10**30])


def reading(form, text):
    try:
        return repr(form.read(text))
    except ValueError as error:
        return sorted(explain(error).split("; "))


@settings(max_examples=150)
@given(st.dictionaries(NAMES, PARAMETERS), st.dictionaries(NAMES, VALUES, max_size=3) | VALUES)
def test_plain_arguments_are_read_as_a_pydantic_model_reads_them(parameters, written):
    assert PlainArguments.can_take(parameters)
    plain, model = PlainArguments(parameters), ModelArguments(parameters)
    assert json.dumps(plain.schema()) == json.dumps(model.schema())
    for text in (json.dumps(written), json.dumps(json.dumps(written))):
        assert reading(plain, text) == reading(model, text)


def define(decorator):
    @decorator
    class Place:
        x: int
        hidden: int = dataclasses.field(default=0, repr=False, compare=False)

    @decorator
    class Point(Place):
        tags: list = dataclasses.field(default_factory=list, hash=False)
        _: dataclasses.KW_ONLY
        label: "Token | str" = ""
        size: int = dataclasses.field(default=0, init=False)
        seen: tuple = dataclasses.field(default_factory=tuple, init=False)

        def __post_init__(self):
            object.__setattr__(self, "size", len(self.tags))

    return Point


def result(action):
    try:
        return repr(action())
    except (TypeError, AttributeError) as error:
        return repr(error)


@pytest.mark.parametrize("slots", [False, True])
def test_a_frozen_class_behaves_as_a_frozen_dataclass(slots):
    def behaviour(kind):
        signature = str(inspect.signature(kind))  # Before any instance has been made.
        values = [kind(1), kind(1, 5), kind(1, tags=[2], label="a"), kind(2), (1, [])]
        actions = [
            kind,
            lambda: get_type_hints(kind.__init__),
            lambda: kind(1, 2, [], "a"),
            lambda: kind(1, size=2),
            lambda: setattr(values[0], "x", 3),
            lambda: delattr(values[0], "x"),
            lambda: values[0].tags is values[1].tags,
            lambda: copy.deepcopy(values[2]),
            lambda: dataclasses.replace(values[2], tags=[]),
            lambda: dataclasses.make_dataclass("Own", [("y", int, 1)], bases=(kind,), frozen=True)(
                7
            ),
            lambda: dataclasses.make_dataclass("Thawed", [], bases=kind.__bases__),
        ]
        pairs = [(repr(a), a == b, hash(a)) for a in values[:-1] for b in values]
        return signature, kind.__match_args__, pairs, [result(each) for each in actions]

    ours, theirs = frozen(slots=slots), dataclasses.dataclass(frozen=True, slots=slots)
    assert behaviour(define(ours)) == behaviour(define(theirs))


def test_a_first_instance_does_not_change_how_ctrl_c_ends_the_program():
    program = """
        import atexit
        from agents_sync import Cancelled

        atexit.register(Cancelled)
        raise KeyboardInterrupt
    """
    assert run_python(program, check=False).returncode == -signal.SIGINT


def test_a_quick_copy_is_what_replace_gives():
    token = Token(text="a", run_id="r")
    changed = copy_with(token, text="b")
    assert changed == dataclasses.replace(token, text="b") != token
    assert pickle.loads(pickle.dumps(changed)) == copy.deepcopy(changed) == changed


def test_a_plain_agent_imports_no_more_than_it_uses():
    program = """
import sys
from agents_sync import Agent
from agents_sync.testing import ScriptedModel, call

def look(key: str, times: int = 1) -> str:
    return key

Agent("a", model=ScriptedModel(call("look", key="k"), "Done."), tools=[look]).invoke("Go.")
print(*sys.modules)
"""
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "agents_sync.agent.loop" in imported
    unused = [
        "pydantic",
        "asyncio",
        "sqlite3",
        "agents_sync.store.sql.store",
        "agents_sync.compose.graph",
    ]
    assert imported.isdisjoint([*unused, "agents_sync.conversations.relay.relay"])
