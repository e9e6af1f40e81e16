"""One run of the soak: its seeded plan, how it is played, and what must hold afterwards."""

import asyncio
import itertools
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from contenders import lookup, our_client
from replay import WORD, End, Script
from soak_faults import PlannedError, StoreFaults, ThreadShortage

from agents_sync import (
    Agent,
    AgentsError,
    Cancelled,
    Completed,
    Disconnected,
    DurableEvent,
    Failed,
    Outcome,
    RunCancelledError,
    RunEnded,
    Runtime,
    Token,
)
from agents_sync.store import MemoryStore, SqliteStore

PROTOCOLS = ("openai", "anthropic", "ollama")
WAYS = ("invoke", "iterator", "break", "listeners", "async", "follow")
STORES = (None, "memory", "sqlite")

#: How the server ends its reply under each fault, and the outcomes that are then right.
FAULTS = {
    "none": (End.FINISH, {"Completed"}),
    "cancel racing the end": (End.FINISH, {"Cancelled", "Completed"}),
    "cancel in a stall": (End.STALL, {"Cancelled"}),
    "deadline in a stall": (End.STALL, {"DeadlineExceededError"}),
    "idle time-out": (End.STALL, {"ProviderError"}),
    "reset": (End.RESET, {"ProviderError"}),
    "closed mid-body": (End.CLOSE, {"ProviderError"}),
    "cut stream": (End.CUT, {"ProviderError"}),
    "raising listener": (End.FINISH, {"Completed"}),
    "store error": (End.FINISH, {"StoreError"}),
    "slow listener": (End.FINISH, {"Completed"}),
    "no thread can start": (End.FINISH, {"RuntimeError", "Completed"}),
    "close in a stall": (End.STALL, {"Cancelled"}),
    "remote cancel after the lease thread fails": (End.STALL, {"Cancelled"}),
    "hung renewal": (End.STALL, {"ClaimLostError"}),
}
#: Under these faults, a run's last commit may never be made.
_UNWRITTEN = ("store error", "hung renewal")
#: These wait for the lease thread, so they are drawn a tenth as often.
_SLOW = ("remote cancel after the lease thread fails", "hung renewal")
_LAST_EVENT = {
    "Completed": "RunCompleted",
    "Cancelled": "RunCancelled",
    "DeadlineExceededError": "RunTimedOut",
}
_IDLE_SECONDS = 0.1
_LEASE_SECONDS = 1.0


class Violation(Exception):
    """Its arguments are the name of a check, and what was seen."""


def require(condition, check, seen):
    if not condition:
        raise Violation(check, seen)


class Plan(NamedTuple):
    protocol: str
    way: str
    store: str | None
    fault: str
    script: Script
    #: At which event a listener cancels or raises, or the consumer breaks. Every run gets so far.
    at: int
    #: Which of the run's commits fails, under a store error. Every run makes that many.
    commit: int
    deadline: float


def draw(random, store, faults=tuple(FAULTS), ways=WAYS, **script_fields):
    weights = [0.1 if fault in _SLOW else 1 for fault in faults]
    while True:
        way, (fault,) = random.choice(ways), random.choices(faults, weights)
        if _is_possible(way, fault, store):
            break
    # Some replies are longer than an iterator's buffer, so that the run has to wait for room.
    tokens = random.choice((1, 3, 10, 30, 150))
    script = Script(tokens, rounds=random.randrange(2), end=FAULTS[fault][0], **script_fields)
    at, commit = random.randint(1, tokens + 3), random.randint(1, 3 + 2 * script.rounds)
    deadline = random.uniform(0.001, 0.1)
    return Plan(random.choice(PROTOCOLS), way, store, fault, script, at, commit, deadline)


def _is_possible(way, fault, store):
    if fault == "no thread can start" and way not in ("invoke", "iterator"):
        return False
    if way == "follow" and fault in (*_UNWRITTEN, "close in a stall"):
        return False  # A follower could not learn the outcome.
    if way == "invoke" and fault == "slow listener":
        return False
    # Only through its thread can a blocking call be cancelled, or listened to.
    listens = way == "invoke" and _has_listener(fault)
    return bool(store) or not (listens or way == "follow" or fault in (*_UNWRITTEN, *_SLOW))


