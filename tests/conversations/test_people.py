"""Staff who write in a conversation, and who take it over."""

import threading
from datetime import timedelta

import pytest

from agents_sync import (
    Answer,
    Block,
    GuardrailError,
    InputError,
    MessageAppended,
    RunCancelledError,
    RunContext,
    RunSuspendedError,
    TakenOverError,
    TenantMismatchError,
    ThreadNotFoundError,
    ThreadStateError,
)
from agents_sync.conversations import conversation
from agents_sync.runtime import conversation_of
from agents_sync.testing import call
from support.stored import Heard, tap, texts
from support.waiting import PATIENCE, wait_until
from tests.conversations.test_inbox import NOTE, said, scripted, send, suspended, waiting

pytest_plugins = ["support.stored"]


def test_a_reply_is_stored_announced_and_read_by_the_agent_later(runtime):
    agent, heard = scripted(runtime), Heard()
    agent.invoke("One", thread_id="t")
    last_seq = runtime.status("t").last_seq
    with runtime.subscribe("t", heard, last_seq):
        ids = [runtime.append("t", "Eva here.", by="eva", request_id="r") for _ in range(2)]
        [event] = heard.until_seq(last_seq + 1)
    message = runtime.history("t")[-1]
    assert (message.role, message.by, message.turn) == ("assistant", "eva", 1)
    assert ids == [message.id] * 2 and (type(event), event.message_id) == (MessageAppended, ids[0])
    assert (runtime.status("t").output, len(agent.model.requests)) == ("re: One", 1)
    agent.invoke("Two", thread_id="t")
    assert texts(agent.model.requests[-1].messages) == ["One", "re: One", "Eva here.", "Two"]


def test_bad_calls_are_refused(runtime):
    with pytest.raises(ThreadNotFoundError):
        runtime.append("t", "Hi", by="eva")
    scripted(runtime).invoke("One", thread_id="t")
    for text, by in [(" ", "eva"), (None, "eva"), ("Hi", ""), ("Hi", None)]:
        with pytest.raises(InputError):
            runtime.append("t", text, by=by)
    with pytest.raises(TenantMismatchError):
        runtime.take_over("t", by="eva", tenant_id="other")


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 6))
def test_a_reply_during_a_turn_goes_in_after_it(runtime, commit, side):
    agent = scripted(runtime, call("look"), "Done.")
    reply = lambda: runtime.append("t", "Eva here.", by="eva")  # noqa: E731
    tap(runtime._store, "commit", call=commit, **{side: reply})
    agent.invoke("One", thread_id="t")
    assert (said(runtime), waiting(runtime)) == (["One", "Seen.", "Done.", "Eva here."], [])


@pytest.mark.parametrize("then", ["resume", "cancel", "rewind"])
def test_a_reply_shows_at_once_beside_a_suspended_turn_which_is_kept(runtime, then):
    agent = scripted(runtime, call("refund"), "Done.")
    pending = suspended(agent)
    runtime.append("t", "Checking.", by="eva")
    assert (said(runtime), runtime.status("t").state) == (["Refund", "Checking."], "suspended")
    if then == "rewind":
        assert (runtime.rewind("t")[-1].by, runtime.history("t")) == ("eva", [])
        return
    agent.resume("t", [Answer.approve(pending)]) if then == "resume" else runtime.cancel("t")
    agent.invoke("Two", thread_id="t")
    assert said(runtime).count("Checking.") == 1 and said(runtime)[-3:-1] == ["Checking.", "Two"]


def test_between_taking_over_and_handing_back_the_agent_is_silent(runtime):
    agent = scripted(runtime)
    agent.invoke("One", thread_id="t")
    runtime.take_over("t", by="eva")
    assert runtime.status("t").taken_over_by == "eva"
    send(agent, "Nudge", after=timedelta())
    for _ in range(2):
        agent.submit("Anyone?", thread_id="t", request_id="r", attachments=[NOTE])
    runtime.append("t", "Eva here.", by="eva")
    for run in (lambda: agent.invoke("Two", thread_id="t"), lambda: agent.regenerate("t")):
        with pytest.raises(TakenOverError):
            run()
    assert (runtime.sweep(), waiting(runtime), len(agent.model.requests)) == (0, ["Nudge"], 1)
    assert [each.turn for each in runtime.history("t")] == [1, 1, 2, 2]

    runtime.hand_back("t")
    assert (runtime.status("t").taken_over_by, runtime.sweep()) == (None, 1)
    read = agent.model.requests[-1].messages
    assert (texts(read)[2:], read[2].files) == (["Anyone?", "Eva here.", "Nudge"], (NOTE,))
    assert len(agent.model.requests) == 2


