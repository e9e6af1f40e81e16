"""Sources: numbered for the model, cited by it, and kept with the answer."""

import json
import re
import threading
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Completed,
    Event,
    File,
    KeepRecent,
    Message,
    Parallel,
    ProviderError,
    Runtime,
    Source,
    Summarize,
    tool,
)
from agents_sync.model import EndChunk
from agents_sync.model.citations import numbers_in
from agents_sync.testing import ScriptedModel, call

PAGE = Source("A page", "https://example.org/page")
T = {"thread_id": "t"}


def article(name):
    return Source(name, f"https://example.com/{name}", f"All about {name}.")


def search(words: str):
    """Search the articles."""
    return [article(word) for word in words.split()]


def agent(*replies, name="a", tools=(search,), **options):
    return Agent(name, model=ScriptedModel(*replies), tools=list(tools), **options)


def find(words):
    return call("search", words=words)


def listed(sources):
    return [(each.number, each.title) for each in sources]


def cited_by(session):
    session.result()
    assert session.messages[-1].sources == session.sources
    return listed(session.sources)


def last_result(model):
    return model.requests[-1].messages[-1].tool_results[0].content


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


def test_the_model_reads_sources_numbered_and_the_answer_has_those_that_it_cites():
    model = ScriptedModel(find("x y z"), "Z [3], and x [1][3]. Not [4] or [0].")
    session = Agent("a", model=model, tools=[search]).session("Go.")
    assert cited_by(session) == [(3, "z"), (1, "x")]
    assert session.sources == (article("z"), article("x"))
    request, _, content = last_result(model).partition("\n")
    assert "cite its number, as in [1]" in request
    x = {"cite": "[1]", "title": "x", "url": "https://example.com/x", "text": "All about x."}
    assert json.loads(content)[0] == x
    assert listed(session.messages[2].tool_results[0].sources) == [(1, "x"), (2, "y"), (3, "z")]
    outcome = Completed(output="", sources=session.sources)
    assert listed(Event.from_json(outcome.to_json()).sources) == [(3, "z"), (1, "x")]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("days[2].", [2]),
        ("[2][1] [2]", [2, 1]),
        ("[1, 3;4]", [1, 3, 4]),
        ("a [1-3] [5 – 6]", [1, 2, 3, 5, 6]),
        (r"[^1] [Source 2] 【3†title】 \[4\] [5](https://example.com)", [1, 2, 3, 4, 5]),
        ("`rows[1]` and\n```\nrows[2]\n```\n[3] ```rows[4]", [3]),
        ("[1-100] [1.5] [1st] [] [3-1]", []),
        ('{"counts": [1], "why": "So it says [2]."}', [2]),
        pytest.param("[1" * 50_000 + "[" + "9" * 5000 + "] `" + " [7]", [7], id="long"),
    ],
)
def test_citations_are_read_as_models_write_them(text, numbers):
    assert numbers_in(text) == numbers


@dataclass
class Found:
    best: Source


@pytest.mark.parametrize(
    "shape",
    [
        lambda each: each,
        lambda each: iter([each, each]),
        lambda each: {"hits": {each}, "file": File(b"a,b", "text/csv", "a.csv")},
        Found,
    ],
)
@pytest.mark.parametrize("timeout", [None, 30])
def test_a_source_may_be_anywhere_in_a_result(shape, timeout):
    look = tool(lambda: shape(article("x")), name="look", description="Look.", timeout=timeout)
    session = agent(call("look"), "So [1], not [2].", tools=[look]).session("Go.")
    assert cited_by(session) == [(1, "x")]


def test_fields_may_be_null_blank_or_lazy():
    from django.utils.functional import lazystr

    source = Source(lazystr("Returns "), lazystr("/help/1"), None)
    assert json.dumps([source.title, source.url, source.text]) == '["Returns", "/help/1", ""]'
    assert Source("a", "").url is None


def test_a_result_that_the_model_never_read_cannot_be_cited():
    def look():
        """Look."""
        return [article("x"), object()]

    broken = tool(look, on_error=lambda error, call: "It failed.")
    assert cited_by(agent(call("look"), "So [1].", tools=[broken]).session("Go.")) == []


def test_brackets_in_plain_text_are_not_sources():
    def look():
        """Look."""
        return "A footnote [1]."

    session = agent(find("x"), call("look"), "Done.", tools=[search, look]).session("Go.")
    assert cited_by(session) == []
    assert session.messages[-2].tool_results[0].sources == ()


def test_numbers_last_across_calls_turns_and_processes(url):
    with Runtime(url) as runtime:
        first = agent([find("x y"), find("y z")], "[2] [3]", runtime=runtime)
        assert cited_by(first.session("Go.", **T)) == [(2, "y"), (3, "z")]
    with Runtime(url) as runtime:
        second = agent(find("w x"), "[4] [1]", "Still [2].", runtime=runtime)
        assert cited_by(second.session("More.", **T)) == [(4, "w"), (1, "x")]
        assert cited_by(second.session("Again.", request_id="r", **T)) == [(2, "y")]
        repeated = second.session("Again.", request_id="r", **T)
        assert (repeated.result(), listed(repeated.sources)) == ("Still [2].", [(2, "y")])
        assert runtime.history("t")[-1].sources == (article("y"),)


def test_numbers_last_in_a_history_that_the_caller_keeps():
    helper = agent(find("x"), "Yes.", find("y"), "[1] [2]")
    first = helper.session("Go.")
    first.result()
    history = json.loads(json.dumps([each.to_dict() for each in first.messages]))
    assert cited_by(helper.session("More.", history=history)) == [(1, "x"), (2, "y")]


