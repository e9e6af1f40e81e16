"""Listing, renaming, rewinding and deleting threads, and what every added route must check."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.http import Http404
from werkzeug.exceptions import NotFound

from agents_sync import Agent, Block, Runtime
from agents_sync.errors import ProviderError
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Page
from agents_sync.web.routes import listing
from agents_sync.web.table import Routes
from support.waiting import PATIENCE
from support.web import by_header, kinds

EVERYTHING = {"manage_threads": True, "uploads": True, "ai_sdk": True, "feedback": True}


def echo(request):
    return f"Re: {request.messages[-1].text}"


def texts(site, **options):
    return [each["text"] for each in site.get("history", **options).json()["messages"]]


@pytest.fixture
def site(serve, make_agent):
    return serve(make_agent(model=ScriptedModel(echo)), manage_threads=True)


@pytest.mark.parametrize("max_refused", [2, 500])
def test_the_list_leaves_out_what_authorize_would_refuse(
    serve, make_agent, framework, monkeypatch, max_refused
):
    def authorize(request, thread_id):
        if thread_id and thread_id.startswith("gone"):
            raise NotFound if framework == "flask" else Http404
        return {"bob": None, "eve": "rival"}.get((thread_id or "")[:3], "acme")

    monkeypatch.setattr(listing, "MAX_REFUSED", max_refused)
    site = serve(make_agent(echo), manage_threads=True, authorize=authorize)
    for id in ("ann1", "bob1", "bob2", "eve1", "gone", "ann2", "bob3", "ann3", "ann4", "bob4"):
        site.agent.invoke("Hello", thread_id=id, tenant_id="acme")
    pages = [site.request("GET", "/chat/?limit=2").json()]
    while cursor := pages[-1]["next"]:
        assert json.loads(base64.urlsafe_b64decode(f"{cursor}=="))[1][:3] in ("ann", "")
        pages.append(site.request("GET", f"/chat/?limit=2&before={cursor}").json())
    found = [each["thread_id"] for page in pages for each in page["threads"]]
    assert found == ["ann4", "ann3", "ann2", "ann1"]
    assert (len(pages) == 2) == (max_refused == 500)


def test_the_list_comes_in_pages_and_has_only_the_tenants_threads(site):
    ids = [f"é {n}&" for n in range(5)]
    for id in ids:
        site.agent.invoke(f"Query {id}", thread_id=id, tenant_id="ann")
    site.agent.invoke("Private", thread_id="other", tenant_id="bob")
    pages = [site.request("GET", "/chat/?limit=2").json()]
    while pages[-1]["next"]:
        pages.append(site.request("GET", f"/chat/?limit=2&before={pages[-1]['next']}").json())
    found = [[each["thread_id"] for each in page["threads"]] for page in pages]
    assert found == [[ids[4], ids[3]], [ids[2], ids[1]], [ids[0]]]
    newest = pages[0]["threads"][0]
    assert newest.keys() == {"thread_id", "title", "state", "created_at", "updated_at"}
    assert (newest["title"], newest["state"]) == (f"Query {ids[4]}", "completed")
    assert site.request("GET", "/chat/?limit=5").json()["next"] is None
    assert site.request("GET", "/chat/", tenant="eve").json() == {"threads": [], "next": None}
    for query in ("limit=0", "limit=101", "limit=x", "before=x", "before=WzFd", "before=%C3%A9"):
        assert site.request("GET", f"/chat/?{query}").refusal() == (400, "bad_request"), query


def test_authorize_gets_no_thread_id_for_the_list(serve, make_agent):
    seen = []
    site = serve(make_agent(), manage_threads=True, authorize=lambda request, id: seen.append(id))
    assert site.request("GET", "/chat/").refusal() == (403, "forbidden")
    assert seen == [None]


def test_a_thread_is_renamed_and_deleted_while_it_runs(serve, make_agent):
    site = serve(make_agent(["One ", threading.Event()]), manage_threads=True)
    response = site.ask(request_id="r")
    response.until("token")
    status = site.post("rename", {"title": " My\r\n order "}).json()
    assert (status["title"], status["state"], status["request_id"]) == ("My order", "running", "r")
    for title in (" ", "x" * 201, None, 3):
        assert site.post("rename", {"title": title}).refusal() == (400, "bad_request")
    assert site.post("rewind", {"keep_turns": 0}).refusal() == (409, "busy")
    assert site.post("delete").json() == {"deleted": True}
    assert kinds(response)[-1] == "failed"
    assert site.post("delete").json() == {"deleted": False}
    assert site.post("rename", {"title": "Gone"}).refusal() == (404, "not_found")
    assert site.post("rewind", {"keep_turns": 0}).refusal() == (404, "not_found")


def test_a_repeated_rewind_removes_no_more(site):
    for query in "abc":
        list(site.ask(query))
    for keep in (9, 1, 1):
        assert site.post("rewind", {"keep_turns": keep}).json()["state"] == "completed"
    assert texts(site) == ["a", "Re: a"]
    assert site.get("events").status == 204
    for keep in (-1, True, "1", None):
        assert site.post("rewind", {"keep_turns": keep}).refusal() == (400, "bad_request")
    assert site.post("rewind", {"keep_turns": 0}).json()["state"] == "new"
    assert (texts(site), site.get("events").status) == ([], 204)


def test_an_edit_is_one_request_that_can_be_repeated(site):
    for query in "abc":
        list(site.ask(query))
    edit = {"input": "B", "request_id": "edit", "keep_turns": 1}
    assert list(site.post("turns", edit))[-1]["output"] == "Re: B"
    list(site.ask("C"))
    assert list(site.post("turns", edit))[-1]["output"] == "Re: B"
    assert texts(site) == ["a", "Re: a", "B", "Re: B", "C", "Re: C"]
    assert kinds(site.post("turns", {"input": "x", "keep_turns": 0}, "new"))[-1] == "completed"


@pytest.mark.parametrize("route", ["t/turns", "ai-sdk"])
def test_an_edit_that_is_overtaken_by_its_repeat_runs_once(serve, make_agent, route):
    arrived, go_on = threading.Event(), threading.Event()

    def context(request):
        if "X-Slow" in request.headers:
            arrived.set()
            go_on.wait(PATIENCE)

    def edit(**options):
        message = {**MESSAGE, "parts": [{"type": "text", "text": "B"}]}
        body = {"id": "t", "messages": [message], "messageId": "m"}
        if route == "t/turns":
            body = {"input": "B", "request_id": "edit", "keep_turns": 0}
        return site.request("POST", f"/chat/{route}", body, **options).read()

    model = ScriptedModel(echo)
    site = serve(make_agent(model=model), context=context, **EVERYTHING)
    list(site.ask("b", request_id="m"))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(edit, headers={"X-Slow": "1"})
        assert arrived.wait(PATIENCE)
        assert b"error" not in edit()
        list(site.ask("C"))
        go_on.set()
        assert b"error" not in slow.result()
    assert (texts(site), len(model.requests)) == (["B", "Re: B", "C", "Re: C"], 3)


def test_an_edit_that_is_refused_removes_nothing(serve, make_agent):
    agent = make_agent("One.", [threading.Event()])
    site = serve(agent, manage_threads=True, max_runs=1)
    list(site.ask())
    assert site.post("turns", {"input": " ", "keep_turns": 0}).refusal() == (400, "bad_request")
    edit = {"input": "Hi", "keep_turns": 0}
    assert serve(agent).post("turns", edit).refusal() == (403, "forbidden")
    site.ask(thread="other").until("model_call_started")
    assert site.post("turns", edit).refusal() == (429, "too_many_runs")
    assert texts(site) == ["Hello", "One."]


@pytest.mark.parametrize("submit", [False, True])
def test_an_edit_that_is_blocked_removes_nothing(serve, make_agent, submit):
    def polite(query):
        if query == "Darn":
            raise Block("No.")

    agent = make_agent("One.", input_guardrails=[polite])
    agent.invoke("Hello", thread_id="t", tenant_id="ann")
    site = serve(agent, manage_threads=True, submit=submit)
    for _ in range(2):
        edit = site.post("turns", {"input": "Darn", "request_id": "edit", "keep_turns": 0})
        assert list(edit)[-1]["error_type"] == "GuardrailError"
        assert texts(site) == ["Hello", "One."]


def test_a_failed_turn_says_why_and_can_be_edited(serve, make_agent):
    agent = make_agent(ProviderError("SECRET", kind="context_overflow"), "Fine.")
    site = serve(agent, manage_threads=True)
    assert list(site.ask("Long"))[-1]["error_kind"] == "context_overflow"
    assert site.get("history").json()["messages"][0]["refused"] is True
    list(site.post("turns", {"input": "Short", "keep_turns": 0}))
    assert texts(site) == ["Short", "Fine."]


def test_the_history_shows_a_stopped_answer_and_who_gave_it(serve, make_agent):
    billing = Agent("billing", model=ScriptedModel("Paid.", ["You owe ", threading.Event()]))
    site = serve(make_agent(call("transfer_to_billing"), handoffs=[billing]))
    list(site.ask())
    site.ask().until("token")
    site.post("cancel").json()
    answers = [m for m in site.get("history").json()["messages"] if m["role"] == "assistant"]
    assert "agent" not in answers[0]
    assert (answers[1]["text"], answers[1]["agent"]) == ("Paid.", "billing")
    assert (answers[2]["text"], answers[2]["stopped"]) == ("You owe ", True)


def test_the_page_is_served_beside_a_thread_of_its_name(serve, make_agent, framework):
    site = serve(make_agent("One."), page=Page(title="Help desk"))
    for path in "/chat/ui", "/chat/ui/":
        page = site.request("GET", path, tenant=None, headers={"Cookie": None})
        assert ("csrftoken" in page.headers.get("Set-Cookie", "")) == (framework != "flask")
        assert "Help desk" in page.read().decode()
    assert site.request("GET", "/chat/ui/1/no/such.js").refusal() == (404, "not_found")
    assert list(site.ask(thread="ui"))[-1]["output"] == "One."


def test_override_reaches_routes_that_were_built_earlier(make_agent):
    import flask

    from agents_sync.web.flask import blueprint

    agent, app = make_agent(), flask.Flask("site")
    app.register_blueprint(blueprint(agent, authorize=lambda *_: "ann", manage_threads=True))
    client = app.test_client()
    with Runtime("memory://") as other, agent.override(model=ScriptedModel("Hi."), runtime=other):
        assert '"output":"Hi."' in client.post("/t/turns", json={"input": "Hello"}).text
        assert client.get("/t/status").json["state"] == "completed"
        assert len(client.get("/").json["threads"]) == 1
    assert client.get("/t/status").status_code == 404


# What every added route checks

MESSAGE = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
ADDED = {
    "rename": ("POST", "t/rename", {"title": "Mine"}),
    "rewind": ("POST", "t/rewind", {"keep_turns": 0}),
    "regenerate": ("POST", "t/regenerate", {"last_seen": ""}),
    "rate": ("POST", "t/rate", {"message_id": "x", "rating": 1}),
    "delete": ("POST", "t/delete", None),
    "file": ("GET", "t/file?digest=0", None),
    "ai_sdk": ("POST", "ai-sdk", {"id": "t", "messages": [MESSAGE]}),
    "ai_sdk_stream": ("GET", "ai-sdk/t/stream", None),
    "ai_sdk_messages": ("GET", "ai-sdk/t/messages", None),
}


def added_routes(site, **options):
    for name, (method, path, body) in ADDED.items():
        yield name, site.request(method, f"/chat/{path}", body, **options)


def test_no_added_route_is_left_out_of_these_tests(make_agent):
    released = {each.name for each in Routes(make_agent(), authorize=by_header)}
    names = {each.name for each in Routes(make_agent(), authorize=by_header, **EVERYTHING)}
    assert names - released == {*ADDED, "threads"}


def test_added_routes_refuse_other_tenants_other_sites_and_large_bodies(serve, make_agent):
    agent = make_agent("One.")
    site = serve(agent, max_body=100, max_upload=1, **EVERYTHING)
    list(site.ask())
    for tenant in ("bob", None):
        for name, response in added_routes(site, tenant=tenant):
            assert response.refusal() == (403, "forbidden"), name
    edit = site.post("turns", {"input": "Hi", "keep_turns": 0}, tenant="bob")
    assert edit.refusal() == (403, "forbidden")
    headers = {"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}
    for name, (method, path, body) in ADDED.items():
        wrong = site.request("POST" if method == "GET" else "GET", f"/chat/{path}")
        assert wrong.refusal() == (405, "wrong_method"), name
        if method == "POST":
            response = site.request(method, f"/chat/{path}", body, headers=headers)
            assert response.refusal() == (403, "cross_site"), name
        if body:
            response = site.request(method, f"/chat/{path}", {**body, "more": "x" * 30_000})
            assert response.refusal() == (413, "too_large"), name
    assert texts(site) == ["Hello", "One."]
    assert {response.status for _, response in added_routes(serve(agent))} == {404}
