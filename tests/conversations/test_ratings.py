"""Rating answers, and reading no more of a conversation than is needed while others change it."""

import copy
import pickle

import pytest

from agents_sync import (
    Agent,
    Block,
    ClaimLostError,
    File,
    GuardrailError,
    InputError,
    Message,
    RunCancelledError,
    Runtime,
    StoreError,
    ThreadNotFoundError,
    ThreadStateError,
)
from agents_sync.store import MemoryStore, Selection, open_store
from agents_sync.testing import ScriptedModel
from support.stored import tap

pytest_plugins = ["support.stored"]

NOTE = File(b"A note.", "text/plain", "note.txt")


def polite(text):
    if "rude" in text:
        raise Block("Rude.")


def talker(runtime, *replies):
    model = ScriptedModel(*(replies or [lambda request: f"Answer {len(request.messages)}."]))
    return Agent("a", model=model, runtime=runtime)


def rate_last(runtime, rating=-1, comment="Wrong."):
    runtime.rate("t", runtime.history("t")[-1].id, rating, comment)


def stored_ratings(runtime):
    store = runtime._storage.store
    return list(store.ratings(store.thread("t").incarnation).values())


def test_a_rating_is_set_replaced_and_taken_back(runtime):
    agent = talker(runtime)
    agent.invoke("One", thread_id="t")
    before = runtime.status("t")
    for rating, comment, kept in [(-1, " Wrong. ", "Wrong."), (1, "", None), (None, None, None)]:
        rate_last(runtime, rating, comment)
        query, answer = runtime.history("t")
        assert (query.rating, answer.rating, answer.rating_comment) == (None, rating, kept)
        assert Message.from_dict(answer.to_dict()).rating == rating
        found = [value for value in (1, -1) if runtime.threads(rating=value)]
        assert (found, runtime.status("t")) == ([rating] if rating else [], before)


def test_the_model_is_never_shown_a_rating(runtime):
    agent = talker(runtime)
    agent.invoke("One", thread_id="t")
    rate_last(runtime)
    agent.invoke("Two", thread_id="t")
    assert [each.rating for each in agent.model.requests[-1].messages] == [None] * 3
    assert [each.rating for each in runtime.history("t")] == [None, -1, None, None]


@pytest.mark.parametrize("how", ["rewind", "edit", "regenerate"])
def test_a_rating_is_erased_with_its_message(runtime, how):
    agent = talker(runtime)
    for query in ("One", "Two"):
        agent.invoke(query, thread_id="t")
        rate_last(runtime, comment=query)
    if how == "edit":
        agent.invoke("Other", thread_id="t", keep_turns=1)
    else:
        runtime.rewind("t") if how == "rewind" else agent.regenerate("t")
    assert stored_ratings(runtime) == [(-1, "One")]


def test_a_blocked_edit_leaves_the_ratings(runtime):
    model = ScriptedModel("Fine.", "rude")
    agent = Agent("a", model=model, output_guardrails=[polite], runtime=runtime)
    agent.invoke("One", thread_id="t")
    rate_last(runtime)
    with pytest.raises(GuardrailError):
        agent.invoke("Other", thread_id="t", keep_turns=0)
    assert runtime.history("t")[-1].rating == -1


@pytest.mark.parametrize("then", ["another turn", "recover"])
def test_a_stopped_answer_keeps_its_rating_unless_it_is_replaced(runtime, then):
    stopped = ["Once", lambda: runtime.cancel("t", wait=False), 30.0]
    agent = talker(runtime, stopped, "Once upon a time.")
    with pytest.raises(RunCancelledError):
        agent.invoke("A story.", thread_id="t")
    rate_last(runtime)
    agent.recover("t") if then == "recover" else agent.invoke("Go on.", thread_id="t")
    assert runtime.history("t")[1].rating == (None if then == "recover" else -1)
    assert len(stored_ratings(runtime)) == (then != "recover")


def test_a_message_that_is_rewound_meanwhile_gets_no_rating(runtime):
    talker(runtime).invoke("One", thread_id="t")
    tap(runtime._storage.store, "rate", before=lambda: runtime.rewind("t"))
    with pytest.raises(InputError, match="no answer with the id"):
        rate_last(runtime)
    assert stored_ratings(runtime) == []


def test_a_wrong_rating_is_refused():
    with Runtime("memory://") as runtime:
        talker(runtime).invoke("One", thread_id="t")
        query, answer = runtime.history("t")
        for arguments, message in [
            ((query.id, 1), "no answer with the id"),
            ((answer.id, True), "1, -1 or None"),
            ((answer.id, 5), "1, -1 or None"),
            ((answer.id, 1, "x" * 2001), "up to 2000"),
            ((answer.id, None, "Why"), "needs a rating"),
        ]:
            with pytest.raises(InputError, match=message):
                runtime.rate("t", *arguments)
        with pytest.raises(ThreadNotFoundError):
            runtime.rate("other", answer.id, 1)
        assert stored_ratings(runtime) == []


def test_a_list_reads_an_answer_only_when_it_is_used(any_url):
    with open_store(any_url) as store, Runtime(store) as runtime:
        talker(runtime, "long " * 1000).invoke("One", thread_id="t")
        assert len(repr(store.thread_page(Selection(), 1))) < 1500
        reads = []
        tap(store, "request", before=lambda: reads.append(1))
        [listed] = runtime.threads()
        assert ("completed" in repr(listed), [listed], reads) == (True, runtime.threads(), [])
        assert (len(listed.output), reads) == (5000, [1])
        copies = [pickle.loads(pickle.dumps(runtime.threads()[0])), copy.deepcopy(listed)]
        [unread], status = runtime.threads(), runtime.status("t")
        runtime.rewind("t")
        with pytest.raises(ThreadStateError, match="removed since it was listed"):
            _ = unread.output
        talker(runtime).invoke("Again", thread_id="t")
        [late] = runtime.threads()
    with pytest.raises(StoreError, match="before you close"):
        _ = late.output
    assert [len(each.output) for each in [*copies, status]] == [5000] * 3


def test_a_status_is_of_one_moment_although_a_rewind_overtakes_it(runtime):
    agent = talker(runtime)
    for query in ("One", "Two"):
        agent.invoke(query, thread_id="t")
    tap(runtime._storage.store, "request", before=lambda: runtime.rewind("t"))
    assert runtime.status("t").output == "Answer 1."


def test_a_history_is_read_again_if_its_file_goes_and_comes_back(runtime):
    agent, store = talker(runtime), runtime._storage.store
    agent.invoke("One", thread_id="t", attachments=[NOTE])

    def send_again():
        agent.invoke("Two", thread_id="t", attachments=[NOTE])

    tap(store, "file", before=lambda: runtime.rewind("t"), after=send_again)
    query, _ = runtime.history("t")
    assert (query.text, query.files) == ("Two", (NOTE,))


def test_a_run_whose_file_another_process_deletes_has_lost_its_claim():
    with MemoryStore() as store, Runtime(store, poll_interval=60) as runtime:
        agent = talker(runtime)
        agent.invoke("One", thread_id="t", attachments=[NOTE])
        tap(store, "file", before=lambda: store.delete(store.thread("t").incarnation))
        with pytest.raises(ClaimLostError):
            agent.invoke("Two", thread_id="t")
