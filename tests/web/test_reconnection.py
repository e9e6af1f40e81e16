"""Coming back to a run, in its own process or another."""

import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from agents_sync import Block, ProviderError, RunContext, StoreError, tool
from agents_sync.conversations import conversation
from agents_sync.streaming import tape
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Reveal
from agents_sync.web.sse.grace import Grace
from support.waiting import PATIENCE, wait_until
from support.web import kinds, text_of


def interrupted(site, **options):
    """A response that was dropped after its first token."""
    response = site.ask(**options)
    response.until("token")
    response.close()
    return response


def seqs(events):
    return [event["seq"] for event in events if "seq" in event]


def test_the_same_worker_sends_exactly_what_was_missed(serve, make_agent):
    away, back, missed = threading.Event(), threading.Event(), threading.Event()
    model = ScriptedModel(["One ", away, "two ", "three ", missed.set, back, "four."])
    site = serve(make_agent(model=model))
    first = interrupted(site)
    away.set()
    assert missed.wait(PATIENCE)
    second = site.get("events", last_id=f" {first.last_id} ")
    events = second.until("token", text="three ")
    back.set()
    events += second
    assert text_of(events) == "two three four."
    assert "live_gap" not in kinds(events)
    assert seqs(events) == [2, 3]
    assert len(model.requests) == 1


def test_every_id_is_a_place_to_come_back_to(serve, make_agent):
    def look() -> str:
        """Look."""
        return ""

    def screen(value, ctx: RunContext):
        ctx.progress("app.screening", 1, None)  # before the run's first commit
        return value

    agent = make_agent(
        ["Wait. ", call("look")], "One two.", tools=[look], input_guardrails=[screen]
    )
    site = serve(agent, reveal=Reveal(events=["app.screening"]))
    response = site.ask()
    events, ids = zip(*[(event, response.last_id) for event in response], strict=True)
    assert "app.screening" in kinds(events)
    for index, id in enumerate(ids[:-1]):
        assert tuple(site.get("events", last_id=id)) == events[index + 1 :]
    assert tuple(site.get("events")) == events
    assert site.get("events", last_id=ids[-1]).status == 204


def test_before_the_start_of_the_tape_there_are_counted_gaps(serve, make_agent, monkeypatch):
    monkeypatch.setattr(tape, "GROUPS", 2)
    gate = threading.Event()

    def look() -> str:
        """Look."""
        return ""

    site = serve(make_agent(["Wait. ", gate, call("look")], ["x"] * 100, tools=[look]))
    first = interrupted(site)
    gate.set()
    wait_until(lambda: "run_completed" in kinds(site.get("events")))
    events = list(site.get("events", last_id=first.last_id))
    # Four events of the call, and the second model call's start.
    assert (kinds(events)[0], sum(event.get("dropped", 0) for event in events)) == ("live_gap", 5)
    assert seqs(events) == [2, 3, 4, 5]
    assert text_of(events) == events[-1]["output"] == "x" * 100


def test_a_browser_that_reads_nothing_holds_up_no_run_and_misses_nothing(serve, make_agent):
    site = serve(make_agent(["x" * 10_000] * 2000))  # more than any socket's buffers hold
    response = site.ask()
    wait_until(lambda: site.state() == "completed")
    body = response.read()
    assert b"live_gap" not in body
    assert body.count(b"x" * 10_000) == 2 * 2000  # as tokens, and in the outcome


def test_a_draft_goes_on_after_a_reconnection(serve, make_agent):
    @dataclass
    class Note:
        a: str

    gate = threading.Event()
    agent = make_agent(['{"a": "one', gate, " two", '"}'], output_type=Note)
    site = serve(agent, reveal=Reveal(partial=True))
    first = interrupted(site)
    second = site.get("events", last_id=first.last_id)
    gate.set()
    events = list(second)
    assert text_of(events) == ' two"}'
    assert [e["output"] for e in events if "partial" in e["type"]] == [{"a": "one two"}]


