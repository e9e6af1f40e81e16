"""A turn that replaces others, with `keep_turns=`."""

from contextlib import suppress

import pytest

from agents_sync import (
    Agent,
    AgentsError,
    Answer,
    Block,
    File,
    GuardrailError,
    KeepRecent,
    ProviderError,
    RunContext,
    RunSuspendedError,
    Runtime,
    StoreError,
    ThreadStateError,
    tool,
)
from agents_sync.conversations.files import digest_of
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call
from support.files import png
from support.stored import kinds, texts
from support.waiting import PATIENCE

pytest_plugins = ["support.stored"]

PICTURE = File(png(marker=b"old picture"), "image/png", "old.png")
refund = tool(lambda: "Refunded.", name="refund", needs_approval=True)


def polite(text):
    if "Darn" in text:
        raise Block("No.")


def polite_after_a_task(text, ctx: RunContext):
    polite(ctx.task("look", lambda task: text, str))


def echo(name="a", **options):
    return Agent(name, model=ScriptedModel(lambda r: f"Re: {r.messages[-1].text}"), **options)


def talk(agent):
    agent.invoke("old-first", thread_id="t", request_id="1")
    agent.invoke("old-second", thread_id="t", request_id="2", attachments=[PICTURE])


def edit(agent, text, keep_turns, request_id=None):
    return agent.invoke(text, thread_id="t", request_id=request_id, keep_turns=keep_turns)


def stored_picture(runtime):
    store = runtime._store
    return store.file(store.thread("t").incarnation, digest_of(PICTURE))


GUARDED = {
    "input": lambda: echo(input_guardrails=[polite]),
    "input, after a commit": lambda: echo(input_guardrails=[polite_after_a_task]),
    "member": lambda: echo() | echo("b", input_guardrails=[polite]),
    "output": lambda: echo(output_guardrails=[polite]),
}


@pytest.mark.parametrize("keep_turns", [0, 1])
@pytest.mark.parametrize("guarded", GUARDED.values(), ids=GUARDED)
def test_a_blocked_edit_loses_nothing(runtime, guarded, keep_turns):
    talk(agent := guarded().with_runtime(runtime))
    before = runtime.history("t")
    with pytest.raises(GuardrailError):
        edit(agent, "Darn", keep_turns)
    assert (runtime.history("t"), runtime.status("t").title) == (before, "old-first")
    assert (
        agent.invoke("old-second", thread_id="t", request_id="2", attachments=[PICTURE])
        == before[-1].text
    )

    answer = edit(agent, "New", keep_turns)
    assert texts(runtime.history("t")) == [*texts(before[: 2 * keep_turns]), "New", answer]
    assert runtime.status("t").title == ("old-first" if keep_turns else "New")
    assert stored_picture(runtime) is None
    assert agent.invoke("New", thread_id="t", request_id="2") == answer  # The id is free again.


def test_a_block_in_a_later_run_puts_the_turns_back(runtime):
    model = ScriptedModel("One.", "Two.", call("refund"), "Darn")
    agent = Agent("a", model=model, tools=[refund], output_guardrails=[polite], runtime=runtime)
    runtime.register(agent)
    talk(agent)
    before = runtime.history("t")
    agent.submit("New", keep_turns=0, thread_id="t", request_id="edit")
    assert texts(runtime.history("t")) == ["New"]
    [item] = runtime.work("t").pending
    with pytest.raises(GuardrailError):
        agent.resume("t", [Answer.approve(item.id)])
    assert (runtime.history("t"), runtime.status("t").title) == (before, "old-first")


def test_a_block_puts_the_compaction_back(runtime):
    agent = echo(compaction=KeepRecent(200), output_guardrails=[polite], runtime=runtime)
    for number in range(6):
        agent.invoke(f"Query {number}: " + "word " * 30, thread_id="t")
    before = runtime._store.thread("t").compaction
    with pytest.raises(GuardrailError):
        edit(agent, "Darn", 1)
    assert before
    assert runtime._store.thread("t").compaction == before


