"""The provider's own search. The test server refuses a search that is sent back wrongly."""

import json
from dataclasses import dataclass

import pytest

from agents_sync import (
    Agent,
    Budget,
    BudgetExceededError,
    Cancelled,
    ConfigurationError,
    Fallback,
    KeepRecent,
    Message,
    ModelCallCompleted,
    Price,
    ProviderError,
    Runtime,
    Source,
    Token,
    WebSearch,
    WebSearchFinished,
    WebSearchStarted,
    tool,
)
from agents_sync.model import LlmRequest
from agents_sync.providers import OpenAIClient, client_for
from agents_sync.testing import ScriptedModel
from agents_sync.web.reveal import Reveal, event_json
from support.provider_server import Call, Cite, Finish, Hold, HttpError, Search, Think
from tests.providers.frames import checked, decode, hello, sse

A, B = "https://example.com/a", "https://example.com/b"
SEARCHING = ["openai-responses", "anthropic"]
both = pytest.mark.parametrize("protocol", SEARCHING)


def look() -> str:
    return "Seen."


@pytest.fixture
def server(provider_server):
    provider_server.respond = lambda request: ["Ok."]
    yield provider_server
    assert provider_server.refusals == []


@pytest.fixture
def runtime(tmp_path):
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        yield runtime


@pytest.fixture
def agent_on(server, runtime):
    def make(protocol, **options):
        model = server.client(protocol, price=Price(0, 0, web_search=20))
        return Agent("a", model=model, tools=[look, WebSearch()], runtime=runtime, **options)

    return make


def of(kind, events):
    return [each for each in events if isinstance(each, kind)]


def last_sent(server):
    return json.dumps(server.requests[-1].body["messages"])


@both
@pytest.mark.parametrize("streaming", [True, False])
def test_a_search_has_events_a_cost_and_sources(server, runtime, agent_on, protocol, streaming):
    answer = ["It is ", Cite("dry", B), " and ", Cite("cold", A), Cite(".", B)]
    server.reply("I will look.", Think("Hm."), Search("Oslo", (A, B)), Think("So."), *answer)
    agent = agent_on(protocol, streaming=streaming)
    *events, outcome = agent.session("Weather?", thread_id="t").iter_events()
    assert outcome.output == "I will look.\n\nIt is dry and cold."
    assert "".join(each.text for each in of(Token, events)) == outcome.output * streaming
    [started], [finished] = of(WebSearchStarted, events), of(WebSearchFinished, events)
    assert (finished.search_id, finished.query, finished.error_code) == (
        started.search_id,
        "Oslo",
        "",
    )
    assert finished.urls == ((A, B) if protocol == "anthropic" else ())
    assert "Oslo" not in str(event_json(finished, Reveal()))
    assert event_json(finished, Reveal(arguments=["web_search"]))["query"] == "Oslo"
    assert of(ModelCallCompleted, events)[0].estimated_cost == pytest.approx(0.02)
    assert outcome.usage.web_searches == 1
    reply, quoted = runtime.history("t")[-1], "Quoted." if protocol == "anthropic" else ""
    assert reply.sources == tuple(Source(f"About {url}", url, quoted) for url in (B, A))
    assert Message.from_dict(reply.to_dict()) == reply
    assert agent.invoke("Thanks.", thread_id="t") == "Ok."
    for kept in ("encrypted_index", "web_search_result"):
        assert (kept in last_sent(server)) == (protocol == "anthropic")
    assert "So." in last_sent(server)


@both
def test_the_chunks_add_up_to_the_reply(server, protocol):
    server.reply("One.", Search("a"), Search("b"), Cite("Two."), Search("c"), "Three.")
    reply = checked(server.client(protocol).chat_stream(hello(web_search=WebSearch())))
    assert reply.message.text == "One.\n\nTwo.\n\nThree."
    assert [each.query for each in reply.searches] == ["a", "b", "c"]


@both
def test_it_runs_beside_the_agents_own_tools(server, agent_on, protocol):
    server.reply(Think("Hm."), Search("a"), Think("Now."), Call("look", {}))
    assert agent_on(protocol).invoke("Go.") == "Ok."
    assert "Seen." in last_sent(server)


@both
def test_an_answer_cites_a_tool_and_the_web_in_one_list(server, protocol):
    def look():
        return Source("Our guide", "/guide", "Bring a coat.")

    server.reply(Call("look"))
    server.reply(Search("Oslo", (A,)), "It is ", Cite("cold", A), ". Bring a coat [1].")
    session = Agent("a", model=server.client(protocol), tools=[look, WebSearch()]).session("Go.")
    session.result()
    assert [(each.number, each.url) for each in session.sources] == [(1, "/guide"), (None, A)]
    assert "as in [1]" in last_sent(server)


