"""Google's Vertex AI, which speaks Messages for Claude and Chat Completions for other models."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import SplitResult, quote

from agents_sync.errors import ConfigurationError
from agents_sync.providers.clouds.common import (
    Cloud,
    RenewingSigner,
    check_installed,
    check_one_kind,
)
from agents_sync.providers.faults import Fault
from agents_sync.providers.http.credentials import ApiKey, Endpoint, bearer, checked_key, is_trusted
from agents_sync.providers.settings import check_type, checked_url, variable

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
#: Stands in the URL for a project that only the environment's credentials can name.
_UNKNOWN_PROJECT = "PROJECT"
_NAME_A_PROJECT = "Set GOOGLE_CLOUD_PROJECT, or pass project=."


def vertex(
    model: str,
    is_claude: bool,
    base_url: str | None,
    api_key: ApiKey | None,
    credentials: Any = None,
    region: str | None = None,
    project: str | None = None,
) -> Cloud:
    """The model's endpoint on Vertex, from these arguments or else the environment."""
    check_one_kind(api_key, credentials)
    check_type("project", project, str, "a project's id")
    region = region or variable(*["CLOUD_ML_REGION"] * is_claude, "GOOGLE_CLOUD_LOCATION")
    if not isinstance(region, str) or not re.fullmatch(r"[a-z0-9-]+", region := region.strip()):
        raise ConfigurationError(
            f"Vertex needs a region such as global, eu or us-east5, not {region!r}. "
            "Set GOOGLE_CLOUD_LOCATION, or pass region=."
        )
    source = "ANTHROPIC_VERTEX_BASE_URL" if is_claude else "GOOGLE_VERTEX_BASE_URL"
    named = variable(source)
    if base_url is None:
        base = checked_url(source, named or f"https://{_host(region)}")
    else:
        base = checked_url("base_url", base_url)

    key = checked_key(api_key)
    trusted = is_trusted(base, [_host(region), _host("global")], named)
    uses_environment = trusted and api_key is None and credentials is None
    signer = _Signer(credentials) if credentials is not None or uses_environment else None
    project = (
        project
        or variable(*["ANTHROPIC_VERTEX_PROJECT_ID"] * is_claude, "GOOGLE_CLOUD_PROJECT")
        or getattr(credentials, "project_id", None)
    )
    if not (project or uses_environment):
        raise ConfigurationError(f"Vertex needs a project. {_NAME_A_PROJECT}")

    root = base.path.removesuffix("/v1")
    place = f"projects/{_segment(project or _UNKNOWN_PROJECT)}/locations/{region}"
    tail = f"publishers/anthropic/models/{_segment(model)}" if is_claude else "endpoints/openapi"
    endpoint = Endpoint(
        base._replace(path=f"{root}/v1/{place}/{tail}"),
        key,
        "",
        signer=signer,
        if_down=f"Check the region ({region}) and the address.",
        if_not_found=(
            f"Check the model's name, that Vertex serves it in {region}, and that the project has "
            "enabled it in Model Garden. Name a model of another maker as MAKER/MODEL."
        ),
    )
    name = model if is_claude or "/" in model else f"google/{model}"
    return Cloud("gcp.vertex_ai", endpoint, name, "gemini" if "google/gemini" in name else None)


def _host(region: str) -> str:
    if region in ("us", "eu"):
        return f"aiplatform.{region}.rep.googleapis.com"
    return f"{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"


def _segment(name: str) -> str:
    return quote(name.strip(), safe="@:")


class _Signer(RenewingSigner[str]):
    """Adds the token of google-auth's credentials: those given, or else those that it finds."""

    remedy = "Run `gcloud auth application-default login`, or pass credentials=."

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._project: str | None = None
        if given is None:
            check_installed("google.auth", "google", "pass an access token as api_key=")
        elif not hasattr(given, "refresh"):
            raise ConfigurationError(
                f"credentials must be google-auth's Credentials, not {type(given).__name__}."
            )
        needs_scopes = getattr(given, "requires_scopes", False)
        self._credentials = given.with_scopes(_SCOPES) if needs_scopes else given

    def current(self) -> str | None:
        found = self._credentials
        return found.token if found is not None and found.valid else None

    def renew(self) -> str:
        if self._credentials is None:
            found, self._project = import_module("google.auth").default(scopes=_SCOPES)
            self._credentials = found
        if not self._credentials.valid:
            transport = import_module("google.auth.transport.requests").Request()
            with transport.session:
                self._credentials.refresh(transport)
        return str(self._credentials.token)

    def sign(
        self, credentials: str, url: SplitResult, body: bytes
    ) -> tuple[str, Mapping[str, str]]:
        path, unknown = url.path, f"/projects/{_UNKNOWN_PROJECT}/"
        if unknown in path:
            if not self._project:
                what = "was not called, since the credentials name no project"
                raise Fault(what, remedy=_NAME_A_PROJECT, kind="auth")
            path = path.replace(unknown, f"/projects/{_segment(self._project)}/")
        headers = bearer(credentials)
        if payer := self._credentials.quota_project_id:
            headers["x-goog-user-project"] = payer
        return url._replace(path=path).geturl(), headers
