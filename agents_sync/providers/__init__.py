"""Clients for OpenAI and compatible servers, Anthropic and Ollama. They start no thread."""

from typing import TYPE_CHECKING, Any, Unpack

from agents_sync.errors import ConfigurationError
from agents_sync.lazy import lazy_names
from agents_sync.model import ModelClient
from agents_sync.providers.client import Options
from agents_sync.providers.openai.servers import SERVICES

_client_class = lazy_names(
    __name__,
    AnthropicClient="anthropic.client",
    OllamaClient="ollama",
    OpenAIClient="openai.client",
)

if TYPE_CHECKING:
    from agents_sync.providers.anthropic.client import AnthropicClient
    from agents_sync.providers.ollama import OllamaClient
    from agents_sync.providers.openai.client import OpenAIClient
else:
    __getattr__ = _client_class

__all__ = ["AnthropicClient", "OllamaClient", "OpenAIClient", "client_for"]

#: For each provider: its client's class, and the arguments that select the provider.
_CLIENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "openai": ("OpenAIClient", {}),
    "anthropic": ("AnthropicClient", {}),
    "ollama": ("OllamaClient", {}),
    "openai-responses": ("OpenAIClient", {"api": "responses"}),
    **{name: ("OpenAIClient", {"service": name}) for name in SERVICES if name != "openai"},
}


def client_for(spec: str, base_url: str | None = None, **options: Unpack[Options]) -> ModelClient:
    """The client for a string such as "openai:MODEL", "anthropic:MODEL" or "groq:MODEL".

    Its key, and its address unless `base_url` is given, come from the environment. `options` are
    those that every client takes, such as `price`.
    """
    provider, _, model = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    known = _CLIENTS.get(provider.strip().lower())
    if known is None or not model.strip():
        raise ConfigurationError(
            f"{spec!r} does not name a provider and a model. "
            'Write "openai:MODEL", "anthropic:MODEL" or "ollama:MODEL". '
            f"The other providers are {', '.join(list(_CLIENTS)[3:])}."
        )
    name, selection = known
    client: ModelClient = _client_class(name)(model, base_url=base_url, **selection, **options)
    return client
