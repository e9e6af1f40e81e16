"""`map`: order, laziness, what stops it, limits, `resume=` and the progress bar."""

import itertools
import os
import signal
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel, SecretStr

from agents_sync import (
    Agent,
    Completed,
    ConfigurationError,
    DeadlineExceededError,
    Failed,
    File,
    InputError,
    Limit,
    LimitExceededError,
    Message,
    ProviderError,
    RunContext,
    Runtime,
    Skill,
    Source,
    StoreError,
    Usage,
    UsageError,
)
from agents_sync.compose.mapping import pool
from agents_sync.testing import ScriptedModel, call
from support.processes import python_command, run_python
from support.provider_server import Hold, HttpError
from support.terminal import Terminal
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]


def code(function, **options):
    return Agent("code", skills=[Skill("s", implemented_by=function)], **options)


def shouter(**options):
    model = ScriptedModel(lambda request: request.messages[-1].text.upper(), usage=Usage(3, 1))
    return Agent("shouter", model=model, **options)


def outputs(pairs):
    return [outcome.output for _, outcome in pairs]


@pytest.fixture
def runtime(url):
    with Runtime(url) as runtime:
        yield runtime


@dataclass
class Ticket:
    number: int


def test_a_composition_gets_typed_rows_and_the_options():
    def describe(ticket: Ticket, ctx: RunContext) -> str:
        return f"{ticket.number} {ctx.context} {ctx.tenant_id}"

    pipeline = code(describe, input_type=Ticket) | shouter()
    rows = [Ticket(1), {"number": 2}, "wrong", Ticket(1)]
    pairs = list(pipeline.map(rows, context="for", tenant_id="acme"))
    assert [row for row, _ in pairs] == rows
    assert isinstance(pairs.pop(2)[1].cause, InputError)
    assert outputs(pairs) == ["1 FOR ACME", "2 FOR ACME", "1 FOR ACME"]


def test_behind_a_slow_row_the_others_go_on_for_a_bounded_number(monkeypatch):
    monkeypatch.setattr(pool, "MAX_AHEAD", 300)
    read, done, ahead = [], [], []

    def work(number: int) -> int:
        if number == 0:
            wait_until(lambda: len(done) == 299)
            ahead.append(len(read))
        done.append(number)
        return number

    rows = (read.append(threading.get_ident()) or number for number in range(400))
    agent = code(work, input_type=int, output_type=int)
    assert outputs(agent.map(rows, concurrency=2)) == list(range(400))
    assert ahead == [300]
    assert set(read) == {threading.get_ident()}


def test_a_slow_loop_does_not_pay_for_rows_far_ahead():
    agent, read = shouter(), []
    pairs = agent.map((read.append(n) or "a" for n in itertools.count()), concurrency=1)
    for _ in range(20):
        next(pairs)
        wait_until(lambda: len(agent.model.requests) == len(read))
    pairs.close()
    assert len(read) <= 25


def test_no_more_rows_run_at_once_than_the_concurrency():
    together, threads = threading.Barrier(3), set()

    def work(text: str) -> str:
        threads.add(threading.get_ident())
        return str(together.wait(PATIENCE))

    assert sorted(outputs(code(work).map(["a"] * 9, concurrency=3))) == [*"000111222"]
    assert len(threads) == 3


def test_leaving_the_loop_closes_the_connections(provider_server):
    provider_server.respond = lambda request: ["Hi."] if b"first" in request.raw else [Hold()]
    agent = Agent("a", model=provider_server.client())
    for _ in agent.map(["first", *["held"] * 100], concurrency=2):
        provider_server.wait_for_request(2)
        break
    held = [request for request in provider_server.requests if b"held" in request.raw]
    assert len(held) == 2
    assert all(request.closed.wait(PATIENCE) for request in held)


def test_the_timeout_is_each_rows_own():
    model = ScriptedModel(threading.Event(), "Fine.")
    (_, slow), (_, next_one) = Agent("a", model=model).map(["a", "b"], concurrency=1, timeout=1)
    assert isinstance(slow.cause, DeadlineExceededError)
    assert next_one.output == "Fine."


def test_the_rows_before_a_broken_input_get_their_outcomes():
    def rows():
        yield from ("a", "b")
        raise OSError("The disk is gone.")

    seen = []
    with pytest.raises(OSError, match="disk"):
        seen.extend(shouter().map(rows()))
    assert outputs(seen) == ["A", "B"]


