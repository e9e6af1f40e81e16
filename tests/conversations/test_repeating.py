"""A request id that is sent again, with the same input or another."""

from dataclasses import dataclass

import pytest

from agents_sync import Agent, Block, File, GuardrailError, InputError
from agents_sync.conversations.admission import input_digest
from agents_sync.testing import ScriptedModel
from support.processes import run_python
from support.stored import echo

pytest_plugins = ["support.stored"]

ONCE = {"thread_id": "t", "request_id": "r"}
NOTE = File(b"one", "text/plain", "a.txt")


@pytest.mark.parametrize("way", ["invoke", "submit"])
@pytest.mark.parametrize("later_turns", [0, 1])
def test_another_input_or_file_is_refused(runtime, way, later_turns):
    agent = echo(runtime)
    agent.invoke("Monday", attachments=[NOTE], **ONCE)
    for _ in range(later_turns):
        agent.invoke("More", thread_id="t")
    getattr(agent, way)("Monday", attachments=[NOTE], **ONCE)
    for text, files in [
        ("Tuesday", [NOTE]),
        ("Monday", []),
        ("Monday", [File(b"2", "text/plain")]),
    ]:
        with pytest.raises(InputError, match="another input"):
            getattr(agent, way)(text, attachments=files, **ONCE)
    assert len(agent.model.requests) == 1 + later_turns


def test_another_input_does_not_recover_a_failed_turn_or_join_a_queued_one(runtime):
    agent = Agent("a", model=ScriptedModel(OSError("Down."), "Done."), runtime=runtime)
    with pytest.raises(OSError, match="Down"):
        agent.invoke("Monday", **ONCE)
    with pytest.raises(InputError):
        agent.invoke("Tuesday", **ONCE)
    agent.submit("Monday", **ONCE)
    with pytest.raises(InputError):
        agent.submit("Tuesday", **ONCE)
    assert agent.invoke("Monday", **ONCE) == "Done."


def block(text):
    raise Block("No.")


@pytest.mark.parametrize(
    "guardrails",
    [
        {"input_guardrails": [lambda text: "My PIN is ****"]},
        {"input_guardrails": [block]},
        {"output_guardrails": [block]},
    ],
    ids=["rewritten", "blocked", "answer blocked"],
)
def test_no_digest_of_removed_text_is_stored_so_only_the_id_is_compared(runtime, guardrails):
    agent, outcomes = echo(runtime, **guardrails), []
    for text in ("My PIN is 1234", "Other"):
        try:
            outcomes.append(agent.invoke(text, **ONCE))
        except GuardrailError as error:
            outcomes.append(error.guardrail)
    assert outcomes[0] == outcomes[1]
    row = runtime._store.thread("t")
    assert "digest" not in str([row.head, runtime._store.requests(row.incarnation)])


@dataclass
class Order:
    items: dict[str, int]


def test_the_digest_ignores_the_order_of_keys_and_sets_and_nothing_else():
    def digest(**items):
        return input_digest(Order(items), [])

    assert digest(a=1, b=2) == digest(b=2, a=1) != digest(a=2, b=1)
    assert input_digest(["a", "b"], []) != input_digest(["b", "a"], [])
    code = """
        from agents_sync.conversations.admission import input_digest
        print(input_digest(set("abcdefgh"), []))
    """
    assert run_python(code).stdout.strip() == input_digest(set("hgfedcba"), [])
