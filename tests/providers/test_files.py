"""Files reach the model in each protocol's form, and one that is refused breaks no conversation."""

import json
import socket
import threading
from base64 import b64encode

import pytest
import responses

from agents_sync import Agent, Fallback, File, InputError, ProviderError, Runtime
from agents_sync.conversion import Content
from agents_sync.model import LlmRequest, Message, ToolCall, ToolResult
from agents_sync.model.files import restored
from agents_sync.providers import AnthropicClient, OllamaClient, OpenAIClient
from support.file_rules import files_in
from support.files import CSV, PDF, PNG, png
from support.provider_server import Call, HttpError, Think, client_for
from tests.providers.test_requests import sent

BLUE = File(png((0, 0, 255)), "image/png", "blue.png")


def unchecked(data, name=None):
    """An image as it is without the `files` extra, which would have refused it or made it fit."""
    return restored(Content(data, "image/png", name))


DAMAGED = unchecked(b"not an image at all", "bad.png")
NOTE = "could not be sent to this model"


def returned(*files, is_error=False):
    """A call, and its result with these files."""
    result = ToolResult("c1", "look", "", is_error, files)
    return Message("assistant", (ToolCall("c1", "look"),)), Message("tool", (result,))


@pytest.fixture
def chat(provider_server, protocol):
    """Sends messages, and gives the bytes of the files that arrived and the whole body as text."""
    provider_server.respond = lambda request: ["Seen."]
    client = provider_server.client(protocol)

    def chat(*messages):
        assert client.chat(LlmRequest(messages)).message.text == "Seen."
        body = provider_server.requests[-1].body
        return [data for _, data in files_in(protocol, body)], json.dumps(body)

    return chat


@pytest.mark.parametrize("text", ["What is this?", ""])
def test_an_image_arrives_with_or_without_text(chat, text):
    files, body = chat(Message.user(text, [PNG]))
    assert files == [PNG.data]
    assert text in body


def test_several_files_keep_their_order_and_names(chat):
    files, body = chat(Message.user("Compare.", [PNG, CSV]), Message.user("Also.", [BLUE, PNG]))
    assert files == [PNG.data, BLUE.data, PNG.data]
    assert body.index("red.png") < body.index("Oslo,717710") < body.index("blue.png")


def test_text_in_any_encoding_arrives_as_text(chat):
    notes = File("Smørbrød".encode("utf-16"), "text/plain", 'a "b".txt')
    files, body = chat(Message.user("Read.", [notes]), *returned(CSV))
    assert files == []
    assert json.dumps('<file name="a \\"b\\".txt" type="text/plain">\nSmørbrød\n')[1:-1] in body
    assert "Oslo,717710" in body


@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "anthropic"])
@pytest.mark.parametrize("name", ["Report.PDF", "report", None])
def test_a_pdf_arrives_whatever_its_name(chat, name):
    pdf = File(PDF.data, "application/pdf", name)
    assert chat(Message.user("Read.", [pdf]), *returned(pdf))[0] == [PDF.data] * 2


@pytest.mark.parametrize("is_error", [False, True])
def test_the_files_of_parallel_calls_arrive(chat, provider_server, is_error):
    calls = Message("assistant", (ToolCall("a", "look"), ToolCall("b", "look")))
    results = [
        ToolResult("a", "look", "", is_error, (PNG,)),
        ToolResult("b", "look", "Blue.", is_error, (BLUE,)),
    ]
    files, body = chat(Message.user("Look."), calls, *[Message("tool", (r,)) for r in results])
    assert (files, provider_server.refusals) == ([PNG.data, BLUE.data], [])
    assert "no output" not in body


def test_an_image_with_the_wrong_suffix_goes_as_what_it_is(chat):
    files, body = chat(Message.user("?", [File(PNG.data, "image/jpeg", "saved.jpg")]))
    assert files == [PNG.data]
    assert "image/jpeg" not in body


def test_mistral_gets_no_user_message_straight_after_a_tool(provider_server):
    provider_server.rules.service = "mistral"
    provider_server.reply("Seen.")
    request = LlmRequest((Message.user("Look."), *returned(PNG), Message.user("And?")))
    provider_server.client(service="mistral").chat(request)
    assert len(list(files_in("openai", provider_server.requests[0].body))) == 1


@pytest.mark.parametrize(
    ("service", "kind"),
    [
        ("openai", "file"),
        ("openrouter", "file"),
        ("gemini", "image_url"),
        ("mistral", "document_url"),
    ],
)
def test_each_service_gets_a_pdf_in_its_own_part(service, kind):
    client = OpenAIClient("m", service=service, api_key="k")
    part = sent(client, LlmRequest((Message.user("", [PDF]),)))["messages"][0]["content"][0]
    assert part["type"] == kind
    assert f"data:application/pdf;base64,{b64encode(PDF.data).decode()}" in json.dumps(part[kind])


LIMIT = 10 * 2**20 * 3 // 4


