"""`authorize` returns an `Owner`, and every route stays within it."""

import threading
from types import SimpleNamespace
from uuid import UUID

import pytest

from agents_sync import ConfigurationError, RunContext
from agents_sync.testing import call
from agents_sync.web import Owner
from agents_sync.web.owner import reach_of
from agents_sync.web.replies import Refusal
from agents_sync.web.table import Routes
from support.web import kinds

EVERYTHING = {"manage_threads": True, "uploads": True, "ai_sdk": True, "feedback": True}
MESSAGE = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
BODIES = {
    "turns": {"input": "Hi"},
    "answers": {"answers": [{"id": "x", "kind": "approve"}]},
    "withdraw": {"request_id": "x"},
    "rate": {"message_id": "x", "rating": 1},
    "rename": {"title": "Mine"},
    "rewind": {"keep_turns": 0},
    "ai_sdk": {"id": "t", "messages": [MESSAGE]},
}


def authorize(request, thread_id):
    """The header is a tenant, or "tenant user", or "tenant user about"."""
    ids = request.headers["X-Tenant"].split()
    return Owner(*ids) if len(ids) > 1 else ids[0]


def listed(site, who, query=""):
    page = site.request("GET", f"/chat/?{query}", tenant=who).json()
    return [each["thread_id"] for each in page["threads"]]


@pytest.mark.parametrize("submit", [False, True])
@pytest.mark.parametrize(
    ("owner", "stranger"),
    [
        ({"user_id": "ann"}, "acme bob"),
        ({"user_id": "ann"}, "rival ann"),
        ({}, "acme ann"),
        ({"user_id": "ann", "about": "order:7"}, "acme ann order:8"),
        ({"user_id": "ann"}, "acme ann order:8"),
    ],
    ids=str,
)
def test_no_route_reaches_past_its_owner(serve, make_agent, owner, stranger, submit):
    agent = make_agent("One.")
    agent.invoke("Hello", thread_id="t", tenant_id="acme", **owner)
    site = serve(agent, authorize=authorize, submit=submit, **EVERYTHING)
    for route in Routes(agent, authorize=authorize, **EVERYTHING):
        if route.name != "threads":
            path = f"/chat/{route.path.replace('<thread_id>', 't')}"
            response = site.request(route.methods[0], path, BODIES.get(route.name), stranger)
            assert response.refusal() == (403, "forbidden"), route.name
    assert (listed(site, stranger), listed(site, stranger, "search=hello")) == ([], [])
    assert listed(site, "acme") == ["t"]
    assert len(site.get("history", tenant="acme").json()["messages"]) == 2


def test_a_new_conversation_gets_its_owner_and_keeps_it_when_staff_write(serve, make_agent):
    seen = []

    def look(ctx: RunContext) -> str:
        """Look."""
        return str(seen.append((ctx.tenant_id, ctx.user_id, ctx.about)))

    agent = make_agent(call("look"), "One.", call("look"), "Two.", tools=[look])
    site = serve(agent, authorize=authorize, manage_threads=True)
    for who in ("acme ann order:7", "acme"):
        assert kinds(site.ask(tenant=who))[-1] == "completed"
    assert seen == [("acme", "ann", "order:7")] * 2
    assert listed(site, "acme ann") == listed(site, "acme ann order:7") == ["t"]


def test_a_view_of_ones_own_rejoins_only_its_users_run(serve, make_agent):
    site = serve(make_agent(lambda request: ["One ", threading.Event()]))
    for thread_id, refusal in ((None, (404, "not_found")), ("t", (403, "forbidden"))):
        ids = {"thread_id": thread_id, "tenant_id": "acme"}
        site.session = lambda ids=ids: site.agent.session("Hi", user_id="ann", **ids)
        (first := site.request("GET", "/own")).until("token")
        site.session = lambda ids=ids: site.agent.session("Hi", user_id="bob", **ids)
        assert site.request("GET", "/own", last_id=first.last_id).refusal() == refusal


@pytest.mark.parametrize(
    "nobody", [None, "", " ", "None", "AnonymousUser", SimpleNamespace(is_anonymous=True)]
)
def test_an_id_that_names_nobody_is_refused(nobody):
    for owner in (Owner("acme", nobody), Owner(nobody, "ann")):
        with pytest.raises(Refusal) as refused:
            reach_of(owner)
        assert refused.value.reply.status == 403


def test_ids_are_text_numbers_or_uuids():
    assert reach_of(Owner(0, UUID(int=1), about=7)) == ("0", str(UUID(int=1)), "7")
    with pytest.raises(ConfigurationError, match="user_id is text, a number or a UUID"):
        reach_of(Owner("acme", object()))


def test_the_list_is_searched_within_the_owner(serve, make_agent):
    agent = make_agent(lambda request: "Die STRASSE ist gesperrt.")
    for id, user, text in (("a", "ann", "My parcel"), ("b", "ann", "Hi"), ("c", "bob", "Parcel")):
        agent.invoke(text, thread_id=id, tenant_id="acme", user_id=user)
    site = serve(agent, authorize=authorize, manage_threads=True)
    assert listed(site, "acme ann", "search=+PARCEL+") == ["a"]
    assert listed(site, "acme", "search=parcel") == ["c", "a"]
    assert listed(site, "acme ann", "search=stra%C3%9Fe&limit=1") == ["b"]
    assert listed(site, "acme ann", "search=") == ["b", "a"]
    too_long = site.request("GET", f"/chat/?search={'x' * 501}", tenant="acme")
    assert too_long.refusal() == (400, "bad_request")