def test_a_guardrail_that_fails_removes_nothing_and_a_repeat_replaces(runtime):
    failures = [OSError("The moderation service is down.")]

    def moderated(text):
        if text == "New" and failures:
            raise failures.pop()

    talk(agent := echo(input_guardrails=[moderated], runtime=runtime))
    before = runtime.history("t")
    with pytest.raises(OSError, match="down"):
        edit(agent, "New", 1, "edit")
    assert runtime.history("t") == before
    assert "ThreadRewound" not in kinds(runtime.events("t"))
    edit(agent, "New", 1, "edit")
    assert texts(runtime.history("t"))[2:] == ["New", "Re: New"]
    assert kinds(runtime.events("t")).count("ThreadRewound") == 1


def test_a_query_that_the_store_refuses_removes_nothing():
    class Full(MemoryStore):
        def commit(self, claim, write):
            if "New" in write.tasks.get("input", ""):
                raise StoreError("The disk is full.")
            return super().commit(claim, write)

    with Runtime(Full()) as runtime:
        talk(agent := echo(runtime=runtime))
        before = runtime.history("t")
        with pytest.raises(StoreError):
            edit(agent, "New", 0)
        assert (runtime.history("t"), runtime.status("t").title) == (before, "old-first")


def test_a_suspended_turn_can_be_replaced_but_not_passed(runtime):
    model = ScriptedModel("One.", call("refund"), call("refund"), "Fine.")
    agent = Agent("a", model=model, tools=[refund], input_guardrails=[polite], runtime=runtime)
    with pytest.raises(RunSuspendedError):
        talk(agent)
    with pytest.raises(ThreadStateError, match="is suspended"):
        edit(agent, "New", 2)
    with pytest.raises(GuardrailError):
        edit(agent, "Darn", 1)
    assert texts(runtime.history("t"))[:3] == ["old-first", "One.", "old-second"]
    assert kinds(runtime.follow("t", "2"))[-1] == "Cancelled"
    with pytest.raises(RunSuspendedError):
        edit(agent, "New", 1)
    edit(agent, "Newer", 1)
    assert texts(runtime.history("t")) == ["old-first", "One.", "Newer", "Fine."]


@pytest.mark.parametrize("ending", ["completed", "failed", "stopped", "suspended", "queued"])
def test_what_an_edit_replaced_is_erased_however_the_new_turn_ends(tmp_path, ending):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        reply = {
            "failed": ProviderError("No credit.", kind="quota"),
            "stopped": ["Par", lambda: runtime.cancel("t", wait=False), PATIENCE],
            "suspended": call("refund"),
        }.get(ending, "Fine.")
        model = ScriptedModel("One.", "Two.", reply)
        talk(agent := Agent("a", model=model, tools=[refund], runtime=runtime))
        with suppress(AgentsError):
            start = agent.submit if ending == "queued" else agent.invoke
            start("New", thread_id="t", keep_turns=1)
        assert runtime.cancel("t") == (ending in ("suspended", "queued"))
        assert texts(runtime.history("t"))[:3] == ["old-first", "One.", "New"]
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"old-first" in stored
    assert b"old-second" not in stored
    assert PICTURE.data not in stored


@pytest.mark.parametrize("blocked", [False, True])
def test_what_an_unfinished_edit_replaces_cannot_be_found(runtime, blocked):
    model = ScriptedModel("One.", "Two.", call("refund"), "Darn." if blocked else "Fine.")
    agent = Agent("a", model=model, tools=[refund], output_guardrails=[polite], runtime=runtime)
    talk(agent)
    runtime.rate("t", runtime.history("t")[-1].id, -1)
    with pytest.raises(RunSuspendedError) as suspension:
        edit(agent, "New", 1)
    assert runtime.threads(search="old-second") == runtime.threads(rating=-1) == []
    assert len(runtime.threads(search="OLD-FIRST new one")) == 1
    with suppress(GuardrailError):
        agent.resume("t", [Answer.approve(suspension.value.pending[0].id)])
    assert len(runtime.threads(search="old-second", rating=-1)) == blocked


def test_the_dropped_text_of_a_stopped_regeneration_cannot_be_found(runtime):
    stop = ["Dropped", lambda: runtime.cancel("t", wait=False), PATIENCE]
    agent = Agent("a", model=ScriptedModel("Kept.", stop), runtime=runtime)
    agent.invoke("Hi", thread_id="t")
    with suppress(AgentsError):
        agent.regenerate("t")
    assert [len(runtime.threads(search=word)) for word in ("kept", "dropped")] == [1, 0]