@pytest.mark.parametrize(
    ("client", "file", "words"),
    [
        (OllamaClient("m"), PDF, "Ollama takes no PDF"),
        (OpenAIClient("m", service="groq", api_key="k"), PDF, "groq.com takes no PDF"),
        (OpenAIClient("m", service="deepseek", api_key="k"), PDF, "deepseek.com takes no PDF"),
        (
            AnthropicClient("m", api_key="k"),
            unchecked(PNG.data.ljust(LIMIT + 1), "big.png"),
            "limit of 7.5 MiB",
        ),
    ],
)
def test_what_cannot_be_carried_is_refused_in_a_query_and_noted_elsewhere(client, file, words):
    for fine in (PNG, CSV, unchecked(PNG.data.ljust(LIMIT))):
        client.check_file(fine)
    with pytest.raises(InputError, match=f"{file.name}.*{words}"):
        client.check_file(file)
    with pytest.raises(ProviderError, match=words):  # So that `Fallback` tries its next model.
        with responses.RequestsMock():  # It fails any request.
            client.chat(LlmRequest((Message.user("Read.", [file]),)))
    earlier = (Message.user("Read.", [file]), Message.assistant("Done."))
    body = json.dumps(sent(client, LlmRequest((*earlier, Message.user("Go."), *returned(file)))))
    assert body.count(NOTE) == 2
    assert len(body) < 2000


def test_a_query_with_a_file_that_the_server_refuses_fails_at_once(chat, provider_server):
    with pytest.raises(ProviderError, match=r"'bad.png' \(image/png, 19 bytes\)") as caught:
        chat(Message.user("Look.", [DAMAGED]))
    assert (caught.value.kind, caught.value.retryable) == ("content_filter", False)
    assert len(provider_server.requests) == 1


def test_a_refused_file_of_an_earlier_turn_costs_this_turn_none_of_its_own(chat):
    earlier = (Message.user("Look."), *returned(DAMAGED), Message.assistant("Hm."))
    files, body = chat(*earlier, Message.user("Again.", [PNG]), *returned(BLUE))
    assert files == [PNG.data, BLUE.data]
    assert body.count(NOTE) == 1


def test_a_model_with_no_vision_never_answers_a_query_about_an_image(chat, provider_server):
    provider_server.rules.vision = False
    with pytest.raises(ProviderError, match=r"red\.png") as caught:
        chat(Message.user("Look.", [PNG]))
    assert caught.value.kind == "content_filter"


def test_with_vision_off_a_query_with_an_image_is_answered_from_a_note(provider_server, protocol):
    provider_server.rules.vision = False
    provider_server.respond = lambda request: ["Noted."]
    client = provider_server.client(protocol, vision=False)
    agent = Agent("a", model=client, runtime=Runtime("memory://"))
    for _ in range(2):
        assert agent.invoke("Look.", attachments=[PNG], thread_id="t") == "Noted."
    assert json.dumps(provider_server.requests[-1].body).count(NOTE) == 2
    assert list(agent.runtime.history("t")[0].files) == [PNG]


def test_ollama_behind_a_gateway_that_does_not_describe_models():
    with responses.RequestsMock() as mock:
        mock.post("http://127.0.0.1:1/api/show", status=404, body="404 page not found")
        mock.post(
            "http://127.0.0.1:1/api/chat", json={"message": {"content": "Red."}, "done": True}
        )
        client = OllamaClient("m", base_url="127.0.0.1:1")
        assert client.chat(LlmRequest((Message.user("?", [PNG]),))).message.text == "Red."


def test_a_model_with_no_vision_is_told_of_the_images_that_it_cannot_see(chat, provider_server):
    provider_server.rules.vision = False
    earlier = (Message.user("Look.", [PNG]), Message.assistant("Red."))
    files, body = chat(*earlier, Message.user("Again."), *returned(BLUE, CSV))
    assert (files, body.count(NOTE)) == ([], 2)
    assert "Oslo" in body


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "image.source.base64: image exceeds 5 MB maximum: 9 bytes > 5", "context_overflow"),
        (400, "At least one of the image dimensions exceed max allowed size", "context_overflow"),
        (400, "too many images and documents: 104 + 1 > 100", "context_overflow"),
        (400, "A maximum of 100 PDF pages may be provided.", "context_overflow"),
        (400, "At most 1 image(s) may be provided in one request.", "context_overflow"),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", "context_overflow"),
        (400, "document.source.base64.data: The PDF specified was not valid.", "content_filter"),
        (400, "Invalid content type. image_url is only supported by certain", "content_filter"),
        (400, "unknown variant `image_url`, expected `text`", "content_filter"),
        (400, "messages[0].content must be a string", "content_filter"),
        (400, "qwen3 is not a multimodal model", "content_filter"),
        (400, "file inputs are not currently supported", "content_filter"),
        (404, "No endpoints found that support image input", "content_filter"),
        (500, "image input is not supported - hint: provide the mmproj", "content_filter"),
        (400, "Invalid value for 'temperature'.", None),
        (429, "Rate limit for image inputs exceeded.", "rate_limit"),
    ],
)
def test_the_kind_of_each_refusal(provider_server, status, message, kind):
    provider_server.reply(HttpError(status, message))
    with pytest.raises(ProviderError) as caught:
        provider_server.client(max_retries=0).chat(LlmRequest((Message.user("?", [PNG]),)))
    assert caught.value.kind == kind


