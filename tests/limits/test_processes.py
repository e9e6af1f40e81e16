"""A cap holds across real processes, on SQLite and PostgreSQL."""

import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from agents_sync import Agent, Limit, LimitExceededError, Price, Runtime, Usage
from agents_sync.testing import ScriptedModel
from support.processes import python_command
from support.waiting import PATIENCE

CAP = 60

# Every call costs 1 and reserves about 8, so several are under way at once until the cap is near.
SPENDER = """
    import sys, threading
    from agents_sync import *
    from agents_sync.model import LlmRequest
    from agents_sync.testing import ScriptedModel, call

    url, name, cap = sys.argv[1:]
    calls = []

    def model(reply):
        def counted(request):
            calls.append(1)
            return [0.01, reply(request)]
        return ScriptedModel(counted, usage=Usage(0, 4000), price=Price(input=0, output=250))

    def moderate(text, ctx):
        ctx.accounted(model(lambda request: "fine")).chat(LlmRequest((Message.user(text),)))

    def lead(request):
        return "Done." if request.messages[-1].tool_results else call("helper", task="Help.")

    runtime = Runtime(url, limits=[Limit(cost=int(cap), per="month")])
    agent = Agent(
        "a",
        model=model(lead),
        subagents=[Agent("helper", model=model(lambda request: "Helped."))],
        output_guardrails=[moderate],
        compaction=Summarize(60, model=model(lambda request: "Much was said.")),
        runtime=runtime,
    )
    runtime.register(agent)

    def spend(number):
        turn = {"thread_id": f"{name}-{number}", "tenant_id": "acme"}
        ways = [
            lambda: agent.invoke("word " * 50, **turn),
            lambda: agent.invoke("word " * 50, tenant_id="acme"),
            lambda: (agent.submit("word " * 50, **turn), runtime.work(*turn.values())),
        ]
        try:
            while True:
                ways[number % 3]()
        except LimitExceededError:
            pass
        try:
            agent.recover(**turn)
        except (LimitExceededError, ThreadStateError, ThreadNotFoundError):
            pass

    threads = [threading.Thread(target=spend, args=[number]) for number in range(16)]
    print("ready")
    input()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    runtime.close()
    print(len(calls))
"""

HOLDER = """
    import sys, threading
    from agents_sync import *
    from agents_sync.testing import ScriptedModel

    limits = [Limit(cost=5, per="month"), Limit(running=int(sys.argv[2]))]
    reply = [lambda: print("calling"), threading.Event()]
    model = ScriptedModel(reply, price=Price(input=1000, output=10_000))
    runtime = Runtime(sys.argv[1], limits=limits, lease=1)
    Agent("a", model=model, runtime=runtime).invoke("Hi", thread_id="held")
"""


@contextmanager
def running(code, *args):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(python_command(code, *args), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_64_runs_in_4_processes_end_within_one_call_of_the_cap(url):
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(url))
        processes = [stack.enter_context(running(SPENDER, url, name, CAP)) for name in "abcd"]
        for process in processes:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        for process in processes:
            print(file=process.stdin, flush=True)
        outputs = [process.communicate(timeout=3 * PATIENCE) for process in processes]
        assert not any("Exception in thread" in errors for _, errors in outputs), outputs
        calls = sum(int(output) for output, _ in outputs)
        assert CAP <= calls <= CAP + 1
        assert sum(row.cost for row in runtime.usage(tenant_id="acme")) == calls


def test_a_killed_workers_reservation_and_place_end_with_its_lease(url):
    model = ScriptedModel(lambda request: "ok", usage=Usage(0, 1), price=Price(0, 10_000))
    with (
        Runtime(url, limits=[Limit(cost=5, per="month")]) as by_cost,
        Runtime(url, limits=[Limit(running=1)]) as by_places,
        running(HOLDER, url, 1) as holder,
    ):
        assert holder.stdout.readline() == "calling\n", holder.stderr.read()
        with pytest.raises(LimitExceededError):
            Agent("a", model=model, runtime=by_places).invoke("Hi")
        waiting = Agent("a", model=model, runtime=by_cost).stream("Hi")
        with pytest.raises(TimeoutError):
            waiting.result(timeout=0.2)
        holder.kill()
        assert waiting.result(PATIENCE) == "ok"
        [killed] = by_cost.usage(thread_id="held")
        assert (killed.estimated_calls, killed.usage, killed.cost) == (1, Usage(4), 0.004)
        assert Agent("a", model=model, runtime=by_places).invoke("Hi") == "ok"
