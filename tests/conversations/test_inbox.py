"""Follow-ups, steers, timers and hidden messages, and the races that each must survive."""

import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from agents_sync import (
    Agent,
    Answer,
    Block,
    File,
    GuardrailError,
    InboxFullError,
    InputError,
    RunCancelledError,
    RunSuspendedError,
    Runtime,
    Skill,
    TenantMismatchError,
    ThreadBusyError,
    ThreadNotFoundError,
    tool,
)
from agents_sync.conversations import inbox
from agents_sync.runtime import conversation_of
from agents_sync.testing import ScriptedModel, call
from support.stored import echo, kinds, tap, texts
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]

DAY = timedelta(days=1)
NOTE = File(b"NOTE-SECRET", "text/plain", "note.txt")
refund = tool(lambda: "Refunded.", name="refund", needs_approval=True)
look = tool(lambda: "Seen.", name="look")


def scripted(runtime, *script, **options):
    """A registered agent that follows `script`, and then echoes."""
    script = list(script)

    def reply(request):
        return script.pop(0) if script else f"re: {request.messages[-1].text}"

    agent = Agent("a", model=ScriptedModel(reply), tools=[look, refund], runtime=runtime, **options)
    runtime.register(agent)
    return agent


def send(agent, text, if_busy="queue", **options):
    return agent.submit(text, thread_id="t", if_busy=if_busy, **options)


def said(runtime):
    return [text for text in texts(runtime.history("t")) if text]


def waiting(runtime):
    return [item.text for item in runtime.status("t").inbox]


def filed(runtime):
    return str(runtime._store.requests(runtime._store.thread("t").incarnation))


def suspended(agent):
    with pytest.raises(RunSuspendedError) as suspension:
        agent.invoke("Refund", thread_id="t")
    return suspension.value.pending[0].id


# Follow-ups


def test_follow_ups_become_turns_in_order_once_the_conversation_is_free(runtime):
    def meanwhile():
        with pytest.raises(ThreadBusyError):
            send(agent, "Refused", "refuse")
        for text in ("Two", "Three", "Two"):
            send(agent, text, request_id=text, attachments=[NOTE])
        assert waiting(runtime) == ["Two", "Three"]

    agent = scripted(runtime, [meanwhile, "First."])
    agent.invoke("One", thread_id="t")
    assert runtime.sweep() == 1
    assert said(runtime) == ["One", "First.", "Two", "re: Two", "Three", "re: Three"]
    history = runtime.history("t")
    assert [each.turn for each in history] == [1, 1, 2, 2, 3, 3]
    assert history[2].files == agent.model.requests[1].messages[-1].files == (NOTE,)
    assert list(runtime.follow("t", "Two"))[-1].output == "re: Two"
    send(agent, "Two", request_id="Two", attachments=[NOTE])
    assert (waiting(runtime), runtime.sweep(), len(agent.model.requests)) == ([], 0, 3)


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, True)])
def test_no_new_turn_overtakes_a_waiting_message(runtime, first, second):
    agent = scripted(runtime, [lambda: send(agent, "Two", hidden=first) and None, "First."])
    agent.invoke("One", thread_id="t")
    send(agent, "Tomorrow", after=DAY)
    with pytest.raises(ThreadBusyError, match="earlier message"):
        send(agent, "Three", "refuse", hidden=second)
    if not second:
        with pytest.raises(ThreadBusyError, match="earlier message"):
            agent.invoke("Three", thread_id="t")
    runtime.work("t")
    agent.invoke("Three", thread_id="t")
    assert said(runtime)[::2] == ["One", "Two", "Three"]


