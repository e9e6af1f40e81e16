"""Bedrock and Vertex. No test runs a default credential chain, which would call a metadata host."""

import datetime
import json
import re
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import anthropic
import boto3
import botocore.session
import google.auth
import google.auth.credentials
import google.auth.exceptions
import openai
import pytest
import responses
from botocore.credentials import Credentials, DeferredRefreshableCredentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2 import service_account

from agents_sync import Agent, ConfigurationError, ProviderError, RunCancelledError
from agents_sync.model import CancelToken
from agents_sync.providers import AnthropicClient, client_for
from agents_sync.providers.clouds import common
from support.clouds import REGION, Bedrock, Vertex
from support.provider_server import Call, HttpError, Think
from support.waiting import PATIENCE
from tests.providers.frames import hello
from tests.providers.test_settings import sent

AWS = Credentials("AKIA1", "first-secret", "first-session-token")
CLAUDE = "bedrock:anthropic.claude-sonnet-5"
ON_VERTEX = {"region": "eu", "project": "shop"}


class Login(google.auth.credentials.Credentials):
    """Google's credentials, whose n-th token is "token-n". `before` runs in each refresh."""

    def __init__(self, before=lambda: None):
        super().__init__()
        self.before, self.refreshes = before, 0

    def refresh(self, request):
        self.before()
        self.refreshes += 1
        self.token, self.expiry = f"token-{self.refreshes}", None


@pytest.fixture(autouse=True)
def found(monkeypatch, tmp_path):
    """Stands in for both default chains. `found.asked` counts the searches."""

    class Found:
        aws, google, project, asked = None, None, None, 0

    def aws(session):
        if session._credentials is not None:
            return session._credentials
        Found.asked += 1
        return Found.aws

    def default(scopes):
        Found.asked += 1
        if Found.google is None:
            raise google.auth.exceptions.DefaultCredentialsError("They were not found.")
        return Found.google, Found.project

    monkeypatch.setattr(botocore.session.Session, "get_credentials", aws)
    monkeypatch.setattr(google.auth, "default", default)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setattr(CancelToken, "sleep", lambda self, seconds: None)
    return Found


@pytest.fixture
def bedrock():
    with Bedrock(lambda request: ["Hi."]) as server:
        yield server


@pytest.fixture
def vertex():
    with Vertex(lambda request: ["Hi."]) as server:
        yield server


def look() -> str:
    return "Seen."


def run_a_turn(server, client, streaming):
    server.reply(Think("Hm."), Call("look", {}))
    assert Agent("a", model=client, tools=[look], streaming=streaming).invoke("Go.") == "Hi."
    assert server.refusals == []


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("signing", [{"credentials": AWS}, {"api_key": Bedrock.key}])
@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("anthropic.claude-sonnet-5", "/anthropic/v1/messages"),
        ("openai.gpt-5.6-luna", "/openai/v1/responses"),
        ("openai.gpt-oss-120b", "/v1/chat/completions"),
    ],
)
def test_a_turn_on_bedrock(bedrock, model, path, signing, streaming):
    client = client_for(f"bedrock:{model}", bedrock.url, region=REGION, **signing)
    run_a_turn(bedrock, client, streaming)
    assert (client.provider, bedrock.requests[1].path) == ("aws.bedrock", path)


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("model", ["claude-sonnet-4-5@20250929", "gemini-3.5-flash", "meta/llama"])
def test_a_turn_on_vertex(vertex, model, streaming):
    client = client_for(f"vertex:{model}", vertex.url, credentials=Login(), **ON_VERTEX)
    run_a_turn(vertex, client, streaming)
    assert ("thought_signature" in json.dumps(vertex.requests[1].body)) == ("gemini" in model)


def test_a_query_in_the_address_is_signed(bedrock):
    client = client_for(CLAUDE, f"{bedrock.url}?b=x%20y&a=", region=REGION, credentials=AWS)
    assert client.chat(hello()).message.text == "Hi."