def _stops(fault):
    return fault.startswith(("cancel", "remote cancel", "close in"))


def _has_listener(fault):
    return _stops(fault) or fault == "raising listener"


class Rig(ExitStack):
    """The clients, runtimes and agents that all runs share, as in a long-lived server."""

    def __init__(self, url, folder):
        super().__init__()
        self.faults = StoreFaults()
        self.shortage = self.enter_context(ThreadShortage())
        self.stores = {
            None: None,
            "memory": self.enter_context(self.faults.subclass(MemoryStore)()),
            "sqlite": self.enter_context(self.faults.subclass(SqliteStore)(f"{folder}/db")),
        }
        self.runtimes = {name: Runtime(store) for name, store in self.stores.items()}
        for runtime in self.runtimes.values():
            self.callback(runtime.close, 0)  # Any run that is left has hung.
        self.clients = {
            (protocol, impatient): self.enter_context(our_client(url, protocol, **options))
            for protocol in PROTOCOLS
            for impatient, options in [
                (False, {"max_retries": 0}),
                (True, {"max_retries": 0, "idle_timeout": _IDLE_SECONDS}),
            ]
        }
        self.agents = {
            (*key, store): Agent("soak", model=client, tools=[lookup], runtime=runtime)
            for key, client in self.clients.items()
            for store, runtime in self.runtimes.items()
        }

    def play(self, plan, thread_id):
        """Returns the name of the outcome, or raises `Violation`."""
        runtime = self.runtimes[plan.store]
        earlier = runtime.events(thread_id) if thread_id else []
        after_seq = earlier[-1].seq if earlier else 0
        with ExitStack() as stack:
            agent = self._agent(plan, thread_id, stack)
            try:
                outcome, streams = self._consume(plan, agent, thread_id, after_seq)
            except RuntimeError as error:
                if error is not self.shortage.error:
                    raise
                outcome, streams = Failed(cause=error), []
        check_outcome(plan, outcome, streams)
        if thread_id:
            log = runtime.events(thread_id)
            check_log(plan, kind(outcome), log, after_seq)
            state = runtime.status(thread_id).state if log else None
            require(state != "running", "claim freed", state)
        return kind(outcome)

    def _agent(self, plan, thread_id, stack):
        """The agent for a plan, with the plan's fault in place until `stack` closes."""
        agent = self.agents[plan.protocol, plan.fault == "idle time-out", plan.store]
        store = self.stores[plan.store]
        match plan.fault:
            case "store error":
                stack.enter_context(self.faults.failing_commit(thread_id, plan.commit))
            case "no thread can start":
                stack.enter_context(self.shortage.once())
            case "close in a stall":
                return agent.with_runtime(stack.enter_context(Runtime(store)))
            case "hung renewal":
                stack.enter_context(self.faults.hung_renewal(thread_id))
                return agent.with_runtime(stack.enter_context(Runtime(store, lease=_LEASE_SECONDS)))
        return agent

    def _stop(self, plan, runtime, thread_id, session=None):
        if plan.fault == "close in a stall":
            runtime.close(0)  # From a listener, this goes the same way as from a signal handler.
        elif plan.fault.startswith("remote"):
            self.faults.fail_a_check()
            Runtime(self.stores[plan.store]).cancel(thread_id, wait=False)
        elif session:
            session.cancel()
        else:
            runtime.cancel(thread_id, wait=False)

    def _consume(self, plan, agent, thread_id, after_seq):
        """The outcome as the caller has it, and each stream of events that was read to its end."""
        runtime, prompt = agent.runtime, plan.script.prompt()
        timeout = plan.deadline if plan.fault == "deadline in a stall" else None
        keywords = {"thread_id": thread_id, "timeout": timeout}
        if plan.way == "invoke":
            with ExitStack() as stack:
                if _has_listener(plan.fault):
                    listener = meddler(plan, lambda: self._stop(plan, runtime, thread_id), [])
                    subscription = runtime.subscribe(thread_id, listener, after_seq)
                    stack.callback(subscription.wait)
                    stack.enter_context(subscription)
                return outcome_of(lambda: agent.invoke(prompt, **keywords)), []

        session, streams, heard, subscriptions = agent.session(prompt, **keywords), [], [], []
        if _has_listener(plan.fault) or plan.way == "break":
            listener = meddler(plan, lambda: self._stop(plan, runtime, thread_id, session), heard)
            subscriptions.append(session.subscribe(listener))
        if plan.fault == "slow listener":
            subscriptions.append(session.subscribe(lambda event: time.sleep(0.001), capacity=8))
        match plan.way:
            case "iterator":
                streams.append(list(session.iter_events()))
            case "break":
                with closing(session.iter_events()) as events:
                    list(itertools.islice(events, plan.at))
            case "listeners":
                streams += [[], [], []]
                subscriptions += [session.subscribe(stream.append) for stream in streams]
            case "async":
                streams.append(asyncio.run(collect(session)))
            case "follow":
                session.start()
                check_followed(runtime, session, after_seq)
        with session:  # On a busy machine, a stopped run's outcome can come before its last commit.
            outcome = outcome_of(session.result)
        for subscription in subscriptions:
            subscription.wait()
        if plan.fault == "raising listener" and len(heard) > plan.at:
            told = [type(event) for event in heard[plan.at :]]
            require(told == [Disconnected], "listener disconnected", told)
        elif _has_listener(plan.fault) or plan.way == "break":
            streams.append(heard)
        return outcome, streams