@pytest.mark.parametrize("options", [{"hidden": True}, {"after": datetime(2020, 1, 1, tzinfo=UTC)}])
def test_a_user_does_not_wait_for_the_applications_message(runtime, options):
    agent = scripted(runtime, [lambda: send(agent, "Nudge", **options) and None, "First."])
    agent.invoke("One", thread_id="t")
    agent.invoke("Two", thread_id="t")
    runtime.sweep()
    assert said(runtime)[::2] == ["One", "Two", "Nudge"]


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_steer_that_its_session_never_read_joins_the_next_turn(runtime, ending):
    def meanwhile():
        assert session.steer("To Bergen")
        if ending == "failed":
            raise ValueError("The model is down.")
        session.cancel(wait=False)

    agent = scripted(runtime, [meanwhile])
    session = agent.session("One", thread_id="t")
    with pytest.raises(ValueError if ending == "failed" else RunCancelledError):
        session.result()
    agent.invoke("Two", thread_id="t")
    assert (said(runtime)[-3:-1], waiting(runtime)) == (["Two", "To Bergen"], [])


def test_a_message_for_a_free_or_new_conversation_is_a_turn_at_once(runtime):
    request_id = send(scripted(runtime), "Hi", "steer")
    status = runtime.status("t")
    assert (status.state, status.request_id, status.inbox) == ("queued", request_id, ())


def test_the_queue_hears_of_a_follow_up_when_the_turn_before_it_ends(any_url):
    sent = []
    with Runtime(any_url, queue=lambda *ids: sent.append(ids)) as runtime:
        agent = scripted(runtime, [lambda: send(agent, "Two"), "First."])
        agent.invoke("One", thread_id="t")
        assert sent == [("t", None)]
        assert runtime.work(*sent[0]).output == "re: Two"


def test_a_follow_up_has_the_registered_context_and_not_the_previous_turns(runtime):
    seen = []
    agent = Agent(
        "a",
        model=ScriptedModel([lambda: send(agent, "Two"), "First."], "Second."),
        prompt=lambda ctx: seen.append(ctx.context) or "",
        runtime=runtime,
    )
    runtime.register(agent, context=lambda status: "registered")
    agent.invoke("One", thread_id="t", context="private")
    runtime.sweep()
    assert seen == ["private", "registered"]


def test_guardrails_see_a_waiting_message_once_when_it_is_submitted(runtime):
    checked = []

    def mask(text):
        checked.append(text)
        if "Darn" in text:
            raise Block("No.")
        return text.replace("1234", "****")

    agent = scripted(runtime, input_guardrails=[mask])
    send(agent, "One")
    send(agent, "PIN 1234", request_id="pin")
    with pytest.raises(GuardrailError):
        send(agent, "Darn")
    assert waiting(runtime) == ["PIN ****"]
    assert "1234" not in runtime._store.thread("t").inbox
    send(agent, "Other", request_id="pin")  # No digest was kept, so only the id is compared.
    runtime.sweep()
    assert said(runtime) == ["One", "re: One", "PIN ****", "re: PIN ****"]
    assert checked == ["One", "PIN 1234", "Darn"]


def test_a_waiting_request_id_is_not_taken_by_another_input_or_by_invoke(runtime):
    agent = scripted(runtime)
    agent.invoke("One", thread_id="t")
    agent.submit("Two", thread_id="t")
    send(agent, "Three", request_id="r")
    runtime._queue.registered.clear()
    with pytest.raises(InputError, match="another input"):
        send(agent, "Four", request_id="r")
    with pytest.raises(ThreadBusyError, match="inbox"):
        agent.invoke("Three", thread_id="t", request_id="r")


def test_a_typed_input_waits_as_it_is(runtime):
    double = Skill("double", implemented_by=lambda numbers: sum(numbers) * 2)
    agent = Agent("a", skills=[double], input_type=list[int], output_type=int, runtime=runtime)
    runtime.register(agent)
    send(agent, [1])
    send(agent, [2, 3])
    runtime.sweep()
    assert runtime.status("t").output == 10


def test_items_wait_behind_a_suspended_turn(runtime):
    agent = scripted(runtime, call("refund"), "Done.")
    pending = suspended(agent)
    send(agent, "Next")
    assert (runtime.sweep(), waiting(runtime)) == (0, ["Next"])
    agent.resume("t", [Answer.approve(pending)])
    runtime.sweep()
    assert said(runtime) == ["Refund", "Refunded.", "Done.", "Next", "re: Next"]