def test_another_worker_sends_the_log_a_gap_and_the_answer(serve, make_agent, elsewhere):
    gate = threading.Event()
    site, other = serve(make_agent(["One ", gate, "two."])), serve(make_agent())
    first = interrupted(site)
    elsewhere()
    second = other.get("events", last_id=first.last_id)
    assert second.until("live_gap") == [{"type": "agent.live_gap", "version": 1, "dropped": None}]
    gate.set()
    events = list(second)
    assert kinds(events) == ["model_call_completed", "run_completed", "completed"]
    assert events[-1]["output"] == "One two."
    assert other.get("events", last_id=second.last_id).status == 204


def test_an_id_from_another_worker_repeats_no_token(serve, make_agent, elsewhere):
    gate = threading.Event()
    site = serve(make_agent(["One ", gate, "two."]))
    first = interrupted(site)
    elsewhere()
    second = serve(make_agent()).get("events")
    assert kinds(second.until("live_gap")) == ["run_started", "live_gap"]
    with_no_text = site.get("events", last_id=second.last_id)
    with_some = site.get("events", last_id=first.last_id)
    gate.set()
    events = list(with_no_text)
    assert (text_of(events), seqs(events), text_of(with_some)) == ("One two.", [2, 3], "two.")


def block(value):
    raise Block("No.")


@tool(needs_approval=True)
def refund(euros: int) -> str:
    """Refund."""


@pytest.mark.parametrize(
    ("reply", "agent_options", "options", "outcome"),
    [
        ("Fine.", {}, {}, "completed"),
        (call("refund", euros=5), {"tools": [refund]}, {}, "suspended"),
        (ProviderError("Down."), {}, {}, "failed"),
        ("Rude.", {"output_guardrails": [block]}, {}, "failed"),
        ([threading.Event()], {}, {"timeout": 0.2}, "failed"),
    ],
)
def test_the_store_gives_the_same_outcome_as_the_run(
    serve, make_agent, elsewhere, reply, agent_options, options, outcome
):
    site = serve(make_agent(reply, **agent_options), **options)
    live = list(site.ask())
    elsewhere()
    stored = list(site.get("events"))
    assert kinds(stored)[-2:] == ["live_gap", outcome]
    assert stored[:-2] == [event for event in live if "seq" in event]
    assert stored[-1] == live[-1]


def test_stop_works_on_another_worker(serve, make_agent, elsewhere):
    site, other = serve(make_agent(["One ", threading.Event()])), serve(make_agent())
    response = site.ask()
    response.until("token")
    elsewhere()
    watcher = other.get("events")
    assert other.post("cancel").json()["state"] == "cancelled"
    assert list(response)[-2:] == list(watcher)[-2:]
    assert kinds(other.get("events"))[-1] == "cancelled"


def test_a_repeated_post_never_runs_the_turn_again(serve, make_agent, elsewhere):
    gate = threading.Event()
    model = ScriptedModel(["One ", gate, "two."])
    site, other = serve(make_agent(model=model)), serve(make_agent(model=model))
    first = interrupted(site, request_id="r")
    assert site.ask(request_id="another").refusal() == (409, "busy")
    same, resumed = site.ask(request_id="r"), site.ask(last_id=first.last_id)
    assert text_of(same.until("token")) == "One "
    assert (resumed.block(), resumed.block()) == ([":"], [":"])  # so it has found the run
    elsewhere()
    far = other.ask(request_id="r")
    far.until("live_gap")
    gate.set()
    assert text_of(resumed) == "two."
    assert [list(each)[-1]["output"] for each in (same, far)] == ["One two."] * 2
    assert [event["output"] for event in other.ask(request_id="r")] == ["One two."]
    assert site.ask(last_id=resumed.last_id).status == 204
    assert len(model.requests) == 1