def test_bedrock_gets_what_the_official_sdks_send(bedrock):
    from openai.providers import bedrock as openai_bedrock  # Older releases lack it.

    message = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    with anthropic.AnthropicBedrockMantle(
        aws_access_key=AWS.access_key,
        aws_secret_key=AWS.secret_key,
        aws_session_token=AWS.token,
        aws_region=REGION,
        base_url=f"{bedrock.url}/anthropic",
    ) as sdk:
        sdk.messages.create(model=CLAUDE[8:], max_tokens=9, messages=[message], stream=False)
    client_for(CLAUDE, str(sdk.base_url), region=REGION, credentials=AWS, max_tokens=9).chat(
        hello()
    )
    provider = openai_bedrock(
        access_key_id=AWS.access_key,
        secret_access_key=AWS.secret_key,
        session_token=AWS.token,
        region=REGION,
        base_url=f"{bedrock.url}/openai/v1",
    )
    with openai.OpenAI(provider=provider) as sdk:
        sdk.responses.create(
            model="openai.gpt-5.6",
            input=[{"role": "user", "content": "Hello"}],
            include=["reasoning.encrypted_content"],
            store=False,
            stream=False,
        )
    session = boto3.Session(AWS.access_key, AWS.secret_key, AWS.token, REGION)
    client_for("bedrock:openai.gpt-5.6", str(sdk.base_url), credentials=session).chat(hello())
    requests = [(each.path, each.body) for each in bedrock.requests]
    assert (requests[1::2], bedrock.refusals) == (requests[::2], [])


@pytest.mark.parametrize("stream", [True, False])
def test_vertex_gets_what_the_official_sdk_sends(vertex, stream):
    model, message = (
        "claude-x@2026",
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    )
    with anthropic.AnthropicVertex(
        region="eu", project_id="shop", access_token="token-1", base_url=f"{vertex.url}/v1"
    ) as sdk:
        list(sdk.messages.create(model=model, max_tokens=9, messages=[message], stream=stream))
    ours = client_for(
        f"vertex:{model}", str(sdk.base_url), api_key="token-1", max_tokens=9, **ON_VERTEX
    )
    list(ours.chat_stream(hello())) if stream else ours.chat(hello())
    theirs, ours = vertex.requests
    assert (ours.path, vertex.refusals) == (theirs.path, [])
    assert ours.body == theirs.body | {"anthropic_version": "vertex-2023-10-16"}


@pytest.mark.parametrize("region", ["global", "eu", "us-east5"])
def test_vertexs_hosts_are_the_official_sdks(region):
    with anthropic.AnthropicVertex(region=region, access_token="t") as sdk:
        client = client_for("vertex:claude-x", region=region, project="p", api_key="t")
        assert sent(client).url.startswith(f"{sdk.base_url}projects/p/locations/{region}/")


def test_the_environment_gives_bedrocks_region_and_key(monkeypatch, found):
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "paid")
    request = sent(client_for(CLAUDE))
    assert request.url == f"https://bedrock-mantle.{REGION}.api.aws/anthropic/v1/messages"
    assert (request.headers["Authorization"], found.asked) == ("Bearer paid", 0)


def test_the_profile_gives_bedrocks_region(monkeypatch, tmp_path, found):
    (tmp_path / "config").write_text("[profile work]\nregion = eu-north-1\n")
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert "bedrock-mantle.eu-north-1.api.aws" in repr(client_for(CLAUDE))
    assert found.asked == 0
    monkeypatch.setenv("AWS_PROFILE", "home")
    with pytest.raises(ConfigurationError, match="home.*Check AWS_PROFILE"):
        client_for(CLAUDE)


def test_a_role_is_found_once_on_first_use(monkeypatch, bedrock, found):
    monkeypatch.setenv("AWS_DEFAULT_REGION", REGION)
    monkeypatch.setenv("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", f"{bedrock.url}/anthropic")
    found.aws, client = AWS, client_for(CLAUDE)
    assert found.asked == 0
    assert [client.chat(hello()).message.text for _ in range(2)] == ["Hi."] * 2
    assert found.asked == 1


def test_googles_login_gives_the_project_and_who_pays(monkeypatch, vertex, found):
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "eu")
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", vertex.url)
    found.google = Login()
    found.google._quota_project_id = "payer"
    with pytest.raises(ProviderError, match="name no project. Set GOOGLE_CLOUD_PROJECT"):
        client_for("vertex:gemini-x").chat(hello())
    found.project = "shop"
    client_for("vertex:gemini-x").chat(hello())
    assert vertex.requests[0].headers["x-goog-user-project"] == "payer"