def test_a_full_inbox_refuses_and_a_user_cannot_crowd_the_application_out(runtime, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_USER_ITEMS", 2)
    agent = scripted(runtime)
    for text in ("Runs", "One", "Two"):
        send(agent, text, request_id=text)
    with pytest.raises(InboxFullError, match="2 of a user's"):
        send(agent, "Three")
    send(agent, "Nudge", request_id="One", after=DAY)
    with pytest.raises(InboxFullError, match="1 MiB"):
        send(agent, "x" * 2**20, after=DAY)
    assert waiting(runtime) == ["One", "Two", "Nudge"]


def test_withdrawing_erases_a_message_and_its_file(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        agent = scripted(runtime)
        send(agent, "One")
        send(agent, "TEXT-SECRET", request_id="r", attachments=[NOTE])
        with pytest.raises(TenantMismatchError):
            runtime.withdraw("t", "r", tenant_id="other")
        assert [runtime.withdraw("t", "r") for _ in range(2)] == [True, False]
        assert not runtime.withdraw("missing", "r")
        assert b"SECRET" not in b"".join(each.read_bytes() for each in tmp_path.iterdir())
        runtime.sweep()
        assert said(runtime) == ["One", "re: One"]


@pytest.mark.parametrize(
    "options",
    [
        {"if_busy": "wait"},
        {"after": 5},
        {"after": -DAY},
        {"hidden": "yes"},
        {"if_busy": "queue", "keep_turns": 0},
    ],
    ids=str,
)
def test_bad_options_are_refused(runtime, options):
    agent = scripted(runtime)
    agent.invoke("One", thread_id="t")
    with pytest.raises(InputError):
        agent.submit("Two", thread_id="t", **options)


# Steers


def test_a_steer_is_read_after_the_tool_results_and_before_the_next_model_call(runtime):
    def steer():
        for text in ("No, Bergen.", "And hurry."):
            send(agent, text, "steer", request_id=text)

    agent = scripted(runtime, [steer, call("look")])
    assert agent.invoke("Oslo", thread_id="t") == "re: And hurry."
    assert texts(agent.model.requests[1].messages)[2:] == ["Seen.", "No, Bergen.", "And hurry."]
    assert {each.turn for each in runtime.history("t")} == {1}
    assert kinds(runtime.events("t")).count("Steered") == 2
    assert list(runtime.follow("t", "No, Bergen."))[-1].output == "re: And hurry."
    steer()
    assert (waiting(runtime), runtime.sweep(), len(agent.model.requests)) == ([], 0, 2)
    assert len(runtime.rewind("t")) == 6


def test_a_steer_during_the_last_model_call_gets_one_more_and_overtakes(runtime):
    def meanwhile():
        send(agent, "Later")
        send(agent, "Bergen", "steer")

    agent = scripted(runtime, [meanwhile, "Oslo it is."])
    assert agent.invoke("Oslo", thread_id="t") == "re: Bergen"
    assert (said(runtime), waiting(runtime)) == (
        ["Oslo", "Oslo it is.", "Bergen", "re: Bergen"],
        ["Later"],
    )


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, 6))
@pytest.mark.parametrize("if_busy", ["steer", "queue"])
def test_a_message_on_either_side_of_any_commit_is_delivered_once(runtime, if_busy, commit, side):
    agent = scripted(runtime, call("look"))
    tap(runtime._store, "commit", call=commit, **{side: lambda: send(agent, "Late", if_busy)})
    agent.invoke("One", thread_id="t")
    runtime.sweep()
    history = runtime.history("t")
    [late] = [each for each in history if each.text == "Late"]
    joins = if_busy == "steer" and (commit, side) not in [(4, "after"), (5, "before"), (5, "after")]
    assert (late.turn, waiting(runtime)) == (1 if joins else 2, [])
    assert history[-1].role == "assistant"
    assert "Late" in texts(agent.model.requests[-1].messages)


