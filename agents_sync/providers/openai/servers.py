"""Where an OpenAI client's requests go, and how the known services differ."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import SplitResult, quote, unquote

from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.providers.history import CALL_ID
from agents_sync.providers.http.credentials import (
    ApiKey,
    Endpoint,
    bearer,
    checked_key,
    is_trusted,
    is_within,
    missing_key,
)
from agents_sync.providers.settings import checked_url, variable, with_path

if TYPE_CHECKING:
    from agents_sync.providers.clouds import Cloud


@frozen(slots=True)
class Dialect:
    """How a service differs. The defaults suit an unknown server, such as vLLM or llama.cpp."""

    #: The service's name in OpenTelemetry's conventions.
    provider: str = "openai"
    base_url: str = ""
    domains: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    address_variable: str = ""
    limit_field: str = "max_tokens"
    call_id: re.Pattern[str] = CALL_ID
    strict_tools: bool = False
    asks_for_usage: bool = True
    takes_schema: bool = True
    #: The server puts the output schema in the model's prompt, and can call tools beside it.
    native_schemas: bool = False
    takes_reasoning: bool = True
    takes_user_after_tool: bool = True
    needs_reasoning: bool = False
    needs_signature: bool = False
    #: The type of part that carries a PDF in Chat Completions, if any does.
    pdf_part: Literal["file", "image_url", "document_url"] | None = "file"
    #: If Chat Completions takes no PDF, whether the service's Responses API takes a PDF.
    pdf_on_responses: bool = False
    #: Whether the Responses API has a web search. It is `None` for an unknown server.
    searches: bool | None = False


_OPENAI = Dialect(
    "openai",
    "https://api.openai.com/v1",
    ("api.openai.com",),
    ("OPENAI_API_KEY",),
    address_variable="OPENAI_BASE_URL",
    limit_field="max_completion_tokens",
    strict_tools=True,
    searches=True,
    native_schemas=True,
)
_AZURE = replace(
    _OPENAI,
    provider="azure.ai.openai",
    base_url="",
    domains=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
    key_variables=("AZURE_OPENAI_API_KEY",),
    address_variable="AZURE_OPENAI_ENDPOINT",
    pdf_part=None,
    pdf_on_responses=True,
)
SERVICES = {
    "openai": _OPENAI,
    "azure": _AZURE,
    "gemini": Dialect(
        "gcp.gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("generativelanguage.googleapis.com",),
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        native_schemas=True,
        takes_reasoning=False,
        needs_signature=True,
        pdf_part="image_url",
    ),
    "openrouter": Dialect(
        "openrouter", "https://openrouter.ai/api/v1", ("openrouter.ai",), ("OPENROUTER_API_KEY",)
    ),
    "groq": Dialect(
        "groq",
        "https://api.groq.com/openai/v1",
        ("api.groq.com",),
        ("GROQ_API_KEY",),
        asks_for_usage=False,
        takes_reasoning=False,
        pdf_part=None,
    ),
    "mistral": Dialect(
        "mistral_ai",
        "https://api.mistral.ai/v1",
        ("api.mistral.ai",),
        ("MISTRAL_API_KEY",),
        call_id=re.compile(r"[A-Za-z0-9]{9}"),
        asks_for_usage=False,
        takes_user_after_tool=False,
        pdf_part="document_url",
    ),
    "deepseek": Dialect(
        "deepseek",
        "https://api.deepseek.com",
        ("api.deepseek.com",),
        ("DEEPSEEK_API_KEY",),
        takes_schema=False,
        needs_reasoning=True,
        pdf_part=None,
    ),
}


@frozen(slots=True)
class Server:
    """Where one client's requests go."""

    dialect: Dialect
    #: Its URL is that of Chat Completions.
    endpoint: Endpoint
    responses_url: SplitResult
    chat_model: str
    #: The name that the Responses API knows the model by. On Azure it may come from the URL.
    responses_model: str
    #: Whether to begin with the Responses API, as when `base_url` is its own URL.
    names_responses: bool


