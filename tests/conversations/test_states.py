"""The table of a conversation's phases, against what real turns do on the real stores."""

import ast
import random
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import get_args

import pytest

import agents_sync
from agents_sync import (
    Agent,
    AgentsError,
    Answer,
    Block,
    ThreadStateError,
    tool,
)
from agents_sync.conversations import latest, phase
from agents_sync.conversations.states import TRANSITIONS, Action, Phase
from agents_sync.store.base import Write
from agents_sync.testing import ScriptedModel, call

pytest_plugins = ["support.stored"]

ENDINGS = ["suspend", "complete", "block", "fail", "stop", "abandon", "shut_down", "crash"]
REQUESTS = [
    "begin",
    "edit",
    "resume",
    "recover",
    "repeat",
    "work",
    "regenerate",
    "decline",
    "deliver",
]


class Machine:
    """Takes random actions on one conversation, and checks each against the table."""

    def __init__(self, runtime, seed):
        self.runtime, self.store, self.random = runtime, runtime._store, random.Random(seed)
        self.id, self.taken, self.request_id = f"t{seed}", Counter(), None
        refund = tool(lambda: "Refunded.", name="refund", needs_approval=True)
        brief = tool(refund, name="brief", expires=timedelta(microseconds=1))
        self.agent = Agent(
            f"a{seed}",
            model=ScriptedModel(self.reply),
            tools=[refund, brief],
            output_guardrails=[self.guard],
            runtime=runtime,
        )
        runtime.register(self.agent)
        self.store.commit(self.store.claim(self.id, None, 30, create=True), Write(release=True))

    @property
    def phase(self):
        return phase(self.store.thread(self.id))

    @property
    def lease(self):
        return self.runtime._storage.claims.find(self.store.thread(self.id))

    def reply(self, request):
        self.while_running = self.phase
        match self.ending:
            case "suspend":
                return call(self.random.choice(["refund", "refund", "brief"]))
            case "fail":
                raise OSError("Down.")
            case "stop" | "abandon" | "shut_down":
                reasons = {"stop": "requested", "abandon": "abandoned", "shut_down": "shutdown"}
                self.lease.holder.cancel(reasons[self.ending])
            case "crash":  # To the store, this is a lease that has run out.
                self.store.commit(self.lease.claim, Write(release=True))
        return "Done."

    def guard(self, answer):
        if self.ending == "block":
            raise Block("No.")

    def step(self):
        before = self.phase
        action = self.random.choice([*REQUESTS, "enqueue", "stop", "rewind", "lose a stop"])
        if action == "lose a stop":
            return self.lose_a_stop(before)
        if action == "stop":
            assert self.runtime.cancel(self.id) == ("stop" in TRANSITIONS[before])
            return self.expect(before, action)
        if action == "rewind":
            if turns := len(
                [each for each in self.runtime.history(self.id) if each.role == "user"]
            ):
                with suppress(ThreadStateError):
                    self.runtime.rewind(self.id, turns)
                self.expect(before, action)
            return None
        if action == "enqueue":
            with suppress(ThreadStateError):
                self.agent.submit("Hi", thread_id=self.id)
            if "begin" in TRANSITIONS[before]:
                return self.expect("running", action)
            return self.expect(before, "begin")
        return self.run(before, action)

    def run(self, before, action):
        head = latest(self.store.thread(self.id))
        if head is None and action in ("repeat", "edit"):
            return
        if action == "edit" and not self.runtime.history(self.id):
            return
        history, pending = self.runtime.history(self.id), head.pending if head else ()
        if action == "regenerate" and not history:
            return
        if any(item.expires_at for item in pending) and action in ("resume", "work", "deliver"):
            action = "expire"
        if action == "deliver" and "work" in TRANSITIONS[before]:
            action = "work"
        if action == "recover" and head and head.carried and not head.is_open:
            return  # A regeneration that has ended leaves nothing to recover.
        if action == "work" and head and head.crashes:
            return  # A turn that keeps crashing fails with no model call.
        self.ending, self.while_running = self.random.choice(ENDINGS), None
        new = {"thread_id": self.id, "request_id": f"r{self.random.random()}"}
        with suppress(AgentsError, OSError):
            match action:
                case "begin":
                    self.agent.invoke("Hi", **new)
                case "edit":
                    self.agent.invoke("Hi", keep_turns=0, **new)
                case "repeat" if head.carried:
                    self.agent.regenerate(self.id, request_id=head.request_id)
                case "regenerate":
                    self.agent.regenerate(self.id, request_id=new["request_id"])
                case "decline":
                    self.agent.invoke("Hi", declines=[item.id for item in pending] or ["x"], **new)
                case "deliver":
                    self.agent.submit("Hi", after=timedelta(), **new)
                    self.runtime.work(self.id)
                    self.runtime.withdraw(self.id, new["request_id"])
                case "repeat" if head.own:
                    return
                case "repeat":
                    self.agent.invoke("Hi", thread_id=self.id, request_id=head.request_id)
                case "resume":
                    self.agent.resume(self.id, [Answer.approve(item.id) for item in pending])
                case "recover":
                    self.agent.recover(self.id)
                case "work" | "expire":
                    self.runtime.work(self.id)
        if action not in TRANSITIONS[before]:
            assert (self.while_running, self.phase) == (None, before), action
        elif self.while_running:
            assert self.while_running == TRANSITIONS[before][action]
            self.taken[before, action] += 1
            self.expect("running", self.ending)
        else:  # The replay came to a call that still needs its approval.
            assert (action, self.phase) in [("recover", "suspended"), ("repeat", "suspended")]

    def lose_a_stop(self, before):
        """A process claims the conversation, is asked to stop, and dies before any commit."""
        claim = self.store.claim(self.id, None, 30, create=False)
        assert self.phase == ("running" if before == "interrupted" else "starting")
        self.store.request_cancel(claim.thread.incarnation, claim.fence)
        self.store.commit(claim, Write(release=True))
        if "stop" not in TRANSITIONS[before]:
            assert self.phase == before
            return
        assert self.phase == "stopping"
        with suppress(ThreadStateError):
            self.random.choice(
                [
                    lambda: self.runtime.work(self.id),
                    lambda: self.runtime.cancel(self.id),
                    lambda: self.runtime.rewind(self.id, 1000),
                    lambda: self.agent.resume(self.id, [Answer.approve("none")]),
                ]
            )()
        self.expect("stopping", "stop")

    def expect(self, before, action):
        assert self.phase == TRANSITIONS[before].get(action, before), (before, action)
        self.taken[before, action] += action in TRANSITIONS[before]
        state = self.runtime.status(self.id).state
        assert self.id in [each.thread_id for each in self.runtime.threads(state=state)]


