"""Where a Chat Completions request goes, and how the known servers differ."""

import re
from dataclasses import dataclass
from urllib.parse import SplitResult, quote

from agents_sync.providers.client import Endpoint
from agents_sync.providers.history import CALL_ID
from agents_sync.providers.settings import (
    checked_key,
    checked_url,
    missing_key,
    variable,
    with_path,
)


@dataclass(frozen=True, slots=True)
class Dialect:
    """The defaults suit a server of which nothing is known, such as vLLM or llama.cpp."""

    key_variables: tuple[str, ...] = ()
    limit_field: str = "max_tokens"
    call_id: re.Pattern[str] = CALL_ID
    strict_tools: bool = False
    asks_for_usage: bool = True
    takes_schema: bool = True
    takes_reasoning: bool = True
    takes_user_after_tool: bool = True
    needs_reasoning: bool = False
    needs_signature: bool = False


_OPENAI = Dialect(("OPENAI_API_KEY",), "max_completion_tokens", strict_tools=True)
_AZURE = Dialect(("AZURE_OPENAI_API_KEY",), "max_completion_tokens", strict_tools=True)
_BY_DOMAIN = {
    "api.openai.com": _OPENAI,
    "openai.azure.com": _AZURE,
    "cognitiveservices.azure.com": _AZURE,
    "services.ai.azure.com": _AZURE,
    "generativelanguage.googleapis.com": Dialect(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"), takes_reasoning=False, needs_signature=True
    ),
    "api.deepseek.com": Dialect(("DEEPSEEK_API_KEY",), takes_schema=False, needs_reasoning=True),
    "openrouter.ai": Dialect(("OPENROUTER_API_KEY",)),
    "api.groq.com": Dialect(("GROQ_API_KEY",), asks_for_usage=False, takes_reasoning=False),
    "api.mistral.ai": Dialect(
        ("MISTRAL_API_KEY",),
        call_id=re.compile(r"[A-Za-z0-9]{9}"),
        asks_for_usage=False,
        takes_user_after_tool=False,
    ),
}


def locate(
    model: str, base_url: str | None, api_key: str | None, signed: bool
) -> tuple[Endpoint, Dialect]:
    """The server that the arguments or the environment name. `signed` requests need no key."""
    source = "base_url"
    if base_url is None:
        source = "OPENAI_BASE_URL"
        if not (variable(source, "OPENAI_API_KEY") or api_key):
            source = "AZURE_OPENAI_ENDPOINT"
        base_url = variable(source) or "https://api.openai.com/v1"
    base = checked_url(source, base_url)
    host = base.hostname or ""
    known = (d for domain, d in _BY_DOMAIN.items() if f".{host}".endswith(f".{domain}"))
    dialect = next(known, _AZURE if source == "AZURE_OPENAI_ENDPOINT" else Dialect())

    # OpenAI's key goes to another company only if OPENAI_BASE_URL pairs it with that address.
    names = dialect.key_variables
    if not names or source == "OPENAI_BASE_URL":
        names = tuple(dict.fromkeys([*names, "OPENAI_API_KEY"]))
    key = checked_key(api_key, *names)
    if dialect.key_variables and not (key or signed):
        raise missing_key(host, names[0])

    headers = {}
    if key:
        headers = {"api-key": key} if dialect is _AZURE else {"authorization": f"Bearer {key}"}
    if "OPENAI_API_KEY" in names:
        for header, name in (("organization", "OPENAI_ORG_ID"), ("project", "OPENAI_PROJECT_ID")):
            if value := variable(name):
                headers[f"openai-{header}"] = value
    if dialect is _AZURE:
        base = _azure_base(base, model)
    missing = "Check the model's name, and base_url, which for most servers ends in /v1."
    url = with_path(base, "/chat/completions")
    return Endpoint(url, headers, names[0], if_not_found=missing), dialect


def _azure_base(base: SplitResult, model: str) -> SplitResult:
    version = variable("OPENAI_API_VERSION")
    query = base.query or (f"api-version={quote(version)}" if version else "")
    if not base.path:
        path = f"/openai/deployments/{quote(model, safe='')}" if query else "/openai/v1"
        base = base._replace(path=path)
    return base._replace(query=query) if "/deployments/" in base.path else base
