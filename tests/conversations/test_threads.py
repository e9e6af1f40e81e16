"""A thread from outside its run: status, cancel, deletion, and the leases behind them."""

import threading

import pytest

from agents_sync import (
    Agent,
    Answer,
    ClaimLostError,
    ConfigurationError,
    InputError,
    RunCancelledError,
    RunSuspendedError,
    Runtime,
    Skill,
    StoreError,
    ThreadNotFoundError,
    ThreadStateError,
    UsageError,
)
from agents_sync.conversations import claims, journal, releasing
from agents_sync.store import Claim, MemoryStore, memory
from agents_sync.testing import ScriptedModel
from support.clocks import LONG_LEASE, Clock
from support.stored import Heard, echo, kinds, raising, tap, texts
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]


class Held:
    """A run that waits in its model call until it is told to `finish`."""

    def __init__(self, runtime, **options):
        began, self._go = threading.Event(), threading.Event()
        agent = Agent("echo", model=ScriptedModel([began.set, self._go, "done"]), runtime=runtime)
        self.session = agent.stream("hello", thread_id="t", **options)
        assert began.wait(PATIENCE)

    def finish(self):
        self._go.set()
        return self.session.result(PATIENCE)


def suspend(runtime, **options):
    skill = Skill("ask", implemented_by=lambda query, ctx: ctx.ask(query) + ctx.ask(query))
    agent = Agent("asker", skills=[skill], runtime=runtime)
    with pytest.raises(RunSuspendedError):
        agent.invoke("Why?", thread_id="t", **options)
    return agent


def interrupt(store):
    """Leave a turn as a crash does: its last commit is never made."""
    tap(store, "commit", call=3, before=raising(StoreError("gone")))
    with pytest.raises(StoreError):
        echo(Runtime(store)).invoke("hello", thread_id="t")


def test_status_and_threads(runtime):
    with pytest.raises(ThreadNotFoundError):
        runtime.status("t")
    assert runtime.events("t") == runtime.history("t") == []
    assert runtime.cancel("t") is runtime.delete_thread("t") is False
    held = Held(runtime)
    echo(runtime).invoke("hello", thread_id="u")
    status = runtime.status("t")
    assert (status.state, status.run_id, status.output) == ("running", held.session.run_id, None)
    assert texts(runtime.history("t")) == ["hello"]
    held.finish()
    assert [(each.thread_id, each.state, each.output) for each in runtime.threads()] == [
        ("t", "completed", "done"),
        ("u", "completed", "re: hello"),
    ]
    assert not runtime.cancel("t")
    assert kinds(runtime.events("t", after_seq=2)) == ["RunCompleted"]


@pytest.mark.parametrize("after_seq", [-1, "3", True, 2**63])
def test_a_bad_after_seq_is_refused(after_seq):
    runtime = Runtime("memory://")
    for attempt in (runtime.events, lambda id, **seq: runtime.subscribe(id, print, **seq)):
        with pytest.raises(InputError, match="after_seq"):
            attempt("t", after_seq=after_seq)


