"""Compaction changes what is sent, and never the history."""

import threading
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_sync import (
    Agent,
    Answer,
    ConfigurationError,
    File,
    HistoryCompacted,
    KeepRecent,
    Message,
    Parallel,
    ProviderError,
    RunSuspendedError,
    Runtime,
    Summarize,
    Usage,
    tool,
)
from agents_sync.model import ToolCall, ToolResult
from agents_sync.model.sizes import tokens
from agents_sync.model.turns import well_formed
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call
from support.files import png
from support.provider_server import Call, Think
from support.stored import texts
from support.waiting import PATIENCE

pytest_plugins = ["support.stored"]

look = tool(lambda: "seen " * 20, name="look")


def query(number):
    return f"Question {number}: " + "word " * 30


def looking(request):
    return call("look") if request.messages[-1].role == "user" else "Done."


def talker(runtime, compaction, **options):
    model = ScriptedModel(looking, usage=Usage(1, 1))
    return Agent("a", model=model, tools=[look], compaction=compaction, runtime=runtime, **options)


def numbered_summaries():
    model = ScriptedModel(lambda request: f"Summary {len(model.requests)}.", usage=Usage(5, 5))
    return model


def talk(agent, turns, first=0):
    for number in range(first, first + turns):
        agent.invoke(query(number), thread_id="t")


def sent_histories(agent):
    return [r.messages[:-1] for r in agent.model.requests if r.messages[-1].role == "user"]


def compactions(runtime):
    return [each for each in runtime.events("t") if isinstance(each, HistoryCompacted)]


def test_keep_recent_cuts_between_turns_and_seldom(runtime):
    agent = talker(runtime, KeepRecent(1000))
    talk(agent, 30)
    sent, history = sent_histories(agent), runtime.history("t")
    assert len(history) == 120
    for number, messages in enumerate(sent):
        assert tokens(messages) <= 1000
        assert list(messages) == history[4 * number - len(messages) : 4 * number]
        assert len(messages) % 4 == 0 and bool(messages) == bool(number)
    moves = [after for before, after in pairwise(sent) if after[: len(before)] != before]
    assert 2 <= len(moves) == len(compactions(runtime)) <= 4
    assert all(
        each.tokens_after <= 500 < 1000 < each.tokens_before for each in compactions(runtime)
    )


def test_a_kept_history_is_cut_where_a_threads_is():
    with Runtime("memory://") as runtime:
        stored, plain = talker(runtime, KeepRecent(600)), talker(None, KeepRecent(600))
        talk(stored, 20)
    history = []
    for number in range(20):
        session = plain.session(query(number), history=history)
        session.result()
        history += session.messages
    assert list(map(texts, sent_histories(plain))) == list(map(texts, sent_histories(stored)))


def test_a_turn_reads_only_what_it_sends():
    class Counting(MemoryStore):
        def content(self, *args):
            content = super().content(*args)
            read.append(len(content.messages))
            return content

    read = []
    with Runtime(Counting()) as runtime:
        agent = talker(runtime, KeepRecent(600))
        talk(agent, 50)
        read.clear()
        talk(agent, 1)
        assert len(sent_histories(agent)[-1]) <= sum(read) <= 32
        talk(unlimited := talker(runtime, None), 1)
    assert len(sent_histories(unlimited)[0]) == 51 * 4


def test_each_summary_builds_on_the_last_and_is_made_once(runtime):
    writer = numbered_summaries()
    agent = talker(runtime, Summarize(1000, writer))
    talk(agent, 24)
    count = len(writer.requests)
    assert 2 <= count == len([each for each in compactions(runtime) if each.summarized]) <= 4
    read = [request.messages[0].text for request in writer.requests]
    assert "Summary 1." in read[1] and "look returned: seen" in read[0]
    summary, *recent = sent_histories(agent)[-1]
    assert summary.text.endswith(f"Summary {count}.")
    for number in range(23):  # Each turn is either sent, or was in exactly one summary.
        assert sum(query(number) in text for text in [*read, *texts(recent)]) == 1
    assert not any("Summary" in text for text in texts(runtime.history("t")))
    assert sum(row.usage.total_tokens for row in runtime.usage()) == 24 * 4 + count * 10


def test_a_summary_is_recovered_like_any_task(runtime):
    talk(talker(runtime, None), 10)
    writer = ScriptedModel(ProviderError("Down."), "The gist.")
    model = ScriptedModel(ProviderError("Down."), "Done.")
    agent = Agent("a", model=model, compaction=Summarize(1000, writer), runtime=runtime)
    with pytest.raises(ProviderError):
        agent.invoke("Go on.", thread_id="t")
    with pytest.raises(ProviderError):
        agent.recover("t")
    assert agent.recover("t") == "Done."
    assert model.requests[0].messages == model.requests[1].messages
    assert model.requests[1].messages[0].text.endswith("The gist.")
    assert len(compactions(runtime)) == 1


