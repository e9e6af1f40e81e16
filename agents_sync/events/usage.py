"""Token counts."""

from agents_sync.codec.plain import omitted_if
from agents_sync.frozen import frozen


@frozen(slots=True)
class Usage:
    """The tokens of one model call, or the sum of several.

    `cached_tokens` were read from the provider's prompt cache and `cache_write_tokens` were
    written to it. Both are part of `input_tokens`. `reasoning_tokens` are part of `output_tokens`.
    `web_searches` counts the searches that the provider ran, and bills.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = omitted_if(0)
    web_searches: int = omitted_if(0)

    @property
    def total_tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage | None") -> "Usage":
        if other is None:
            return self
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.web_searches + other.web_searches,
        )
