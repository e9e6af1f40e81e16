"""Messages that come while a turn runs, waits, or has been taken over."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest

from agents_sync import Block, RunContext, ThreadNotFoundError, tool
from agents_sync.conversations import inbox
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Owner
from agents_sync.web.routes import follow_ups
from support.stored import raising
from support.waiting import wait_until
from support.web import kinds

ANN = {"tenant_id": "ann"}


def say(site, text, id, if_busy=None, **options):
    return site.post("turns", {"input": text, "request_id": id, "if_busy": if_busy}, **options)


def delivery(response):
    assert response.status == 202
    return response.json()["delivery"]


def said(site):
    messages = site.get("history").json()["messages"]
    return [(each["turn"], each["text"]) for each in messages if each.get("text")]


def waiting(site):
    return [each["text"] for each in site.get("status").json()["inbox"]]


@pytest.fixture
def gate():
    return threading.Event()


@pytest.fixture
def ordered():
    return []


@pytest.fixture
def order(ordered):
    @tool(needs_approval=True)
    def order(boxes: int) -> str:
        """Order paper."""
        ordered.append(boxes)
        return "Ordered."

    return order


def test_a_steer_joins_the_turn_once(serve, make_agent, gate):
    site = serve(make_agent(["Oslo", gate], "Bergen"), max_runs=1)
    (first := site.ask()).until("token")
    assert say(site, "No", "s").refusal() == (429, "too_many_runs")
    assert [delivery(say(site, "No", "s", "steer")) for _ in range(2)] == ["steered"] * 2
    gate.set()
    frames = list(first)
    assert delivery(say(site, "No", "s", "steer")) == "steered"
    assert said(site) == [(1, "Hello"), (1, "Oslo"), (1, "No"), (1, "Bergen")]
    steer = site.get("history").json()["messages"][2]
    assert frames[kinds(frames).index("steered")]["message_id"] == steer["id"]


@pytest.mark.parametrize("if_busy", ["refuse", "queue"])
def test_a_timer_that_no_sweep_has_found_does_not_hold_a_visitor_up(serve, make_agent, if_busy):
    agent = make_agent(lambda request: "Yes")
    agent.runtime.register(agent)
    site = serve(agent, if_busy=if_busy)
    list(site.ask())
    agent.submit("Timer", thread_id="t", after=timedelta(), **ANN)
    assert (response := say(site, "Now", "n")).status == 200
    assert list(response)[-1]["output"] == "Yes"
    agent.runtime.sweep()
    assert [text for _, text in said(site)[::2]] == ["Hello", "Now", "Timer"]


def test_follow_ups_run_in_order_with_their_own_requests_context(serve, make_agent, gate):
    def who(ctx: RunContext) -> str:
        """Who asks."""
        return ctx.context

    def reply(request):
        last = request.messages[-1]
        if last.text == "Hello":
            return ["One", gate]
        return last.tool_results[0].content if last.tool_results else call("who")

    context = lambda request: request.headers.get("X-Device")  # noqa: E731
    site = serve(make_agent(reply, tools=[who]), context=context, if_busy="queue", grace=0)
    (first := site.ask(headers={"X-Device": "laptop"})).until("token")
    for text, device in (("b", "phone"), ("c", "tablet")):
        assert delivery(say(site, text, text, headers={"X-Device": device})) == "queued"
    assert waiting(site) == ["b", "c"]
    assert say(site, "d", "d", "refuse").refusal() == (409, "busy")
    gate.set()
    list(first)
    wait_until(lambda: len(said(site)) == 6)
    assert said(site)[2:] == [(2, "b"), (2, "phone"), (3, "c"), (3, "tablet")]
    assert list(say(site, "b", "b"))[-1]["output"] == "phone"


def test_a_follow_up_whose_process_has_gone_is_run_by_the_next_one(serve, make_agent, gate):
    agent = make_agent(["One", gate])
    session = agent.stream("Hello", thread_id="t", **ANN)
    agent.submit("And?", thread_id="t", if_busy="queue", **ANN)
    gate.set()
    session.result()
    site = serve(make_agent("Two"))
    wait_until(lambda: site.get("status").json()["output"] == "Two")


def test_a_refused_message_starts_a_follow_up_whose_process_has_gone(serve, make_agent, gate):
    agent = make_agent(["One", gate])
    session = agent.stream("Hello", thread_id="t", **ANN)
    agent.submit("And?", thread_id="t", if_busy="queue", **ANN)
    gate.set()
    session.result()
    site = serve(make_agent("Two"))
    assert say(site, "Well?", "w").refusal() == (409, "busy")
    wait_until(lambda: agent.runtime.status("t", **ANN).output == "Two")


@pytest.mark.parametrize("whose", ["registered", "the user's", "nobody's"])
def test_a_follow_up_whose_context_has_gone_never_gets_that_of_staff(
    serve, make_agent, gate, monkeypatch, whose
):
    agent = make_agent(["One", gate])
    session = agent.stream("Hello", thread_id="t", user_id="u", **ANN)
    agent.submit("And?", thread_id="t", if_busy="queue", **ANN)
    gate.set()
    session.result()

    def prompt(ctx: RunContext):
        return ctx.context

    second = make_agent(lambda request: request.system, prompt=prompt)
    if whose == "registered":
        second.runtime.register(second, context=lambda status: "registered")
    reach = Owner("ann", "u") if whose == "the user's" else "ann"
    site = serve(second, authorize=lambda *_: reach, context=lambda request: whose.upper())
    assert waiting(site) == ["And?"]  # The process that took it may be about to run it.
    monkeypatch.setattr(follow_ups, "ORPHANED_SECONDS", 0.001)
    if whose == "nobody's":
        monkeypatch.setattr(follow_ups.FollowUps, "add", raising(AssertionError()))
        assert waiting(site) == ["And?"]
    else:
        expected = "registered" if whose == "registered" else "THE USER'S"
        wait_until(lambda: site.get("status").json()["output"] == expected)


def test_a_change_during_a_look_at_a_follow_up_is_not_missed(monkeypatch):
    monkeypatch.setattr(follow_ups, "_OFTEN_SECONDS", 600)
    monkeypatch.setattr(follow_ups, "_RARELY_SECONDS", 600)
    runner, looks = follow_ups.FollowUps(None, None, None), []

    def status():
        looks.append(None)
        if len(looks) > 1:
            raise ThreadNotFoundError("Gone, so the message no longer waits.")
        runner.notice(conversation)
        return SimpleNamespace(state="queued", request_id="b", inbox=[], updated_at=0)

    conversation = SimpleNamespace(thread_id="t", status=status, next_run=lambda *_: None)
    runner.add(conversation, "b", None, SimpleNamespace(worker_context=None))
    wait_until(lambda: len(looks) == 2)


def test_with_workers_a_follow_up_is_theirs(serve, make_agent):
    worker = make_agent("One", "Two")
    worker.runtime.register(worker)
    site = serve(make_agent(), submit=True, if_busy="queue")
    first = site.ask()
    assert delivery(say(site, "And?", "b")) == "queued"
    worker.runtime.sweep()
    assert list(first)[-1]["output"] == "One"
    assert said(site)[2:] == [(2, "And?"), (2, "Two")]


def test_stop_gives_waiting_text_back_and_leaves_the_applications(serve, make_agent, gate):
    agent = make_agent(["One", gate])
    site = serve(agent, manage_threads=True)
    site.ask().until("token")
    later = {"thread_id": "t", "after": timedelta(days=1), **ANN}
    agent.submit("SECRET", hidden=True, request_id="nudge", **later)
    agent.submit("SECRET", request_id="timer", **later)
    for text, id in (("b", "nudge"), ("c", "c"), ("d", "d")):
        assert delivery(say(site, text, id, "queue")) == "queued"
    assert waiting(site) == ["b", "c", "d"]
    for id, texts in (("timer", []), ("nudge", ["b"]), ("nudge", [])):
        reply = site.post("withdraw", {"request_id": id}).json()
        assert [each["text"] for each in reply["withdrawn"]] == texts
    reply = site.post("cancel").json()
    assert reply["withdrawn"] == [{"request_id": x, "text": x} for x in "cd"]
    assert (reply["state"], reply["inbox"]) == ("cancelled", [])
    assert len(agent.runtime.status("t", **ANN).inbox) == 2


@pytest.mark.parametrize("key", ["hidden", "after", "by", "user_id", "about", "declines"])
def test_the_applications_options_are_not_a_browsers(serve, make_agent, key):
    site = serve(make_agent("One"), ai_sdk=True)
    assert site.post("turns", {"input": "Hi", key: True}).refusal() == (400, "bad_request")
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}], key: True}
    site.request("POST", "/chat/ai-sdk", {"id": "t", "messages": [message], key: True}).read()
    query = site.agent.runtime.history("t", **ANN)[0]
    assert (query.hidden, query.by, said(site)) == (False, None, [(1, "Hi"), (1, "One")])


def test_a_message_that_cannot_wait_is_refused_clearly(serve, make_agent, gate, monkeypatch):
    def polite(text):
        if text == "Darn":
            raise Block("SECRET", message="Mind your words.")

    monkeypatch.setattr(inbox, "MAX_USER_ITEMS", 1)
    site = serve(make_agent(["One", gate], input_guardrails=[polite]), if_busy="queue")
    site.ask().until("token")
    assert say(site, "Darn", "a").json() == {"error": "blocked", "message": "Mind your words."}
    assert say(site, "b", "b", "soon").refusal() == (400, "bad_request")
    assert site.post("turns", {"input": "b", "last_seen": "x"}).refusal() == (409, "moved_on")
    query = site.get("history").json()["messages"][0]
    assert delivery(site.post("turns", {"input": "b", "last_seen": query["id"]})) == "queued"
    assert say(site, "c", "c").refusal() == (429, "inbox_full")
    assert waiting(site) == ["b"]


@pytest.mark.parametrize("submit", [False, True])
def test_a_message_declines_what_its_visitor_could_have_answered(
    serve, make_agent, order, ordered, submit
):
    agent = make_agent(call("order", boxes=40), "Understood.", tools=[order])
    agent.runtime.register(agent)
    list(serve(agent).ask())
    site = serve(agent, submit=submit)
    assert say(site, " ", "blank").refusal() == (400, "bad_request")
    assert site.state() == "suspended"
    response = say(site, "Too many.", "b")
    agent.runtime.sweep()
    assert (list(response)[-1]["output"], ordered) == ("Understood.", [])
    assert site.get("history").json()["messages"][2]["rejected"] is True


def test_a_message_waits_behind_what_staff_must_answer(serve, make_agent, order, ordered):
    agent = make_agent(call("order", boxes=40), "Done.", "Soon.", tools=[order])
    site = serve(agent, may_answer=lambda request, item: "X-Staff" in request.headers)
    [item] = list(site.ask())[-1]["pending"]
    assert [delivery(say(site, "When?", "b")) for _ in range(2)] == ["queued"] * 2
    assert (site.state(), waiting(site)) == ("suspended", ["When?"])
    answers = {"answers": [{"id": item["id"], "kind": "approve"}]}
    list(site.post("answers", answers, headers={"X-Staff": "sam"}))
    wait_until(lambda: said(site)[-1] == (2, "Soon."))
    assert ordered == [40]


def test_while_staff_have_taken_over_a_message_is_only_stored(serve, make_agent):
    model = ScriptedModel("One")
    site = serve(make_agent(model=model), manage_threads=True)
    runtime = site.agent.runtime
    list(site.ask())
    runtime.take_over("t", by="eva", **ANN)
    for _ in range(2):
        reply = say(site, "Anyone?", "b").json()
        assert (reply["delivery"], reply["taken_over_by"]) == ("stored", "eva")
    assert site.post("regenerate").refusal() == (409, "taken_over")
    runtime.append("t", "Eva here.", by="eva", **ANN)
    assert said(site)[2:] == [(2, "Anyone?"), (2, "Eva here.")]
    assert site.get("history").json()["messages"][-1]["by"] == "eva"
    assert len(model.requests) == 1
