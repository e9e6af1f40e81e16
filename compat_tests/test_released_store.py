"""A third party's store, which has only the methods and fields of the first release."""

from dataclasses import replace

import pytest

from agents_sync import (
    Agent,
    Answer,
    File,
    KeepRecent,
    RunCancelledError,
    RunSuspendedError,
    Runtime,
    StoreError,
    tool,
)
from agents_sync.store import MemoryStore, Store, ThreadRow, Write
from agents_sync.testing import ScriptedModel, StoreContract, call
from support.stored import echo, texts, worker

ROW = ("thread_id", "tenant_id", "incarnation", "last_seq", "head", "fence", "held", "updated_at")
WRITE = ("events", "messages", "tasks", "requests", "head", "clear_tasks", "erase", "release")


def only(names, value):
    return value and type(value)(**{name: getattr(value, name) for name in names})


class ReleasedStore(Store):
    def __init__(self):
        self._inner = MemoryStore()

    def thread(self, thread_id) -> ThreadRow | None:
        return only(ROW, self._inner.thread(thread_id))

    def threads(self, tenant_id):
        return [only(ROW, row) for row in self._inner.threads(tenant_id)]

    def claim(self, thread_id, tenant_id, lease, *, create):
        claim = self._inner.claim(thread_id, tenant_id, lease, create=create)
        return replace(claim, thread=only(ROW, claim.thread))

    def commit(self, claim, write: Write):
        self._inner.commit(claim, only(WRITE, write))

    def standing(self, claims, *, renew):
        return self._inner.standing(claims, renew=renew)

    def request_cancel(self, incarnation, fence):
        self._inner.request_cancel(incarnation, fence)

    def delete(self, incarnation):
        self._inner.delete(incarnation)

    def events(self, incarnation, after_seq, limit):
        return self._inner.events(incarnation, after_seq, limit)

    def content(self, incarnation):
        return self._inner.content(incarnation)

    def request(self, incarnation, request_id):
        return self._inner.request(incarnation, request_id)

    def close(self):
        self._inner.close()


class TestReleasedStore(StoreContract):
    @pytest.fixture
    def store(self):
        with ReleasedStore() as store:
            yield store


def test_it_runs_turns():
    with Runtime(ReleasedStore()) as runtime:
        agent = worker(runtime)
        for query in ("one", "two", "two"):
            assert agent.invoke(query, thread_id="t", request_id=query) == "ABC"
        assert texts(runtime.history("t"))[::6] == ["one", "two"]
        assert [(each.thread_id, each.state) for each in runtime.threads()] == [("t", "completed")]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("thread_page", ()),
        ("update_thread", ("i",)),
        ("mark_watched", ("i", 1)),
        ("delete_threads", ()),
        ("content_range", ("i", 1)),
        ("requests", ("i",)),
        ("file", ("i", "d")),
        ("usage", ()),
    ],
)
def test_a_newer_call_names_the_missing_method(method, arguments):
    with pytest.raises(StoreError, match=rf"ReleasedStore has no {method}\(\)"):
        getattr(ReleasedStore(), method)(*arguments)


def test_it_suspends_resumes_follows_and_keeps_a_stopped_answer():
    @tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    with Runtime(ReleasedStore()) as runtime:
        stop = ["Half", lambda: runtime.cancel("t", wait=False), 60.0]
        model = ScriptedModel(call("pay"), "Paid.", stop, "Whole.")
        agent = Agent("a", model=model, tools=[pay], runtime=runtime)
        with pytest.raises(RunSuspendedError) as waiting:
            agent.invoke("one", thread_id="t")
        assert agent.resume("t", [Answer.approve(waiting.value.pending[0].id)]) == "Paid."
        assert list(runtime.follow("t"))[-1].output == "Paid."
        with pytest.raises(RunCancelledError):
            agent.invoke("two", thread_id="t")
        assert agent.invoke("three", thread_id="t") == "Whole."
        assert texts(runtime.history("t"))[-4:] == ["two", "Half", "three", "Whole."]
        assert runtime.delete_thread("t")


NOTES = File(b"notes", "text/plain")
FEATURES = {
    "thread_page": lambda agent: agent.runtime.threads(limit=1),
    "update_thread": lambda agent: agent.runtime.update_thread("t", title="New"),
    "delete_threads": lambda agent: agent.runtime.delete_threads(tenant_id="acme"),
    "usage": lambda agent: agent.runtime.usage(),
    "rewind": lambda agent: agent.runtime.rewind("t"),
    "files": lambda agent: agent.invoke("two", thread_id="t", attachments=[NOTES]),
    "submit": lambda agent: agent.submit("two", thread_id="t"),
}


@pytest.mark.parametrize("use", FEATURES.values(), ids=FEATURES)
def test_a_newer_feature_names_what_is_missing_and_leaves_the_thread_usable(use):
    with Runtime(ReleasedStore(), queue=lambda thread_id, tenant_id: None) as runtime:
        runtime.register(agent := echo(runtime))
        agent.invoke("one", thread_id="t")
        with pytest.raises(StoreError, match=r"ReleasedStore .*\w\(\)"):
            use(agent)
        agent.invoke("three", thread_id="t")
        assert texts(runtime.history("t")) == ["one", "re: one", "three", "re: three"]


def test_compaction_is_refused_rather_than_forgotten():
    with Runtime(ReleasedStore()) as runtime:
        model = ScriptedModel(lambda request: "Yes.")
        agent = Agent("a", model=model, compaction=KeepRecent(50), runtime=runtime)
        with pytest.raises(StoreError, match="ReleasedStore cannot serve compaction"):
            for _ in range(2):
                agent.invoke("word " * 50, thread_id="t")