@pytest.mark.parametrize("reply", [ProviderError("No.", kind="content_filter"), "long " * 900])
def test_a_summary_that_is_refused_or_endless_does_not_stop_the_turn(reply):
    with Runtime("memory://") as runtime:
        agent = talker(runtime, Summarize(1000, ScriptedModel(lambda request: reply)))
        talk(agent, 20)
    assert max(map(tokens, sent_histories(agent))) <= 1050


def test_a_long_history_takes_a_bounded_number_of_summaries_which_are_not_shown():
    history = [m for n in range(400) for m in (Message.user(query(n)), Message.assistant("Yes."))]
    model = ScriptedModel(lambda request: "Hidden." if "summarise" in request.system else "Shown.")
    agent = Agent("a", model=model, compaction=Summarize(500))
    assert "".join(agent.session("Go on.", history=history).iter_text()) == "Shown."
    assert len(model.requests) == 9
    assert max(tokens(request.messages) for request in model.requests) < 1000


def test_rewinding_past_a_summary_forgets_it(runtime):
    agent = talker(runtime, Summarize(1000, numbered_summaries()))
    talk(agent, 12)
    runtime.rewind("t")
    talk(agent, 1)
    assert sent_histories(agent)[-1][0].text.endswith("Summary 1.")
    runtime.rewind("t", 11)
    talk(agent, 1)
    assert texts(sent_histories(agent)[-1])[::4] == [query(0)]


def test_old_files_are_left_out_before_any_turn(runtime):
    agent = Agent("a", model=ScriptedModel(lambda r: "Seen."), compaction=KeepRecent(4000))
    for number in range(4):
        image = File(png((number, 0, 0)), "image/png", f"{number}.png")
        agent.with_runtime(runtime).invoke("Look.", thread_id="t", attachments=[image])
    queries = agent.model.requests[-1].messages[::2]
    assert [[file.name for file in each.files] for each in queries] == [
        [],
        [],
        ["2.png"],
        ["3.png"],
    ]
    assert "'0.png' was left out" in queries[0].text
    assert [len(each.files) for each in runtime.history("t")[::2]] == [1, 1, 1, 1]


def test_a_huge_result_of_the_last_turn_is_shortened_and_the_turn_kept():
    model = ScriptedModel(call("dump"), "Done.", "Yes.")
    dump = tool(lambda: "x" * 100_000, name="dump")
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=model, tools=[dump], compaction=KeepRecent(1000), runtime=runtime)
        agent.invoke("Dump it.", thread_id="t")
        agent.invoke("Sure?", thread_id="t")
    assert len(texts(model.requests[1].messages)[2]) == 100_000
    query, _, result, answer, _ = texts(model.requests[2].messages)
    assert (query, answer) == ("Dump it.", "Done.")
    assert len(result) < 1100 and "characters were left out" in result


def test_each_agent_of_a_handoff_has_its_own_cut(runtime):
    target = Agent("target", model=ScriptedModel(lambda r: "Mine."), compaction=KeepRecent(200))
    replies = ScriptedModel(*["Ok."] * 20, call("transfer_to_target"))
    agent = Agent(
        "a", model=replies, handoffs=[target], compaction=KeepRecent(600), runtime=runtime
    )
    talk(agent, 40)
    assert len(target.model.requests) == 20
    assert max(tokens(each.messages[:-1]) for each in target.model.requests[1:]) <= 200
    assert tokens(replies.requests[-1].messages) > 250