@pytest.mark.parametrize("key", ["", "paid"])
def test_the_environments_credentials_go_to_no_other_server(
    monkeypatch, bedrock, vertex, found, key
):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", key)
    found.aws, found.google = AWS, Login()
    for server, client in [
        (bedrock, client_for(CLAUDE, bedrock.url, region=REGION)),
        (vertex, client_for("vertex:claude-x", vertex.url, **ON_VERTEX)),
    ]:
        with pytest.raises(ProviderError, match="Pass api_key="):
            client.chat(hello())
        assert (server.requests[0].headers["authorization"], found.asked) == (None, 0)


@pytest.mark.parametrize(
    ("spec", "place", "said"),
    [
        (CLAUDE, {"region": REGION}, "Unable to locate credentials. Set AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex:claude-x", ON_VERTEX, "They were not found. Run `gcloud auth"),
    ],
)
def test_missing_credentials(spec, place, said):
    with responses.RequestsMock(), pytest.raises(ProviderError, match=said) as caught:
        client_for(spec, **place).chat(hello())
    assert caught.value.kind == "auth"


def test_a_refused_signature_gives_no_secret_away(bedrock, caplog):
    wrong = Credentials("AKIA1", "wrong-secret", AWS.token)
    with pytest.raises(ProviderError, match="does not match.*credentials are current") as caught:
        client_for(CLAUDE, bedrock.url, region=REGION, credentials=wrong).chat(hello())
    assert caught.value.kind == "auth"
    assert not re.search(
        "wrong-secret|session-token", "".join(traceback.format_exception(caught.value))
    )


def test_a_model_that_is_not_served(bedrock, vertex):
    with pytest.raises(ProviderError, match="does not exist.*only on the Converse"):
        client_for("bedrock:us.amazon.nova-pro-v1:0", bedrock.url, api_key=Bedrock.key).chat(
            hello()
        )
    vertex.rules.models = ()
    with pytest.raises(ProviderError, match="serves it in eu.*Model Garden"):
        client_for("vertex:claude-x", vertex.url, api_key="token-1", **ON_VERTEX).chat(hello())


@pytest.mark.parametrize(
    ("spec", "options", "said"),
    [
        (CLAUDE, {}, "Set AWS_REGION"),
        (CLAUDE, {"region": "Ireland"}, "such as us-east-1"),
        (CLAUDE, {"region": REGION, "credentials": ("a", "hush")}, "must be a boto3 Session"),
        (CLAUDE, {"region": REGION, "credentials": AWS, "api_key": "hush"}, "not both"),
        (CLAUDE, {"project": "p"}, "only for Vertex"),
        ("vertex:m", {}, "Set GOOGLE_CLOUD_LOCATION"),
        ("vertex:m", {"region": "example.com/"}, "such as global"),
        ("vertex:m", {"region": "eu", "api_key": "hush"}, "Set GOOGLE_CLOUD_PROJECT"),
        ("vertex:m", {**ON_VERTEX, "credentials": "hush.json"}, "google-auth's Credentials"),
        ("ollama:m", {"region": "eu"}, "only for Bedrock and Vertex"),
    ],
)
def test_a_bad_setting(spec, options, said):
    with pytest.raises(ConfigurationError, match=said) as caught:
        client_for(spec, **options)
    assert "hush" not in str(caught.value)


def test_a_region_needs_a_cloud():
    with pytest.raises(ConfigurationError, match="only for Bedrock and Vertex"):
        AnthropicClient("m", api_key="k", region="eu")


@pytest.mark.parametrize(("spec", "extra"), [(CLAUDE, "aws"), ("vertex:m", "google")])
def test_a_missing_extra_is_named(monkeypatch, spec, extra):
    monkeypatch.setattr(common, "find_spec", lambda name: None)
    with pytest.raises(ConfigurationError, match=rf"\[{extra}\]"):
        client_for(spec, region=REGION)


def test_each_retry_is_signed_again(bedrock):
    bedrock.secrets["AKIA2"] = ("second-secret", "second-token")
    keys = iter(bedrock.secrets.items())

    def assume_role():
        name, (secret, token) = next(keys)
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=1)
        return {"access_key": name, "secret_key": secret, "token": token, "expiry_time": str(soon)}

    bedrock.reply(HttpError(503))
    role = DeferredRefreshableCredentials(assume_role, "test")
    client_for(CLAUDE, bedrock.url, region=REGION, credentials=role).chat(hello())
    tokens = [each.headers["x-amz-security-token"] for each in bedrock.requests]
    assert (tokens, bedrock.refusals) == (["first-session-token", "second-token"], [])