@pytest.mark.parametrize(
    "refusal",
    [
        HttpError(401),
        HttpError(404),
        HttpError(429, code="insufficient_quota"),
        HttpError(429, headers={"Retry-After": "3600"}),
    ],
)
def test_a_failure_that_every_row_would_meet_stops_them(provider_server, refusal):
    provider_server.reply("Hi.")
    provider_server.respond = lambda request: [refusal]
    seen = []
    with pytest.raises(ProviderError) as caught:
        seen.extend(Agent("a", model=provider_server.client()).map(["a"] * 50, concurrency=1))
    assert (outputs(seen), caught.value.status) == (["Hi."], refusal.status)
    assert len(provider_server.requests) == 2


def test_a_row_that_is_under_way_at_a_stop_is_not_lost():
    begun, failed = threading.Event(), threading.Event()

    def work(text: str) -> str:
        if text == "bad":
            begun.wait(PATIENCE)
            raise ProviderError("No credit.", kind="quota")
        begun.set()
        failed.wait(PATIENCE)
        return text

    with Runtime(listeners=[lambda event: isinstance(event, Failed) and failed.set()]) as runtime:
        seen = []
        with pytest.raises(ProviderError):
            seen.extend(code(work, runtime=runtime).map(["bad", "paid"]))
    assert [type(outcome) for _, outcome in seen] == [Failed, Completed]


def test_closing_the_runtime_stops_it():
    runtime = Runtime()
    with pytest.raises(UsageError, match="closed"):
        for _ in shouter(runtime=runtime).map(itertools.repeat("a")):
            runtime.close()


def test_cancelling_a_run_stops_the_map_in_its_tool():
    inner = Agent("inner", model=ScriptedModel(lambda request: threading.Event()))

    def label_all() -> str:
        return str(list(inner.map(itertools.repeat("a"), concurrency=2)))

    outer = Agent("outer", model=ScriptedModel(call("label_all")), tools=[label_all])
    with outer.session("Go.").start() as session:
        wait_until(lambda: len(inner.model.requests) == 2)
        session.cancel()
    wait_until(lambda: not any("-map" in each.name for each in threading.enumerate()))
    assert len(inner.model.requests) == 2


def test_a_row_that_is_being_admitted_is_cancelled_with_its_caller():
    admitting, cancelled = threading.Event(), threading.Event()

    def allowance(tenant_id):
        admitting.set()
        cancelled.wait(PATIENCE)
        return 9

    with Runtime("memory://", limits=[Limit(turns=allowance, per="month")]) as runtime:
        inner, seen = shouter(runtime=runtime), []
        outer = code(lambda text: seen.extend(inner.map(["a"])) or "")
        with outer.session("Go.").start() as session:
            assert admitting.wait(PATIENCE)
            session.cancel()
            cancelled.set()
        wait_until(lambda: not any("-map" in each.name for each in threading.enumerate()))
    assert not inner.model.requests


def test_rows_run_in_the_worker_context():
    inside = threading.local()

    @contextmanager
    def entered():
        inside.word = "inside"
        yield

    with Runtime(worker_context=entered) as runtime:
        assert outputs(code(lambda text: inside.word, runtime=runtime).map(["a"])) == ["inside"]


def test_rows_wait_for_a_place_and_use_one_turn_each():
    running, most = set(), []

    def work(text: str, ctx: RunContext) -> str:
        running.add(text)
        ctx.sleep(0.005)
        most.append(len(running))
        running.remove(text)
        return text

    limits, rows = [Limit(running=2), Limit(turns=30, per="month")], list(map(str, range(30)))
    with Runtime("memory://", limits=limits) as runtime:
        assert outputs(code(work, runtime=runtime).map(rows, tenant_id="acme")) == rows
    assert max(most) <= 2


def test_a_spent_limit_stops_it():
    with Runtime("memory://", limits=[Limit(turns=5, per="month")]) as runtime:
        seen = []
        with pytest.raises(LimitExceededError):
            seen.extend(shouter(runtime=runtime).map(itertools.repeat("a"), concurrency=1))
    assert outputs(seen) == ["A"] * 5