@pytest.mark.parametrize("request_id", ["r", "another"])
def test_a_post_that_comes_before_the_first_commit_waits_to_know_whose_run_it_is(
    serve, make_agent, monkeypatch, request_id
):
    screened, gate = threading.Event(), threading.Event()
    model = ScriptedModel(["One ", gate, "two."])
    slow = [lambda value: screened.wait(PATIENCE) and value]
    site = serve(make_agent(model=model, input_guardrails=slow))
    site.ask(request_id="r")
    waiting = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: screened.set())
    monkeypatch.setattr(conversation, "time", waiting)
    repeat = site.ask(request_id=request_id)
    screened.set(), gate.set()
    if request_id == "r":
        assert text_of(repeat) == "One two."
        assert len(model.requests) == 1
    else:
        assert repeat.refusal() == (409, "busy")


def test_a_run_that_never_commits_is_not_taken_for_a_repeats(serve, make_agent, store, monkeypatch):
    monkeypatch.setattr(conversation, "_FIRST_COMMIT_SECONDS", 0.05)
    site = serve(make_agent(ProviderError("Down.")))
    list(site.ask(request_id="r"))
    store.claim("t", "ann", 600, create=False)
    assert site.ask(request_id="r").refusal() == (409, "busy")


def test_a_repeated_post_gets_the_answer_of_a_run_that_ends_meanwhile(
    serve, make_agent, monkeypatch
):
    gate = threading.Event()
    site = serve(make_agent(["One ", gate, "two."]))
    interrupted(site, request_id="r")
    end = Grace.end

    def after_the_refusal(grace):
        monkeypatch.undo()
        end(grace)
        gate.set()
        wait_until(lambda: site.state() == "completed")

    monkeypatch.setattr(Grace, "end", after_the_refusal)
    assert list(site.ask(request_id="r"))[-1]["output"] == "One two."


def test_an_id_from_an_earlier_run_loses_none_of_the_log(serve, make_agent):
    site = serve(make_agent("One.", "Two.", "Three."))
    first = site.ask()
    list(first), list(site.ask()), list(site.ask())
    events = list(site.get("events", last_id=first.last_id))
    assert seqs(events) == [4, 5, 6, 7, 8, 9]
    assert kinds(events).count("live_gap") == 1
    assert (text_of(events), events[-1]["output"]) == ("Three.", "Three.")


def test_with_no_id_a_long_latest_run_is_sent_whole(serve, make_agent, elsewhere):
    def look() -> str:
        """Look."""
        return ""

    site = serve(make_agent("One.", [call("look")] * 40, "Two.", tools=[look]))
    list(site.ask()), list(site.ask())
    elsewhere()
    assert seqs(site.get("events")) == list(range(4, 48))


def test_a_run_that_has_committed_nothing_is_not_taken_for_the_last(serve, make_agent):
    screening, gate = threading.Event(), threading.Event()

    def slow(value):
        if value == "Second":
            screening.set()
            gate.wait(PATIENCE)
        return value

    site = serve(make_agent("One.", ["Two.", threading.Event()], input_guardrails=[slow]))
    list(site.ask("First"))
    site.ask("Second")
    assert screening.wait(PATIENCE)
    response = site.get("events")
    assert (response.block(), response.block()) == ([":"], [":"])
    gate.set()
    events = response.until("token")
    assert (seqs(events), text_of(events)) == ([4], "Two.")
    assert "live_gap" not in kinds(events)


def test_junk_in_the_id(serve, make_agent):
    site = serve(make_agent("One."))
    whole = list(site.ask())
    for junk in ("7", "undefined", "a-1-1-1", "a--1-1", "a-1-" + "9" * 5000, "é-1-1"):
        assert site.get("events", last_id=junk).refusal() == (400, "bad_request")
    for stranger in ("abc-1-1", "abc-999-end", "abc-0-5", f"{whole[0]['run_id']}-99-1"):
        assert list(site.get("events", last_id=stranger)) == whole


