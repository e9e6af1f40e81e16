"""One run of the soak: its seeded plan, how it is played, and what must hold afterwards."""

import asyncio
import itertools
from contextlib import ExitStack, closing
from typing import NamedTuple

from contenders import lookup, our_client
from replay import WORD, End, Script

from agents_sync import (
    Agent,
    AgentsError,
    Cancelled,
    Completed,
    Disconnected,
    Failed,
    Outcome,
    RunCancelledError,
    RunEnded,
    Runtime,
    StoreError,
    Token,
)
from agents_sync.store import MemoryStore, SqliteStore

PROTOCOLS = ("openai", "anthropic", "ollama")
WAYS = ("invoke", "iterator", "break", "listeners", "async")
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
}
_LAST_EVENT = {
    "Completed": "RunCompleted",
    "Cancelled": "RunCancelled",
    "DeadlineExceededError": "RunTimedOut",
}
_IDLE_SECONDS = 0.1


class Violation(Exception):
    """Its arguments are the name of a check, and what was seen."""


class PlannedError(Exception):
    """What a raising listener raises."""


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
    while True:
        way, fault = random.choice(ways), random.choice(faults)
        # Only through its thread can a blocking call be cancelled, or listened to.
        needs_thread = fault == "store error" or (way == "invoke" and _has_listener(fault))
        if store or not needs_thread:
            break
    # Some replies are longer than an iterator's buffer, so that the run has to wait for room.
    tokens = random.choice((1, 3, 10, 30, 150))
    script = Script(tokens, rounds=random.randrange(2), end=FAULTS[fault][0], **script_fields)
    at, commit = random.randint(1, tokens + 3), random.randint(1, 3 + 2 * script.rounds)
    deadline = random.uniform(0.001, 0.1)
    return Plan(random.choice(PROTOCOLS), way, store, fault, script, at, commit, deadline)


def _has_listener(fault):
    return fault.startswith("cancel") or fault == "raising listener"


def failing(store_class, countdowns):
    """A real store, in which a thread's commit fails when its countdown reaches zero."""

    class Failing(store_class):
        def commit(self, claim, write):
            if (thread_id := claim.thread.thread_id) in countdowns:
                countdowns[thread_id] -= 1
                if countdowns[thread_id] == 0:
                    raise StoreError("A planned failure.")
            super().commit(claim, write)

    return Failing


class Rig(ExitStack):
    """The clients, runtimes and agents that all runs share, as in a long-lived server."""

    def __init__(self, url, folder):
        super().__init__()
        self.countdowns = {}
        stores = {
            None: None,
            "memory": self.enter_context(failing(MemoryStore, self.countdowns)()),
            "sqlite": self.enter_context(failing(SqliteStore, self.countdowns)(f"{folder}/db")),
        }
        self.runtimes = {name: Runtime(store) for name, store in stores.items()}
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
        if plan.fault == "store error":
            self.countdowns[thread_id] = plan.commit
        try:
            outcome, streams = self._consume(plan, thread_id, after_seq)
        finally:
            self.countdowns.pop(thread_id, None)
        check_outcome(plan, outcome, streams)
        if thread_id:
            log = runtime.events(thread_id)
            check_log(plan, kind(outcome), log, after_seq)
            state = runtime.status(thread_id).state if log else None
            require(state != "running", "claim freed", state)
        return kind(outcome)

    def _consume(self, plan, thread_id, after_seq):
        """The outcome as the caller has it, and each stream of events that was read to its end."""
        agent = self.agents[plan.protocol, plan.fault == "idle time-out", plan.store]
        runtime, prompt = self.runtimes[plan.store], plan.script.prompt()
        timeout = plan.deadline if plan.fault == "deadline in a stall" else None
        keywords = {"thread_id": thread_id, "timeout": timeout}
        if plan.way == "invoke":
            with ExitStack() as stack:
                if _has_listener(plan.fault):
                    listener = meddler(plan, lambda: runtime.cancel(thread_id, wait=False), [])
                    subscription = runtime.subscribe(thread_id, listener, after_seq)
                    stack.callback(subscription.wait)
                    stack.enter_context(subscription)
                return outcome_of(lambda: agent.invoke(prompt, **keywords)), []

        session, streams, heard, subscriptions = agent.session(prompt, **keywords), [], [], []
        if _has_listener(plan.fault) or plan.way == "break":
            subscriptions.append(session.subscribe(meddler(plan, session.cancel, heard)))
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
        if len(heard) == plan.at and plan.fault.startswith("cancel"):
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


def check_log(plan, outcome, log, after_seq):
    numbers = [event.seq for event in log]
    require(numbers == list(range(1, len(log) + 1)), "gapless log", numbers)
    names = [type(event).__name__ for event in log[after_seq:]]
    ends = [type(event).__name__ for event in log[after_seq:] if isinstance(event, RunEnded)]
    if ends or plan.fault != "store error":  # The commit that failed may have been the last.
        last = _LAST_EVENT.get(outcome, "RunFailed")
        require(ends == names[-1:] == [last], "log's last event", f"{names} for {outcome}")