@pytest.mark.parametrize(
    "options",
    [{"lease": 0}, {"lease": float("inf")}, {"poll_interval": float("nan")}, {"store": 7}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Runtime(**options)


@pytest.mark.parametrize("local", [True, False])
def test_cancel_stops_a_run_and_waits_for_its_claim(store, local):
    runtime = Runtime(store, poll_interval=3600 if local else 0.01)
    held = Held(runtime)
    assert (runtime if local else Runtime(store)).cancel("t")
    assert runtime.status("t").state == "cancelled"
    with pytest.raises(RunCancelledError):
        held.session.result(PATIENCE)


def test_cancel_ends_a_suspended_or_an_interrupted_turn(store):
    runtime, heard = Runtime(store, watch=False), Heard()
    interrupt(store)
    assert runtime.status("t").state == "interrupted"
    with runtime.subscribe("t", heard):
        assert runtime.cancel("t")
        suspend(runtime, request_id="r")
        assert runtime.cancel("t")
        log = runtime.events("t")
        assert heard.until_seq(len(log)) == log
    assert kinds(log)[2:] == ["RunCancelled", "RunStarted", "RunSuspended", "RunCancelled"]
    assert log[2].run_id == log[0].run_id != log[4].run_id != log[5].run_id
    assert (runtime.status("t").state, runtime.status("t").pending) == ("cancelled", ())
    with pytest.raises(RunCancelledError):
        echo(runtime).invoke("Why?", thread_id="t", request_id="r")
    assert echo(runtime).invoke("next", thread_id="t") == "re: next"


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("deleted", [True, False])
def test_a_late_cancel_never_hits_the_next_run(store, local, deleted):
    runtime = Runtime(store, poll_interval=3600)
    runs = [Held(runtime)]

    def move_on():
        runs[0].finish()
        if deleted:
            runtime.delete_thread("t")
        runs.append(Held(runtime))

    tap(store, "thread", after=move_on)
    (runtime if local else Runtime(store)).cancel("t")
    assert store.standing([Claim(thread=store.thread("t"), lease=30)], renew=False) == ["held"]
    assert runs[1].finish() == "done"


@pytest.mark.parametrize("was", ["running", "suspended"])
@pytest.mark.parametrize("then", ["new turn", "same tenant", "other tenant"])
def test_a_late_cancel_never_drops_a_later_suspension(store, was, then):
    runtime, tenant = Runtime(store), "other" if then == "other tenant" else None
    if was == "running":
        end = Held(runtime).finish
    else:
        suspend(runtime)
        end = lambda: runtime.cancel("t")  # noqa: E731

    def move_on():
        end()
        if then != "new turn":
            runtime.delete_thread("t")
        suspend(runtime, tenant_id=tenant)

    tap(store, "thread", after=move_on)
    Runtime(store).cancel("t")
    assert runtime.status("t", tenant_id=tenant).state == "suspended"


def test_a_run_that_suspends_before_it_hears_of_its_cancel_is_cancelled(store):
    go = threading.Event()
    skill = Skill("ask", implemented_by=lambda query, ctx: go.wait(PATIENCE) and ctx.ask(query))
    agent = Agent("a", skills=[skill], runtime=Runtime(store, poll_interval=3600))
    session = agent.stream("Why?", thread_id="t")
    tap(store, "request_cancel", after=go.set)
    assert Runtime(store).cancel("t")
    with pytest.raises(RunSuspendedError):
        session.result(PATIENCE)
    assert agent.runtime.status("t").state == "cancelled"


def test_a_cancel_that_does_not_wait_outlasts_a_suspension(store):
    def ask(query, ctx):
        assert Runtime(store).cancel("t", wait=False)
        return ctx.ask(query)

    runtime = Runtime(store, poll_interval=3600)
    agent = Agent("a", skills=[Skill("ask", implemented_by=ask)], runtime=runtime)
    with pytest.raises(RunSuspendedError):
        agent.invoke("Why?", thread_id="t")
    status = runtime.status("t")
    assert (status.state, status.cancel_reason, status.pending) == ("cancelled", "requested", ())


def test_a_cancel_in_the_same_runtime_outlasts_a_suspension_that_is_being_stored(store):
    def commit(claim, write):
        if write.state == "suspended":
            assert runtime.cancel("t", wait=False)
        return original(claim, write)

    original, store.commit = store.commit, commit
    runtime = Runtime(store, poll_interval=3600)
    skill = Skill("ask", implemented_by=lambda query, ctx: ctx.ask(query))
    with pytest.raises(RunSuspendedError):
        Agent("a", skills=[skill], runtime=runtime).invoke("Why?", thread_id="t")
    assert runtime.status("t").state == "cancelled"


def test_an_answer_cannot_overtake_a_cancel_that_the_run_missed(store, monkeypatch):
    def ask(query, ctx):
        assert Runtime(store).cancel("t", wait=False)
        return ctx.ask(query)

    monkeypatch.setattr(journal, "end_if_stopping", lambda *_: None)  # It is slow, or has died.
    runtime = Runtime(store, poll_interval=3600)
    agent = Agent("a", skills=[Skill("ask", implemented_by=ask)], runtime=runtime)
    with pytest.raises(RunSuspendedError) as suspended:
        agent.invoke("Why?", thread_id="t")
    with pytest.raises(ThreadStateError, match="cancelled"):
        agent.resume("t", [Answer.reply(suspended.value.pending[0].id, "Because.")])
    assert runtime.status("t").state == "cancelled"


def test_cancel_waits_while_a_run_drops_the_turn_that_it_suspended(store):
    def let_the_run_claim_again():
        tap(store, "claim", after=lambda: (claimed.set(), finish.wait(PATIENCE)))
        go.set()
        assert claimed.wait(PATIENCE)
        tap(store, "thread", call=3, after=finish.set)

    go, claimed, finish = threading.Event(), threading.Event(), threading.Event()
    skill = Skill("ask", implemented_by=lambda query, ctx: go.wait(PATIENCE) and ctx.ask(query))
    agent = Agent("a", skills=[skill], runtime=Runtime(store, poll_interval=3600))
    session = agent.stream("Why?", thread_id="t")
    tap(store, "request_cancel", after=let_the_run_claim_again)
    assert Runtime(store).cancel("t")
    assert agent.runtime.status("t").state == "cancelled"
    with pytest.raises(RunSuspendedError):
        session.result(PATIENCE)


def test_cancel_warns_if_the_holder_does_not_let_go(store, monkeypatch):
    monkeypatch.setattr(releasing, "RELEASE_SECONDS", 0.01)
    store.claim("t", None, 600, create=True)
    with pytest.warns(RuntimeWarning, match="still holds"):
        assert Runtime(store).cancel("t")


def test_deleting_a_thread_ends_its_run_and_frees_its_id(runtime):
    held = Held(runtime, request_id="r")
    assert runtime.delete_thread("t")
    assert echo(runtime).invoke("new", thread_id="t", request_id="r") == "re: new"
    with pytest.raises(ClaimLostError):
        held.session.result(PATIENCE)
    assert texts(runtime.history("t")) == ["new", "re: new"]
    assert len(runtime.events("t")) == 3


def test_a_late_deletion_never_hits_the_next_incarnation(store):
    runtime = Runtime(store)
    echo(runtime).invoke("old", thread_id="t")

    def reuse():
        runtime.delete_thread("t")
        echo(runtime).invoke("new", thread_id="t", tenant_id="other")

    tap(store, "delete", before=reuse)
    runtime.delete_thread("t")
    assert runtime.status("t", tenant_id="other").output == "re: new"


def test_a_lease_is_renewed_while_a_run_commits_nothing(monkeypatch):
    store, renewals = MemoryStore(), []
    clock, standing = Clock(monkeypatch, claims, memory), store.standing
    held = Held(Runtime(store, lease=LONG_LEASE, poll_interval=0.01))

    def look(claims, renew):
        if len(renewals) < 30:  # These take a lease and a half.
            clock.advance(LONG_LEASE / 20)
            renewals.append(renew)
        return standing(claims, renew=renew)

    store.standing = look
    wait_until(lambda: len(renewals) == 30)
    assert held.finish() == "done"
    assert 3 <= sum(renewals) < len(renewals) / 2  # Most looks only read.


def test_a_lease_whose_row_was_busy_is_renewed_at_the_next_look(monkeypatch):
    store, renewals = MemoryStore(), []
    clock, standing = Clock(monkeypatch, claims, memory), store.standing
    held = Held(Runtime(store, lease=LONG_LEASE, poll_interval=0.01))

    def look(claims, renew):
        if renew or renewals:
            renewals.append(renew)
        return ["busy"] if renewals == [True] else standing(claims, renew=renew)

    store.standing = look
    clock.advance(LONG_LEASE / 2)
    wait_until(lambda: len(renewals) >= 3)
    assert (renewals[:3], held.finish()) == ([True, True, False], "done")


def test_a_run_outlasts_a_failed_renewal_but_not_a_lease_of_them(caplog):
    store = MemoryStore()
    tap(store, "standing", before=raising(StoreError("a hiccup")))
    held = Held(Runtime(store, poll_interval=0.01))
    wait_until(lambda: "a hiccup" in caplog.text)
    assert held.finish() == "done"

    store.standing = raising(StoreError("cut off"))
    with pytest.raises(ClaimLostError):
        stuck = ScriptedModel(threading.Event())
        Agent("a", model=stuck, runtime=Runtime(store, lease=0.1)).invoke("x", thread_id="t")


def test_a_check_that_finds_the_store_closed_after_the_last_run_warns_of_nothing(caplog):
    store, checking, closed = MemoryStore(), [], threading.Event()
    tap(
        store,
        "standing",
        before=lambda: (checking.append(threading.current_thread()), closed.wait(PATIENCE)),
    )
    held = Held(Runtime(store, poll_interval=0.01))
    wait_until(lambda: checking)
    assert held.finish() == "done"
    store.close()
    closed.set()
    checking[0].join(PATIENCE)
    assert not caplog.records


def test_close_cancels_runs_and_releases_their_claims(store):
    runtime = Runtime(store)
    held = Held(runtime)
    runtime.close(0)
    with pytest.raises(RunCancelledError):
        held.session.result(PATIENCE)
    assert echo(Runtime(store)).recover("t") == "re: hello"
    for attempt in (runtime.threads, lambda: echo(runtime).invoke("x", thread_id="t")):
        with pytest.raises(UsageError, match="closed"):
            attempt()


def test_a_bad_timeout_closes_nothing():
    with Runtime("memory://") as runtime:
        with pytest.raises(InputError, match="timeout"):
            runtime.close(None)
        assert echo(runtime).invoke("hi", thread_id="t") == "re: hi"