def test_no_file_is_blamed_where_there_is_none(provider_server):
    provider_server.reply(HttpError(500, "model runner has unexpectedly stopped"))
    with pytest.raises(ProviderError) as caught:
        provider_server.client(max_retries=0).chat(LlmRequest((Message.user("?", [CSV]),)))
    assert (caught.value.kind, caught.value.retryable) == (None, True)


def test_a_request_that_is_too_large(chat, provider_server):
    provider_server.rules.max_bytes = 1000
    with pytest.raises(ProviderError, match="smaller files") as caught:
        chat(Message.user("?", [File(PNG.data.ljust(1000), "image/png")]))
    assert (caught.value.kind, len(provider_server.requests)) == ("context_overflow", 1)


def test_a_gateway_that_answers_413_and_hangs_up_during_the_upload():
    page = b"<html><title>413 Request Entity Too Large</title></html>"

    def refuse():
        with listener.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(
                b"HTTP/1.1 413 No\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
            )

    large = unchecked(PNG.data.ljust(8 * 2**20))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = threading.Thread(target=refuse)
        gateway.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with client_for("openai", url, max_retries=0) as client:
            with pytest.raises(ProviderError, match="413") as caught:
                client.chat(LlmRequest((Message.user("?", [large]),)))
        gateway.join()
    assert caught.value.kind == "context_overflow"


def test_an_error_that_quotes_the_request_shows_none_of_the_file(chat, provider_server):
    data = b64encode(PNG.data).decode()
    quote = f"Bad: {data}, and 'data:image/png;base64,{data[:20]}...{data[-20:]}'"
    provider_server.reply(HttpError(422, quote))
    with pytest.raises(ProviderError, match=r"Bad: \[data\], and 'data:image/png;base64,\[data\]'"):
        chat(Message.user("?", [PNG]))


def test_claudes_thinking_stays_valid_beside_files(provider_server):
    provider_server.reply(Think("Hm."), Call("look", {}, id="c1"))
    provider_server.reply("Seen.")
    client = provider_server.client("anthropic")
    query = Message.user("Look.", [PNG, CSV])
    said = client.chat(LlmRequest((query,))).message
    client.chat(LlmRequest((query, said, returned(BLUE)[1])))
    assert provider_server.refusals == []
    assert provider_server.requests[1].body["messages"][1]["content"][0]["thinking"] == "Hm."


@pytest.fixture
def runtime(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        yield runtime


def last_files(server, protocol):
    return [data for _, data in files_in(protocol, server.requests[-1].body)]


def test_a_stored_conversation_sends_its_files_again(provider_server, protocol, runtime):
    def look() -> File:
        return BLUE

    for reply in (Call("look", {}), "One.", "Two."):
        provider_server.reply(reply)
    agent = Agent("a", model=provider_server.client(protocol), tools=[look], runtime=runtime)
    agent.invoke("Look.", attachments=[PNG], thread_id="t")
    assert agent.invoke("Again.", thread_id="t") == "Two."
    assert last_files(provider_server, protocol) == [PNG.data, BLUE.data]


LARGE = File(PNG.data.ljust(50_000), "image/png", "large.png")


@pytest.mark.parametrize("file", [DAMAGED, LARGE], ids=["damaged", "too large"])
def test_no_file_breaks_a_conversation(provider_server, protocol, runtime, file):
    def look() -> File:
        return file

    provider_server.rules.max_bytes = 20_000
    for reply in (Call("look", {}), "One.", "Two."):
        provider_server.reply(reply)
    agent = Agent("a", model=provider_server.client(protocol), tools=[look], runtime=runtime)
    with pytest.raises(ProviderError):
        agent.invoke("What is this?", attachments=[file], thread_id="t")
    assert agent.invoke("Look.", thread_id="t") == "One."
    assert agent.invoke("And this?", attachments=[PNG], thread_id="t") == "Two."
    assert last_files(provider_server, protocol) == [PNG.data]


def test_a_pdf_for_ollama_is_refused_before_anything_is_stored(provider_server, runtime):
    agent = Agent("a", model=provider_server.client("ollama"), runtime=runtime)
    with pytest.raises(InputError, match="takes no PDF"):
        agent.invoke("Read.", attachments=[PDF], thread_id="t")
    assert (runtime.threads(), provider_server.requests) == ([], [])


def test_a_fallback_that_cannot_carry_the_file_is_passed_over(provider_server):
    provider_server.reply(HttpError(500))
    provider_server.reply("Blank.")
    others = Fallback(provider_server.client("ollama"), provider_server.client("anthropic"))
    agent = Agent("a", model=provider_server.client(max_retries=0), middleware=[others])
    assert agent.invoke("Read.", attachments=[PDF]) == "Blank."


def test_claudes_limit_does_not_apply_to_an_image_that_is_not_sent():
    client = AnthropicClient("m", api_key="k", vision=False)
    large = unchecked(PNG.data.ljust(LIMIT + 1))
    client.check_file(large)
    assert NOTE in json.dumps(sent(client, LlmRequest((Message.user("See.", [large]),))))
