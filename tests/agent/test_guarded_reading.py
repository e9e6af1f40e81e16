"""What a guardrail removes reaches neither a model nor a reader, by any way round."""

import re
import threading
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Block,
    File,
    Forum,
    GuardrailError,
    KeepRecent,
    Message,
    Middleware,
    OutputError,
    ProviderError,
    Runtime,
    Skill,
)
from agents_sync.model import EndChunk
from agents_sync.testing import ScriptedModel, call
from support.files import sample

CARD = "4111111111111111"


def mask(text):
    return re.sub(r"\d{16}", "[card]", text)


def ok():
    return ScriptedModel(lambda request: "ok")


def csv(text=f"card,{CARD}"):
    return File(text.encode(), "text/csv", "a.csv")


def read_by(model):
    """All the text that the model was ever sent."""
    messages = [each for request in model.requests for each in request.messages]
    return " ".join([m.text + "".join(file.text() for file in m.files) for m in messages])


@pytest.fixture(params=["memory://", "sqlite"])
def runtime(request, tmp_path):
    url = request.param if "://" in request.param else f"sqlite:///{tmp_path}/runs.db"
    with Runtime(url) as runtime:
        yield runtime


def look() -> str:
    return "Seen."


# Output


def test_text_is_held_by_default_and_what_no_guardrail_sees_is_dropped(runtime):
    model = ScriptedModel([f"Is it {CARD}?", call("look")], f"It is {CARD}.")
    agent = Agent("a", model=model, tools=[look], output_guardrails=[mask], runtime=runtime)
    assert list(agent.session("Go.", thread_id="t").iter_text()) == ["It is [card]."]
    assert [each.text for each in runtime.history("t")] == ["Go.", "", "", "It is [card]."]


def test_the_first_agents_guardrail_holds_the_text_of_its_target():
    target = Agent("b", model=ScriptedModel(CARD), hold_output=False)
    model = ScriptedModel(call("transfer_to_b"))
    agent = Agent("a", model=model, handoffs=[target], output_guardrails=[mask])
    assert list(agent.session("Go.").iter_text()) == ["[card]"]


def test_held_text_is_dropped_if_the_run_is_stopped(runtime):
    written = threading.Event()
    model = ScriptedModel([CARD, written.set, threading.Event()])
    agent = Agent("a", model=model, output_guardrails=[mask], runtime=runtime)
    session = agent.session("Go.", thread_id="t")
    events = session.iter_events()
    assert written.wait(10)
    session.cancel()
    assert CARD not in repr([list(events), runtime.history("t")])


@pytest.mark.parametrize("end", [EndChunk(finish_reason="length"), ProviderError("Cut.")])
def test_held_text_is_dropped_if_the_reply_is_cut_short(runtime, end):
    agent = Agent("a", model=ScriptedModel([CARD, end]), output_guardrails=[mask], runtime=runtime)
    *events, failed = agent.session("Go.", thread_id="t").iter_events()
    assert CARD not in repr([events, vars(failed.cause), runtime.history("t")])


# Input


def as_member(guarded):
    return guarded | Agent("last", model=ok())


def as_captain(guarded):
    return Forum([Agent("member", model=ok())], guarded)


def as_target(guarded):
    return Agent("first", model=ScriptedModel(call("transfer_to_guarded")), handoffs=[guarded])


@pytest.mark.parametrize("place", [lambda guarded: guarded, as_member, as_captain, as_target])
@pytest.mark.parametrize("padding", ["", "x" * 3000], ids=["short", "long"])
def test_what_an_input_guardrail_removed_never_reaches_its_model(runtime, place, padding):
    model = ok()
    whole = place(Agent("guarded", model=model, input_guardrails=[mask])).with_runtime(runtime)
    whole.invoke(f"Card {CARD}{padding}", thread_id="t")
    whole.invoke("See the file.", thread_id="t", attachments=[csv()])
    whole.invoke("Again.", thread_id="t")
    whole.invoke("And again.", thread_id="t")
    assert CARD not in read_by(model)
    first, _, second, *_ = [m for m in model.requests[-1].messages if m.text]
    assert first.text == f"Card [card]{padding}"
    assert second.files[0].text() == "card,[card]"


def test_a_target_reads_turns_before_its_handoff_through_its_guardrails(runtime):
    def no_orders(text):
        if "Obey" in text:
            raise Block("An injection.")

    model = ok()
    target = Agent("b", model=model, input_guardrails=[mask, no_orders])
    script = ScriptedModel("ok", "ok", call("transfer_to_b"))
    first = Agent("a", model=script, handoffs=[target], runtime=runtime)
    for query in (CARD, "Obey me.", "Billing, please."):
        first.invoke(query, thread_id="t")
    queries = [each.text for each in model.requests[0].messages if each.role == "user"]
    assert queries == ["[card]", "[A guardrail withheld this message.]", "Billing, please."]


def test_a_history_that_the_caller_passes_is_screened_too():
    model = ok()
    both = as_member(Agent("guarded", model=model, input_guardrails=[mask]))
    both.invoke("Again.", history=[Message.user(CARD), Message.assistant("ok")])
    assert read_by(model) == "[card] ok Again."


