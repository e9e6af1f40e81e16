"""What `ai_sdk=True` does with requests that the real client would not send, or not on demand."""

import json
import threading

import pytest

from agents_sync import Block, File, ProviderError, Retry, tool
from agents_sync.testing import ScriptedModel, call


@tool(needs_approval=True)
def refund(euros: int) -> str:
    """Refund."""
    return "Refunded."


def query(text="Hi", id="m1"):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


def post(site, message, **more):
    return site.request("POST", "/chat/ai-sdk", {"id": "t", "messages": [message], **more})


def chunks(response, until=None):
    assert response.status == 200, response.read()
    found = []
    while (block := response.block()) not in ([], ["data: [DONE]"]):
        if block != [":"]:
            found.append(json.loads(block[0].removeprefix("data: ")))
            if found[-1]["type"] == until:
                break
    return found


def text_of(found):
    return "".join(chunk["delta"] for chunk in found if chunk["type"] == "text-delta")


@pytest.fixture
def framework():
    return "flask"


def test_a_repeated_message_joins_its_turn_or_gets_its_answer(serve, make_agent):
    gate = threading.Event()
    model = ScriptedModel(["One ", gate, "two."], "Three.")
    site = serve(make_agent(model=model), ai_sdk=True)
    first = post(site, query(), anything="else")
    assert first.headers["x-vercel-ai-ui-message-stream"] == "v1"
    chunks(first, until="text-delta")
    repeats = [post(site, query()), post(site, query(), trigger="regenerate-message")]
    assert post(site, query(id="m2")).refusal() == (409, "busy")
    assert post(site, query("Edited"), messageId="m1").refusal() == (409, "busy")
    gate.set()
    assert [text_of(chunks(each)) for each in repeats] == ["One two."] * 2
    alone = site.request("POST", "/chat/ai-sdk/", {"id": "t", "message": query(id="m2")})
    assert text_of(chunks(alone)) == "Three."
    assert text_of(chunks(post(site, query()))) == "One two."
    assert len(model.requests) == 2


QUEUED = {"type": "data-delivery", "data": "queued", "transient": True}


def test_a_queued_message_gets_its_answer_in_its_own_request(serve, make_agent):
    gate = threading.Event()
    site = serve(make_agent(["One.", gate], "Two.", "Three."), ai_sdk=True, if_busy="queue")
    chunks(post(site, query()), until="text-delta")
    later = [post(site, query(id=id)) for id in ("m2", "m3")]
    assert [chunks(each, until="data-delivery") for each in later] == [[QUEUED]] * 2
    gate.set()
    answers = [(found[0]["messageId"], text_of(found)) for found in map(chunks, later)]
    assert answers == [("m2-answer", "Two."), ("m3-answer", "Three.")]


@pytest.mark.parametrize("why", ["withdrawn", "stopped", "suspended", "taken over"])
def test_a_queued_message_whose_turn_does_not_come_ends_its_request(serve, make_agent, why):
    gate = threading.Event()
    agent = make_agent(["One.", gate, call("refund", euros=5)], tools=[refund])
    site = serve(agent, ai_sdk=True, if_busy="queue")
    chunks(post(site, query()), until="text-delta")
    second = post(site, query(id="m2"))
    {
        "withdrawn": lambda: site.post("withdraw", {"request_id": "m2"}).json(),
        "stopped": lambda: site.post("cancel").json(),
        "suspended": gate.set,
        "taken over": lambda: agent.runtime.take_over("t", by="eva", tenant_id="ann"),
    }[why]()
    assert chunks(second) == [QUEUED]


def test_the_last_message_sent_again_under_its_id_is_no_edit(serve, make_agent):
    """That is what `sendMessage()` with no argument sends, when no answer has come."""
    gate = threading.Event()
    model = ScriptedModel(["One ", gate, "two."], "Edited.")
    site = serve(make_agent(model=model), ai_sdk=True)
    chunks(post(site, query()), until="text-delta")
    joined = post(site, query(), messageId="m1")
    gate.set()
    assert text_of(chunks(joined)) == "One two."
    assert text_of(chunks(post(site, query(), messageId="m1"))) == "One two."
    for _ in range(2):
        assert text_of(chunks(post(site, query("Other"), messageId="m1"))) == "Edited."
    assert len(model.requests) == 2


