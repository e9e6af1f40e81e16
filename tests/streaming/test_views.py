"""`iter_text` and `iter_partial`: what of a stream counts as the answer."""

import asyncio
import json
import threading
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agents_sync import (
    Agent,
    AskAgain,
    Block,
    GuardrailError,
    InputError,
    OutputError,
    ProviderError,
    Retry,
    RunCancelledError,
    Runtime,
    ThinkingDelta,
    Token,
)
from agents_sync.codec import jsonable
from agents_sync.model import ThinkingChunk
from agents_sync.streaming import views
from agents_sync.testing import ScriptedModel, call
from compat_tests.compositions import OPERATORS, AgentPlan, At, World
from support.consumers import playing
from support.waiting import PATIENCE


class Ticket(BaseModel):
    title: str
    urgency: int = 0


def says(*replies, name="a", **options):
    return Agent(name, model=ScriptedModel(*replies), **options)


def lookup() -> str:
    return "found"


@pytest.fixture(params=["sync", "async"])
def read(request):
    """Reads a session's view by name, into `into`."""

    def read(session, view, into=None, **options):
        items = [] if into is None else into

        async def collect():
            async for item in getattr(session, f"aiter_{view}")(**options):
                items.append(item)

        if request.param == "async":
            asyncio.run(collect())
        else:
            items.extend(getattr(session, f"iter_{view}")(**options))
        return items

    return read


# A wrap's prompt


def teacher(*pieces):
    return playing(ThinkingChunk("Hm."), "Secret ", "prompt.", *pieces)


WRAPS = {
    "plain": lambda student: teacher().wrap(student),
    "twice": lambda student: teacher().wrap(teacher()).wrap(student),
    "a wrapped student": lambda student: teacher().wrap(teacher().wrap(student)),
    "a pipeline teaches": lambda student: (teacher() | teacher()).wrap(student),
    "a handoff teaches": lambda student: says(
        call("transfer_to_a"), name="desk", handoffs=[teacher()]
    ).wrap(student),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_every_view_leaves_a_wraps_prompt_out_of_the_answer(wrap, read):
    def session():
        return WRAPS[wrap](playing("An ", "answer.")).session("Hi")

    assert read(session(), "text", separator="|") == ["An ", "answer."]
    assert read(session(), "partial") == ["An ", "An answer."]
    written = list(session().observe(Token, ThinkingDelta))
    assert [each.text for each in written if not each.is_prompt] == ["An ", "answer."]
    assert {each.text for each in written if each.is_prompt} == {"Hm.", "Secret ", "prompt."}


def test_a_cancelled_prompt_is_no_partial_answer():
    began = threading.Event()
    with Runtime("memory://") as runtime:
        wrap = teacher(began.set, threading.Event()).wrap(playing("An answer."))
        session = wrap.with_runtime(runtime).stream("Hi", thread_id="t")
        assert began.wait(PATIENCE)
        session.cancel()
        assert list(session.iter_events())[-1].partial_text == ""
        assert [message.text for message in runtime.history("t")] == ["Hi"]


def test_a_student_that_does_not_stream_still_gives_its_answer(read):
    wrap = teacher().wrap(playing("An ", "answer.", streaming=False))
    assert read(wrap.session("Hi"), "text") == ["An answer."]


# The separator


def test_the_separator_goes_between_model_calls_that_wrote_something(read):
    def session():
        replies = call("lookup"), ["Let me ", "look.", call("lookup")], call("lookup"), "Got it."
        return says(*replies, tools=[lookup]).session("Hi")

    assert "".join(read(session(), "text")) == "Let me look.\n\nGot it."
    assert read(session(), "text", separator="") == ["Let me ", "look.", "Got ", "it."]


def test_the_separator_goes_between_attempts(read):
    flaky = says(["Cut", ProviderError("Reset.")], "Whole", middleware=[Retry(delay=0)])
    session = (says("Notes") | flaky).session("Hi")
    assert "".join(read(session, "text", separator="|")) == "Cut|Whole"


# Drafts

PIECES = ['{"ti', 'tle": "Bro', 'ken", "urgency": 1', "2", "}"]
DRAFTS = [{"title": "Bro"}, {"title": "Broken"}, {"title": "Broken", "urgency": 12}]


@pytest.fixture
def every_token(monkeypatch):
    """Read a draft at each token, however short."""
    monkeypatch.setattr(views, "_GROWTH", 0)


@pytest.mark.parametrize(
    ("before", "after"),
    [("", ""), ("```json\n", "\n```"), ("Here it is:\r\n", "\r\nAnything else?")],
)
def test_drafts_grow_and_never_show_half_a_key_or_number(read, every_token, before, after):
    agent = playing(before, *PIECES, after, output_type=Ticket)
    assert read(agent.session("Hi"), "partial") == DRAFTS


@pytest.mark.parametrize(
    ("output_type", "pieces", "drafts"),
    [
        (list[str], ['{"val', 'ue": ["a', 'b", "c', '"]}'], [["a"], ["ab", "c"]]),
        (int, ['{"value": 1', "2", "}"], [12]),
        (bool, ['{"value": fa', "lse}"], [False]),
        (Ticket | None, ['{"value": nu', "ll}"], [None]),
    ],
)
def test_a_boxed_answer_comes_without_its_box(read, every_token, output_type, pieces, drafts):
    assert read(playing(*pieces, output_type=output_type).session("Hi"), "partial") == drafts


def test_the_last_item_is_the_validated_answer(read):
    agent = playing('{"title": "A"', "}", output_type=Ticket)
    assert read(agent.session("Hi"), "partial") == [{"title": "A"}, {"title": "A", "urgency": 0}]


def refuse_old(ticket):
    if ticket.title == "Old":
        raise AskAgain("Once more.")


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (['{"title": "Old', ProviderError("Reset.")], {"middleware": [Retry(delay=0)]}),
        (['{"title": "Old'], {}),
        (['{"title": "Old"}'], {"output_guardrails": [refuse_old], "hold_output": False}),
        (['{"title": "Old', call("lookup")], {"tools": [lookup]}),
    ],
    ids=["retry", "invalid", "refused", "tool call"],
)
def test_a_new_attempt_starts_afresh(read, every_token, first, options):
    agent = says(first, PIECES, output_type=Ticket, **options)
    assert read(agent.session("Hi"), "partial") == [{"title": "Old"}, *DRAFTS]


