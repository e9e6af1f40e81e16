"""Reading a conversation in pages, learning that it has changed, and rating its answers."""

import threading

import pytest

from agents_sync import ProviderError, RunContext
from agents_sync.testing import call
from agents_sync.web import Reveal

ANN = {"tenant_id": "ann"}


def echo(request):
    return f"Re: {request.messages[-1].text}"


def page(site, query=""):
    return site.get(f"history?{query}").json()


def texts(page):
    return [each["text"] for each in page["messages"]]


@pytest.fixture
def site(serve, make_agent):
    site = serve(make_agent(echo), manage_threads=True, feedback=True)
    for text in "abcde":
        site.agent.invoke(text, thread_id="t", **ANN)
    return site


def test_pages_are_whole_turns_from_the_end(site):
    pages = [page(site, "limit=2")]
    while pages[-1]["next"]:
        pages.append(page(site, f"limit=2&before={pages[-1]['next']}"))
    assert [texts(each)[::2] for each in pages] == [["d", "e"], ["b", "c"], ["a"]]
    assert (len(texts(page(site))), page(site)["next"]) == (10, None)
    for query in ("limit=0", "limit=x", "before=-1"):
        assert site.get(f"history?{query}").refusal() == (400, "bad_request")


def test_a_page_reads_only_the_messages_around_it(site, store, monkeypatch):
    for number in range(6, 121):
        site.agent.invoke(str(number), thread_id="t", **ANN)
    whole, content, read = page(site)["messages"], store.content, []

    def counted(*arguments):
        read.extend((found := content(*arguments)).messages)
        return found

    monkeypatch.setattr(store, "content", counted)
    for query, start, stop in [
        ("limit=2", 236, 240),
        ("limit=20", 200, 240),
        ("limit=3&before=60", 112, 118),
        ("limit=3&before=3", 0, 4),
        ("limit=1&before=120", 236, 238),
        (f"since={whole[-3]['id']}", 236, 240),
    ]:
        read.clear()
        reply = page(site, query)
        assert reply["messages"] == whole[start:stop]
        assert reply["next"] == (whole[start]["turn"] if start else None)
        assert len(read) < 100


def test_since_gives_only_what_is_new_or_says_to_start_again(site):
    last = page(site)["messages"][-1]["id"]
    list(site.ask("f"))
    news = page(site, f"since={last}&limit=1")
    assert (texts(news), "reset" in news) == (["e", "Re: e", "f", "Re: f"], False)
    site.post("rewind", {"keep_turns": 3}).json()
    news = page(site, f"since={last}&limit=1")
    assert (texts(news), news["reset"], news["next"]) == (["c", "Re: c"], True, 3)


def test_an_idle_chat_learns_of_each_change_from_one_row(site, store):
    runtime, version = site.agent.runtime, site.get("status").json()["version"]
    for change in (
        lambda: runtime.append("t", "Eva here.", by="eva", **ANN),
        lambda: runtime.take_over("t", by="eva", **ANN),
        lambda: runtime.hand_back("t", **ANN),
        lambda: runtime.update_thread("t", title="New", **ANN),
        lambda: runtime.rewind("t", **ANN),
    ):
        store.content = store.request = store.events = None  # Using any of these would fail.
        assert site.get(f"status?version={version}").status == 204
        del store.content, store.request, store.events
        change()
        version = site.get(f"status?version={version}").json()["version"]


def test_a_hidden_message_is_not_shown_but_its_answer_is(serve, make_agent):
    agent = make_agent("One.", "It has arrived.")
    agent.runtime.register(agent)
    site = serve(agent, manage_threads=True, ai_sdk=True)
    list(site.ask())
    agent.submit("SECRET", thread_id="t", hidden=True, request_id="SECRET", **ANN)
    agent.runtime.sweep()
    assert [(m["turn"], m["role"]) for m in page(site)["messages"]][2:] == [(2, "assistant")]
    assert site.get("status").json()["turn"] == 2
    for path in ("t/history", "t/status", "t/events", "", "ai-sdk/t/messages"):
        assert b"SECRET" not in site.request("GET", f"/chat/{path}").read(), path
    assert b"It has" in site.request("GET", "/chat/ai-sdk/t/stream?replay=true").read()


def test_each_turn_says_how_it_ended(serve, make_agent):
    broken = ["Half an ", ProviderError("SECRET", kind="quota")]
    site = serve(make_agent(broken, ProviderError("SECRET"), ["Two ", threading.Event()], "Fine."))
    list(site.ask()), list(site.ask()), site.ask().until("token")
    site.post("cancel").json()
    list(site.ask())
    keys = ("turn", "text", "ending", "error_type", "error_kind")
    assert [tuple(map(m.get, keys)) for m in page(site)["messages"] if "ending" in m] == [
        (1, "Half an ", "failed", "ProviderError", "quota"),
        (2, "Hello", "failed", "ProviderError", None),
        (3, "Two ", "stopped", None, None),
    ]


def test_revealed_events_come_back_with_their_turns(serve, make_agent):
    def look(ctx: RunContext) -> str:
        """Look."""
        ctx.emit("app.found", 1, ctx.context), ctx.emit("app.private", 1, "SECRET")
        return ""

    agent = make_agent(*[call("look"), "Done."] * 3, tools=[look])
    site = serve(agent, reveal=Reveal(events=["app.found"]))
    agent.invoke("Hi", thread_id="t", context="first", **ANN)
    agent.invoke("Hi", thread_id="t", context="removed", **ANN)
    agent.invoke("Hi", thread_id="t", context="second", keep_turns=1, **ANN)
    found = [(each["turn"], each["payload"]) for each in page(site)["events"]]
    assert found == [(1, "first"), (2, "second")]
    assert len(page(site, "limit=1")["events"]) == 1


def test_an_answer_is_rated(site, serve):
    query, answer = page(site, "limit=1")["messages"]
    body = {"message_id": answer["id"], "rating": -1, "comment": "Wrong."}
    assert site.post("rate", body).json() == {"message_id": answer["id"], "rating": -1}
    assert page(site)["messages"][-1]["rating"] == -1
    assert site.agent.runtime.history("t", **ANN)[-1].rating_comment == "Wrong."
    for change in ({"rating": 5}, {"rating": True}, {"comment": 3}):
        assert site.post("rate", {**body, **change}).refusal() == (400, "bad_request")
    for id in (query["id"], "x", None):
        assert site.post("rate", {**body, "message_id": id}).refusal() == (404, "not_found")
    site.post("rate", {"message_id": answer["id"], "rating": None}).json()
    assert "rating" not in page(site)["messages"][-1]
    assert serve(site.agent).post("rate", body).status == 404
