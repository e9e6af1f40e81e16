import dataclasses
import json
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import pytest
from dataclasses_json import DataClassJsonMixin
from hypothesis import given, settings
from hypothesis import strategies as st

import agents_sync as a
from agents_sync import Event, InputError, OutputError, Usage

WHERE = {"agent_id": "a", "run_id": "r", "path": ("0", "x")}
CALL = {"call_id": "c", "tool_name": "t"}
USAGE = Usage(4, 3, 2, 1)
PENDING = a.Pending(id="p", kind="question", agent_id="a", path=("0",), question={"n": ["1"]})

# A stored name is for ever.
SAMPLES = {
    "skill_started": a.SkillStarted(skill_name="s", effective_prompt="p", **WHERE),
    "skill_completed": a.SkillCompleted(skill_name="s", usage=USAGE),
    "model_call_started": a.ModelCallStarted(task_id="t", attempt=2),
    "token": a.Token(text="é\r\n\u2028\x1b\udc80", **WHERE),
    "thinking_delta": a.ThinkingDelta(text="t"),
    "tool_call_started": a.ToolCallStarted(**CALL),
    "tool_call_arguments_delta": a.ToolCallArgumentsDelta(call_id="c", delta_json='{"a'),
    "tool_call_ready": a.ToolCallReady(arguments={"a": ["1", 1.0]}, **CALL),
    "tool_call_finished": a.ToolCallFinished(arguments={}, result=None, is_error=True, **CALL),
    "web_search_started": a.WebSearchStarted(search_id="s", query="q"),
    "web_search_finished": a.WebSearchFinished(search_id="s", urls=("https://example.com",)),
    "subagent_started": a.SubagentStarted(child="c"),
    "nested": a.Nested(child="c", event=a.Nested(child="d", event=a.Token(text="t", **WHERE))),
    "run_started": a.RunStarted(seq=1, time=1.5, **WHERE),
    "run_queued": a.RunQueued(),
    "steered": a.Steered(message_id="m"),
    "message_appended": a.MessageAppended(message_id="m", hidden=True),
    "thread_rewound": a.ThreadRewound(turns=2),
    "history_compacted": a.HistoryCompacted(
        reason="policy", left_out=4, tokens_before=90, tokens_after=30
    ),
    "run_resumed": a.RunResumed(),
    "run_recovered": a.RunRecovered(),
    "model_call_completed": a.ModelCallCompleted(
        model="m", attempts=1, tool_calls=2, usage=USAGE, estimated_cost=0.25
    ),
    "tool_executed": a.ToolExecuted(duration=0.5, outcome="asked", **CALL),
    "handed_off": a.HandedOff(source="a", target="b"),
    "guardrail_blocked": a.GuardrailBlocked(guardrail="g", phase="input"),
    "subagent_ended": a.SubagentEnded(child="c", status="failed", duration=1.0),
    "task_failed": a.TaskFailed(task="model-0", error_type="KeyError"),
    "run_completed": a.RunCompleted(),
    "run_suspended": a.RunSuspended(),
    "run_failed": a.RunFailed(error_type="KeyError"),
    "run_cancelled": a.RunCancelled(),
    "run_timed_out": a.RunTimedOut(),
    "completed": a.Completed(output={"a": [1]}, usage=USAGE, finish_reason="length"),
    "failed": a.Failed(cause=a.ProviderError("Down.")),
    "suspended": a.Suspended(pending=(PENDING,)),
    "cancelled": a.Cancelled(partial_text="It"),
    "live_gap": a.LiveGap(dropped=3),
    "disconnected": a.Disconnected(
        last_seq=2, reason=a.DisconnectReason.REPLAY_FAILED, error=a.StoreError("Gone.")
    ),
}


