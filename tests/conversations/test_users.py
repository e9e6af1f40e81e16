"""Whose a conversation is, below its tenant, and finding it again."""

import queue
from datetime import UTC, datetime

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    Disconnected,
    InputError,
    RunContext,
    RunSuspendedError,
    Runtime,
    TenantMismatchError,
    Usage,
    tool,
)
from agents_sync.testing import ScriptedModel, call, fake_context
from support.waiting import PATIENCE

pytest_plugins = ["support.stored"]

ANN = {"tenant_id": "acme", "user_id": "ann"}


def echo(runtime, **options):
    model = ScriptedModel(lambda request: "Noted.", usage=Usage(1, 2))
    return Agent("a", model=model, runtime=runtime, **options)


def ids(runtime, **filters):
    return sorted(each.thread_id for each in runtime.threads(**filters))


CALLS = {
    "invoke": lambda a, **who: a.invoke("Hi", thread_id="t", **who),
    "repeat": lambda a, **who: a.invoke("Hi", thread_id="t", request_id="r", **who),
    "submit": lambda a, **who: a.submit("Hi", thread_id="t", **who),
    "follow": lambda a, **who: list(a.runtime.follow("t", **who)),
    "subscribe": lambda a, **who: a.runtime.subscribe("t", print, **who).cancel(),
    "update": lambda a, **who: a.runtime.update_thread("t", title="Mine", **who),
    "rate": lambda a, **who: a.runtime.rate(
        "t", a.runtime.history("t", tenant_id="acme")[-1].id, 1, **who
    ),
    "reassign": lambda a, **who: a.runtime.reassign("t", to_user="eve", **who),
    **{
        name: lambda a, name=name, **who: getattr(a.runtime, name)("t", **who)
        for name in ("status", "history", "events", "cancel", "rewind", "delete_thread")
    },
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("owner", "others"), [("ann", ["bob", "Ann", None]), (None, ["ann"])])
def test_a_call_that_names_a_user_reaches_only_that_users(name, owner, others):
    for allowed in ({"user_id": owner}, {}):
        with Runtime("memory://") as runtime:
            agent = echo(runtime)
            agent.invoke("Hi", thread_id="t", request_id="r", tenant_id="acme", user_id=owner)
            before = runtime.status("t", tenant_id="acme")
            for other in others:
                with pytest.raises(TenantMismatchError, match="not belong to this user"):
                    CALLS[name](agent, tenant_id="acme", user_id=other)
            with pytest.raises(TenantMismatchError, match="another tenant"):
                CALLS[name](agent, user_id=owner)
            assert runtime.status("t", tenant_id="acme") == before
            CALLS[name](agent, tenant_id="acme", **allowed)


@pytest.mark.parametrize(
    "act",
    [
        lambda a, **who: a.runtime.withdraw("t", "r", **who),
        lambda a, **who: a.runtime.append("t", "Hi", by="eva", **who),
        lambda a, **who: a.runtime.take_over("t", by="eva", **who),
        lambda a, **who: a.runtime.hand_back("t", **who),
        lambda a, **who: a.regenerate("t", **who),
        lambda a, **who: a.recover("t", **who),
    ],
)
def test_no_other_user_reaches_its_inbox_or_runs_its_turn_again(runtime, act):
    agent = echo(runtime)
    agent.invoke("Hi", thread_id="t", **ANN)
    before = runtime.status("t", **ANN)
    with pytest.raises(TenantMismatchError, match="not belong to this user"):
        act(agent, tenant_id="acme", user_id="bob")
    assert runtime.status("t", **ANN) == before


def test_every_run_sees_the_conversations_user_and_subject(any_url):
    seen, opened = [], queue.SimpleQueue()

    @tool(needs_approval=True)
    def pay(ctx: RunContext) -> str:
        """Pay."""
        seen.append((ctx.user_id, ctx.about))
        return "paid"

    def listen(event):
        if hasattr(event, "thread_id"):
            opened.put((event.thread_id, event.tenant_id, event.user_id, event.about))

    model = ScriptedModel(call("pay"), "Done.", call("pay"), "Done.")
    with Runtime(any_url, listeners=[listen]) as runtime:
        agent = Agent("a", model=model, tools=[pay], runtime=runtime)
        runtime.register(agent)

        def approval(**options):
            with pytest.raises(RunSuspendedError) as raised:
                agent.invoke("Pay.", thread_id="t", **options)
            return [Answer.approve(raised.value.pending[0].id)]

        answers = approval(about="order:7", **ANN)
        with pytest.raises(TenantMismatchError):
            agent.resume("t", answers, tenant_id="acme", user_id="bob")
        agent.resume("t", answers, tenant_id="acme")
        agent.submit_answers("t", approval(about="order:8", tenant_id="acme"), **ANN)
        status = runtime.work("t", "acme")
    assert [*seen, (status.user_id, status.about)] == [("ann", "order:7")] * 3
    assert [opened.get(timeout=PATIENCE) for _ in range(5)] == [("t", "acme", "ann", "order:7")] * 5


def test_a_run_that_is_not_stored_has_the_callers_ids():
    seen = []

    def note(text, ctx: RunContext):
        seen.append((ctx.user_id, ctx.about))

    agent = Agent("a", model=ScriptedModel("1", "2"), input_guardrails=[note])
    agent.invoke("Hi", user_id="ann", about="x")
    agent.invoke("Hi")
    note("", fake_context(user_id="bob", about="y"))
    assert seen == [("ann", "x"), (None, None), ("bob", "y")]


