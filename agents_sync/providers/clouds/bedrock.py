"""Amazon Bedrock's Mantle endpoint, which speaks Messages, Responses and Chat Completions."""

import hmac
import re
import time
from collections.abc import Mapping
from hashlib import sha256
from importlib import import_module
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote

from agents_sync.errors import ConfigurationError
from agents_sync.providers.clouds.common import (
    Cloud,
    RenewingSigner,
    check_installed,
    check_one_kind,
)
from agents_sync.providers.http.credentials import ApiKey, Endpoint, checked_key, is_trusted
from agents_sync.providers.settings import checked_url, variable

_SERVICE = "bedrock-mantle"
_KEY_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"
_REGION = r"[a-z]{2,8}(?:-[a-z0-9]+)+-\d+"
_NOT_SERVED = (
    "Check that Bedrock's Mantle endpoint serves this model in this region. It takes names with "
    "no date or region, such as anthropic.claude-sonnet-5 or openai.gpt-oss-120b. A model that is "
    "only on the Converse or InvokeModel API cannot be reached."
)


def bedrock(
    model: str,
    is_claude: bool,
    base_url: str | None,
    api_key: ApiKey | None,
    credentials: Any = None,
    region: str | None = None,
    project: str | None = None,
) -> Cloud:
    """The model's endpoint on Bedrock, from these arguments or else the environment."""
    if project is not None:
        raise ConfigurationError("project= is only for Vertex.")
    check_one_kind(api_key, credentials)
    source = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL" if is_claude else "AWS_BEDROCK_BASE_URL"
    named = variable(source)
    base = checked_url("base_url", base_url) if base_url is not None else None
    base = base or (checked_url(source, named) if named else None)
    in_host = base and re.fullmatch(rf"{_SERVICE}\.({_REGION})\.api\.aws", base.hostname or "")
    region = in_host[1] if in_host else region or getattr(credentials, "region_name", None)
    region = region or variable("AWS_REGION", "AWS_DEFAULT_REGION")
    if not region and (base is None or api_key is None):
        region = _region_of_profile()
    base = base or checked_url("region", f"https://{_SERVICE}.{_checked_region(region)}.api.aws")

    trusted = is_trusted(base, [f"{_SERVICE}.{region}.api.aws"], named)
    uses_environment = trusted and api_key is None and credentials is None
    key = checked_key(api_key, _KEY_VARIABLE if uses_environment else "")
    signer = None
    if credentials is not None or (uses_environment and not key):
        signer = _Signer(credentials, _checked_region(region))

    is_gpt = model.startswith("openai.") and not model.startswith("openai.gpt-oss")
    path = "/anthropic/v1/messages" if is_claude else "/openai/v1" if is_gpt else "/v1"
    root = re.sub(r"(/anthropic|/openai)?(/v1(/.*)?)?$", "", base.path, count=1)
    endpoint = Endpoint(
        base._replace(path=root + path),
        key,
        _KEY_VARIABLE if uses_environment else "",
        signer=signer,
        if_down=f"Check the region ({region}) and the address.",
        if_not_found=_NOT_SERVED,
    )
    return Cloud("aws.bedrock", endpoint, model, "openai" if is_gpt else None, is_gpt)


def _region_of_profile() -> Any:
    """The region that `aws configure` has saved, if botocore is there. This only reads files."""
    try:
        sessions, errors = import_module("botocore.session"), import_module("botocore.exceptions")
    except ImportError:
        return None
    try:
        return sessions.Session().get_config_variable("region")
    except errors.BotoCoreError as error:
        raise ConfigurationError(f"{error}. Check AWS_PROFILE, or pass region=.") from error


def _checked_region(region: object) -> str:
    if not isinstance(region, str) or not re.fullmatch(_REGION, region := region.strip()):
        raise ConfigurationError(
            f"Bedrock needs a region such as us-east-1, not {region!r}. "
            "Set AWS_REGION, or pass region=."
        )
    return region


class _Signer(RenewingSigner[Any]):
    """Signs with botocore's credentials, a session's, or else those that botocore finds."""

    remedy = f"Set {_KEY_VARIABLE}, sign in to AWS, or pass api_key= or credentials=."

    def __init__(self, given: Any, region: str) -> None:
        super().__init__()
        self._region = region
        self._session = given if hasattr(given, "get_credentials") else None
        self._credentials = given if self._session is None else None
        if given is None:
            check_installed("botocore", "aws", f"set {_KEY_VARIABLE}")
        elif self._session is None and not hasattr(given, "get_frozen_credentials"):
            raise ConfigurationError(
                "credentials must be a boto3 Session or botocore's Credentials, "
                f"not {type(given).__name__}."
            )

    def current(self) -> Any:
        found = self._credentials
        if found is None or (hasattr(found, "refresh_needed") and found.refresh_needed()):
            return None
        return found.get_frozen_credentials()

    def renew(self) -> Any:
        if self._credentials is None:
            session = self._session or import_module("botocore.session").Session()
            self._credentials = session.get_credentials()
        if self._credentials is None:
            raise import_module("botocore.exceptions").NoCredentialsError()
        return self._credentials.get_frozen_credentials()

    def sign(
        self, credentials: Any, url: SplitResult, body: bytes
    ) -> tuple[str, Mapping[str, str]]:
        """Sign by Signature Version 4. botocore's own signer writes the token to a debug log."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {"host": url.netloc.lower().removesuffix(":443"), "x-amz-date": now}
        if credentials.token:
            headers["x-amz-security-token"] = credentials.token
        query = [(quote(k, safe=""), quote(v, safe="")) for k, v in parse_qsl(url.query, True)]
        request = [
            "POST",
            quote(url.path),  # AWS wants a path that is already encoded to be encoded again.
            "&".join([f"{name}={value}" for name, value in sorted(query)]),
            "".join([f"{name}:{value}\n" for name, value in headers.items()]),
            ";".join(headers),
            sha256(body).hexdigest(),
        ]
        scope = f"{now[:8]}/{self._region}/{_SERVICE}/aws4_request"
        digest = sha256("\n".join(request).encode()).hexdigest()
        signature = f"AWS4{credentials.secret_key}".encode()
        for text in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
            signature = hmac.digest(signature, text.encode(), "sha256")
        authorization = (
            f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={';'.join(headers)}, Signature={signature.hex()}"
        )
        return url.geturl(), headers | {"authorization": authorization}
