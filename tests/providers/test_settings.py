"""Addresses, keys and options. Requests go to a mock, never to the hosts named here."""

import itertools
import json
import re

import pytest
import responses

from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.model import Price
from agents_sync.providers import AnthropicClient, OllamaClient, OpenAIClient, client_for
from support.provider_server import HttpError
from tests.providers.frames import hello

CLIENTS = [OpenAIClient, AnthropicClient, OllamaClient]
AZURE = "https://mine.openai.azure.com"


@pytest.fixture
def env(monkeypatch):
    return lambda **values: [monkeypatch.setenv(name, value) for name, value in values.items()]


def sent(client):
    with responses.RequestsMock() as mock:
        mock.post(re.compile(".*"), status=400)
        with pytest.raises(ProviderError):
            client.chat(hello())
        return mock.calls[0].request


def test_client_for(env):
    env(OPENAI_API_KEY="a", ANTHROPIC_API_KEY="b")
    made = [client_for(s) for s in ("openai:ft:a:B", " Anthropic : c\n", "OLLAMA:llama3.2:1b")]
    assert [type(client) for client in made] == CLIENTS
    assert [client.model for client in made] == ["ft:a:B", "c", "llama3.2:1b"]
    assert sent(client_for("ollama:m", "box")).url == "http://box:11434/api/chat"
    assert client_for("ollama:m", price=Price(1, 2)).price == Price(1, 2)


@pytest.mark.parametrize("spec", ["gpt-4o", "llama3.2:1b", "openai: ", "", None])
def test_client_for_says_what_it_wants(spec):
    with pytest.raises(ConfigurationError, match='Write "openai:MODEL"'):
        client_for(spec)


@pytest.mark.parametrize(
    ("host", "base"),
    [
        ("", "http://127.0.0.1:11434"),
        ("box", "http://box:11434"),
        ("[::1]", "http://[::1]:11434"),
        (":9000", "http://127.0.0.1:9000"),
        ("box:9000/llm/\n", "http://box:9000/llm"),
        ("http://box", "http://box"),
        ("HTTPS://box/api/", "https://box"),
    ],
)
def test_ollama_host(env, host, base):
    env(OLLAMA_HOST=host, OLLAMA_API_KEY="k")
    request = sent(OllamaClient("m"))
    assert (request.url, request.headers["Authorization"]) == (f"{base}/api/chat", "Bearer k")


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/messages/ "])
def test_anthropic_base_url(env, tail):
    env(ANTHROPIC_BASE_URL=f"http://box/a{tail}")
    request = sent(AnthropicClient("m"))
    assert request.url == "http://box/a/v1/messages"
    assert request.headers["anthropic-version"] == "2023-06-01"


def test_anthropic_key_or_else_token(env):
    env(ANTHROPIC_API_KEY="", ANTHROPIC_AUTH_TOKEN="t")
    assert sent(AnthropicClient("m")).headers["Authorization"] == "Bearer t"
    env(ANTHROPIC_API_KEY="k")
    headers = sent(AnthropicClient("m")).headers
    assert (headers["x-api-key"], headers.get("Authorization")) == ("k", None)


def test_openai_variables(env):
    env(OPENAI_API_KEY="k\r\n", OPENAI_ORG_ID="o", OPENAI_PROJECT_ID="p")
    request = sent(OpenAIClient("m", extra_headers={"OpenAI-Project": "q"}))
    assert request.url == "https://api.openai.com/v1/chat/completions"
    names = ("Authorization", "OpenAI-Organization", "OpenAI-Project")
    assert [request.headers[name] for name in names] == ["Bearer k", "o", "q"]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "GOOGLE_API_KEY"),
        ("https://api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("https://API.groq.com/openai/v1", "GROQ_API_KEY"),
        ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    ],
)
def test_a_known_server_gets_its_own_key_and_not_openais(env, url, name):
    env(OPENAI_API_KEY="openai")
    with pytest.raises(ConfigurationError, match="needs an API key"):
        OpenAIClient("m", base_url=url)
    env(OPENAI_BASE_URL=url)
    assert sent(OpenAIClient("m")).headers["Authorization"] == "Bearer openai"
    env(**{name: "own"})
    assert sent(OpenAIClient("m", base_url=url)).headers["Authorization"] == "Bearer own"