def test_taking_over_cancels_the_running_turn_and_stores_what_waited(runtime):
    agent = scripted(runtime, ["Half", threading.Event()])
    turn = agent.session("One", thread_id="t").start()
    wait_until(lambda: agent.model.requests)
    send(agent, "Two")
    runtime.take_over("t", by="eva")
    with pytest.raises(RunCancelledError):
        turn.result(PATIENCE)
    runtime.hand_back("t")
    assert (runtime.sweep(), said(runtime)[-1], len(agent.model.requests)) == (0, "Two", 1)


def test_taking_over_keeps_a_suspended_turn(runtime):
    agent = scripted(runtime, call("refund"), "Done.")
    answers = [Answer.approve(suspended(agent))]
    runtime.take_over("t", by="eva")
    agent.submit("Hello?", thread_id="t")
    with pytest.raises(ThreadStateError, match="taken over"):
        agent.resume("t", answers)
    runtime.hand_back("t")
    assert agent.resume("t", answers) == "Done."
    assert said(runtime) == ["Refund", "Refunded.", "Done.", "Hello?"]


@pytest.mark.parametrize("method", ["claim", "write_inbox"])
def test_a_message_that_races_with_taking_over_is_stored_and_not_run(runtime, method):
    agent = scripted(runtime)
    agent.invoke("One", thread_id="t")
    if method == "claim":
        tap(runtime._store, "claim", before=lambda: runtime.take_over("t", by="eva"))
        agent.submit("Two", thread_id="t")
    else:
        tap(runtime._store, "write_inbox", before=lambda: agent.submit("Two", thread_id="t"))
        runtime.take_over("t", by="eva")
    runtime.hand_back("t")
    assert (runtime.sweep(), said(runtime)) == (0, ["One", "re: One", "Two"])


def test_a_users_edit_cannot_remove_anothers_message_or_decision(runtime):
    agent = scripted(runtime, call("refund"), "Declined.")
    agent.resume("t", [Answer.reject(suspended(agent), by="eva")])
    with pytest.raises(ThreadStateError, match="another person"):
        agent.invoke("Again", thread_id="t", keep_turns=0, edited_by="ann")
    agent.invoke("Two", thread_id="t")
    agent.invoke("Two, edited", thread_id="t", keep_turns=1, edited_by="ann")
    runtime.append("t", "Eva here.", by="eva")
    with pytest.raises(ThreadStateError, match="another person"):
        agent.invoke("Again", thread_id="t", keep_turns=1, edited_by="")
    with pytest.raises(ThreadStateError, match="a person has replied"):
        agent.regenerate("t")
    assert agent.invoke("Hers", thread_id="t", keep_turns=0, edited_by="eva") == "re: Hers"


def test_a_message_whose_turn_is_stopped_as_it_is_stored_counts_as_submitted(runtime):
    agent = scripted(
        runtime, input_guardrails=[lambda text: runtime.cancel("t", wait=False) and text]
    )
    assert agent.submit("One", thread_id="t", request_id="r") == "r"
    assert (runtime.status("t").state, said(runtime), runtime.sweep()) == ("cancelled", ["One"], 0)


@pytest.mark.parametrize("is_edit", [False, True])
@pytest.mark.parametrize("reply", [ValueError("Down."), call("refund")], ids=["failed", "waits"])
def test_rewinding_a_stored_message_keeps_the_unfinished_turn_before_it(runtime, reply, is_edit):
    agent = scripted(runtime, "One.", reply)
    agent.invoke("First", thread_id="t")
    with pytest.raises((ValueError, RunSuspendedError)):
        agent.invoke(
            "Help", thread_id="t", request_id="r", attachments=[NOTE], keep_turns=int(not is_edit)
        )
    runtime.take_over("t", by="eva")
    runtime.append("t", "Eva here.", by="eva")
    before = runtime.history("t")
    send(agent, "Oops")
    assert texts(runtime.rewind("t")) == ["Oops"]
    after = runtime.history("t")
    assert [(m.id, m.files) for m in after if m.text] == [(m.id, m.files) for m in before if m.text]
    assert (runtime.status("t").state, runtime.status("t").pending) == ("new", ())
    runtime.hand_back("t")
    assert agent.invoke("Again", thread_id="t") == "re: Again"
    assert said(runtime)[-3:] == ["Eva here.", "Again", "re: Again"]


