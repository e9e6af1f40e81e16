"""The short soak, and proof that each of its checks fails on a library that deserves it."""

import re
import textwrap

import pytest

from support.processes import ROOT, run_python

pytestmark = pytest.mark.slow

SOAK = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import soak
{sabotage}
sys.exit(soak.main())
"""


def soak(*args, sabotage=""):
    code = SOAK.format(sabotage=textwrap.dedent(sabotage))
    return run_python(code, ROOT / "benchmarks", *args, check=False, timeout=280)


def failed_checks(sabotage, *args):
    quick = "soak.WARM_UP_RUNS = 20; soak.SETTLE_SECONDS = 0.2\n" + textwrap.dedent(sabotage)
    done = soak("--sessions", 3, "--runs", 150, *args, sabotage=quick)
    assert done.returncode == 1, done.stdout + done.stderr
    return set(re.findall(r"^FAILED (.+): \d+", done.stdout, re.MULTILINE))


def test_the_short_soak_passes():
    done = soak("--short")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "at once: 200 runs" in done.stdout
    assert "faults: 1000 runs" in done.stdout
    assert done.stdout.count("inbox, sqlite") == 2


def test_it_notices_a_message_that_the_inbox_loses():
    sabotage = """
        from agents_sync.conversations.inbox import Inbox

        plus = Inbox.plus
        Inbox.plus = lambda inbox, item, id: inbox if item.timed else plus(inbox, item, id)
    """
    assert "delivered once" in failed_checks(sabotage)


def test_it_notices_what_is_left_behind():
    sabotage = """
        import logging, socket, threading
        from urllib.parse import urlsplit
        import replay, soak_runs

        kept, play = [], soak_runs.Rig.play

        def leaky(rig, plan, thread_id):
            kept.append([object() for _ in range(200)])
            if plan.script.meet:
                threading.Thread(target=threading.Event().wait, daemon=True).start()
                threading.Thread(target=lambda: 1 / 0).start()
                logging.getLogger("agents_sync").warning("Something is wrong.")
                stalled = replay.Script(end=replay.End.STALL).prompt().encode()
                forgotten = socket.create_connection(("127.0.0.1", port))
                forgotten.sendall(b"POST /api/chat HTTP/1.1\\r\\n\\r\\n" + stalled)
                kept.append(forgotten)
            return play(rig, plan, thread_id)

        def rig(url, folder):
            global port
            port = urlsplit(url).port
            return soak_runs.Rig(url, folder)

        soak_runs.Rig.play, soak.Rig = leaky, rig
    """
    assert failed_checks(sabotage) == {
        "threads",
        "descriptors",
        "memory blocks",
        "open replies",
        "no stray error",
        "nothing logged",
    }


def test_it_notices_wrong_outcomes():
    sabotage = """
        from agents_sync import Agent, ProviderError, Session

        iter_events, invoke = Session.iter_events, Agent.invoke

        def repeating_the_outcome(session):
            for event in iter_events(session):
                yield event
            yield event

        def hiding_failures_and_cutting_answers(*args, **keywords):
            try:
                return invoke(*args, **keywords)[1:]
            except ProviderError:
                return ""

        Session.iter_events = repeating_the_outcome
        Agent.invoke = hiding_failures_and_cutting_answers
    """
    assert failed_checks(sabotage) >= {"one outcome", "allowed outcome", "whole answer"}


def test_it_notices_events_missing_from_a_log():
    sabotage = """
        from agents_sync import RunCancelled, Runtime, ToolExecuted

        events = Runtime.events
        Runtime.events = lambda *args: [
            event for event in events(*args) if not isinstance(event, ToolExecuted | RunCancelled)
        ]
    """
    assert failed_checks(sabotage) >= {"gapless log", "log's last event"}


def test_it_notices_a_hang_and_stops():
    sabotage = """
        from agents_sync import Session

        Session.cancel = lambda session: None
    """
    assert "no hang" in failed_checks(sabotage, "--patience", 1)