def in_cloud(cloud: "Cloud") -> Server:
    """The server of a model on Bedrock or Vertex."""
    dialect = SERVICES[cloud.dialect] if cloud.dialect else Dialect()
    base = cloud.endpoint.url
    return Server(
        replace(dialect, provider=cloud.provider, searches=False),
        replace(cloud.endpoint, url=with_path(base, "/chat/completions")),
        with_path(base, "/responses"),
        cloud.model,
        cloud.model,
        cloud.only_responses,
    )


def locate(
    model: str, service: str | None, base_url: str | None, api_key: ApiKey | None, signed: bool
) -> Server:
    """The server that the arguments or the environment name. `signed` requests need no key."""
    source, base = _base(service, base_url, bool(api_key))
    host = base.hostname or ""
    if service:
        dialect = SERVICES[service]
    else:
        known = (each for each in SERVICES.values() if is_within(base, each.domains))
        dialect = next(
            known, _AZURE if source == "AZURE_OPENAI_ENDPOINT" else Dialect(searches=None)
        )

    names = [
        name
        for owner in (dialect, _OPENAI)
        if is_trusted(base, owner.domains, variable(owner.address_variable))
        for name in owner.key_variables
    ]
    key = checked_key(api_key, *dict.fromkeys(names))
    if names and is_within(base, dialect.domains) and not (key or signed):
        raise missing_key(host, names[0])

    headers = {}
    if "OPENAI_API_KEY" in names:
        for header, name in (("organization", "OPENAI_ORG_ID"), ("project", "OPENAI_PROJECT_ID")):
            if value := variable(name):
                headers[f"openai-{header}"] = value

    names_responses = base.path.endswith("/responses")
    base = base._replace(path=re.sub(r"/(responses|chat(/completions)?)$", "", base.path))
    chat_base = responses_base = base
    responses_model = model
    missing = "Check the model's name, and base_url, which for most servers ends in /v1."
    if dialect is _AZURE:
        chat_base, responses_base, responses_model = _on_azure(base, model)
        missing = "On Azure, the model is the name of your deployment. Check it, and the endpoint."
    # On Azure, a function gives Entra tokens, which go in another header than keys do.
    sign = _azure_key if dialect is _AZURE and not callable(key) else bearer
    url = with_path(chat_base, "/chat/completions")
    endpoint = Endpoint(url, key, names[0] if names else "", sign, headers, if_not_found=missing)
    return Server(
        dialect,
        endpoint,
        with_path(responses_base, "/responses"),
        model,
        responses_model,
        names_responses,
    )


def _base(service: str | None, base_url: str | None, has_key: bool) -> tuple[str, SplitResult]:
    """The base URL, and the name of the setting that gave it."""
    if base_url is not None:
        return "base_url", checked_url("base_url", base_url)
    source, default = "OPENAI_BASE_URL", SERVICES[service or "openai"].base_url
    if service == "azure" or not (service or has_key or variable(source, "OPENAI_API_KEY")):
        source = "AZURE_OPENAI_ENDPOINT"
    elif service not in (None, "openai"):
        return "service", checked_url("service", default)
    if not (url := variable(source) or default):
        raise ConfigurationError(
            "Azure needs your resource's address, such as https://NAME.openai.azure.com. "
            f"Set {source}, or pass base_url=."
        )
    return source, checked_url(source, url)


def _azure_key(key: str) -> dict[str, str]:
    return {"api-key": key}


def _on_azure(base: SplitResult, model: str) -> tuple[SplitResult, SplitResult, str]:
    """The base URLs of Chat Completions and of Responses, and the deployment's name."""
    version = variable("OPENAI_API_VERSION")
    query = base.query or (f"api-version={quote(version)}" if version else "")
    if not base.path:
        path = f"/openai/deployments/{quote(model, safe='')}" if query else "/openai/v1"
        base = base._replace(path=path)
    root, is_deployment, deployment = base.path.partition("/deployments/")
    if not is_deployment:
        return base, base, model
    return (
        base._replace(query=query),
        base._replace(path=f"{root}/v1", query=""),
        unquote(deployment),
    )