def test_calls_that_run_at_once_get_different_numbers():
    together = threading.Barrier(4, timeout=30)

    def slow(word: str):
        """Search."""
        together.wait()
        return [article(word), article("common")]

    calls = [call("slow", word=word) for word in "wxyz"]
    session = agent(calls, "[1-9]", tools=[slow], parallel_tools=True).session("Go.")
    numbers, titles = zip(*cited_by(session), strict=True)
    assert (numbers, set(titles)) == ((1, 2, 3, 4, 5), {*"wxyz", "common"})


@pytest.mark.parametrize("summarizes", [False, True])
def test_a_compacted_source_keeps_its_number(runtime, summarizes):
    policy = Summarize(200, ScriptedModel(lambda _: "X [1].")) if summarizes else KeepRecent(200)
    model = ScriptedModel(find("x"), "[1]", *["Long. " * 60] * 4, find("y"), "[1] [2]")
    helper = Agent("a", model=model, tools=[search], compaction=policy, runtime=runtime)
    for _ in range(5):
        helper.invoke("Go.", **T)
    assert cited_by(helper.session("Last.", **T)) == [(1, "x"), (2, "y")]
    assert "All about x" not in repr(model.requests[-1].messages)


def as_subagent(inner, runtime):
    def relay(request):
        last = request.messages[-1]
        if not last.tool_results:
            return call(inner.name, task="Look.")
        return last.tool_results[0].content.splitlines()[-1]

    return agent(relay, name="boss", tools=[], subagents=[inner], runtime=runtime)


def in_pipeline(inner, runtime):
    inner = inner.replace(runtime=runtime)
    copy = agent(lambda request: request.messages[-1].text, name="writer", runtime=runtime)
    return inner | copy


def alone(inner, runtime):
    return inner.replace(runtime=runtime)


@pytest.mark.parametrize("place", [alone, as_subagent, in_pipeline])
def test_numbers_last_through_recovery_regeneration_and_later_turns(url, place):
    def session(start, *replies):
        with Runtime(url) as runtime:
            return cited_by(start(place(agent(*replies), runtime)))

    with pytest.raises(ProviderError):
        session(lambda it: it.session("Go.", **T), find("x y"), ProviderError("Down."))
    recovered = session(lambda it: it.recover_session("t"), find("z y"), "So [2] [3] [9].")
    assert recovered == [(2, "y"), (3, "z")]
    assert session(lambda it: it.regenerate_session("t"), "So [2] [3].") == recovered
    later = session(lambda it: it.session("More.", **T), find("w y"), "So [4] [2].")
    assert later == [(4, "w"), (2, "y")]


def test_a_parent_is_told_what_a_subagent_cited_and_cannot_cite_the_rest():
    inner = agent(find("x y"), ["It is y [3].", EndChunk(None, "stop", sources=(PAGE,))])
    model = ScriptedModel(find("own"), call("a", task="Look."), "[1] [2] [3] [4]")
    boss = Agent("boss", model=model, tools=[search], subagents=[inner])
    assert cited_by(boss.session("Go.")) == [(1, "own"), (3, "y"), (4, "A page")]
    assert last_result(model).endswith("[3] is 'y'. [4] is 'A page'.\nIt is y [3].")


def test_an_agent_that_a_tool_invokes_shares_the_numbers():
    inner = agent(find("y"), "It is y [2].")

    def ask():
        """Ask."""
        return {"report": inner.invoke("Look.")}

    session = agent(find("x"), call("ask"), "[2] [1]", tools=[search, ask]).session("Go.")
    assert cited_by(session) == [(2, "y"), (1, "x")]


def test_a_composition_cites_what_is_still_in_its_output():
    def searching(text):
        return agent([text, EndChunk(None, "stop", sources=(PAGE,))], name="web")

    both = Parallel(agent(find("x"), "X [1]."), searching('It is "so".'))
    assert cited_by(both.session("Go.")) == [(1, "x"), (None, "A page")]
    assert cited_by((searching("Notes.") | agent("Other words.")).session("Go.")) == []


def test_a_member_cannot_cite_what_it_never_read():
    pipeline = agent(find("x y"), "X [1].") | agent("X [1], and a footnote [2].", name="writer")
    assert cited_by(pipeline.session("Go.")) == [(1, "x")]


def test_the_target_of_a_handoff_cites_what_was_found_before_it():
    target = agent(find("y"), "[1] [2]", name="billing")
    front = agent(find("x"), call("transfer_to_billing"), handoffs=[target])
    assert cited_by(front.session("Go.")) == [(1, "x"), (2, "y")]


def test_a_typed_answer_cites_only_in_its_texts():
    @dataclass
    class Answer:
        counts: list[int]
        why: str

    reply = '```json\n{"counts": [1], "why": "See [2]."}\n```'
    assert cited_by(agent(find("x y"), reply, output_type=Answer).session("Go.")) == [(2, "y")]


def test_a_rewritten_answer_cites_what_is_left_of_it():
    def censor(answer: str):
        return re.sub(r"Secret \[\d\]", "", answer)

    helper = agent(find("x y"), "Secret [1]. Open [2].", output_guardrails=[censor])
    assert cited_by(helper.session("Go.")) == [(2, "y")]


def test_a_stopped_answer_keeps_what_it_had_cited(runtime):
    helper = agent(find("x y"), ["So [2].", threading.Event()], runtime=runtime)
    with helper.session("Go.", **T) as session:
        texts = session.iter_text()
        assert next(texts) == "So [2]."
        session.cancel()
    assert session.sources == ()
    assert listed(runtime.history("t")[-1].sources) == [(2, "y")]


def test_a_message_with_no_sources_stores_nothing_of_them():
    session = agent(call("search", words=""), "None [1].").session("Go.")
    assert cited_by(session) == []
    assert "sources" not in json.dumps(list(map(Message.to_dict, session.messages)))