def test_a_token_is_renewed_once_for_all_threads(vertex, monkeypatch):
    waiting = threading.Semaphore(0)
    watch = common.on_cancel_inline
    monkeypatch.setattr(common, "on_cancel_inline", lambda *a: (waiting.release(), watch(*a))[1])
    login = Login(lambda: [waiting.acquire(timeout=PATIENCE) for _ in range(8)])
    client = client_for("vertex:claude-x", vertex.url, credentials=login, **ON_VERTEX)
    for number in (1, 2):
        vertex.tokens = {f"token-{number}"}
        with ThreadPoolExecutor(8) as pool:
            assert len(list(pool.map(client.chat, [hello()] * 8))) == 8
        assert login.refreshes == number
        login.expiry = datetime.datetime(2000, 1, 1)


def test_a_cancel_does_not_wait_for_a_token_or_fail_the_others(vertex):
    began, go_on = threading.Event(), threading.Event()
    login = Login(lambda: (began.set(), go_on.wait(PATIENCE)))
    agent = Agent(
        "a", model=client_for("vertex:claude-x", vertex.url, credentials=login, **ON_VERTEX)
    )
    with ThreadPoolExecutor(2) as pool:
        session = agent.session("Go.")
        stopped = pool.submit(session.result)
        assert began.wait(PATIENCE)
        other = pool.submit(agent.invoke, "Go.")
        session.cancel()
        assert isinstance(stopped.exception(PATIENCE), RunCancelledError)
        assert login.refreshes == 0
        go_on.set()
        assert (other.result(PATIENCE), login.refreshes) == ("Hi.", 1)


def test_a_token_server_that_is_down_is_tried_again(vertex):
    errors = [google.auth.exceptions.TransportError("No route.")]

    def fail_once():
        if errors:
            raise errors.pop()

    client = client_for("vertex:claude-x", vertex.url, credentials=Login(fail_once), **ON_VERTEX)
    assert client.chat(hello()).message.text == "Hi."


def test_a_service_account_gets_its_scope_and_project():
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    uri = "http://127.0.0.1:1/token"
    info = {
        "client_email": "a@example.com",
        "private_key": key,
        "token_uri": uri,
        "project_id": "p",
    }
    account = service_account.Credentials.from_service_account_info(info)
    client = client_for("vertex:gemini-x", "http://127.0.0.1:1", credentials=account, region="eu")
    with responses.RequestsMock() as mock:
        mock.post(uri, status=400, json={"error": "invalid_grant", "error_description": "Revoked."})
        mock.post(uri, json={"access_token": "fresh", "expires_in": 3600})
        model = mock.post(re.compile(".*/projects/p/"), json={"choices": [{"message": {}}]})
        with pytest.raises(ProviderError, match="invalid_grant: Revoked.*gcloud auth"):
            client.chat(hello())
        client.chat(hello())
        assert model.calls[0].request.headers["Authorization"] == "Bearer fresh"


@pytest.mark.parametrize(
    ("spec", "listed"),
    [
        (CLAUDE, CLAUDE),
        ("bedrock:anthropic.claude-haiku-4-5", "bedrock:anthropic.claude-haiku-4-5-20251001"),
        ("bedrock:openai.gpt-oss-120b", "bedrock:openai.gpt-oss-120b-1:0"),
        ("vertex:google/gemini-2.5-flash", "vertex:gemini-2.5-flash"),
    ],
)
def test_list_prices_are_the_clouds_own(spec, listed):
    place = ON_VERTEX if spec.startswith("vertex") else {"region": REGION}
    prices = [client_for(each, api_key="k", price="auto", **place).price for each in (spec, listed)]
    assert prices[0].output == prices[1].output > 0


def test_nothing_is_imported_until_it_is_used():
    program = """
import sys
from agents_sync.providers import client_for
client_for("anthropic:m", api_key="k"), client_for("openai:m", api_key="k")
assert "agents_sync.providers.clouds" not in sys.modules
client_for("bedrock:m", region="us-east-1"), client_for("vertex:m", region="eu")
assert not {"botocore", "google.auth"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