@pytest.mark.parametrize("tenant", ["ann", "bob"])
def test_a_reused_id_shows_nothing_of_the_deleted_thread(serve, make_agent, tenant):
    site = serve(make_agent("Private words.", "New."))
    first = site.ask()
    first.until("token")
    last_id = first.last_id
    list(first)
    site.agent.runtime.delete_thread("t", tenant_id="ann")
    assert site.get("events", last_id=last_id).refusal() == (404, "not_found")
    new = list(site.ask(tenant=tenant))
    assert list(site.get("events", last_id=last_id, tenant=tenant)) == new


def test_a_follower_is_told_of_deletion_and_of_a_failing_store(serve, make_agent, elsewhere, store):
    site = serve(make_agent(lambda request: ["One ", threading.Event()]))
    interrupted(site, thread="a"), interrupted(site, thread="b")
    elsewhere()
    other = serve(make_agent())
    a, b = other.get("events", "a"), other.get("events", "b")
    a.until("live_gap"), b.until("live_gap")
    site.agent.runtime.delete_thread("a", tenant_id="ann")
    assert list(a) == [{"type": "agent.disconnected", "version": 1, "reason": "thread_deleted"}]

    def fail(thread_id):
        raise StoreError("SECRET")

    store.thread = fail
    assert list(b) == [{"type": "agent.disconnected", "version": 1, "reason": "replay_failed"}]
    del store.thread


def test_an_input_guardrails_progress_does_not_shift_the_ids(serve, make_agent, elsewhere):
    def check(query, ctx: RunContext):
        ctx.progress("app.checking", 1, None)
        return query

    gate = threading.Event()
    site = serve(make_agent(["One ", gate, "two ", threading.Event()], input_guardrails=[check]))
    first = interrupted(site)
    elsewhere()
    second = site.get("events", last_id=first.last_id)
    gate.set()
    assert text_of(second.until("token")) == "two "


def test_a_view_of_ones_own_is_resumed_not_run_again(serve, make_agent):
    gate = threading.Event()
    model = ScriptedModel(["One ", gate, "two."])
    site = serve(make_agent(model=model))
    assert site.request("HEAD", "/own").headers["Content-Type"].startswith("text/event-stream")
    first = site.request("GET", "/own")
    first.until("token")
    first.close()
    second = site.request("GET", "/own", last_id=first.last_id)
    gate.set()
    assert text_of(second) == "two."
    assert site.request("GET", "/own", last_id=second.last_id).status == 204
    assert site.request("GET", "/own", last_id="abc-1-4").refusal() == (404, "not_found")
    site.session = lambda: site.agent.session("Hello", tenant_id="bob")
    assert site.request("GET", "/own", last_id=first.last_id).refusal() == (404, "not_found")
    assert len(model.requests) == 1


@pytest.mark.parametrize("tenant", [None, "ann"])
def test_a_run_that_is_not_stored_cannot_be_rejoined_by_its_run_id(serve, make_agent, tenant):
    site = serve(make_agent(["One ", threading.Event()]))
    site.session = lambda: site.agent.session("Hello", tenant_id=tenant)
    first = site.request("GET", "/own")
    run_id = first.until("token")[-1]["run_id"]
    assert run_id not in first.last_id
    assert site.request("GET", "/own", last_id=f"{run_id}-0-0").refusal() == (404, "not_found")
    from_the_start = site.request("GET", "/own", last_id=f"{first.last_id.split('-')[0]}-0-0")
    assert text_of(from_the_start.until("token")) == "One "
    wider = serve(site.agent, reveal=Reveal(thinking=True))
    wider.session = site.session
    assert wider.request("GET", "/own", last_id=first.last_id).refusal() == (404, "not_found")


def test_a_view_of_ones_own_refuses_in_json(serve, make_agent):
    site = serve(make_agent(["One ", threading.Event()]))
    site.session = lambda: site.agent.session(" ")
    assert site.request("GET", "/own").refusal() == (400, "bad_request")
    site.session = lambda: site.agent.session("Hello", thread_id="t", tenant_id="ann")
    site.request("GET", "/own").until("token")
    assert site.request("GET", "/own").refusal() == (409, "busy")
    assert text_of(site.get("events").until("token")) == "One "
