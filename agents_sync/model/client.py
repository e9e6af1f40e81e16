"""`ModelClient`, the interface between an agent and a provider, and the request that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import field
from functools import cached_property
from typing import Any

from agents_sync.errors import ConfigurationError
from agents_sync.events import Usage
from agents_sync.frozen import frozen
from agents_sync.model.cancel import CancelToken
from agents_sync.model.chunks import LlmChunk, LlmResponse, to_chunks
from agents_sync.model.files import File
from agents_sync.model.messages import Message
from agents_sync.model.sizes import text_tokens
from agents_sync.model.web_search import WebSearch


@frozen()
class ToolSpec:
    """A tool as the model sees it: its name, its description and its JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]

    @cached_property
    def _tokens(self) -> int:
        """About how many tokens it adds to a request."""
        return text_tokens(repr((self.name, self.description, self.parameters)))


@frozen(slots=True)
class LlmRequest:
    """One model call.

    `output_schema` is a JSON Schema with an object at its root. With `allow_tools` false the
    model must answer now; `tools` are still listed, since earlier messages may name them.
    `tool_choice` names one of `tools` that the reply must call. A client forces that call, or
    else asks for it in words. `web_search` lets the model use its provider's search.

    A client that blocks should stop when `cancel` is cancelled. With `retries` false the caller
    repeats a failed call itself, so the client must not.
    """

    messages: tuple[Message, ...]
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    allow_tools: bool = True
    cancel: CancelToken = field(default_factory=CancelToken, compare=False, repr=False)
    tool_choice: str | None = field(default=None, kw_only=True)
    web_search: WebSearch | None = field(default=None, kw_only=True)
    retries: bool = field(default=True, kw_only=True, compare=False, repr=False)


@frozen(slots=True)
class Price:
    """The cost of a million tokens, in any one currency.

    `cached_input` is for tokens read from the prompt cache, and `cache_write` for tokens written
    to it. Both default to `input`. `web_search` is the cost of a thousand searches, and defaults
    to OpenAI's and Anthropic's list price in US dollars.
    """

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None
    web_search: float = field(default=10, kw_only=True)

    def __post_init__(self) -> None:
        rates = [self.input, self.output, self.cached_input or 0, self.cache_write or 0]
        for rate in (*rates, self.web_search):
            if not (isinstance(rate, int | float) and 0 <= rate < 1e18):
                raise ConfigurationError(f"A Price's rates are floats from 0; not {rate!r}.")

    def of(self, usage: Usage) -> float:
        """The cost of `usage` at this price."""
        cached = self.input if self.cached_input is None else self.cached_input
        written = self.input if self.cache_write is None else self.cache_write
        uncached = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        return (
            uncached * self.input
            + usage.cache_write_tokens * written
            + usage.cached_tokens * cached
            + usage.output_tokens * self.output
            + usage.web_searches * self.web_search * 1000
        ) / 1e6


class ModelClient(ABC):
    """A model. Only `chat` is needed. Any number of threads may call one client at once."""

    #: The service's name, the model's name and its server's address, for events and traces.
    provider: str = ""
    model: str = ""
    server: str = ""
    port: int | None = None
    price: Price | None = None
    #: The most tokens that a reply may have, if that is known.
    _max_tokens: int | None = None

    @cached_property
    def _auto_price(self) -> Price | None:
        """What `price="auto"` would give. A limit on cost uses it if there is no `price`."""
        return self._list_price()

    def _list_price(self) -> Price | None:
        return None

    @abstractmethod
    def chat(self, request: LlmRequest) -> LlmResponse:
        """Block until the whole reply is there."""

    def check_file(self, file: File) -> None:  # noqa: B027 - most clients need not override it
        """Raise `InputError` if this model cannot be sent such a file. It must not block."""

    def check_web_search(self) -> None:
        """Raise `ConfigurationError` unless this client obeys `LlmRequest.web_search`."""
        raise ConfigurationError(
            f"{self.model or type(self).__name__!r} has no web search of its own. WebSearch() "
            "needs OpenAI's Responses API, or Claude anywhere but on Bedrock. Use such a model, or "
            "give the agent a tool that searches."
        )

    def chat_stream(self, request: LlmRequest) -> Iterator[LlmChunk]:
        """Yield the reply as it comes, an `EndChunk` last. A generator left early is closed."""
        yield from to_chunks(self.chat(request))
