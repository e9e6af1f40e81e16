"""What every operator, and every nesting of them, guarantees."""

import asyncio
import threading
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from agents_sync import (
    Answer,
    Cancelled,
    Completed,
    DeadlineExceededError,
    DurableEvent,
    Failed,
    Nested,
    Outcome,
    RunCompleted,
    RunStarted,
    Runtime,
    Suspended,
    Usage,
)
from agents_sync.store import MemoryStore
from compat_tests.compositions import (
    OPERATORS,
    USAGE,
    AgentPlan,
    At,
    InjectedError,
    Seen,
    Together,
    World,
    first_wave,
    flatten,
    nesting,
)
from support import PATIENCE, assert_threads_end, wait_until
from support.provider_server import Hold, ProviderServer

QUERY = "hello"
PLANS = {str(kind()): kind(AgentPlan(), AgentPlan()) for kind in OPERATORS}
PLANS |= {f"nesting-{seed}": nesting(seed) for seed in range(len(OPERATORS))}

#: The events that the contract follows, and the field that tells those of one agent apart.
DETAILS = {
    "SkillStarted": "skill_name",
    "SkillCompleted": "skill_name",
    "ModelCallStarted": "",
    "Token": "",
    "ModelCallCompleted": "",
    "ToolExecuted": "tool_name",
    "HandedOff": "",
    "SubagentStarted": "child",
    "SubagentEnded": "child",
    "UserProgress": "",
    "UserEvent": "",
}


@pytest.fixture(params=PLANS)
def plan(request):
    print(PLANS[request.param])
    return PLANS[request.param]


def seen(events):
    found = []
    for event in events:
        inside = ()
        while isinstance(event, Nested):
            inside, event = (*inside, event.child), event.event
        if (kind := type(event).__name__) in DETAILS:
            detail = getattr(event, DETAILS[kind], "")
            found.append(Seen(kind, event.agent_id, event.path, detail, inside))
    return found


def count(items, *kinds):
    return Counter(item for item in items if item.kind in kinds)


def usage_of(trace):
    calls = count(flatten(trace), "ModelCallCompleted").total()
    return Usage(input_tokens=calls * USAGE.input_tokens, output_tokens=calls * USAGE.output_tokens)


def assert_follows(events, trace):
    actual = seen(events)
    assert Counter(actual) == Counter(flatten(trace))
    positions = defaultdict(deque)
    for position, item in enumerate(actual):
        positions[item].append(position)

    def span(part):
        if isinstance(part, Seen):
            return [positions[part].popleft()]
        spans = [span(each) for each in part]
        if not isinstance(part, Together):
            for earlier, later in pairwise(spans):
                assert max(earlier) < min(later), (actual[max(earlier)], actual[min(later)])
        return [position for each in spans for position in each]

    span(trace)


def assert_whole_run(events, output, trace):
    assert_follows(events, trace)
    assert [type(event) for event in (events[0], *events[-2:])] == [
        RunStarted,
        RunCompleted,
        Completed,
    ]
    (outcome,) = [event for event in events if isinstance(event, Outcome)]
    assert (outcome.output, outcome.usage) == (output, usage_of(trace))
    assert (outcome.agent_id, outcome.path) == ("root", ())
    assert {event.run_id for event in events} == {outcome.run_id}
    numbers = [event.seq for event in events if isinstance(event, DurableEvent)]
    assert numbers == list(range(1, len(numbers) + 1))


def undisturbed_steps(plan):
    world = World()
    plan.build(world, "root").invoke(QUERY)
    return world.steps


def test_events_have_their_order_agent_and_path_and_one_outcome_sums_the_usage(plan):
    events = list(plan.build(World(), "root").session(QUERY).iter_events(nested=True))
    assert_whole_run(events, *plan.expect(At(), QUERY))


def test_live_events_of_subagents_are_hidden_unless_asked_for(plan):
    events = plan.build(World(), "root").session(QUERY).iter_events()
    _, trace = plan.expect(At(), QUERY)
    assert Counter(seen(events)) == Counter(item for item in flatten(trace) if not item.inside)


def test_every_way_of_running_gives_the_same(plan):
    runnable = plan.build(World(), "root")
    output, trace = plan.expect(At(), QUERY)
    assert runnable.invoke(QUERY) == output

    heard = []
    assert runnable.session(QUERY).start(heard.append, nested=True).result() == output
    assert_whole_run(heard, output, trace)

    async def main():
        assert await runnable.ainvoke(QUERY) == output
        return [event async for event in runnable.session(QUERY).aiter_events(nested=True)]

    assert_whole_run(asyncio.run(main()), output, trace)

    with Runtime("memory://") as runtime:
        session = runnable.with_runtime(runtime).session(QUERY, thread_id="t")
        events = list(session.iter_events(nested=True))
        assert_whole_run(events, output, trace)
        assert list(runtime.events("t")) == [e for e in events if isinstance(e, DurableEvent)]
        history = runtime.history("t")
        assert (history[0].text, history[-1].text) == (QUERY, output)


