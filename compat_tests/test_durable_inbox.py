"""The inbox across crashes, racing processes and providers."""

import threading
from datetime import timedelta
from functools import partial
from itertools import count

import pytest

from agents_sync import Agent, KeepRecent, Runtime, Summarize, ThreadQueue, tool
from agents_sync.store import open_store
from agents_sync.testing import ScriptedModel, call
from support.clocks import LONG_LEASE, let_a_lease_pass
from support.provider_server import Call
from support.stored import die, tap, texts
from support.waiting import wait_until

pytest_plugins = ["support.stored"]

MESSAGES = ["One", "Steer", "Eva here.", "Next", "Timer"]


def story(runtime, name):
    """A turn for which one item of each kind waits. Doing it all again adds nothing."""

    def reply(request):
        return call("pay") if request.messages[-1].text == "Steer" else "Done."

    moment = timedelta(microseconds=1)
    pay = tool(lambda: "Paid.", name="pay", needs_approval=True, expires=moment)
    agent = Agent(name, model=ScriptedModel(reply), tools=[pay], runtime=runtime)
    runtime.register(agent)
    agent.submit("One", thread_id=name, request_id="one")
    agent.submit("Steer", thread_id=name, request_id="steer", if_busy="steer")
    agent.submit("Next", thread_id=name, request_id="next", if_busy="queue")
    runtime.append(name, "Eva here.", by="eva", request_id="eva")
    agent.submit("Timer", thread_id=name, request_id="timer", after=timedelta(), hidden=True)
    while runtime.sweep():
        pass


@pytest.mark.parametrize("method", ["commit", "write_inbox"])
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_kill_on_either_side_of_any_write_loses_and_repeats_no_item(url, fork, method, side):
    def crash(name, number):
        tap(store := open_store(url), method, call=number, **{side: die})
        story(Runtime(store, lease=LONG_LEASE), name)

    with Runtime(url) as runtime:
        story(runtime, "undisturbed")
        expected = texts(runtime.history("undisturbed"))
    assert [each for each in expected if each in MESSAGES] == MESSAGES
    for number in count(1):
        child = fork(partial(crash, f"t{number}", number))
        child.process.join()
        if child.process.exitcode == 0:
            break
    assert number > (12 if method == "commit" else 4)
    let_a_lease_pass(url)
    for name in [f"t{each}" for each in range(1, number)]:
        with Runtime(url) as runtime:
            story(runtime, name)
            assert (texts(runtime.history(name)), runtime.status(name).inbox) == (expected, ())


def test_messages_from_several_processes_each_arrive_once_and_in_their_order(url, fork):
    def sender(number):
        with Runtime(url, queue=ThreadQueue(2), lease=2, poll_interval=0.01) as runtime:
            agent = Agent("a", model=ScriptedModel(lambda request: "Noted."), runtime=runtime)
            runtime.register(agent)
            for index in range(5):
                agent.submit(
                    f"{number}-{index}", thread_id="t", if_busy=["queue", "steer"][number % 2]
                )
            wait_until(
                lambda: texts(runtime.history("t"))[-1:] == ["Noted."] and count(runtime) == 15
            )

    def count(runtime):
        return sum(each.role == "user" for each in runtime.history("t"))

    Runtime(url).close()
    for child in [fork(partial(sender, number)) for number in range(3)]:
        child.result()
    with Runtime(url) as runtime:
        sent = [each.text for each in runtime.history("t") if each.role == "user"]
    for number in range(3):
        assert [each for each in sent if each[0] == str(number)] == [
            f"{number}-{index}" for index in range(5)
        ]


@pytest.mark.parametrize("compaction", [None, KeepRecent(150), Summarize(150)], ids=repr)
def test_steers_hidden_messages_and_staffs_are_valid_on_strict_servers(
    provider_server, protocol, compaction
):
    steered = threading.Event()

    def look() -> str:
        """Look the parcel up."""
        agent.submit("No, Bergen.", thread_id="t", if_busy="steer")
        agent.submit("It was scanned.", thread_id="t", if_busy="steer", hidden=True)
        runtime.append("t", "Eva here.", by="eva")
        steered.set()
        return "In transit."

    def respond(request):
        wants_a_call = request.body.get("tools") and not steered.is_set()
        return [Call("look", {})] if wants_a_call else ["Some words. " * 5]

    provider_server.respond = respond
    with Runtime("memory://") as runtime:
        model = provider_server.client(protocol)
        agent = Agent("a", model=model, tools=[look], compaction=compaction, runtime=runtime)
        runtime.register(agent)
        agent.invoke("To be rewound", thread_id="t")
        runtime.rewind("t")
        runtime.append("t", "Welcome.", by="eva")
        for _ in range(4):
            steered.clear()
            agent.invoke("Where is it?", thread_id="t")
            runtime.take_over("t", by="eva")
            agent.submit("Hello?", thread_id="t")
            runtime.hand_back("t")
            agent.submit("Check again.", thread_id="t", hidden=True)
            runtime.sweep()
            agent.regenerate("t")
        compacted = any(each.name == "agent.history_compacted" for each in runtime.events("t"))
        assert texts(runtime.history("t")).count("No, Bergen.") == 4
    assert (provider_server.refusals, compacted) == ([], compaction is not None)
    assert ("Welcome." in str(provider_server.requests[-1].body)) == (compaction is None)
