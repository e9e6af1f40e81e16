"""Regenerating and editing lose nothing that the visitor has no right to remove."""

import pytest

from agents_sync import ProviderError, tool
from agents_sync.testing import call

ANN = {"tenant_id": "ann"}
STAFF = {"X-Staff": "sam"}


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @tool(needs_approval=True)
    def refund(euros: int) -> str:
        """Refund."""
        refunds.append(euros)
        return "Refunded."

    return refund


def history(site):
    return site.get("history").json()


def texts(site):
    return [each.get("text", "<result>") for each in history(site)["messages"]]


def decide(site, kind, **options):
    [item] = list(site.ask())[-1]["pending"]
    list(site.post("answers", {"answers": [{"id": item["id"], "kind": kind}]}, **options))


@pytest.mark.parametrize("submit", [False, True])
def test_a_refund_stays_on_record(serve, make_agent, refund, refunds, submit):
    agent = make_agent(call("refund", euros=5), "Done.", "All done.", tools=[refund])
    agent.runtime.register(agent)
    decide(serve(agent), "approve")
    site = serve(agent, manage_threads=True, submit=submit)
    response = site.post("regenerate")
    agent.runtime.sweep()
    assert list(response)[-1]["output"] == "All done."
    assert (texts(site), refunds) == (["Hello", "", "<result>", "All done."], [5])
    assert (history(site)["confirmed_turns"], history(site)["locked_turns"]) == ([1], [])
    assert serve(agent).post("regenerate").status == 404


def test_the_old_answer_stays_while_the_model_is_down(serve, make_agent):
    site = serve(make_agent("One.", ["Ha", ProviderError("Down.")]), manage_threads=True)
    list(site.ask())
    before = history(site)
    assert list(site.post("regenerate", {}))[-1]["error_type"] == "ProviderError"
    assert history(site) == before


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("regenerate", {}),
        ("rewind", {"keep_turns": 0}),
        ("turns", {"input": "Edited", "keep_turns": 0}),
        ("turns", {"input": "More"}),
    ],
)
def test_a_device_that_has_not_seen_the_newest_turn_is_refused(serve, make_agent, route, body):
    site = serve(make_agent("One.", "Two.", "Three."), manage_threads=True)
    list(site.ask()), list(site.ask())
    ids = [each["id"] for each in history(site)["messages"]]
    assert site.post(route, {**body, "last_seen": ids[1]}).refusal() == (409, "moved_on")
    assert texts(site) == ["Hello", "One.", "Hello", "Two."]
    assert site.post(route, {**body, "last_seen": ids[3]}).status == 200


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("kind", ["approve", "reject"])
def test_an_edit_cannot_remove_staffs_decision(serve, make_agent, refund, kind, named):
    agent = make_agent("One.", call("refund", euros=5), "Two.", "Again.", "3", "4", tools=[refund])
    site = serve(
        agent,
        manage_threads=True,
        ai_sdk=True,
        may_answer=lambda request, item: (
            "X-Staff" in request.headers or item.arguments["euros"] < 2
        ),
        answered_by=(lambda request: request.headers.get("X-Staff", "ann")) if named else None,
    )
    list(site.ask(request_id="m"))
    decide(site, kind, headers=STAFF)
    list(site.post("regenerate")), list(site.ask())
    before = history(site)
    assert (before["locked_turns"], before["confirmed_turns"]) == ([2], [])
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Edited"}]}
    for response in (
        site.post("turns", {"input": "Edited", "keep_turns": 1}),
        site.post("rewind", {"keep_turns": 0}),
        site.request("POST", "/chat/ai-sdk", {"id": "t", "messages": [message], "messageId": "m"}),
    ):
        assert response.refusal() == (403, "locked")
    assert history(site) == before
    assert list(site.post("turns", {"input": "Edited", "keep_turns": 2}))[-1]["output"] == "4"


def test_an_edit_counts_by_turn_and_cannot_remove_staffs_message(serve, make_agent):
    agent = make_agent(lambda request: "Yes.")
    agent.runtime.register(agent)
    site = serve(agent, manage_threads=True)
    list(site.ask("a"))
    agent.runtime.append("t", "Eva here.", by="eva", **ANN)
    agent.submit("Check again.", thread_id="t", hidden=True, **ANN)
    agent.runtime.sweep()
    list(site.ask("b"))
    assert site.post("rewind", {"keep_turns": 0}).refusal() == (403, "locked")
    keep_turns = history(site)["messages"][-2]["turn"] - 1
    list(site.post("turns", {"input": "B", "keep_turns": keep_turns}))
    assert texts(site) == ["a", "Yes.", "Eva here.", "Yes.", "B", "Yes."]