def meddler(plan, cancel, heard):
    def listener(event):
        heard.append(event)
        if len(heard) == plan.at and plan.fault == "raising listener":
            raise PlannedError
        if len(heard) == plan.at and _stops(plan.fault):
            cancel()

    return listener


async def collect(session):
    return [event async for event in session]


def outcome_of(result):
    try:
        return Completed(output=result())
    except RunCancelledError:
        return Cancelled()
    except AgentsError as error:
        return Failed(cause=error)


def kind(outcome):
    return type(outcome.cause if isinstance(outcome, Failed) else outcome).__name__


def check_outcome(plan, outcome, streams):
    allowed = FAULTS[plan.fault][1] | ({"Cancelled"} if plan.way == "break" else set())
    require(kind(outcome) in allowed, "allowed outcome", outcome)
    texts = [outcome.output] if isinstance(outcome, Completed) else []
    for events in streams:
        outcomes = [kind(event) for event in events if isinstance(event, Outcome)]
        require(outcomes == [kind(outcome)], "one outcome", f"{outcomes} for {kind(outcome)}")
        require(isinstance(events[-1], Outcome), "one outcome", f"then came {events[-1]}")
        if isinstance(outcome, Completed):
            texts.append("".join(event.text for event in events if isinstance(event, Token)))
    for text in texts:
        require(text.split() == [WORD.strip()] * plan.script.tokens, "whole answer", repr(text))


def own_events(log, after_seq):
    """A run's part of the log.

    A Stop that finds a turn abandoned makes it final, with a `RunCancelled` under a new run id.
    That may come just before this run's events, or just after them.
    """
    events = log[after_seq:]
    if events and type(events[0]).__name__ == "RunCancelled":
        events = events[1:]
    cancelled_runs = {e.run_id for e in events[-2:] if type(e).__name__ == "RunCancelled"}
    return events[:-1] if len(cancelled_runs) == 2 else events


def check_followed(runtime, session, after_seq):
    *events, outcome = runtime.follow(session.thread_id)
    own = outcome_of(session.result)
    require(kind(outcome) == kind(own), "follower's outcome", f"{outcome} for {own}")
    durable = own_events([event for event in events if isinstance(event, DurableEvent)], 0)
    log = own_events(runtime.events(session.thread_id), after_seq)
    require(durable == log, "follower's events", f"{durable} for {log}")


def check_log(plan, outcome, log, after_seq):
    numbers = [event.seq for event in log]
    require(numbers == list(range(1, len(log) + 1)), "gapless log", numbers)
    names = [type(event).__name__ for event in own_events(log, after_seq)]
    ends = [
        type(event).__name__ for event in own_events(log, after_seq) if isinstance(event, RunEnded)
    ]
    if outcome == "RuntimeError":
        require(not names, "a refusal writes nothing", names)
    elif ends or plan.fault not in _UNWRITTEN:
        last = _LAST_EVENT.get(outcome, "RunFailed")
        require(ends == names[-1:] == [last], "log's last event", f"{names} for {outcome}")