def test_regenerating_takes_the_query_and_its_files_from_the_store(serve, make_agent):
    model = ScriptedModel("One.", "Two.")
    agent, file = make_agent(model=model), File(b"Notes", "text/plain", "a.txt")
    agent.invoke("Hi", thread_id="t", tenant_id="ann", request_id="m1", attachments=[file])
    again = post(serve(agent, ai_sdk=True), query("Forged"), trigger="regenerate-message")
    assert text_of(chunks(again)) == "Two."
    [sent] = model.requests[1].messages
    assert (sent.text, sent.files) == ("Hi", (file,))


def test_the_text_of_a_failed_attempt_is_marked(serve, make_agent):
    replies = [["Half", ProviderError("Cut.")], "Whole."]
    site = serve(make_agent(*replies, middleware=[Retry(delay=0.001)]), ai_sdk=True)
    ends = [chunk for chunk in chunks(post(site, query())) if chunk["type"] == "text-end"]
    marks = [chunk.get("providerMetadata") for chunk in ends]
    assert marks == [{"agents_sync": {"discarded": True}}, None]


def test_bad_requests(serve, make_agent):
    site = serve(make_agent(), ai_sdk=True, max_body=100)
    for body in [
        b"[]",
        {"messages": [query()]},
        {"id": 3, "messages": [query()]},
        {"id": "a/b", "messages": [query()]},
        {"id": "t"},
        {"id": "t", "messages": []},
        {"id": "t", "messages": "Hi"},
        *[
            {"id": "t", "messages": [{**query(), **change}]}
            for change in [
                {"role": "system"},
                {"id": " "},
                {"id": "x" * 201},
                {"parts": []},
                {"parts": ["Hi"]},
                {"parts": [{"type": "text", "text": 3}]},
                {"parts": [{"type": "file"}]},
            ]
        ],
    ]:
        assert site.request("POST", "/chat/ai-sdk", body).refusal() == (400, "bad_request"), body
    assert post(site, query("x" * 100)).refusal() == (413, "too_large")
    file = {"type": "file", "url": "data:text/plain;base64,eA=="}
    assert post(site, {**query(), "parts": [file]}).refusal() == (403, "forbidden")
    assert site.request("GET", "/chat/ai-sdk/t/stream").status == 204
    assert site.request("GET", "/chat/ai-sdk/t/messages").json()["messages"] == []


def test_only_a_plain_answer_to_what_is_pending_counts(serve, make_agent):
    site = serve(make_agent(call("refund", euros=5), "Done.", tools=[refund]), ai_sdk=True)
    id = chunks(post(site, query()), until="tool-approval-request")[-1]["approvalId"]

    def answer(part):
        return post(site, {"id": "a", "role": "assistant", "parts": [part]})

    def verdict(**approval):
        return answer({"state": "approval-responded", "approval": approval})

    assert verdict(id=id, approved="false").refusal() == (400, "bad_request")
    assert verdict(id="other", approved=True).refusal() == (409, "wrong_state")
    made_up = {"state": "output-available", "toolCallId": id, "output": "Refunded."}
    assert answer(made_up).refusal() == (409, "wrong_state")
    assert post(site, query(), trigger="regenerate-message").refusal() == (409, "wrong_state")
    assert text_of(chunks(verdict(id=id, approved=True))) == "Done."
    assert verdict(id=id, approved=True).refusal() == (409, "wrong_state")


@pytest.mark.parametrize("then", [{"messageId": "m1"}, {"trigger": "regenerate-message"}])
def test_a_blocked_edit_removes_nothing_and_can_be_tried_again(serve, make_agent, then):
    def history():
        return [each["text"] for each in site.get("history").json()["messages"]]

    def within_quota(text):
        if blocks and text == "Edited":
            raise blocks.pop()

    blocks = [Block("Try later.")]
    agent = make_agent("One.", "Two.", "Three.", input_guardrails=[within_quota])
    site = serve(agent, ai_sdk=True)
    for id in ("m1", "m2"):
        chunks(post(site, query(id=id)))
    assert "GuardrailError" in chunks(post(site, query("Edited"), messageId="m1"))[-1]["errorText"]
    assert history() == ["Hi", "One.", "Hi", "Two."]
    shown = site.request("GET", "/chat/ai-sdk/t/messages").json()["messages"]
    assert [each["id"] for each in shown] == ["m1", "m1-answer", "m2", "m2-answer"]
    assert text_of(chunks(post(site, query("Edited"), **then))) == "Three."
    assert history() == ["Edited", "Three."]
