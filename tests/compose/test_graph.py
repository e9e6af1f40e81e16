import threading
from dataclasses import dataclass, field

import pytest

from agents_sync import (
    BudgetExceededError,
    ConfigurationError,
    EventType,
    Graph,
    OutputError,
    SkillStarted,
    TaskFailed,
    UserEvent,
    UserProgress,
)
from support import PATIENCE
from tests.compose.parts import code, of, says, suspend


@dataclass
class State:
    log: list[str] = field(default_factory=list)
    count: int = 0


def logs(name):
    def node(state):
        state.log.append(name)
        return state

    return node


def graph(names, edges, **options):
    return Graph(State, {name: logs(name) for name in names}, edges, **options)


def visits(*args, **options):
    return "".join(graph(*args, **options).invoke(State()).log)


def test_edges_lead_from_the_start_until_none_is_left():
    assert visits("abc", {"a": "c", "c": "b"}) == "acb"
    assert visits("abc", {"c": "b", "b": "a"}, start="c") == "cba"


@pytest.mark.parametrize(
    ("choice", "expected"), [("c", "ac"), (["c", "b", "c"], "abc"), (None, "a"), ([], "a")]
)
def test_a_route_picks_one_several_or_none(choice, expected):
    assert visits("abc", {"a": lambda state: choice}) == expected


def test_a_route_to_an_unknown_node_fails_and_can_be_mended(runtime):
    with pytest.raises(OutputError, match="from 'a' chose 'B', but the nodes of 'graph' are a, b"):
        graph("ab", {"a": lambda state: "B"}, runtime=runtime).invoke(State(), thread_id="t")
    assert graph("ab", {"a": lambda state: "b"}, runtime=runtime).recover("t").log == ["a", "b"]


def test_a_cycle_may_use_every_step_but_no_more():
    edges = {"a": "b", "b": lambda state: "a" if len(state.log) < 6 else None}
    assert visits("ab", edges, max_steps=6) == "ababab"
    with pytest.raises(BudgetExceededError, match="max_steps=5; b would run next") as caught:
        visits("ab", edges, max_steps=5)
    assert caught.value.limit == "max_steps"


def test_the_nodes_of_a_step_run_at_once_on_copies_and_join_in_declared_order():
    second_done, given = threading.Event(), State(["start"])

    def first(state):
        assert second_done.wait(PATIENCE)
        assert state.log == ["start"]
        return logs("first")(state)

    def second(state):
        logs("second")(state)
        second_done.set()
        return state

    both = Graph(State, {"first": first, "second": second}, start=["second", "first"])
    assert both.invoke(given).log == ["start", "first", "second"]
    assert given.log == ["start"]


def test_a_join_waits_for_the_longer_branch_and_runs_once_in_each_round():
    edges = {"a": ["b", "c"], "b": "j", "c": "d", "d": "e", "e": "j"}
    assert visits("abcdej", edges) == "abcdej"
    edges["j"] = lambda state: "a" if len(state.log) < 7 else None
    assert visits("abcdej", edges) == "abcdej" * 2


def test_a_join_does_not_wait_for_a_branch_that_was_not_taken():
    assert visits("abcj", {"a": lambda state: "b", "b": "j", "c": "j"}) == "abj"


def test_a_deferred_join_waits_for_a_branch_that_goes_by_routes():
    edges = {"a": ["b", "c"], "b": "j", "c": lambda s: "c" if s.log.count("c") < 3 else "j"}
    assert visits("abcj", edges) == "abccjcj"
    assert visits("abcj", edges, defer="j") == "abcccj"


def test_two_changes_to_one_field_fail_and_a_join_recovers_without_running_them_again(runtime):
    calls = []

    def add(state):
        calls.append(state.count)
        return State(count=state.count + 1)

    def total(before, results):
        return State(count=before.count + sum(each.count - before.count for each in results))

    options = {"nodes": {"a": add, "b": add}, "start": ["a", "b"], "runtime": runtime}
    with pytest.raises(OutputError, match="both changed state.count"):
        Graph(State, **options).invoke(State(count=5), thread_id="t")
    assert Graph(State, join=total, **options).recover("t").count == 7
    assert calls == [5, 5]