OWN_HOSTS = {
    OpenAIClient: ("OPENAI_API_KEY", "OPENAI_BASE_URL", "api.openai.com"),
    AnthropicClient: ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
    OllamaClient: ("OLLAMA_API_KEY", "OLLAMA_HOST", "ollama.com"),
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("base_url", "gets_it"),
    [
        ("https://{}", True),
        ("https://GATEWAY:443/other/path", True),
        ("http://{}", False),
        ("https://{}.example.com", False),
        ("https://not{}", False),
        ("http://gateway", False),
        ("https://gateway:8443", False),
        ("http://localhost:8000", False),
    ],
)
def test_the_environments_key_goes_only_to_its_provider_or_its_address(
    env, client, base_url, gets_it
):
    key, address, host = OWN_HOSTS[client]
    env(**{key: "paid", address: "https://gateway/v1"})
    env(ANTHROPIC_AUTH_TOKEN="paid", OPENAI_ORG_ID="paid")
    assert ("paid" in str(sent(client("m", base_url=base_url.format(host))).headers)) is gets_it


@pytest.mark.parametrize("client", CLIENTS)
def test_a_401_says_where_the_key_must_come_from(env, provider_server, client):
    key, address, _ = OWN_HOSTS[client]
    url = provider_server.url + "/v1" * (client is OpenAIClient)
    provider_server.rules.key = "right"
    env(**{key: "paid"})
    with pytest.raises(ProviderError, match="Pass api_key=. A key from the environment is not"):
        client("m", base_url=url).chat(hello())
    env(**{address: url})
    with pytest.raises(ProviderError, match=f"Check the key, in api_key= or {key}"):
        client("m").chat(hello())


def test_azure(env):
    env(AZURE_OPENAI_ENDPOINT=f"{AZURE}/", AZURE_OPENAI_API_KEY="k")
    assert sent(OpenAIClient("d")).url == f"{AZURE}/openai/v1/chat/completions"
    env(OPENAI_API_VERSION="2")
    request = sent(OpenAIClient("d"))
    assert request.url == f"{AZURE}/openai/deployments/d/chat/completions?api-version=2"
    assert (request.headers["api-key"], request.headers.get("Authorization")) == ("k", None)
    url = f"{AZURE}/openai/deployments/e/chat/completions?api-version=3"
    assert sent(OpenAIClient("d", base_url=url)).url == url


@pytest.mark.parametrize("client", [OpenAIClient, AnthropicClient])
def test_only_a_hosted_api_needs_a_key(client):
    with pytest.raises(ConfigurationError, match=r"Set \w+_API_KEY, or pass api_key="):
        client("m")
    assert sent(client("m", extra_headers={"Authorization": "a"})).headers["Authorization"] == "a"
    assert "Authorization" not in sent(client("m", base_url="http://box")).headers