@pytest.mark.parametrize("if_busy", ["steer", "queue"])
def test_an_item_that_is_withdrawn_just_before_its_delivery_is_never_read(runtime, if_busy):
    def arrive():
        send(agent, "Oops", if_busy, request_id="r", attachments=[NOTE])
        withdraw = lambda: withdrawn.append(runtime.withdraw("t", "r"))  # noqa: E731
        tap(runtime._store, "commit", before=withdraw, call=2 if if_busy == "steer" else 3)

    withdrawn = []
    agent = scripted(runtime, [arrive, "Done."])
    agent.invoke("One", thread_id="t")
    runtime.sweep()
    assert (withdrawn, said(runtime)) == ([True], ["One", "Done."])
    assert runtime.status("t").state == "completed"
    assert "Steered" not in kinds(runtime.events("t"))


def test_another_item_just_before_a_delivery_loses_neither(runtime):
    def arrive():
        send(agent, "Steer", "steer")
        tap(runtime._store, "commit", before=lambda: send(agent, "Next"), call=2)

    agent = scripted(runtime, [arrive, "Done."])
    agent.invoke("One", thread_id="t")
    runtime.sweep()
    assert said(runtime) == ["One", "Done.", "Steer", "re: Steer", "Next", "re: Next"]


def test_a_steer_waits_for_a_suspended_turn_and_is_not_read_again_in_a_replay(runtime):
    agent = scripted(runtime, call("refund"), OSError("Down."))
    pending = suspended(agent)
    send(agent, "To my card", "steer")
    with pytest.raises(OSError, match="Down"):
        agent.resume("t", [Answer.approve(pending)])
    send(agent, "Quickly", "steer", hidden=True, after=timedelta())
    assert agent.recover("t") == "re: To my card"
    assert texts(agent.model.requests[-1].messages)[2:] == ["Refunded.", "To my card"]
    assert waiting(runtime) == ["Quickly"]


def test_only_the_member_that_answers_reads_a_steer_and_through_its_own_guardrails(runtime):
    first = Agent("first", model=ScriptedModel([lambda: send(both, "PIN 1234", "steer"), "Notes"]))
    model = ScriptedModel(lambda request: f"re: {request.messages[-1].text}")
    last = Agent("last", model=model, input_guardrails=[lambda text: text.replace("1234", "****")])
    both = (first | last).with_runtime(runtime)
    assert both.invoke("One", thread_id="t") == "re: PIN ****"
    assert (len(first.model.requests), texts(model.requests[0].messages)[-2:]) == (
        1,
        ["Notes", "PIN ****"],
    )
    assert said(runtime) == ["One", "PIN ****", "re: PIN ****"]
    assert "digest" not in filed(runtime)


def test_an_answer_that_is_steered_over_is_never_shown_or_stored_unchecked(runtime):
    steer = lambda: send(agent, "Two", "steer")  # noqa: E731
    mask = [lambda text: text.replace("1234", "****")]
    agent = scripted(runtime, ["PIN 1234", steer], "Done.", output_guardrails=mask)
    events = list(agent.session("One", thread_id="t").iter_events())
    assert said(runtime) == ["One", "PIN ****", "Two", "Done."]
    assert not any("1234" in getattr(event, "text", "") for event in events)


def test_a_blocked_turn_leaves_no_digest_of_its_steer(runtime):
    def guard(answer):
        if "Darn" in answer:
            raise Block("No.")

    steer = lambda: send(agent, "Darn", "steer")  # noqa: E731
    agent = scripted(runtime, [steer, "Fine."], output_guardrails=[guard])
    with pytest.raises(GuardrailError):
        agent.invoke("One", thread_id="t")
    assert (said(runtime), waiting(runtime)) == ([], [])
    assert "joined" in filed(runtime) and "digest" not in filed(runtime)


@pytest.mark.parametrize("if_busy", ["steer", "queue"])
def test_a_handoff_targets_guardrails_see_what_comes_through_the_inbox(runtime, if_busy):
    model = ScriptedModel(lambda request: "Billed.")
    mask = [lambda text: text.replace("1234", "****")]
    billing = Agent("billing", model=model, input_guardrails=mask)
    arrive = lambda: send(agent, "PIN 1234", if_busy)  # noqa: E731
    script = [[arrive, call("look")], call("transfer_to_billing")]
    agent = scripted(runtime, *script, handoffs=[billing])
    agent.invoke("One", thread_id="t")
    runtime.sweep()
    read = str([texts(request.messages) for request in model.requests])
    assert "PIN ****" in read and "1234" not in read