def test_a_replay_follows_the_recorded_route_which_cannot_change_the_state(runtime):
    choices = iter(["ask", "other"])

    def route(state):
        state.log.append("route")
        return next(choices)

    def ask(state, ctx):
        assert state.log == ["a"]
        return logs(ctx.ask("Go on?"))(state)

    nodes = {"a": logs("a"), "ask": ask, "other": logs("other")}
    flow = Graph(State, nodes, {"a": route}, runtime=runtime)
    assert flow.resume("t", suspend(flow, State())).log == ["a", "yes"]


Checked = EventType("test.checked", 1, int)


def test_a_nodes_durable_events_commit_with_it_and_its_live_ones_are_sent_again(runtime):
    failures = [RuntimeError("once")]

    def check(state, ctx):
        state.count += 1
        Checked.progress(ctx, state.count)
        Checked.emit(ctx, state.count)
        if state.count == 2 and failures:
            raise failures.pop()
        return state

    flow = Graph(State, {"a": check, "b": check}, {"a": "b"}, name="flow", runtime=runtime)
    failed = list(flow.session(State(), thread_id="t").iter_events())
    recovered = list(flow.recover_session("t").iter_events())

    def payloads(kind, events):
        return [(e.agent_id, e.path, Checked.decode(e)) for e in of(kind, events)]

    one, two = ("flow", ("0",), 1), ("flow", ("1",), 2)
    assert (payloads(UserProgress, failed), payloads(UserEvent, failed)) == ([one, two], [one])
    assert (payloads(UserProgress, recovered), payloads(UserEvent, recovered)) == ([two], [two])
    assert payloads(UserEvent, runtime.events("t")) == [one, two]
    assert [event.task for event in of(TaskFailed, failed)] == ["1/node"]
    assert [event.skill_name for event in of(SkillStarted, recovered)] == ["b"]


def test_a_node_may_be_a_runnable_or_run_one_and_its_model_call_is_not_repeated(runtime):
    writer = says("writer", "draft")

    def write(state, ctx):
        return State([ctx.run(writer, "Write."), ctx.ask("Good?")])

    nodes = {"write": write, "sign": code("sign", logs("signed"), State, State)}
    flow = Graph(State, nodes, {"write": "sign"}, runtime=runtime)
    assert flow.resume("t", suspend(flow, State())).log == ["draft", "yes", "signed"]
    assert len(writer.model.requests) == 1


@pytest.mark.parametrize(
    ("result", "message"), [(None, "Node 'a' of 'graph' must return the state"), (3, "give State")]
)
def test_a_node_must_return_the_state(result, message):
    with pytest.raises(OutputError, match=message):
        Graph(State, {"a": lambda state: result}).invoke(State())


@pytest.mark.parametrize(
    ("names", "edges", "options", "message"),
    [
        ("", {}, {}, "at least one node"),
        ("a", {"a": "x"}, {}, "The edge from 'a' leads to 'x'"),
        ("a", {"x": "a"}, {}, "An edge starts at 'x'"),
        ("a", [("a", "a")], {}, "must be a dict"),
        ("a", {}, {"start": "x"}, "start is 'x'"),
        ("a", {}, {"defer": ["x"]}, "defer names 'x'"),
        ("abc", {"a": "b"}, {}, "Nothing leads to node 'c'"),
        ("a", {}, {"join": "merge"}, "join must be a function"),
        ("a", {}, {"max_steps": 0}, "max_steps"),
    ],
)
def test_mistakes_are_refused_at_construction(names, edges, options, message):
    with pytest.raises(ConfigurationError, match=message):
        graph(names, edges, **options)