def test_random_actions_follow_the_table_and_take_every_transition(runtime, any_url):
    wanted = {(before, action) for before, row in TRANSITIONS.items() for action in row}
    # A worker fails a turn whose code has changed (test_queue.py). An edit needs a turn to replace.
    wanted -= {(before, "fail") for before in ("queued", "interrupted", "shut_down")}
    wanted -= {("new", "edit"), ("new", "rewind"), ("new", "regenerate")}
    taken = Counter()
    for seed in range(20 if any_url == "memory://" else 2):
        machine = Machine(runtime, seed)
        for _ in range(250):
            machine.step()
        taken += machine.taken
    missed = wanted - set(taken)
    assert len(missed) <= (0 if any_url == "memory://" else len(wanted) // 2), missed


def test_the_table_has_every_phase_and_action():
    assert set(TRANSITIONS) == set(get_args(Phase))
    assert {action for row in TRANSITIONS.values() for action in row} == set(get_args(Action))


def test_only_the_states_module_reads_a_stored_state():
    package, found = Path(agents_sync.__file__).parent, []
    rows = ("row", "head", "turn", "thread", "latest", "now", "previous", "earlier", "instance")
    for path in package.rglob("*.py"):
        if path.parts[len(package.parts)] in ("store", "testing") or path.name == "states.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and (
                node.attr == "cancel_requested"
                or (
                    node.attr in ("state", "held")
                    and ast.unparse(node.value).split(".")[-1] in rows
                )
            ):
                found.append(f"{path.relative_to(package)}:{node.lineno}")
    assert found == []


@pytest.mark.parametrize(
    "between",
    [
        "repeated request",
        "refused rewind",
        "claim that dies",
    ],
)
def test_a_stop_outlives_a_dead_worker_and_whatever_claims_next(runtime, between):
    store, model = runtime._store, ScriptedModel(lambda request: "It ran.")
    runtime.register(agent := Agent("a", model=model, runtime=runtime))
    agent.submit("Pay.", thread_id="t", request_id="r")
    dead_workers = store.claim("t", None, 30, create=False)
    assert runtime.cancel("t", wait=False)
    store.commit(dead_workers, Write(release=True))

    if between == "repeated request":
        with suppress(agents_sync.RunCancelledError):
            agent.submit("Pay.", thread_id="t", request_id="r")
    elif between == "refused rewind":
        with pytest.raises(ThreadStateError):
            runtime.rewind("t", 5)
    else:
        store.commit(store.claim("t", None, 30, create=False), Write(release=True))
    runtime.sweep()
    assert (runtime.status("t").state, model.requests) == ("cancelled", [])