def test_lists_usage_and_deletion_stay_within_a_user(runtime):
    agent = echo(runtime)
    for name, user, about in [("1", "ann", "x"), ("2", "ann", None), ("3", "bob", "x")]:
        agent.invoke("Hi", thread_id=name, tenant_id="acme", user_id=user, about=about)
    agent.invoke("Hi", thread_id="4", tenant_id="acme")
    agent.invoke("Hi", thread_id="5", tenant_id="other", user_id="ann")
    assert ids(runtime, tenant_id="acme") == ["1", "2", "3", "4"]
    assert ids(runtime, **ANN) == ["1", "2"]
    assert ids(runtime, tenant_id="acme", user_id=None) == ["4"]
    assert ids(runtime, tenant_id="acme", about="x") == ["1", "3"]

    def tokens(**options):
        rows = runtime.usage(**{"tenant_id": "acme", **options})
        return [(row.user_id, row.thread_id, row.usage.input_tokens) for row in rows]

    assert tokens(by="user") == [(None, None, 1), ("ann", None, 2), ("bob", None, 1)]
    assert tokens(by=["thread", "user"], user_id="ann") == [("ann", "1", 1), ("ann", "2", 1)]
    assert tokens(thread_id="3") == [(None, None, 1)]
    assert tokens(thread_id="3", user_id="ann") == tokens(thread_id="5") == []
    assert runtime.usage(by="day", **ANN)[-1].day <= datetime.now(UTC).date()

    store = runtime._storage.store
    for user in ("ann", "bob"):
        store.save_result(user, "1", tenant_id="acme", user_id=user)
    assert runtime.delete_threads(**ANN) == 2
    assert ids(runtime, all_tenants=True) == ["3", "4", "5"]
    assert [store.saved_result(user) for user in ("ann", "bob")] == [None, "1"]


def test_a_guests_conversation_moves_to_their_account(runtime):
    agent, heard = echo(runtime), queue.SimpleQueue()
    agent.invoke("Hi", thread_id="t", tenant_id="acme", user_id="guest", about="x")
    before = runtime.status("t", tenant_id="acme")
    runtime.subscribe("t", heard.put, before.last_seq, "acme", user_id="guest")
    status = runtime.reassign("t", to_user="ann", tenant_id="acme", user_id="guest")
    assert (status.tenant_id, status.user_id, status.about) == ("acme", "ann", "x")
    assert status.updated_at == before.updated_at
    assert isinstance(heard.get(timeout=PATIENCE), Disconnected)
    agent.invoke("Again", thread_id="t", **ANN)
    assert [row.user_id for row in runtime.usage(tenant_id="acme", by="user")] == ["ann", "guest"]
    assert runtime.reassign("t", to_tenant=None, **ANN).user_id == "ann"
    assert runtime.reassign("t", to_user=None) == runtime.threads(user_id=None)[0]


def test_search_finds_what_is_shown_and_not_what_is_erased(runtime):
    def polite(text):
        if "rude" in text:
            raise Block("Rude.")
        return text.replace("4111", "****")

    def look() -> str:
        """Look."""
        return "internal"

    def reply(request):
        last = request.messages[-1]
        if "down" in last.text:
            raise RuntimeError("down")
        return "Посылка найдена" if last.role == "tool" else call("look")

    model = ScriptedModel(reply)
    agent = Agent("a", model=model, tools=[look], input_guardrails=[polite], runtime=runtime)

    def say(text, **options):
        list(agent.session(text, thread_id="t", **ANN, **options).iter_events())

    def found():
        words = ["STRASSE", "ПОСЫЛКА", "4111", "internal", "rude", "second", "down", "edited"]
        return [word for word in words if ids(runtime, search=word, **ANN)]

    for text in ("Hauptstraße 4111", "rude", "second", "down"):
        say(text)
    assert found() == ["STRASSE", "ПОСЫЛКА", "second", "down"]
    assert ids(runtime, search="  ", **ANN) == ids(runtime, search="down  second", **ANN) == ["t"]
    assert ids(runtime, search="second", tenant_id="acme", user_id="bob") == []
    runtime.rewind("t", **ANN)
    assert found() == ["STRASSE", "ПОСЫЛКА", "second"]
    say("edited down", keep_turns=0)
    assert found() == ["down", "edited"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda a: a.invoke("Hi", thread_id="t", user_id=7.0), "user_id must be a string"),
        (lambda a: a.invoke("Hi", user_id=""), "user_id must have 1 to"),
        (lambda a: a.invoke("Hi", thread_id="t", about=" x"), "about"),
        (lambda a: a.runtime.threads(user_id=""), "user_id must have 1 to"),
        (lambda a: a.runtime.threads(search="x" * 501), "at most"),
        (lambda a: a.runtime.threads(search=" ".join(map(str, range(33)))), "at most"),
        (lambda a: a.runtime.threads(rating=True), "1, -1 or None"),
        (lambda a: a.runtime.delete_threads(user_id=None), "Say which"),
        (lambda a: a.runtime.usage(by="week"), '"user", "thread", "day"'),
        (lambda a: a.runtime.reassign("old"), "to_tenant=, to_user= or both"),
        (lambda a: a.runtime.reassign("old", to_user=True), "to_user must be a string"),
    ],
)
def test_a_wrong_value_is_refused_and_changes_nothing(mistake, message):
    with Runtime("memory://") as runtime:
        (agent := echo(runtime)).invoke("Hi", thread_id="old")
        before = runtime.threads()
        with pytest.raises(InputError, match=message):
            mistake(agent)
        assert runtime.threads() == before
