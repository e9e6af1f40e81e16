import threading
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    BudgetExceededError,
    Discussion,
    Forum,
    InputError,
    Loop,
    Message,
    OutputError,
    Parallel,
    Pipeline,
    ProviderError,
    Runtime,
    SkillStarted,
    Token,
)
from support import PATIENCE
from support.provider_server import Hold, HttpError, ProviderServer
from tests.compose.parts import code, of, says, suspend

a, b, c = code("a"), code("b"), code("c")


def texts(agent):
    return [[message.text for message in request.messages] for request in agent.model.requests]


def test_bars_make_one_pipeline_and_leave_their_parts_alone():
    first = a | b
    assert list((first | c).members) == [a, b, c]
    assert list(first.members) == [a, b]


@pytest.mark.parametrize("options", [{}, {"name": "pipeline"}, {"name": "mine"}])
def test_a_pipeline_that_was_spelt_out_stays_one_step_whatever_its_name(options):
    inner = Pipeline(a, b, **options)
    assert list((inner | c).members) == [inner, c]


def test_a_longer_pipeline_keeps_the_runtime(runtime):
    assert ((a | b).with_runtime(runtime) | c).runtime is runtime
    assert (a | Parallel(b.with_runtime(runtime))).runtime is runtime


def test_only_the_outermost_runtime_counts(runtime):
    with Runtime("memory://") as other:
        (a.with_runtime(other) | b).with_runtime(runtime).invoke("x", thread_id="t")
        assert (len(runtime.threads()), len(other.threads())) == (1, 0)


def test_blank_text_passes_between_pieces_of_code():
    erase, measure = code("erase", lambda text: ""), code("measure", len, gives=int)
    assert (erase | (Parallel(a | measure))).invoke("x") == (0,)


def test_blank_text_never_reaches_a_model_and_is_not_blamed_on_the_caller():
    writer = says("writer", "never")
    with pytest.raises(OutputError, match="What ran before 'writer' gave it blank text"):
        (code("erase", lambda text: " \n") | writer).invoke("x")
    assert not writer.model.requests


def test_a_blank_query_is_refused_before_any_event():
    with pytest.raises(InputError, match="blank"):
        (a | b).session(" ").iter_events()


def test_only_members_that_get_the_original_input_read_the_history(runtime):
    first, second = says("first", "f1", "f2"), says("second", "s1", "s2")
    pipeline = (first | second).with_runtime(runtime)
    for query in "q1", "q2":
        pipeline.invoke(query, thread_id="t")
    assert texts(first) == [["q1"], ["q1", "s1", "q2"]]
    assert texts(second) == [["f1"], ["f2"]]
    assert [message.text for message in runtime.history("t")] == ["q1", "s1", "q2", "s2"]


def test_wrap_shows_the_prompt_and_does_not_change_the_student():
    teacher, student = says("teacher", "Rhyme."), says("student", "one", "two", prompt="Own.")
    events = list(teacher.wrap(student).session("q").iter_events())
    student.invoke("q")
    assert [(e.agent_id, e.effective_prompt) for e in of(SkillStarted, events)] == [
        ("teacher", None),
        ("student", "Rhyme."),
    ]
    assert [request.system for request in student.model.requests] == ["Rhyme.", "Own."]
    assert texts(student) == [["q"], ["q"]]


def test_parallel_members_interleave_and_their_outputs_keep_the_declared_order():
    turns = [threading.Event() for _ in range(3)]
    slow = says("slow", ["1", turns[0].set, turns[1], "3", turns[2]])
    quick = says("quick", [turns[0], "2", turns[1].set])
    quick = quick | code("done", lambda text: turns[2].set() or text)
    events = list(Parallel(slow, quick).session("q").iter_events())
    assert [event.text for event in of(Token, events)] == ["1", "2", "3"]
    assert events[-1].output == ("13", "2")


def test_a_failure_closes_the_sockets_of_the_other_members(provider_server):
    provider_server.reply("It is ", Hold())

    def refuse(request):
        assert provider_server.wait_for_request().held.wait(PATIENCE)
        return [HttpError(400, "no such model")]

    with ProviderServer(refuse) as broken:
        stalled = Agent("stalled", model=provider_server.client())
        failing = Agent("failing", model=broken.client())
        with pytest.raises(ProviderError, match="no such model"):
            Parallel(Parallel(stalled, a), Parallel(b, failing)).invoke("q")
    assert provider_server.requests[0].closed.wait(PATIENCE)


def test_more_members_than_workers_all_run():
    members = [code("m", lambda text, n=n: n, gives=int) for n in range(200)]
    assert Parallel(*members).invoke("q") == tuple(range(200))


@dataclass
class Yes:
    why: str


@dataclass
class No:
    why: str


def test_a_tuple_with_lookalike_members_is_stored_as_it_is(runtime):
    both = Parallel(code("judge", No, gives=Yes | No), a, runtime=runtime)
    for _ in range(2):
        assert both.invoke("q", thread_id="t", request_id="r") == (No("q"), "q")


def test_a_forums_captain_reads_the_input_the_history_and_each_contribution():
    captain = says("captain", "verdict")
    forum = Forum([says("pro", "Go."), code("con", No, gives=No)], captain)
    earlier = [Message.user("hi"), Message.assistant("hello")]
    assert forum.invoke("Ship?", history=earlier) == "verdict"
    brief = 'Ship?\n\nContribution from pro:\nGo.\n\nContribution from con:\n{"why": "Ship?"}'
    assert texts(captain) == [["hi", "hello", brief]]


def test_a_forums_captain_may_take_the_typed_discussion():
    captain = code("captain", takes=Discussion, gives=Discussion)
    discussion = Forum([code("con", No, gives=No), a], captain).invoke("q")
    assert discussion == Discussion("q", (("con", No("q")), ("a", "q")))


step = code("step", lambda n: n + 1, int, int)


def test_a_loop_stops_at_none_and_not_at_other_false_values():
    assert Loop(step, lambda n: n if n < 1 else None).invoke(-2) == 1


def test_a_loop_may_use_all_its_iterations_and_recovers_with_more(runtime):
    seen = []

    def again(n):
        seen.append(n)
        return n if n < 3 else None

    with pytest.raises(BudgetExceededError, match="'loop' .* max_iterations=2"):
        Loop(step, again, max_iterations=2, runtime=runtime).invoke(0, thread_id="t")
    assert Loop(step, again, max_iterations=3, runtime=runtime).recover("t") == 3
    assert seen == [1, 2, 3]


def test_a_replay_takes_the_recorded_next_input(runtime):
    inputs = iter(["second", None])
    body = code("body", lambda text, ctx: text + ctx.ask("?") if text == "second" else text)
    loop = Loop(body, lambda output: next(inputs), runtime=runtime)
    assert loop.resume("t", suspend(loop, "first")) == "secondyes"


def test_a_next_input_of_the_wrong_type_is_not_recorded(runtime):
    with pytest.raises(InputError, match="'step' takes int"):
        Loop(step, lambda n: "many", runtime=runtime).invoke(0, thread_id="t")
    assert Loop(step, lambda n: None, runtime=runtime).recover("t") == 1


def test_a_next_input_that_changes_the_output_cannot_make_a_replay_differ():
    numbers = {"takes": list[int], "gives": list[int]}
    loop = Loop(code("body", **numbers), lambda output: output.append(9))
    asks = code("asks", lambda value, ctx: ctx.ask("Sure?") and value, **numbers)
    with Runtime("memory://") as runtime:
        whole = (loop | asks).with_runtime(runtime)
        assert loop.invoke([1]) == whole.resume("t", suspend(whole, [1])) == [1]