def test_a_slow_owner_loses_nothing(plan):
    events = []
    for event in plan.build(World(), "root").session(QUERY).iter_events(nested=True, buffer_size=1):
        events.append(event)
        time.sleep(0.0002)  # slowness is the subject here
    assert_whole_run(events, *plan.expect(At(), QUERY))


def stalling_server():
    return ProviderServer(lambda request: ["It is ", Hold()])


def test_cancel_closes_every_socket_and_leaves_no_thread(plan):
    before, width = threading.enumerate(), first_wave(plan.expect(At(), QUERY)[1])
    with stalling_server() as server:
        heard = []
        session = plan.build(World(leaf_model=server.client()), "root").stream(QUERY, heard.append)
        wait_until(lambda: sum(request.held.is_set() for request in server.requests) == width)
        session.cancel()
        assert all(request.closed.wait(PATIENCE) for request in server.requests)
        assert_threads_end(before)
        assert len(server.requests) == width
    assert [type(event) for event in heard if isinstance(event, Outcome)] == [Cancelled]
    assert isinstance(heard[-1], Cancelled)


def test_a_deadline_closes_every_socket_and_leaves_no_thread(plan):
    before, width = threading.enumerate(), first_wave(plan.expect(At(), QUERY)[1])
    # The guarantee holds for every deadline. They lengthen until one finds all sockets open.
    for timeout in 0.01, 0.1, 0.5, 3, PATIENCE:
        with stalling_server() as server:
            runnable = plan.build(World(leaf_model=server.client()), "root")
            with pytest.raises(DeadlineExceededError):
                runnable.invoke(QUERY, timeout=timeout)
            assert all(request.closed.wait(PATIENCE) for request in server.requests)
            assert_threads_end(before)
        if len(server.requests) == width:
            return
    pytest.fail(f"Only {len(server.requests)} of {width} members ever called their model.")


def test_approvals_suspend_the_whole_and_other_runtimes_resume_without_repeating(plan, tmp_path):
    output, trace = plan.expect(At(), QUERY)
    world, events, pending = World(gated=True), [], ()
    while not events or isinstance(events[-1], Suspended):
        with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
            runnable = plan.build(world, "root").with_runtime(runtime)
            if pending:  # only the last, so that the others must stay as they are
                session = runnable.resume_session("t", [Answer.approve(pending[-1].id)])
            else:
                session = runnable.session(QUERY, thread_id="t")
            new = list(session.iter_events(nested=True))
        finished = {item[1:] for item in seen(events) if item.kind == "SkillCompleted"}
        assert not finished & {item[1:] for item in seen(new) if item.kind == "SkillStarted"}
        waiting = getattr(new[-1], "pending", ())
        assert len({item.id for item in waiting}) == len(waiting)
        assert all(item in waiting for item in pending[:-1])
        if not events:
            assert len(waiting) == first_wave(trace)
            assert not [step for step in world.steps if step[0] == "tool"]
        events, pending = events + new, waiting

    assert isinstance(events[-1], Completed), events[-1]
    assert (events[-1].output, events[-1].usage) == (output, usage_of(trace))
    assert world.steps == undisturbed_steps(plan)
    once = "SkillCompleted", "Token", "ModelCallCompleted", "HandedOff", "UserEvent"
    assert count(seen(events), *once) == count(flatten(trace), *once)


def test_a_failure_at_any_task_recovers_to_the_undisturbed_output(plan):
    output, trace = plan.expect(At(), QUERY)
    steps, store = undisturbed_steps(plan), MemoryStore()
    once = "ModelCallCompleted", "ToolExecuted", "HandedOff", "UserEvent"
    world = World()
    with Runtime(store) as first, Runtime(store) as second:
        failing = plan.build(world, "root").with_runtime(first)
        recovering = plan.build(world, "root").with_runtime(second)
        for number, step in enumerate(steps):
            thread, world.fail_at, world.steps = f"t{number}", step, Counter()
            with pytest.raises(InjectedError):
                failing.invoke(QUERY, thread_id=thread)
            *_, outcome = recovering.recover_session(thread).iter_events()
            assert not isinstance(outcome, Failed), (step, outcome)
            assert (outcome.output, outcome.usage) == (output, usage_of(trace)), step
            assert count(seen(second.events(thread)), *once) == count(flatten(trace), *once), step
            # Only a model call that the failure cut short may have begun twice.
            assert not steps - world.steps, step
            assert {kind for kind, *_ in world.steps - steps} <= {"model"}, step


def test_one_object_serves_many_threads_at_once(plan):
    runnable, queries = plan.build(World(), "root"), [f"query {n}" for n in range(6)]
    barrier = threading.Barrier(len(queries), timeout=PATIENCE)

    def serve(query):
        session = runnable.session(query)
        barrier.wait()
        return list(session.iter_events(nested=True))

    with ThreadPoolExecutor(len(queries)) as pool:
        for query, events in zip(queries, pool.map(serve, queries), strict=True):
            assert_whole_run(events, *plan.expect(At(), query))
