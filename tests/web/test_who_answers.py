"""`may_answer` and `answered_by`."""

import asyncio

import flask
import pytest

from agents_sync import events, tool
from agents_sync.testing import call
from agents_sync.web.flask import blueprint
from support.web import kinds

STAFF = {"X-Staff": "sam"}


@tool(needs_approval=True)
def refund(euros: int) -> str:
    """Refund."""
    return "Refunded."


def small_or_staff(request, pending):
    with pytest.raises(RuntimeError):  # It may use the ORM, so it is never called on a loop.
        asyncio.get_running_loop()
    return pending.arguments["euros"] < 10 or "X-Staff" in request.headers


@pytest.fixture
def agent(make_agent):
    return make_agent([call("refund", euros=5), call("refund", euros=500)], "Done.", tools=[refund])


def approvals(*items):
    return {"answers": [{"id": item["id"], "kind": "approve"} for item in items]}


def test_only_those_who_may_answer_do_and_are_named(serve, agent):
    site = serve(
        agent,
        may_answer=small_or_staff,
        answered_by=lambda request: request.headers.get("X-Staff", "ann"),
    )
    small, large = pending = list(site.ask())[-1]["pending"]
    assert [item["may_answer"] for item in pending] == [True, False]
    assert site.get("status").json()["pending"] == pending
    for_staff = list(site.get("events", headers=STAFF))[-1]["pending"]
    assert [item["may_answer"] for item in for_staff] == [True, True]

    rejection = {"answers": [{"id": large["id"], "kind": "reject"}]}
    for body in (approvals(small, large), rejection):
        assert site.post("answers", body).refusal() == (403, "forbidden")
    assert site.post("answers", approvals({"id": ["x"]})).refusal() == (400, "bad_answer")
    assert site.get("status").json()["pending"] == pending

    assert list(site.post("answers", approvals(small)))[-1]["pending"] == [large]
    assert kinds(site.post("answers", approvals(large), headers=STAFF))[-1] == "completed"
    assert site.post("answers", approvals(large), headers=STAFF).refusal() == (409, "wrong_state")
    log = agent.runtime.events("t", tenant_id="ann")
    ran = [e for e in log if isinstance(e, events.ToolExecuted) and e.outcome == "succeeded"]
    assert [event.answered_by for event in ran] == ["ann", "sam"]


def test_an_edit_is_allowed_only_if_its_own_arguments_are(serve, make_agent):
    paid = []

    @tool(needs_approval=True)
    def pay(euros: int = 500) -> str:
        """Pay."""
        paid.append(euros)
        return "Paid."

    agent = make_agent(call("pay", euros=5), "Done.", tools=[pay])
    site = serve(agent, may_answer=small_or_staff, allow_edits=True)
    [item] = list(site.ask())[-1]["pending"]

    def edit(arguments):
        answer = {"id": item["id"], "kind": "edit", "arguments": arguments}
        return site.post("answers", {"answers": [answer]})

    for arguments in ({"euros": 500}, {"euros": "500"}, {}):
        assert edit(arguments).refusal() == (403, "forbidden"), arguments
    for arguments in ({"euros": "many"}, [5], None):
        assert edit(arguments).refusal() == (400, "bad_answer"), arguments
    assert (kinds(edit({"euros": 7}))[-1], paid) == ("completed", [7])


def test_an_async_may_answer_allows_nothing_and_the_stream_still_ends(serve, agent, caplog):
    async def may_answer(request, pending):
        return False

    site = serve(agent, may_answer=may_answer)
    pending = list(site.ask())[-1]["pending"]
    assert "cannot be `async def`" in caplog.text
    assert site.post("answers", approvals(*pending)).status == 500
    assert agent.runtime.status("t", tenant_id="ann").state == "suspended"


def test_in_flask_it_sees_the_session_and_g_after_the_view_has_returned(agent):
    app = flask.Flask("site")
    app.secret_key = "only for tests"

    @app.before_request
    def sign_in():
        flask.g.limit = flask.session["limit"] = 10

    def may_answer(request, pending):
        return pending.arguments["euros"] < flask.g.limit == flask.session["limit"]

    app.register_blueprint(blueprint(agent, authorize=lambda *_: "ann", may_answer=may_answer))
    text = app.test_client().post("/t/turns", json={"input": "Hello"}).text
    assert (text.count('"may_answer":true'), text.count('"may_answer":false')) == (1, 1)


def test_the_history_tells_a_rejected_call_from_one_that_never_ran(serve, agent):
    site = serve(agent)
    small, _ = list(site.ask())[-1]["pending"]
    list(site.post("answers", {"answers": [{"id": small["id"], "kind": "reject", "reason": "No"}]}))
    site.post("cancel").json()
    results = site.get("history").json()["messages"][2:]
    assert [each.keys() & {"rejected", "unfinished"} for each in results] == [
        {"rejected"},
        {"unfinished"},
    ]