def test_a_steer_that_no_agent_can_read_is_queued(runtime):
    def shout(text):
        if text == "one":
            send(agent, "two", "steer")
        return text.upper()

    agent = Agent("a", skills=[Skill("shout", implemented_by=shout)], runtime=runtime)
    runtime.register(agent)
    agent.invoke("one", thread_id="t")
    runtime.sweep()
    assert said(runtime) == ["one", "ONE", "two", "TWO"]


@pytest.mark.parametrize("thread_id", [None, "t"])
def test_a_session_says_whether_its_steer_joined(runtime, thread_id):
    gate = threading.Event()
    agent = scripted(runtime, ["Oslo ", gate, "it is."], input_guardrails=[str.strip])
    session = agent.session("Oslo", thread_id=thread_id)
    assert not session.steer("Too early")
    pieces = session.iter_text()
    assert next(pieces) == "Oslo "
    assert session.steer(" Bergen ")
    gate.set()
    assert "".join(pieces) == "it is.\n\nre: Bergen"
    assert not session.steer("Too late")
    assert texts(session.messages) == ["Oslo", "Oslo it is.", "Bergen", "re: Bergen"]
    assert thread_id is None or waiting(runtime) == []


def test_a_sessions_steer_during_the_closing_commit_does_not_join(runtime):
    joined, session = [], scripted(runtime).session("One", thread_id="t")
    tap(runtime._store, "commit", call=3, before=lambda: joined.append(session.steer("Late")))
    assert session.result(PATIENCE) == "re: One"
    assert (joined, waiting(runtime)) == ([False], [])


# Stop, blocks, rewinding and deleting


def test_stop_withdraws_the_users_messages_and_leaves_the_timers(runtime):
    agent = scripted(runtime, [threading.Event()])
    turn = agent.session("One", thread_id="t").start()
    wait_until(lambda: agent.model.requests)
    send(agent, "Two")
    send(agent, "Three", "steer")
    send(agent, "Nudge", after=DAY)
    stopped, withdrawn = conversation_of(runtime, "t", None).stop()
    with pytest.raises(RunCancelledError):
        turn.result(PATIENCE)
    assert (stopped, [item.text for item in withdrawn]) == (True, ["Two", "Three"])
    assert (runtime.sweep(), waiting(runtime)) == (0, ["Nudge"])


def test_stop_cancels_a_message_that_a_worker_takes_just_before_it_is_withdrawn(
    runtime, monkeypatch
):
    agent = scripted(runtime, call("refund"), "Refunded.", [threading.Event()])
    pending = suspended(agent)
    send(agent, "Two")
    agent.resume("t", [Answer.approve(pending)])
    worker = threading.Thread(target=runtime.work, args=["t"], daemon=True)
    write_inbox = runtime._store.write_inbox

    def after_the_worker(*args):
        worker.start()
        wait_until(lambda: len(agent.model.requests) == 3)
        return write_inbox(*args)

    monkeypatch.setattr(runtime._store, "write_inbox", after_the_worker)
    assert conversation_of(runtime, "t", None).stop() == (True, [])
    worker.join(PATIENCE)
    assert runtime.status("t").state == "cancelled"


@pytest.mark.parametrize("during", ["stop", "rewind", "block", "delete"])
def test_an_item_that_comes_as_the_turn_is_taken_away_is_delivered_or_deleted(runtime, during):
    def no_secrets(answer):
        if answer == "Secret":
            raise Block("No.")

    script = [call("refund"), *["Secret"] * (during == "block")]
    agent = scripted(runtime, *script, output_guardrails=[no_secrets])
    pending = suspended(agent)
    arrive = lambda: send(agent, "Late", "queue", attachments=[NOTE])  # noqa: E731
    if during == "delete":
        tap(runtime._store, "delete", before=arrive)
        runtime.delete_thread("t")
        assert (runtime.sweep(), runtime.threads()) == (0, [])
        return
    if during == "block":
        tap(runtime._store, "events", before=arrive)
        with suppress(GuardrailError):
            agent.resume("t", [Answer.approve(pending)])
    else:
        tap(runtime._store, "commit", before=arrive)
        runtime.cancel("t") if during == "stop" else runtime.rewind("t")
    runtime.sweep()
    assert (said(runtime)[-2:], waiting(runtime)) == (["Late", "re: Late"], [])
    assert runtime.history("t")[-2].files == (NOTE,)