def test_a_login_in_the_url_and_a_price():
    client = OllamaClient("m", base_url="me:p%40ss@box", price=Price(1, 2))
    request = sent(client)
    assert request.url == "http://box:11434/api/chat"
    assert request.headers["Authorization"] == "Basic bWU6cEBzcw=="
    assert client.price == Price(1, 2)
    with pytest.raises(ConfigurationError, match="only one can be sent"):
        OllamaClient("m", base_url="me:p%40ss@box", api_key="k")


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", " "),
        ("model", None),
        ("api_key", "hush\nhush"),
        ("api_key", "“hush”"),
        ("api_key", b"hush"),
        ("base_url", "ftp://me:hush@box"),
        ("base_url", "http://box:hush"),
        ("base_url", "http://.box"),
        ("base_url", 80),
        ("temperature", "0.5"),
        ("top_p", float("nan")),
        ("max_tokens", 1.5),
        ("max_retries", -1),
        ("idle_timeout", None),
        ("connect_timeout", float("inf")),
        ("stop", [1]),
        ("stop", [None]),
        ("price", 3),
        ("extra_headers", [("a", "hush")]),
        ("extra_headers", {"a": "hush\r\nb: c"}),
        ("extra_headers", {"a: hush": ""}),
        ("extra_body", {"a": object()}),
        ("proxy", "socks5://me:hush@box"),
        ("ca_bundle", "missing.pem"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is(client, name, value):
    with pytest.raises(ConfigurationError, match=name) as caught:
        client(**{"model": "m", "api_key": "k", "base_url": "https://box", name: value})
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(("budget", "limit"), [(100, None), (2000, 2000)])
def test_a_thinking_budget_must_fit(budget, limit):
    thinking = {"type": "enabled", "budget_tokens": budget}
    with pytest.raises(ConfigurationError, match="budget_tokens"):
        AnthropicClient("m", api_key="k", thinking=thinking, max_tokens=limit)


@pytest.mark.parametrize(
    ("name", "url", "provider"),
    [
        ("openai-responses", "https://api.openai.com/v1/responses", "openai"),
        ("azure", f"{AZURE}/openai/v1/chat/completions", "azure.ai.openai"),
        (
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
            "gcp.gemini",
        ),
        ("openrouter", "https://openrouter.ai/api/v1/chat/completions", "openrouter"),
        ("groq", "https://api.groq.com/openai/v1/chat/completions", "groq"),
        ("mistral", "https://api.mistral.ai/v1/chat/completions", "mistral_ai"),
        ("deepseek", "https://api.deepseek.com/chat/completions", "deepseek"),
    ],
)
def test_model_strings(env, name, url, provider):
    variable = {"openai-responses": "OPENAI", "azure": "AZURE_OPENAI"}.get(name, name.upper())
    env(OPENAI_API_KEY="other", AZURE_OPENAI_ENDPOINT=AZURE)
    if variable != "OPENAI":
        env(OPENAI_BASE_URL="http://box/v1")
        with pytest.raises(ConfigurationError, match=f"Set {variable}_API_KEY"):
            client_for(f"{name}:m")
    env(**{f"{variable}_API_KEY": "own"})
    client = client_for(f"{name.upper()}:a/b:c")
    assert (sent(client).url, client.provider, client.model) == (url, provider, "a/b:c")
    assert {"own", "Bearer own"} & set(sent(client).headers.values())
    headers = sent(client_for(f"{name}:m", "https://gateway/v1")).headers
    assert not re.search("own|other", str(headers))


def test_azure_needs_its_address():
    with pytest.raises(ConfigurationError, match="Set AZURE_OPENAI_ENDPOINT"):
        client_for("azure:m")


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("", "m"),
        ("/openai/v1/", "m"),
        ("/openai/deployments/d/chat/completions?api-version=3", "d"),
    ],
)
def test_responses_on_azure(env, path, model):
    env(OPENAI_API_VERSION="2")
    request = sent(OpenAIClient("m", base_url=AZURE + path, api_key="k", api="responses"))
    assert (request.url, json.loads(request.body)["model"]) == (
        f"{AZURE}/openai/v1/responses",
        model,
    )


def test_the_url_of_the_responses_api_chooses_it():
    assert (
        sent(OpenAIClient("m", base_url="http://box/v1/responses/")).url
        == "http://box/v1/responses"
    )


@pytest.mark.parametrize("name", ["api", "service"])
def test_a_bad_choice_lists_the_good_ones(name):
    with pytest.raises(ConfigurationError, match=f"{name} must be one of"):
        OpenAIClient("m", api_key="k", **{name: "other"})


@pytest.mark.parametrize("saved", ['"{}"', "'{}'\r\n", ' " {} " '])
def test_quotes_from_an_env_file_are_removed(env, saved):
    env(OPENAI_API_KEY=saved.format("k"), OPENAI_BASE_URL=saved.format("http://box"))
    for client in (OpenAIClient("m"), OpenAIClient("m", api_key=saved.format("k"))):
        request = sent(client)
        assert (request.url, request.headers["Authorization"]) == (
            "http://box/chat/completions",
            "Bearer k",
        )
    with pytest.raises(ConfigurationError, match="stray quote"):
        OpenAIClient("m", api_key='"k')


def test_a_key_function_is_called_for_each_request(provider_server, protocol):
    tokens = (f"token-number-{n}\n" for n in itertools.count())
    provider_server.reply(HttpError(500, headers={"Retry-After": "0"}))
    provider_server.reply(HttpError(401, "token-number-1 has expired"))
    client = provider_server.client(protocol, api_key=lambda: next(tokens))
    with pytest.raises(ProviderError, match=r"\[hidden\] has expired"):
        client.chat(hello())
    signed = [request.headers["Authorization"] for request in provider_server.requests]
    assert signed == ["Bearer token-number-0", "Bearer token-number-1"]


def test_which_header_a_key_function_fills():
    azure = sent(OpenAIClient("m", base_url=AZURE, api_key=lambda: "t")).headers
    assert (azure["Authorization"], azure.get("api-key")) == ("Bearer t", None)
    assert sent(AnthropicClient("m", api_key=lambda: "sk-ant-api03")).headers["x-api-key"]


@pytest.mark.parametrize("function", [lambda: None, lambda: "hush\r\nX: y", lambda: {}["hush"]])
def test_a_key_function_that_fails(provider_server, function):
    with pytest.raises(ProviderError, match="api_key function") as caught:
        provider_server.client(api_key=function).chat(hello())
    assert (caught.value.kind, provider_server.requests) == ("auth", [])
    assert "hush" not in str(caught.value)