def test_held_output_shows_nothing_that_a_guardrail_refuses_rewrites_or_blocks(read):
    def block(ticket):
        raise Block("No.")

    def session(*guardrails):
        options = {"output_type": Ticket, "output_guardrails": guardrails, "hold_output": True}
        return says(['{"title": "Old', '"}'], PIECES, **options).session("Hi")

    assert "Old" not in str(read(session(refuse_old), "partial"))
    assert read(session(lambda _: Ticket(title="New")), "partial") == [Ticket(title="New").__dict__]
    with pytest.raises(GuardrailError):
        read(session(block), "partial", drafts := [])
    assert drafts == []


def test_only_members_of_the_answers_type_give_drafts(read, every_token):
    helper = says('{"title": "Inner"}', name="helper", output_type=Ticket, description="Helps.")
    first = says('{"value": ["Not a ticket"]}', output_type=list[str])
    last = says(
        call("helper", task="Help."),
        PIECES,
        input_type=list[str],
        output_type=Ticket,
        subagents=[helper],
    )
    assert read((first | last).session("Hi"), "partial") == DRAFTS
    assert helper.model.requests


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda kind: str(kind()))
def test_in_every_composition_the_last_item_is_the_answer(read, operator):
    plan = operator(AgentPlan(), AgentPlan())
    drafts = read(plan.build(World(), "root").session("hello"), "partial")
    assert drafts[-1] == jsonable(plan.expect(At(), "hello")[0])


def test_a_repeated_request_gives_its_answer_once(read):
    with Runtime("memory://") as runtime:
        agent = says(PIECES, output_type=Ticket, runtime=runtime)
        agent.invoke("Hi", thread_id="t", request_id="r")
        assert read(agent.session("Hi", thread_id="t", request_id="r"), "partial") == DRAFTS[-1:]


def test_it_raises_what_result_would(read):
    failing = playing(*PIECES[:2], ProviderError("Down."), output_type=Ticket)
    with pytest.raises(ProviderError, match="Down"):
        read(failing.session("Hi"), "partial", drafts := [])
    assert drafts == DRAFTS[:1]
    with pytest.raises(InputError):
        read(failing.session(" "), "partial")
    (cancelled := failing.session("Hi")).cancel()
    with pytest.raises(RunCancelledError):
        read(cancelled, "partial")


@pytest.mark.parametrize(
    "text",
    ["[" * 5000, '{"title": "\ud83d', '{"a": NaN, ', '{"a": ' + "9" * 9000 + ",", "{]"],
    ids=["deep", "surrogate", "nan", "huge", "broken"],
)
def test_text_that_cannot_be_read_gives_no_draft_and_no_error_of_its_own(read, text):
    with pytest.raises(OutputError, match="no usable Ticket"):
        read(playing(text, output_type=Ticket).session("Hi"), "partial")


def test_leaving_cancels_the_run():
    session = playing(*PIECES[:2], threading.Event(), output_type=Ticket).session("Hi")
    assert next(session.iter_partial()) == DRAFTS[0]
    assert session.status == "cancelled"


def is_beginning(draft, whole):
    if isinstance(whole, dict):
        return all(key in whole and is_beginning(draft[key], whole[key]) for key in draft)
    if isinstance(whole, list):
        return len(draft) <= len(whole) and all(map(is_beginning, draft, whole))
    return whole.startswith(draft) if isinstance(whole, str) else draft == whole


TEXT = st.text('a1.-e"\\\n{é😀', max_size=4)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(DATA, st.booleans())
def test_cut_anywhere_a_draft_is_a_beginning_of_the_answer(value, ascii_only):
    text = json.dumps({"value": value}, ensure_ascii=ascii_only)
    drafts = [d for n in range(len(text) + 1) for d in views._partial_json(text[:n], boxed=True)]
    assert drafts[-1] == value
    assert all(is_beginning(earlier, later) for earlier, later in pairwise(drafts))


def test_the_text_that_is_parsed_grows_linearly(monkeypatch):
    parsed, parse = [], views.from_json
    monkeypatch.setattr(views, "_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(
        views, "from_json", lambda text, **rest: (parsed.append(len(text)), parse(text, **rest))[1]
    )
    agent = playing('{"title": "', *["word"] * 10_000, '"}', output_type=Ticket)
    assert len(list(agent.session("Hi").iter_partial())) > 100
    assert sum(parsed) < 40 * 40_000
