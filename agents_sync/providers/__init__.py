"""Clients for OpenAI and compatible servers, Anthropic and Ollama. They start no thread."""

from collections.abc import Callable
from functools import partial
from typing import Unpack

from agents_sync.errors import ConfigurationError
from agents_sync.model import ModelClient
from agents_sync.providers.anthropic import AnthropicClient
from agents_sync.providers.client import Options
from agents_sync.providers.ollama import OllamaClient
from agents_sync.providers.openai import OpenAIClient
from agents_sync.providers.openai_servers import SERVICES

__all__ = ["AnthropicClient", "OllamaClient", "OpenAIClient", "client_for"]

_CLIENTS: dict[str, Callable[..., ModelClient]] = {
    "openai": OpenAIClient,
    "anthropic": AnthropicClient,
    "ollama": OllamaClient,
    "openai-responses": partial(OpenAIClient, api="responses"),
    **{name: partial(OpenAIClient, service=name) for name in SERVICES if name != "openai"},
}


def client_for(spec: str, base_url: str | None = None, **options: Unpack[Options]) -> ModelClient:
    """The client for a string such as "openai:MODEL", "anthropic:MODEL" or "groq:MODEL".

    Its key, and its address unless `base_url` is given, come from the environment. `options` are
    those that every client takes, such as `price`.
    """
    provider, _, model = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    client = _CLIENTS.get(provider.strip().lower())
    if client is None or not model.strip():
        raise ConfigurationError(
            f"{spec!r} does not name a provider and a model. "
            'Write "openai:MODEL", "anthropic:MODEL" or "ollama:MODEL". '
            f"The other providers are {', '.join(list(_CLIENTS)[3:])}."
        )
    return client(model, base_url=base_url, **options)