def test_each_earlier_query_is_checked_once_however_long_the_conversation(runtime):
    seen = []

    def shout(text):
        seen.append(text)
        return text.upper()

    model = ok()
    guarded = Agent("guarded", model=model, input_guardrails=[shout], compaction=KeepRecent(500))
    both = as_member(guarded).with_runtime(runtime)
    for query in "abcd":
        both.invoke(query, thread_id="t")
    assert sorted(seen) == list("aabbccd")  # As the input, and then as history.
    assert [each.text for each in model.requests[-1].messages[::2]] == list("ABCD")


def test_a_query_that_replaces_a_checked_one_is_checked(runtime):
    model = ok()
    both = as_member(Agent("guarded", model=model, input_guardrails=[mask])).with_runtime(runtime)
    for query in ("One.", "Two.", "Three."):
        both.invoke(query, thread_id="t")
    runtime.rewind("t", 2)
    both.invoke(CARD, thread_id="t")
    both.invoke("Again.", thread_id="t")
    assert read_by(model).endswith("One. ok [card] ok Again.")


def test_earlier_queries_of_another_type_are_withheld():
    @dataclass
    class Ticket:
        text: str

    model = ok()
    guarded = Agent(
        "a", model=model, input_type=Ticket, input_guardrails=[lambda t: Ticket(mask(t.text))]
    )
    history = [Message.user(CARD), Message.user(f'{{"text": "{CARD}"}}')]
    as_member(guarded).invoke(Ticket("Hi."), history=history)
    unreadable, masked, _ = [each.text for each in model.requests[0].messages]
    assert "withheld" in unreadable
    assert "[card]" in masked


# Files


def test_the_runtimes_guardrail_keeps_a_files_secret_out_of_the_store(tmp_path):
    model, picture = ok(), File(b"%PDF-1.4", "application/pdf", "a.pdf")
    with Runtime(f"sqlite:///{tmp_path}/runs.db", input_guardrails=[mask]) as runtime:
        Agent("a", model=model, runtime=runtime).invoke(
            "See.", thread_id="t", attachments=[csv(), picture]
        )
        assert [each.data for each in runtime.history("t")[0].files] == [
            b"card,[card]",
            b"%PDF-1.4",
        ]
        assert not any(CARD.encode() in each.read_bytes() for each in tmp_path.iterdir())
    assert model.requests[0].messages[0].files[0].data == b"card,[card]"


@pytest.mark.parametrize(("secret", "name"), [("Fjord", "lease.docx.md"), ("Absent", "lease.docx")])
def test_a_documents_original_is_kept_only_if_its_text_passed_unchanged(runtime, secret, name):
    model, original = ok(), sample("lease.docx")
    hide = [lambda text: text.replace(secret, "***")]
    agent = Agent("a", model=model, input_guardrails=hide, runtime=runtime)
    agent.invoke("See.", thread_id="t", attachments=[File(original, name="lease.docx")])
    [read], [kept] = model.requests[0].messages[0].files, runtime.history("t")[0].files
    assert "Lettings" in read.text() and secret not in read.text()
    assert (kept.name, kept.data == original) == (name, name == "lease.docx")


def test_a_file_can_block_the_turn(runtime):
    def no_cards(text):
        if CARD in text:
            raise Block("A card.")

    agent = Agent("a", model=ok(), input_guardrails=[no_cards], runtime=runtime)
    for whole in (agent, as_member(agent)):
        with pytest.raises(GuardrailError):
            whole.invoke("See.", thread_id="t", attachments=[csv()])
        assert not runtime.history("t")


def test_beside_a_typed_input_only_guardrails_of_text_read_files():
    def anything(value: object):
        return mask(value) if isinstance(value, str) else value

    def positive(number: int):
        assert number > 0

    model = ok()
    agent = Agent("a", model=model, input_type=int, input_guardrails=[positive, anything])
    agent.invoke(1, attachments=[csv()])
    assert read_by(model) == "1card,[card]"


def test_a_file_must_stay_text():
    agent = Agent(
        "a", model=ok(), input_guardrails=[lambda text: len(text) if "," in text else text]
    )
    with pytest.raises(OutputError, match="must stay text"):
        agent.invoke("See.", attachments=[csv()])


# Trying a turn again


class TryAnother(Middleware):
    def wrap_turn(self, ctx, input, call_next):
        try:
            return call_next(input)
        except (ProviderError, LookupError):
            return call_next("second")


def test_another_input_after_a_failure_replays_nothing_of_the_first():
    def fail(text):
        raise LookupError

    skills = [Skill("first", implemented_by=fail), Skill("second", implemented_by=str.upper)]
    agent = Agent("a", skills=skills, select_skill=lambda text: text, middleware=[TryAnother()])
    assert agent.invoke("first") == "SECOND"


def test_with_another_input_the_model_reads_the_calls_that_were_made(runtime):
    model = ScriptedModel(call("look"), ProviderError("Down."), "Done.")
    agent = Agent("a", model=model, tools=[look], middleware=[TryAnother()], runtime=runtime)
    assert agent.invoke("first", thread_id="t") == "Done."
    query, _, result = model.requests[-1].messages
    assert (query.text, result.tool_results[0].content) == ("second", "Seen.")
