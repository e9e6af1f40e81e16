"""`price="auto"`: list prices from the data that genai-prices ships. Nothing is fetched."""

import re
from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

from agents_sync.errors import ConfigurationError
from agents_sync.events import Usage
from agents_sync.frozen import frozen
from agents_sync.model import Price

#: genai-prices' names for the clouds.
_CLOUDS = {"aws.bedrock": "aws", "gcp.vertex_ai": "google"}


@frozen(slots=True)
class _ListPrice(Price):
    """The fields are the base rates. `of` also applies tiers, such as one for long prompts."""

    cost: Callable[[Usage], float] = field(kw_only=True, repr=False, compare=False)

    def of(self, usage: Usage) -> float:
        return self.cost(usage) + usage.web_searches * self.web_search / 1000


def list_price(model: str, url: str, maker: str, *, hour_cache: bool = False) -> Price | None:
    """The price in US dollars at the service at `url`, or `None` if it is not known.

    An unknown address is taken for a gateway to `maker`.
    """
    try:
        import genai_prices
    except ImportError as error:
        raise ConfigurationError(
            'price="auto" needs genai-prices, which the prices extra installs.'
        ) from error

    model = _listed_name(model, maker)

    def cost(service: dict[str, Any], usage: Usage) -> float:
        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=usage.cache_write_tokens if hour_cache else None,
        )
        return float(genai_prices.calc_price(counts, model, **service).total_price)

    thousands = (
        Usage(input_tokens=1000),
        Usage(output_tokens=1000),
        Usage(input_tokens=1000, cached_tokens=1000),
        Usage(input_tokens=1000, cache_write_tokens=1000),
    )
    for service in ({"provider_api_url": url}, {"provider_id": _CLOUDS.get(maker, maker)}):
        try:
            rates = [round(cost(service, usage) * 1000, 9) for usage in thousands]
        except LookupError:
            continue
        return _ListPrice(*rates, cost=partial(cost, service))
    return None


def _listed_name(model: str, maker: str) -> str:
    """A cloud's model as the price list names it. On Bedrock, that name has a date or a version."""
    if maker != "aws.bedrock":
        return model.removeprefix("google/") if maker in _CLOUDS else model
    from genai_prices.data_snapshot import get_snapshot

    versioned = re.compile(rf"(?:regional\.)?({re.escape(model)}(?:-\d{{8}})?-v?\d+:\d+)")
    listed = [each.id for aws in get_snapshot().providers if aws.id == "aws" for each in aws.models]
    return max([found[1] for found in map(versioned.fullmatch, listed) if found], default=model)
