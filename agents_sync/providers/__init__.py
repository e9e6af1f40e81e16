"""Clients for OpenAI and compatible servers, Anthropic and Ollama."""

from typing import TYPE_CHECKING, Any, Unpack

from agents_sync.errors import ConfigurationError
from agents_sync.lazy import lazy_names
from agents_sync.model import ModelClient
from agents_sync.providers.client import CLOUD_NAMES, Options
from agents_sync.providers.http.bodies import present
from agents_sync.providers.http.credentials import ApiKey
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
    **{name: ("OpenAIClient", {"service": name}) for name in CLOUD_NAMES},
}


def client_for(
    spec: str,
    base_url: str | None = None,
    *,
    api_key: ApiKey | None = None,
    credentials: object = None,
    region: str | None = None,
    project: str | None = None,
    **options: Unpack[Options],
) -> ModelClient:
    """The client for a string such as "openai:MODEL", "anthropic:MODEL" or "bedrock:MODEL".

    Whatever is not given comes from the environment. `options` are those that every client takes,
    such as `price`. On Bedrock, `credentials` is a boto3 `Session` or botocore's `Credentials`.
    On Vertex it is google-auth's `Credentials`, `api_key` is an access token, and `project` is the
    project's id. Both clouds need a `region`.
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
    place = present({"credentials": credentials, "region": region, "project": project})
    if selection.get("service") not in CLOUD_NAMES:
        for setting in place:
            raise ConfigurationError(f"{setting}= is only for Bedrock and Vertex.")
    elif "claude" in model.lower():
        name = "AnthropicClient"
    client: ModelClient = _client_class(name)(
        model, base_url=base_url, api_key=api_key, **selection, **place, **options
    )
    return client
