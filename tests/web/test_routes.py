"""The ready routes: what they do, and what they refuse."""

import json
import threading
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, field_validator

from agents_sync import Agent, ConfigurationError, RunContext, Runtime, StoreError, tool
from agents_sync.testing import ScriptedModel, call
from agents_sync.web.table import Routes
from support.provider_server import Hold
from support.waiting import PATIENCE, wait_until
from support.web import by_header, kinds, text_of


@tool(needs_approval=True)
def refund(euros: int) -> str:
    """Refund."""
    return f"Refunded {euros}."


def echo_result(request):
    last = request.messages[-1]
    return last.tool_results[0].content if last.role == "tool" else call("refund", euros=5)


def pending_id(site):
    return list(site.ask())[-1]["pending"][0]["id"]


def test_each_event_arrives_while_the_run_goes_on(serve, make_agent):
    gate = threading.Event()
    site = serve(make_agent(["One ", gate, "two."]), heartbeat=600)
    response = site.ask(headers={"Accept-Encoding": "gzip"})
    assert text_of(response.until("token")) == "One "
    assert site.state() == "running"
    gate.set()
    assert list(response)[-1]["output"] == "One two."


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ({"kind": "approve"}, "Refunded 5."),
        ({"kind": "reject"}, "The user rejected this call."),
        ({"kind": "reject", "reason": "Too much."}, "The user rejected this call. Too much."),
        ({"kind": "edit", "arguments": {"euros": 2}}, "Refunded 2."),
    ],
)
def test_answers(serve, make_agent, answer, output):
    site = serve(make_agent(echo_result, tools=[refund]), allow_edits=True)
    body = {"answers": [{"id": pending_id(site), **answer}]}
    assert list(site.post("answers", body))[-1]["output"].endswith(output)
    assert site.post("answers", body).refusal() == (409, "wrong_state")


def test_a_question_is_replied_to(serve, make_agent):
    def colour(ctx: RunContext) -> str:
        """Ask."""
        return ctx.ask("Which colour?")

    site = serve(make_agent(call("colour"), echo_result, tools=[colour]))
    [item] = list(site.ask())[-1]["pending"]
    assert item["question"] == "Which colour?"
    body = {"answers": [{"id": item["id"], "kind": "reply", "value": "blue"}]}
    assert list(site.post("answers", body))[-1]["output"] == "blue"


def test_a_bad_answer_changes_nothing(serve, make_agent):
    site = serve(make_agent(echo_result, tools=[refund]))
    id = pending_id(site)
    for answers, refusal in [
        ([{"id": id, "kind": "edit", "arguments": {"euros": 900}}], (403, "forbidden")),
        ([{"id": "other", "kind": "approve"}], (400, "bad_answer")),
        ([{"id": [id], "kind": "approve"}], (400, "bad_answer")),
        ([{"id": id, "kind": "reply", "value": 1}], (400, "bad_answer")),
        ([], (400, "bad_answer")),
        ([{"id": id, "kind": "approve", "arguments": {}}], (400, "bad_request")),
        ([{"id": id, "kind": "reject", "reason": 3}], (400, "bad_request")),
        ([{"id": id, "kind": ["approve"]}], (400, "bad_request")),
        ([{"id": id, "kind": "reply"}], (400, "bad_request")),
        ([id], (400, "bad_request")),
        ({"id": id}, (400, "bad_request")),
    ]:
        assert site.post("answers", {"answers": answers}).refusal() == refusal, answers
    assert site.post("recover").refusal() == (409, "wrong_state")
    assert site.get("status").json()["pending"][0]["id"] == id
    assert site.post("cancel").json()["state"] == "cancelled"


def test_cancel_closes_the_providers_socket(serve, make_agent, provider_server):
    provider_server.reply("One ", Hold())
    provider_server.reply("Again.")
    site = serve(make_agent(model=provider_server.client()))
    response = site.ask()
    response.until("token")
    assert site.post("cancel").json()["state"] == "cancelled"
    assert kinds(response)[-2:] == ["run_cancelled", "cancelled"]
    wait_until(provider_server.requests[0].closed.is_set)
    assert list(site.post("recover"))[-1]["output"] == "Again."


def test_context_and_timeout_reach_the_run(serve, make_agent):
    seen = []

    def look(ctx: RunContext) -> str:
        """Look."""
        seen.append(ctx.context)
        return ""

    agent = make_agent(call("look"), "Done.", [threading.Event()], tools=[look])
    assert kinds(serve(agent, context=lambda request: request.path).ask())[-1] == "completed"
    assert seen == ["/chat/t/turns"]
    assert list(serve(agent, timeout=0.05).ask())[-1]["error_type"] == "DeadlineExceededError"


