"""However a run stops, the server sees its socket close. No test leaves a thread (conftest.py)."""

import signal
import statistics
import subprocess
import time

import pytest

from agents_sync import (
    Agent,
    Budget,
    BudgetExceededError,
    Cancelled,
    Completed,
    DeadlineExceededError,
    LiveGap,
    RunCancelledError,
    Token,
)
from support.processes import python_command
from support.provider_server import Endless, Hold
from support.waiting import PATIENCE, wait_until

PHASES = {"before the headers": (), "mid-body": ("It is ",)}


def until_token(events):
    return next(event for event in events if isinstance(event, Token))


@pytest.mark.parametrize("phase", PHASES)
def test_the_server_sees_a_cancel_within_100_ms(provider_server, protocol, phase):
    agent, delays = Agent("a", model=provider_server.client(protocol)), []
    for index in range(7):
        provider_server.reply(*PHASES[phase], Hold())
        session = agent.session("Go.")
        events = session.iter_events()
        request = provider_server.wait_for_request(index)
        assert request.held.wait(PATIENCE)
        said = until_token(events).text if PHASES[phase] else ""
        began = time.monotonic()
        session.cancel()
        assert request.closed.wait(PATIENCE)
        delays.append(request.closed_at - began)
        *_, ended, outcome = events
        assert (ended.name, type(outcome)) == ("agent.run_cancelled", Cancelled)
        assert outcome.partial_text == said
        with pytest.raises(RunCancelledError):
            session.result()
    assert statistics.median(delays) < 0.1
    provider_server.reply("Sunny.")
    assert agent.invoke("Again.") == "Sunny."


def by_break(session):
    for event in session.iter_events():
        if isinstance(event, Token):
            break


def by_break_from_text(session):
    for _ in session.iter_text():
        break


def by_close(session):
    events = session.iter_events()
    until_token(events)
    events.close()
    return events


def by_with(session):
    with session:
        events = session.iter_events()
        until_token(events)
    return events


@pytest.mark.parametrize("rest", [Hold, Endless])
@pytest.mark.parametrize("leave", [by_break, by_break_from_text, by_close, by_with])
def test_leaving_closes_the_socket(provider_server, protocol, leave, rest):
    provider_server.reply("It is ", rest())
    session = Agent("a", model=provider_server.client(protocol)).session("Go.")
    kept = leave(session)
    assert provider_server.requests[0].closed.wait(PATIENCE)
    wait_until(lambda: session.status == "cancelled")
    del kept


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("how", ["invoke", "session", "budget"])
def test_a_deadline_closes_the_socket(provider_server, protocol, phase, how):
    provider_server.respond = lambda request: [*PHASES[phase], Hold()]
    model, seconds = provider_server.client(protocol), 0.05
    while not provider_server.requests:  # A busy machine may run out of time before it has asked.
        seconds *= 2
        if how == "budget":
            with pytest.raises(BudgetExceededError, match="max_duration"):
                Agent("a", model=model, budget=Budget(max_duration=seconds)).invoke("Go.")
        elif how == "invoke":
            with pytest.raises(DeadlineExceededError):
                Agent("a", model=model).invoke("Go.", timeout=seconds)
        else:
            *_, ended, outcome = (
                Agent("a", model=model).session("Go.", timeout=seconds).iter_events()
            )
            assert ended.name == "agent.run_timed_out"
            assert isinstance(outcome.cause, DeadlineExceededError)
    assert provider_server.requests[0].closed.wait(PATIENCE)


INTERRUPTED = """
import sys, threading
from agents_sync import Agent
from support.provider_server import client_for
from support.waiting import assert_threads_end

agent = Agent("a", model=client_for(*sys.argv[1:]))

def iterate(query):
    for event in agent.session(query).iter_events():
        pass

for run in (agent.invoke, iterate, lambda query: agent.session(query).result()):
    try:
        run("Go.")
    except KeyboardInterrupt:
        assert_threads_end([threading.main_thread()], timeout=30)
        print("interrupted")
    input()
print(agent.invoke("Again."))
"""


@pytest.mark.parametrize("phase", PHASES)
def test_ctrl_c_closes_the_socket_and_the_program_goes_on(provider_server, protocol, phase):
    command = python_command(INTERRUPTED, protocol, provider_server.url)
    for _ in range(3):
        provider_server.reply(*PHASES[phase], Hold())
    provider_server.reply("Sunny.")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        try:
            for index in range(3):
                request = provider_server.wait_for_request(index)
                assert request.held.wait(PATIENCE)
                child.send_signal(signal.SIGINT)
                assert request.closed.wait(PATIENCE)
                assert child.stdout.readline() == b"interrupted\n"
                child.stdin.write(b"\n")
            assert child.stdout.read() == b"Sunny.\n"
            assert child.wait(PATIENCE) == 0
        finally:
            child.kill()


def wait_for_stall(request):
    """The bytes that the server has sent, once it can send no more."""
    sent = 0
    while not sent or sent != request.bytes_sent:
        sent = request.bytes_sent
        time.sleep(0.15)
    return sent


def test_a_slow_owner_stops_the_read_and_loses_no_token(provider_server, protocol):
    pieces = [f"{n:04}" * 2500 for n in range(1500)]  # 15 MB: more than the sockets hold
    provider_server.reply(*pieces)
    stream = Agent("a", model=provider_server.client(protocol)).session("Go.").iter_events()
    assert wait_for_stall(provider_server.wait_for_request()) < len("".join(pieces)) * 0.75
    events = list(stream)
    assert [event.text for event in events if isinstance(event, Token)] == pieces
    assert isinstance(events[-1], Completed)


def test_cancel_reaches_a_run_that_waits_for_room(provider_server, protocol):
    provider_server.reply(Endless("x" * 10_000))
    session = Agent("a", model=provider_server.client(protocol)).session("Go.")
    events = session.iter_events()
    request = provider_server.wait_for_request()
    wait_for_stall(request)
    session.cancel()
    assert request.closed.wait(PATIENCE)
    assert [e.name for e in events] == [
        "agent.run_started",
        "agent.run_cancelled",
        "agent.cancelled",
    ]


def test_a_dropping_owner_never_slows_the_run(provider_server, protocol):
    provider_server.reply(*["x"] * 500)
    session = Agent("a", model=provider_server.client(protocol)).session("Go.")
    stream = session.iter_events(overflow="drop")
    wait_until(lambda: session.status == "completed")
    events = list(stream)
    dropped = sum(event.dropped for event in events if isinstance(event, LiveGap))
    assert dropped == 503 - 256  # The live events are the tokens, and three around them.
    assert events[-1].output == "x" * 500