def test_every_kind_has_a_sample():
    kinds = [getattr(a, name) for name in a.__all__]
    named = {k for k in kinds if isinstance(k, type) and issubclass(k, Event) and k.name}
    assert named == {type(event) for event in SAMPLES.values()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_each_is_frozen_and_round_trips_through_one_ascii_line(name):
    event = SAMPLES[name]
    text = event.to_json()
    assert text.isascii() and text.isprintable()
    assert json.loads(text) == event.to_dict()
    assert (event.to_dict()["type"], event.to_dict()["version"]) == (f"agent.{name}", 1)
    assert repr(Event.from_json(text)) == repr(Event.from_json(text.encode())) == repr(event)
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.run_id = "other"


KEYS = st.sampled_from(["type", "event", "output", "seq", "a"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.sampled_from(["", "1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=60)
@given(DATA)
def test_users_data_is_never_coerced(data):
    for event in (
        a.UserEvent(name="my.event", version=2, payload=data, seq=1),
        a.UserProgress(name="my.event", version=2, payload=data),
        a.ToolCallFinished(arguments={"a": data}, result=data, **CALL),
        a.Suspended(pending=(dataclasses.replace(PENDING, question=data, arguments={"a": data}),)),
        a.Completed(output=data),
    ):
        assert repr(Event.from_json(event.to_json())) == repr(event)


TEXT = st.text('a"\\\né😀', max_size=4)
NUMBER = st.integers(0, 2**40)


def values(form):
    """A strategy for a field's declared type."""
    inner = get_args(form)
    if form in (str, int, float, Any):
        return {str: TEXT, int: NUMBER, float: st.floats(0, 2e9), Any: DATA}[form]
    if dataclasses.is_dataclass(form):
        return instances(form)
    if get_origin(form) in (Union, UnionType):
        return st.one_of(map(values, inner))
    if get_origin(form) is tuple:
        return st.lists(values(inner[0]), max_size=2).map(tuple)
    if get_origin(form) is dict:
        return st.dictionaries(KEYS, DATA, max_size=2)
    return values(Any) if isinstance(form, TypeVar) else st.from_type(form)


def instances(kind):
    hints = get_type_hints(kind)
    return st.builds(kind, **{f.name: values(hints[f.name]) for f in dataclasses.fields(kind)})


def without_omitted(data, value):
    """`data` less the fields of `value` that our form leaves out while they have their default."""
    if not dataclasses.is_dataclass(value):
        return data
    return {
        field.name: without_omitted(data[field.name], each)
        for field in dataclasses.fields(value)
        if (each := getattr(value, field.name)) != field.default or not field.metadata
    }


# The other three hold an exception or an event of any kind, which dataclasses-json cannot write.
@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"failed", "disconnected", "nested"}))
@settings(max_examples=10)
@given(data=st.data())
def test_the_json_is_what_dataclasses_json_writes_and_reads(name, data):
    event = data.draw(instances(kind := type(SAMPLES[name])))
    ours = event.to_dict()
    assert (ours.pop("type"), ours.pop("version")) == (kind.name, kind.version)
    theirs = without_omitted(DataClassJsonMixin.to_dict(event, encode_json=True), event)
    assert json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)
    assert Event.from_json(json.dumps({**theirs, "type": kind.name, "version": 1})) == event


def test_a_typed_output_becomes_plain_data():
    bounds = dataclasses.make_dataclass("Bounds", ["low", "high", "step"])(1, float("inf"), None)
    assert a.Completed(output=[bounds]).to_dict()["output"] == [
        {"low": 1, "high": "Infinity", "step": None}
    ]
    with pytest.raises(OutputError, match="has no JSON form"):
        a.Completed(output=object()).to_json()


def test_a_foreign_exception_comes_back_as_a_stand_in():
    cause = Event.from_json(a.Failed(cause=SystemExit("Bye.")).to_json()).cause
    assert (type(cause).__name__, str(cause)) == ("SystemExit", "Bye.")
    assert isinstance(cause, a.AgentsError)


def test_a_field_from_a_later_release_is_ignored():
    text = json.dumps({**SAMPLES["token"].to_dict(), "new": 1})
    assert Event.from_json(text) == SAMPLES["token"]


def changed(name, **fields):
    return json.dumps({**SAMPLES[name].to_dict(), **fields})


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "{}",
        b"\xff",
        "[" * 100_000,
        '{"type": "agent.token", "version": 1}',
        changed("token", version=2),
        changed("token", type="agent.new"),
        changed("token", attempt=3.9),
        changed("tool_call_finished", is_error="false"),
    ],
    ids=lambda text: ascii(text[-20:]),
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="not the JSON form of an event"):
        Event.from_json(text)