# Timers and hidden messages


def test_timers_go_in_order_of_their_time_and_not_before(runtime):
    agent = scripted(runtime)
    agent.invoke("One", thread_id="t")
    send(agent, "Tomorrow", after=DAY)
    send(agent, "Second", after=datetime.now(UTC) - timedelta(hours=1))
    send(agent, "First", after=datetime.now() - timedelta(hours=2))
    assert waiting(runtime) == ["First", "Second", "Tomorrow"]
    assert runtime.status("t").inbox[-1].due == pytest.approx(time.time() + 86400, abs=60)
    assert [runtime.sweep(), runtime.sweep()] == [1, 0]
    assert said(runtime)[2::2] == ["First", "Second"]
    assert agent.invoke("Now", thread_id="t") == "re: Now"


@pytest.mark.parametrize("options", [{"hidden": True}, {"after": DAY}], ids=str)
def test_the_applications_message_creates_no_conversation_and_is_deleted_with_it(runtime, options):
    agent = scripted(runtime)
    with pytest.raises(ThreadNotFoundError):
        send(agent, "Nudge", **options)
    assert runtime.threads() == []
    send(agent, "One")
    send(agent, "Nudge", **options)
    runtime.delete_thread("t")
    agent.invoke("New", thread_id="t")
    assert (waiting(runtime), runtime.sweep()) == ([], 0)


@pytest.mark.parametrize("after", [None, timedelta()])
def test_the_model_is_told_that_a_hidden_message_is_the_applications(runtime, after):
    agent = echo(runtime)
    runtime.register(agent)
    agent.invoke("One", thread_id="t", request_id="nudge")
    runtime.rewind("t")
    agent.submit("Check again.", thread_id="t", hidden=True, after=after, request_id="nudge")
    runtime.sweep()
    assert agent.invoke("Two", thread_id="t", request_id="nudge") == "re: Two"
    for request in agent.model.requests[1:]:
        note, text = request.messages[0].text.split("\n")
        assert "application" in note and text == "Check again."
    query = runtime.history("t")[0]
    assert (query.text, query.hidden) == ("Check again.", True)
    assert runtime.status("t").title == "Two"
    assert "Check again." in list(runtime.follow("t", "nudge"))[-1].output


# Two copies of one request, and a change of owner


@pytest.mark.parametrize("delivery", ["queue", "steer", "append"])
def test_a_repeat_that_comes_while_the_first_is_being_stored_adds_nothing(runtime, delivery):
    agent, if_busy = scripted(runtime), "steer" if delivery == "steer" else "queue"
    tap(runtime._store, "commit", before=lambda: send(agent, "Hi", if_busy, request_id="r"))
    if delivery == "append":
        tap(runtime._store, "commit", call=2, after=lambda: runtime.take_over("t", by="eva"))
    with suppress(RunCancelledError):
        agent.invoke("Hi", thread_id="t", request_id="r")
    runtime.work("t")
    assert (said(runtime).count("Hi"), waiting(runtime)) == (1, [])
    assert kinds(runtime.follow("t", "r"))[-1] in ("Cancelled", "Completed")


def test_the_queue_hears_the_new_tenant_of_a_turn_that_waits(any_url):
    heard = []
    with Runtime(any_url, queue=lambda *ids: heard.append(ids)) as runtime:
        send(scripted(runtime), "Hi", tenant_id="guests")
        runtime.reassign("t", to_tenant="acme", tenant_id="guests")
        assert heard == [("t", "guests"), ("t", "acme")]