@pytest.mark.parametrize(
    ("inputs", "options", "error", "words"),
    [
        ("text", {}, InputError, "not one str"),
        (["a"], {"concurrency": 0}, InputError, "concurrency"),
        (["a"], {"tenant_id": 7}, InputError, "tenant_id"),
        (["a"], {"thread_id": "t"}, TypeError, "thread_id"),
        (["a"], {"resume": "night"}, ConfigurationError, "store"),
    ],
)
def test_a_wrong_call_is_refused_at_once(inputs, options, error, words):
    with pytest.raises(error, match=words):
        shouter().map(inputs, **options)


def test_resuming_runs_only_new_and_failed_rows_in_any_order(runtime):
    ran, numbers = [], itertools.count()

    def work(text: str) -> Ticket:
        ran.append(text)
        return Ticket(1 // (ran != ["bad"]) * next(numbers))

    agent = code(work, output_type=Ticket, runtime=runtime)
    first = list(agent.map(["bad", "a", "b", "a"], concurrency=1, resume="night"))
    assert outputs(first[1:]) == [Ticket(0), Ticket(1), Ticket(2)]
    second = agent.map(["b", "a", "a", "a", "bad"], concurrency=1, resume="night")
    assert [each.number for each in outputs(second)] == [1, 0, 2, 3, 4]
    assert ran[4:] == ["a", "bad"]
    assert runtime.threads() == []


def test_a_resumed_outcome_is_the_same(runtime):
    agent = shouter(runtime=runtime)
    assert list(agent.map(["a"], resume="n")) == list(agent.map(["a"], resume="n"))


@pytest.mark.parametrize(
    "other",
    [
        {"resume": "m"},
        {"tenant_id": "b"},
        {"user_id": "u"},
        {"history": [Message.user("Hi.")]},
        {"attachments": [File(b"two")]},
    ],
)
def test_a_saved_row_is_not_another_jobs(runtime, other):
    agent = shouter(runtime=runtime)
    for options in ({}, other, other):
        first = {"resume": "n", "tenant_id": "a", "attachments": [File(b"one")]}
        list(agent.map(["a"], **first | options))
    assert len(agent.model.requests) == 2


def test_a_resumed_outcome_keeps_its_sources(runtime):
    def search() -> Source:
        return Source("Returns", "https://example.com/returns", "Thirty days.")

    model = ScriptedModel(call("search"), "Thirty days [1].")
    agent = Agent("a", model=model, tools=[search], runtime=runtime)
    for _ in range(2):
        [(_, outcome)] = agent.map(["How long?"], resume="n")
        assert [(each.number, each.title) for each in outcome.sources] == [(1, "Returns")]


def test_an_answer_is_saved_for_the_row_as_it_was_read(runtime):
    read = threading.Event()

    def one_object_refilled():
        row = Ticket(0)
        for row.number in (1, 2):
            yield row
        read.set()

    def work(row: Ticket) -> int:
        read.wait(PATIENCE)
        return row.number

    agent = code(work, input_type=Ticket, output_type=int, runtime=runtime)
    list(agent.map(one_object_refilled(), resume="n"))
    assert outputs(agent.map([Ticket(1), Ticket(2)], resume="n")) == [1, 2]


def test_rows_that_hold_sets_are_known_to_another_process(tmp_path):
    script = """
from pydantic import BaseModel, SecretStr
from agents_sync import Agent, Runtime, Skill
class Tagged(BaseModel):
    tags: set[str]
class Login(BaseModel):  # It has no exact JSON form, and pydantic keeps a set of its fields' names.
    user: str
    site: str
    realm: str
    password: SecretStr
skills = [Skill("s", implemented_by=lambda row: print("ran") or "ok")]
agent = Agent("a", skills=skills, input_type=Tagged | Login, runtime=Runtime("sqlite:///runs.db"))
rows = [Tagged(tags={*"abcdefg"}), Login(user="u", site="s", realm="r", password="p")]
list(agent.map(rows, concurrency=1, resume="n"))
"""
    runs = [run_python(script, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"]
    assert [(each.stdout, each.stderr) for each in runs] == [("ran\nran\n", ""), ("", "")]


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (Login, Login(password="a"), Login(password="b")),
        (dict, {"on": date(2026, 1, 1)}, {"on": "2026-01-01"}),
        (int | str, 1, "1"),
    ],
)
def test_rows_that_have_the_same_json_are_told_apart(runtime, kind, one, other):
    numbers = itertools.count()
    agent = code(lambda row: next(numbers), input_type=kind, output_type=int, runtime=runtime)
    assert [outputs(agent.map([row], resume="n")) for row in (one, other, one)] == [[0], [1], [0]]


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"prompt": "Whisper."}, "prompt"),
        ({"model": ScriptedModel(model="other")}, "model"),
        ({"output_type": Ticket}, "output type"),
    ],
)
def test_a_name_is_refused_after_a_change(runtime, change, what):
    agent = shouter(runtime=runtime)
    list((shouter() | agent).map(["a"], resume="night"))
    with pytest.raises(InputError, match=f"another {what}"):
        (shouter() | agent.replace(**change)).map(["a"], resume="night")