def test_claude_may_finish_a_search_after_the_agents_tool(server, agent_on):
    server.reply(Search("a", part="use"), Call("look", {}))
    server.reply(Search("a", part="result"), Cite("Dry."))
    agent = agent_on("anthropic")
    events = list(agent.session("Go.", thread_id="t").iter_events())
    assert "server_tool_use" in last_sent(server)
    assert [each.query for each in of(WebSearchStarted | WebSearchFinished, events)] == ["a", "a"]
    agent.invoke("Thanks.", thread_id="t")
    assert "encrypted_index" in last_sent(server)


@both
def test_a_failed_search_is_free_and_the_model_goes_on(server, agent_on, protocol):
    server.reply(Search("a", error="too_many_requests"), "I could not look.")
    agent = agent_on(protocol)
    *events, outcome = agent.session("Go.", thread_id="t").iter_events()
    assert (outcome.output, outcome.usage.web_searches) == ("I could not look.", 0)
    assert [bool(each.error_code) for each in of(WebSearchFinished, events)] == [True]
    assert agent.invoke("Again.", thread_id="t") == "Ok."


FIRST_PART = (Think("Hm."), Search("a"), Cite("Dry."), Search("b", part="use"))
SECOND_PART = (Search("b", (B,), part="result"), Think("So."), Cite("Cold.", B), Cite(" Yes."))


def test_a_paused_reply_is_resumed_and_joined(server, runtime, agent_on):
    server.reply(*FIRST_PART)
    server.reply(*SECOND_PART)
    agent = agent_on("anthropic")
    session = agent.session("Go.", thread_id="t")
    *events, outcome = session.iter_events()
    assert server.requests[1].body["messages"][-1]["content"][-1]["type"] == "server_tool_use"
    assert (outcome.output, outcome.usage.web_searches) == ("Dry.\n\nCold. Yes.", 2)
    assert len(of(WebSearchStarted, events)) == 2
    assert [each.query for each in of(WebSearchFinished, events)] == ["a", "b"]
    _, reply = runtime.history("t")
    assert [each.url for each in reply.sources] == [A, B]
    agent.invoke("Thanks.", thread_id="t")
    assert "Hm." in last_sent(server)
    assert "So." in last_sent(server)


def test_a_steer_during_a_paused_reply_follows_the_whole_reply(server, runtime, agent_on):
    hold = Hold()
    server.reply(hold, *FIRST_PART)
    server.reply(*SECOND_PART)
    session = agent_on("anthropic").session("Go.", thread_id="t")
    session.start()
    assert server.wait_for_request().held.wait(10)
    assert session.steer("In Bergen.")
    hold.event.set()
    assert session.result() == "Ok."
    said = [each.text for each in runtime.history("t")]
    assert said == ["Go.", "Dry.\n\nCold. Yes.", "In Bergen.", "Ok."]


def test_the_first_part_is_not_paid_for_again_after_a_failure(server, agent_on):
    for reply in (FIRST_PART, [HttpError(401)], SECOND_PART):
        server.reply(*reply)
    agent = agent_on("anthropic")
    with pytest.raises(ProviderError):
        agent.invoke("Go.", thread_id="t")
    assert agent.recover("t") == "Dry.\n\nCold. Yes."


def test_text_before_a_pause_does_not_get_round_a_guardrail(server, runtime, agent_on):
    server.reply("SECRET", Search("a", part="use"))
    server.reply(Search("a", part="result"), "A SECRET.")
    agent = agent_on("anthropic", output_guardrails=[lambda text: text.replace("SECRET", "x")])
    assert "".join(agent.session("Go.", thread_id="t").iter_text()) == "A x."
    assert "SECRET" not in repr(runtime.history("t"))


def test_endless_pauses_end_with_the_budget(server, agent_on):
    server.respond = lambda request: [Search(str(len(server.requests)), part="use")]
    agent = agent_on("anthropic", budget=Budget(max_model_calls=3))
    with pytest.raises(BudgetExceededError):
        agent.invoke("Go.", thread_id="t")
    server.reply("Ok.")
    assert agent.invoke("Stop that.", thread_id="t") == "Ok."


@pytest.mark.parametrize(
    ("protocol", "replies", "kept"),
    [
        *[(name, [("Dry.", Search("a", part="use"), Hold())], "Dry.") for name in SEARCHING],
        ("anthropic", [FIRST_PART, (Hold(),)], "Dry."),
        ("anthropic", [(Search("a", part="use"), Call("look", {})), (Hold(),)], ""),
    ],
)
def test_a_stop_in_the_middle_of_a_search(server, runtime, agent_on, protocol, replies, kept):
    for reply in replies:
        server.reply(*reply)
    agent = agent_on(protocol)
    session = agent.session("Go.", thread_id="t")
    for event in session.iter_events():
        if isinstance(event, WebSearchStarted):
            assert server.wait_for_request(len(replies) - 1).held.wait(10)
            session.cancel()
    assert isinstance(event, Cancelled)
    assert runtime.history("t")[-1].text == kept
    assert agent.invoke("Never mind.", thread_id="t") == "Ok."
    assert "server_tool_use" not in last_sent(server)