def strict(text):
    if text == "Rude.":
        raise Block("No.")


def test_what_people_add_during_a_blocked_edit_follows_the_turns_that_come_back(runtime):
    agent = scripted(runtime, "A.", "B.", call("refund"), "Rude.", output_guardrails=[strict])
    for query in ("One", "Two"):
        agent.invoke(query, thread_id="t")
    with pytest.raises(RunSuspendedError) as suspension:
        agent.invoke("Edit", thread_id="t", keep_turns=0)
    runtime.take_over("t", by="eva")
    runtime.append("t", "Eva here.", by="eva")
    send(agent, "Thanks")
    runtime.hand_back("t")
    with pytest.raises(GuardrailError):
        agent.resume("t", [Answer.approve(suspension.value.pending[0].id)])
    numbered = [(each.turn, each.text) for each in runtime.history("t")]
    assert numbered[2:] == [(2, "Two"), (2, "B."), (2, "Eva here."), (3, "Thanks")]


@pytest.mark.parametrize("how", ["edit", "rewind"])
def test_keep_turns_goes_by_the_messages_numbers_although_one_is_missing(runtime, how):
    agent = scripted(runtime, call("refund"), "Rude.", output_guardrails=[strict])
    id = suspended(agent)
    runtime.take_over("t", by="eva")
    send(agent, "Two")
    runtime.hand_back("t")
    with pytest.raises(GuardrailError):
        agent.resume("t", [Answer.approve(id)])
    agent.invoke("Three", thread_id="t")
    assert [each.turn for each in runtime.history("t")] == [2, 3, 3]
    if how == "edit":
        agent.invoke("New", thread_id="t", keep_turns=2)
    else:
        conversation_of(runtime, "t", None).keep_turns(2)
    assert said(runtime) == (["Two", "New", "re: New"] if how == "edit" else ["Two"])


@pytest.mark.parametrize("refused", ["turn", "rewind"])
def test_a_reply_that_comes_while_a_request_is_being_refused_is_not_left_waiting(runtime, refused):
    agent = scripted(runtime)
    agent.invoke("Hi", thread_id="t")
    tap(runtime._store, "claim", after=lambda: runtime.append("t", "Eva here.", by="eva"))
    with pytest.raises(ThreadStateError):
        if refused == "turn":
            agent.invoke("Stale", thread_id="t", last_seen="")
        else:
            runtime.rewind("t", 5)
    assert (said(runtime)[-1], waiting(runtime)) == ("Eva here.", [])


def test_taking_over_cancels_a_turn_that_is_still_in_a_slow_guardrail(runtime, monkeypatch):
    monkeypatch.setattr(conversation, "_FIRST_COMMIT_SECONDS", 0.01)
    entered = threading.Event()

    def slow(text, ctx: RunContext):
        entered.set()
        wait_until(lambda: ctx.cancelled)

    agent = scripted(runtime, input_guardrails=[slow])
    session = agent.session("Hi", thread_id="t")
    session.start()
    assert entered.wait(PATIENCE)
    runtime.take_over("t", by="eva")
    assert runtime.status("t").state != "running"
    with pytest.raises(RunCancelledError):
        session.result()
    assert agent.model.requests == []


def test_the_first_message_that_is_stored_after_a_hidden_turn_gives_the_title(runtime):
    agent = scripted(runtime)
    agent.invoke("Hi", thread_id="t")
    runtime.rewind("t")
    runtime.take_over("t", by="eva")
    for text, hidden in [("Note", True), ("Parcel", False), ("Hello?", False)]:
        send(agent, text, hidden=hidden)
    assert runtime.status("t").title == "Parcel"