def test_another_context_resumes_the_same_job(runtime):
    agent = Agent("a", model=ScriptedModel("First.", "Second."), runtime=runtime)
    for context in ("monday", "tuesday"):
        assert outputs(agent.map(["a"], resume="night", context=context)) == ["First."]


def test_a_job_that_finished_nothing_leaves_its_name_free(runtime):
    mistyped = ScriptedModel(ProviderError("No such model.", status=404), model="lama")
    with pytest.raises(ProviderError):
        list(shouter(runtime=runtime).replace(model=mistyped).map(["a"], resume="n"))
    assert outputs(shouter(runtime=runtime).map(["a"], resume="n")) == ["A"]


def test_deleting_a_tenants_threads_erases_its_rows(runtime):
    agent = shouter(runtime=runtime)
    for _ in range(2):
        list(agent.map(["a"], resume="n", tenant_id="acme"))
        runtime.delete_threads(tenant_id="acme")
    assert len(agent.model.requests) == 2


def test_a_row_that_cannot_be_saved_is_given_and_stops_the_rest(runtime, monkeypatch):
    def refuse(*args, **keywords):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(runtime._store, "save_result", refuse)
    seen = []
    with pytest.raises(StoreError):
        seen.extend(shouter(runtime=runtime).map(["a"] * 9, concurrency=1, resume="n"))
    assert outputs(seen) == ["A"]


SCRIPT = """
from agents_sync import Agent, Runtime
agent = Agent("a", model="openai:test-model", runtime=Runtime("sqlite:///runs.db"))
for row, outcome in agent.map([f"row {n}" for n in range(30)], concurrency=4, resume="night"):
    print(row == outcome.output)
"""


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGKILL])
def test_after_a_death_only_the_calls_under_way_are_repeated(provider_server, tmp_path, death):
    def echo(request):
        return [request.body["messages"][-1]["content"]]

    held = {"row 0", "row 5", "row 9", "row 19"}
    provider_server.respond = lambda request: (
        [Hold()] if echo(request)[0] in held else echo(request)
    )
    options = {"cwd": tmp_path, "env": provider_server.environ}
    with subprocess.Popen(python_command(SCRIPT), stderr=subprocess.DEVNULL, **options) as process:
        try:
            provider_server.wait_for_request(19)
            process.send_signal(death)
            process.wait(PATIENCE)
        finally:
            process.kill()
    provider_server.respond = echo
    done = run_python(SCRIPT, **options)
    assert (done.stdout, done.stderr) == ("True\n" * 30, "")
    repeated = {echo(request)[0] for request in provider_server.requests[20:]}
    assert repeated == held | {f"row {n}" for n in range(20, 30)}


def test_a_terminal_shows_progress_failures_and_cost_below_what_is_printed():
    script = """
from agents_sync import Agent, Price, Usage
from agents_sync.testing import ScriptedModel
model = ScriptedModel(lambda request: "ok", usage=Usage(1000, 0), price=Price(5, 5))
for row, _ in Agent("[red]label", model=model).map(["a", " ", "b"]):
    print("got", row)
"""
    with Terminal(python_command(script)) as terminal:
        assert terminal.status() == 0
    *printed, bar = terminal.text.splitlines()
    assert printed == ["got a", "got", "got b"]
    assert bar.startswith("[red]label ━") and "3/3  1 failed  $0.0100" in bar


def test_nothing_of_it_is_imported_until_it_is_used():
    script = """
import sys, agents_sync, agents_sync.cli
loaded = lambda *words: [name for name in sys.modules if any(each in name for each in words)]
assert not loaded(".mapping", ".evals")
list(agents_sync.Agent("a", skills=[agents_sync.Skill("s", implemented_by=str.upper)]).map(["a"]))
assert loaded(".mapping") and "rich" not in sys.modules
"""
    assert run_python(script).stderr == ""