def test_compaction_leaves_out_the_pages_before_the_answers(server, agent_on):
    agent = agent_on("anthropic", compaction=KeepRecent(1000))
    for url in (A, B):
        server.reply(Think("Hm."), Search(url, (url,)), Think("So."), Cite(f"Seen {url}.", url))
        agent.invoke("Go.", thread_id="t")
    agent.invoke("Thanks.", thread_id="t")
    assert f"Seen {A}." in last_sent(server)
    assert f"About {A}" not in last_sent(server)


@pytest.mark.parametrize("first", SEARCHING)
def test_another_provider_gets_the_answer_alone(server, runtime, agent_on, first, protocol):
    server.reply(Think("Hm."), Search("a"), Cite("Dry."))
    agent_on(first).invoke("Go.", thread_id="t")
    Agent("a", model=server.client(protocol), runtime=runtime).invoke("So?", thread_id="t")
    assert "Dry." in last_sent(server)
    assert (A in last_sent(server)) == (first == protocol == "anthropic")


@both
def test_a_typed_answer_can_follow_a_search(server, agent_on, protocol):
    @dataclass
    class Weather:
        celsius: int

    server.reply(Search("a"), Cite("Seven."))
    server.reply('{"celsius": 7}')
    assert agent_on(protocol, output_type=Weather).invoke("Go.") == Weather(7)
    assert "web_search" in json.dumps(server.requests[0].body["tools"])


def test_its_limits_are_sent(server):
    search = WebSearch(max_uses=2, allowed_domains=[" https://example.com/"])
    for client in (server.client(service="openai"), server.client("anthropic")):
        client.chat(hello(web_search=search))
    gpt, claude = [each.body for each in server.requests]
    domains = {"allowed_domains": ["example.com"]}
    assert (gpt["tools"], gpt["max_tool_calls"]) == (
        [{"type": "web_search", "filters": domains}],
        2,
    )
    assert claude["tools"][0].items() >= (domains | {"max_uses": 2}).items()


def test_openai_bills_searches_but_not_opened_pages():
    output = [
        {"type": "web_search_call", "id": kind, "status": "completed", "action": {"type": kind}}
        for kind in ("search", "open_page")
    ]
    reply = {"output": output, "usage": {"input_tokens": 1}}
    assert decode("openai-responses", sse(reply)).usage.web_searches == 1
    reply["tool_usage"] = {"web_search": {"num_requests": 3}}
    assert decode("openai-responses", sse(reply)).usage.web_searches == 3


def test_list_prices_include_searches(server):
    server.reply(Search("a"), "Ok.", Finish(0, 0))
    client = server.client("anthropic", model="claude-sonnet-4-5", price="auto")
    assert client.price.of(client.chat(hello(web_search=WebSearch())).usage) == 0.01


@pytest.mark.parametrize(
    "make",
    [
        lambda: client_for("ollama:m"),
        lambda: client_for("groq:m", api_key="k"),
        lambda: client_for("openai:m", "http://localhost/v1"),
        lambda: OpenAIClient("m", api_key="k", api="chat"),
        lambda: client_for("bedrock:anthropic.claude-x", region="us-east-1", api_key="k"),
        lambda: client_for("bedrock:openai.gpt-5.6", region="us-east-1", api_key="k"),
    ],
)
def test_a_client_that_has_none_refuses_it(make):
    client, tools = make(), [WebSearch()]
    for refused in [
        lambda: Agent("a", model=client, tools=tools),
        lambda: Agent("a", model=ScriptedModel(), tools=tools, middleware=[Fallback(client)]),
        lambda: Agent("a", model=lambda ctx: client, tools=tools).invoke("Go."),
        lambda: client.chat(LlmRequest((), web_search=WebSearch())),
    ]:
        with pytest.raises(ConfigurationError, match="has no web search"):
            refused()


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        (lambda: [WebSearch], "an instance"),
        (lambda: [WebSearch(), WebSearch()], "twice"),
        (lambda: [WebSearch(), tool(look, name="web_search")], "two tools named"),
        (lambda: [WebSearch(max_uses=0)], "max_uses"),
        (lambda: [WebSearch(allowed_domains="python.org")], "must be a list"),
        (lambda: [WebSearch(allowed_domains=[])], "must name some"),
    ],
)
def test_mistakes(tools, said):
    with pytest.raises(ConfigurationError, match=said):
        Agent("a", model=ScriptedModel(), tools=tools())