@pytest.mark.parametrize("policy", [KeepRecent, Summarize])
def test_every_request_is_valid_on_the_strict_servers(provider_server, protocol, policy):
    def respond(request):
        if "summarise" in str(request.body):
            return ["The gist."]
        step[0] += 1
        calls = [Call("look", {}), Call("look", {})]
        return [Think("Hm."), *(calls if step[0] % 2 else ["Done."])]

    step, provider_server.respond, provider_server.rules.window = [0], respond, 2500
    with Runtime("memory://") as runtime:
        model = provider_server.client(protocol)
        talk(Agent("a", model=model, tools=[look], compaction=policy(500), runtime=runtime), 14)
        assert {each.reason for each in compactions(runtime)} == {"policy"}
    assert [each.refusal for each in provider_server.requests if each.refusal] == []


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 3)), max_size=15), st.integers(1, 900)
)
def test_no_call_is_parted_from_its_result(turns, limit):
    history = []
    for size, calls in turns:
        history.append(Message.user("q" * (size // 3 + 1)))
        for number in range(calls):
            history.append(Message("assistant", (ToolCall(str(number), "look"),)))
            history.append(Message("tool", (ToolResult(str(number), "look", "r" * size),)))
        history.append(Message.assistant("a"))
    model = ScriptedModel("Done.")
    Agent("a", model=model, compaction=KeepRecent(limit)).invoke("Go", history=history)
    sent = model.requests[0].messages
    assert well_formed(sent) == sent and sent[0].role == "user"
    assert tokens(sent[:-1]) <= limit


@pytest.mark.parametrize(
    "build",
    [
        lambda: KeepRecent(0),
        lambda: Summarize("many"),
        lambda: talker(None, 1000),
        lambda: talker(None, Summarize(1000, model=42)),
    ],
)
def test_a_mistake_is_found_when_the_agent_is_built(build):
    with pytest.raises(ConfigurationError):
        build()


def test_a_summarising_model_with_a_small_context_is_given_less():
    def write(request):
        overflow = ProviderError("Too long.", kind="context_overflow")
        return overflow if tokens(request.messages) > 400 else "The gist."

    with Runtime("memory://") as runtime:
        talk(agent := talker(runtime, Summarize(2000, ScriptedModel(write))), 25)
    assert sent_histories(agent)[-1][0].text.endswith("The gist.")


@pytest.mark.parametrize("kind", [None, "content_filter"])
def test_a_query_that_no_provider_had_judged_does_not_stop_the_summary(kind):
    def write(request):
        rejected = ProviderError("No.", status=400, kind=kind)
        return rejected if "poison" in request.messages[0].text else "The gist."

    history = [Message.user("poison")]
    history += [m for n in range(20) for m in (Message.user(query(n)), Message.assistant("Yes."))]
    agent = talker(None, Summarize(1000, ScriptedModel(write)))
    agent.invoke("Go on.", history=history)
    assert sent_histories(agent)[-1][0].text.endswith("The gist.")


@pytest.mark.parametrize(
    "before", [KeepRecent(200), Summarize(400, ScriptedModel(lambda r: "Old"))]
)
def test_keep_recent_does_not_go_by_the_cut_of_another_policy(runtime, before):
    talk(talker(runtime, before), 8)
    talk(agent := talker(runtime, KeepRecent(5000)), 1)
    assert list(sent_histories(agent)[0]) == runtime.history("t")[:32]


def test_what_keep_recent_left_out_is_summarised_after_a_change_of_policy(runtime):
    talk(talker(runtime, KeepRecent(200)), 12)
    talk(talker(runtime, Summarize(1000, writer := numbered_summaries())), 1)
    assert query(0) in writer.requests[0].messages[0].text


def test_a_summary_is_shortened_to_a_limit_that_was_lowered(runtime):
    writer = ScriptedModel(lambda request: "long " * 900)
    talk(talker(runtime, Summarize(1200, writer)), 12)
    talk(agent := talker(runtime, Summarize(700, writer)), 1)
    assert tokens(sent_histories(agent)[0]) <= 700
    assert tokens(sent_histories(agent)[0][:1]) < 200


def test_members_that_run_at_once_keep_their_cuts_through_an_approval(runtime):
    def member(name):
        def reply(request):
            return call("pay") if request.messages[-1].text == "Pay." else "Done."

        pay = tool(lambda: "Paid.", name="pay", needs_approval=True)
        policy = Summarize(1000, writer)
        return Agent(name, model=ScriptedModel(reply), tools=[pay], compaction=policy)

    def write(request):
        together.wait(PATIENCE)
        return "The gist."

    together, writer = threading.Barrier(2), ScriptedModel(write)
    talk(talker(runtime, None), 10)
    both = Parallel(*map(member, "xy")).with_runtime(runtime)
    with pytest.raises(RunSuspendedError) as raised:
        both.invoke("Pay.", thread_id="t")
    both.resume("t", [Answer.approve(item.id) for item in raised.value.pending])
    both.invoke("Thanks.", thread_id="t")
    assert len(writer.requests) == 2
    for each in both.members:
        assert [r.messages[0].text[-9:] for r in each.model.requests] == ["The gist."] * 3


def test_agents_with_one_name_keep_a_summary_each(runtime):
    def member(summary, limit):
        policy = Summarize(limit, ScriptedModel(lambda request: summary))
        return Agent("a", model=ScriptedModel(lambda request: "Ok."), compaction=policy)

    brief, patient = member("Short.", 300), member("Long.", 5000)
    talk(Parallel(brief, patient).with_runtime(runtime), 12)
    assert sent_histories(brief)[-1][0].text.endswith("Short.")
    assert list(sent_histories(patient)[-1]) == runtime.history("t")[:-2]


def test_a_summary_is_kept_when_its_agent_is_put_in_a_composition(runtime):
    agent = talker(runtime, Summarize(1000, writer := numbered_summaries()))
    talk(talker(runtime, None), 10)
    talk(agent, 1)
    talk(Agent("coach", model=ScriptedModel("Be kind.")).wrap(agent), 1)
    assert len(writer.requests) == 1
    assert sent_histories(agent)[-1][0].text.endswith("Summary 1.")
