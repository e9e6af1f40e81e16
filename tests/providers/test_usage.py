"""Token counts, prompt caching and prices."""

import sys

import pytest

from agents_sync import Agent, ConfigurationError, ModelCallCompleted, Price, Usage
from agents_sync.providers import AnthropicClient, OllamaClient, OpenAIClient
from support.provider_server import Finish
from tests.providers.frames import decode, delta, hello, sse
from tests.providers.test_requests import URL, sent

USAGE = Usage(1000, 50, cached_tokens=600, reasoning_tokens=30, cache_write_tokens=300)


@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "anthropic"])
@pytest.mark.parametrize("streaming", [True, False])
def test_cache_writes_and_thinking_are_counted_and_priced(provider_server, protocol, streaming):
    finish = Finish(1000, 50, cached_tokens=600, cache_write_tokens=300, reasoning_tokens=30)
    provider_server.reply("Hi.", finish)
    model = provider_server.client(protocol, price=Price(4, 20, cached_input=1, cache_write=5))
    events = list(Agent("a", model=model, streaming=streaming).session("Hi").iter_events())
    [call] = [event for event in events if isinstance(event, ModelCallCompleted)]
    assert (call.usage, events[-1].usage) == (USAGE, USAGE)
    assert call.estimated_cost == pytest.approx((100 * 4 + 600 * 1 + 300 * 5 + 50 * 20) / 1e6)


def test_geminis_thinking_is_only_in_the_total():
    usage = {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}
    assert decode("openai", sse(delta("stop") | {"usage": usage})).usage == Usage(35, 74, 0, 62)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"type": "ephemeral"}),
        ({"cache": False}, None),
        ({"cache": "1H"}, {"type": "ephemeral", "ttl": "1h"}),
        ({"base_url": URL}, None),
        ({"base_url": URL, "cache": True}, {"type": "ephemeral"}),
    ],
)
def test_caching(options, expected):
    assert (
        sent(AnthropicClient("m", api_key="k", **options), hello()).get("cache_control") == expected
    )


def test_auto_prices_come_from_genai_prices():
    def price(model, **options):
        return AnthropicClient(model, api_key="k", price="auto", **options).price

    listed = price("claude-sonnet-4-6")
    assert (listed.input, listed.output, listed.cached_input, listed.cache_write) == (
        3,
        15,
        0.3,
        3.75,
    )
    assert listed.of(USAGE) == pytest.approx(Price(3, 15, 0.3, 3.75).of(USAGE))
    assert price("claude-sonnet-4-6", cache="1h").cache_write == 6
    assert price("claude-sonnet-4-6", base_url=URL) == listed
    assert price("no-such-model") is None
    assert OllamaClient("llama3", price="auto").price is None
    groq = OpenAIClient("llama-3.3-70b-versatile", service="groq", api_key="k", price="auto")
    assert groq.price.input > 0


def test_an_auto_price_has_its_tiers():
    price = OpenAIClient("gpt-6.1-terra", api_key="k", price="auto").price
    assert price.of(Usage(1_000_000)) > price.input


def test_auto_prices_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    with pytest.raises(ConfigurationError, match="prices extra"):
        OllamaClient("m", price="auto")


def test_more_cached_tokens_than_prompt_tokens_cost_no_less_than_nothing():
    counts = {"prompt_tokens": 7, "prompt_tokens_details": {"cached_tokens": 161}}
    usage = decode("openai", sse(delta("stop") | {"usage": counts})).usage
    assert usage.input_tokens == usage.cached_tokens == 161
    assert Price(input=1, output=1, cached_input=0).of(Usage(7, 0, cached_tokens=161)) == 0


def test_claudes_own_compaction_is_counted():
    last = {"input_tokens": 229, "output_tokens": 5}
    first = {"input_tokens": 100, "cache_creation_input_tokens": 55096, "output_tokens": 131}
    counts = last | {"iterations": [first | {"type": "compaction"}, last | {"type": "message"}]}
    usage = decode("anthropic", sse({"type": "message", "content": [], "usage": counts})).usage
    assert usage == Usage(55425, 136, cache_write_tokens=55096)