def test_typed_input_and_output(serve, make_agent):
    class Order(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def known(cls, number):
            if number != 7:
                raise ValueError("SECRET table has no such row")
            return number

    @dataclass
    class Price:
        euros: int

    site = serve(make_agent('{"euros": 3}', input_type=Order, output_type=Price))
    message = site.ask({"number": 8}).json()["message"]
    assert message == "The input is not of the agent's type. input.number: value_error"
    assert list(site.ask({"number": 7}))[-1]["output"] == {"euros": 3}
    assert list(site.get("events"))[-1]["output"] == {"euros": 3}


# Who may


METHODS = {
    **dict.fromkeys(["turns", "cancel", "answers", "recover"], "POST"),
    **dict.fromkeys(["events", "history", "status"], "GET"),
}


def every_route(site, **options):
    bodies = {"turns": {"input": "Hi"}, "answers": {"answers": [{"id": "x", "kind": "approve"}]}}
    return {
        route: site.request(method, f"/chat/t/{route}", bodies.get(route), **options)
        for route, method in METHODS.items()
    }


def test_authorize_refuses_with_anything_falsy(serve, make_agent):
    given = []
    site = serve(make_agent(), authorize=lambda request, thread_id: given[-1])
    for value in (None, False, "", 0, "None"):
        given.append(value)
        assert {each.refusal() for each in every_route(site).values()} == {(403, "forbidden")}


def test_authorize_may_raise_the_frameworks_refusal(serve, make_agent, framework):
    from django.core.exceptions import PermissionDenied
    from werkzeug.exceptions import Forbidden

    def authorize(request, thread_id):
        raise (Forbidden if framework == "flask" else PermissionDenied)(thread_id)

    assert serve(make_agent(), authorize=authorize).ask().refusal() == (403, "forbidden")


@pytest.mark.parametrize("value", [True, 17])
def test_authorize_must_name_a_tenant(serve, make_agent, caplog, value):
    assert serve(make_agent(), authorize=lambda request, thread_id: value).ask().status == 500
    assert "It must return an Owner, the tenant's id" in caplog.text


def test_another_tenant_gets_nothing(serve, make_agent):
    site = serve(make_agent(["Private ", threading.Event()]))
    response = site.ask(request_id="r")
    response.until("token")
    for last_id in (None, response.last_id):
        refusals = {e.refusal() for e in every_route(site, tenant="bob", last_id=last_id).values()}
        assert refusals == {(403, "forbidden")}
    assert site.ask(request_id="r", tenant="bob").refusal() == (403, "forbidden")
    assert site.state() == "running"


def test_a_post_from_another_site_is_refused(serve, make_agent):
    site = serve(make_agent())
    headers = {"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}
    for route, response in every_route(site, headers=headers).items():
        assert (response.status == 403) == (METHODS[route] == "POST"), route
    assert site.ask(headers=headers).refusal() == (403, "cross_site")


# Bad requests


def test_a_missing_thread(serve, make_agent):
    site = serve(make_agent())
    for route in ("status", "events"):
        assert site.get(route).refusal() == (404, "not_found")
    for route in ("cancel", "recover"):
        assert site.post(route).refusal() == (404, "not_found")
    assert site.get("history").json()["messages"] == []


def test_bad_bodies_and_ids(serve, make_agent):
    site = serve(make_agent())
    for body, words in [
        (b"", "empty"),
        (b'{"input": ', "line 1, column 11"),
        (b'{"input": "\xff"}', "UTF-8"),
        (b"[" * 100_000, "too deep"),
        (b'{"input": NaN}', "NaN"),
        (b'"Hello"', "must be an object"),
        ({"message": "Hello"}, '["input"]'),
        ({"input": "Hello", "requestId": "r"}, "request_id"),
        ({"input": "Hello", "request_id": 3}, "request_id must be a string"),
        ({"input": " \n"}, "blank"),
        ({"input": 3}, "string_type"),
    ]:
        response = site.post("turns", body)
        assert response.status == 400
        assert words in response.json()["message"]
    form = site.post("turns", {"input": "Hi"}, headers={"Content-Type": "text/plain"})
    assert "application/json" in form.json()["message"]
    for thread in ("t%20", "t%00", "t" * 257):
        assert site.ask(thread=thread).refusal() == (400, "bad_request")
    assert site.agent.runtime.threads(tenant_id="ann") == []


def test_requests_as_people_write_them(serve, make_agent):
    site = serve(make_agent(lambda request: request.messages[-1].text))
    body = '\ufeff{\r\n"input": "Blåbær"\r\n}\r\n'.encode()
    headers = {"Content-Type": "Application/JSON; charset=UTF-8"}
    events = list(site.post("turns/", body, thread="caf%C3%A9", headers=headers))
    assert events[-1]["output"] == "Blåbær"
    assert site.get("status/", thread="caf%C3%A9").json()["thread_id"] == "café"


def test_the_wrong_method_starts_nothing(serve, make_agent):
    site = serve(make_agent())
    response = site.get("turns")
    assert response.headers["Allow"] == "POST"
    assert response.refusal() == (405, "wrong_method")
    assert site.post("status").refusal() == (405, "wrong_method")
    assert site.request("HEAD", "/chat/t/recover").status == 405


def test_the_limit_on_a_body(serve, make_agent, framework):
    site = serve(make_agent("Fine.", "Fine."), max_body=100)
    full = json.dumps({"input": "Hello"}).ljust(100).encode()
    assert site.post("turns", full + b" ").refusal() == (413, "too_large")
    assert kinds(site.post("turns", full))[-1] == "completed"
    chunked = site.post("turns", iter([full, b" " * 500]))
    if framework == "django":  # under WSGI, it reads no body that has no length
        assert "Content-Length" in chunked.json()["message"]
    else:
        assert chunked.refusal() == (413, "too_large")
        assert kinds(site.post("turns", iter([full[:5], full[5:]])))[-1] == "completed"


def test_the_limit_on_runs(serve, make_agent):
    gate = threading.Event()
    site = serve(make_agent(lambda request: ["One ", gate, "two."]), max_runs=2)
    first = site.ask(thread="a", request_id="r")
    first.until("token")
    for _ in range(3):  # refusals give their slot back, once
        assert site.ask(thread="a").refusal() == (409, "busy")
    second = site.ask(thread="b")
    refused = site.ask(thread="c")
    assert refused.headers["Retry-After"] == "1"
    assert refused.refusal() == (429, "too_many_runs")
    repeat = site.ask(thread="a", request_id="r")  # which starts no run
    gate.set()
    assert [kinds(each)[-1] for each in (first, second, repeat)] == ["completed"] * 3
    assert kinds(site.ask(thread="c"))[-1] == "completed"


def test_a_timed_out_run_keeps_its_slot_until_its_tool_returns(serve, make_agent):
    entered, gate = threading.Event(), threading.Event()

    def query() -> str:
        """Ask a backend that has hung."""
        entered.set()
        return str(gate.wait(PATIENCE))

    site = serve(make_agent(call("query"), "Fine.", tools=[query]), max_runs=1, timeout=0.5)
    assert list(site.ask(thread="a"))[-1]["error_type"] == "DeadlineExceededError"
    assert entered.is_set()
    assert site.ask(thread="b").refusal() == (429, "too_many_runs")
    gate.set()
    wait_until(lambda: site.ask(thread="b").status == 200)


@pytest.mark.parametrize("path", ["/chat/t/turns", "/chat/ai-sdk"])
def test_a_large_body_is_refused_before_it_is_parsed(serve, make_agent, monkeypatch, path):
    agent = make_agent(["One ", gate := threading.Event()])
    site = serve(agent, uploads=True, ai_sdk=True, max_body=100, max_runs=1)
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **kw: parsed.append(text) or loads(text, **kw))
    nested = b'{"input":[' + b"[]," * 200 + b"[]]}"
    assert site.request("POST", path, nested).refusal() == (413, "too_large")
    site.ask(thread="busy").until("token")
    upload = b'{"input":"","attachments":[{"data":"' + b"A" * 400 + b'"}]}'
    assert site.request("POST", path, upload).refusal() == (429, "too_many_runs")
    gate.set()
    assert not {nested, upload} & set(parsed)


def test_a_failing_store_is_a_503_that_keeps_its_message(serve, make_agent, store, caplog):
    def fail(thread_id):
        raise StoreError("SECRET host is down")

    site = serve(make_agent())
    store.thread = fail
    for response in every_route(site).values():
        assert response.status == 503
        assert "SECRET" not in response.json()["message"]
    assert "SECRET" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"authorize": None},
        {"context": "user"},
        {"heartbeat": 0},
        {"heartbeat": float("nan")},
        {"grace": -1},
        {"grace": "10"},
        {"timeout": 0},
        {"max_runs": 0},
        {"max_body": 1.5},
        {"reveal": True},
        {"may_answer": True},
        {"answered_by": "ann"},
        {"uploads": "yes"},
        {"allow_edits": "false"},
        {"max_upload": 0},
        {"page": "Help"},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    agent = Agent("a", model=ScriptedModel(), runtime=Runtime("memory://"))
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Routes(agent, **{"authorize": by_header, **options})


def test_the_routes_need_a_store():
    with pytest.raises(ConfigurationError, match="needs a store"):
        Routes(Agent("a", model=ScriptedModel()), authorize=by_header)
