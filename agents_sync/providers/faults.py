"""What went wrong in a call, whether to try again, and how to say it without a secret."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from agents_sync.errors import ErrorKind, ProviderError
from agents_sync.providers.error_kinds import is_transient, kind_of, status_of

_MAX_QUOTE = 600
# Some servers quote the part of a request that they refuse, which may be a file.
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=\\.]+|[A-Za-z0-9+/=\\]{80,}")
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
_UNKNOWN_MODEL_CODES = {"model_not_found", "invalid_model", "deploymentnotfound"}


class Fault(ProviderError):
    """An internal error, which `public` turns into the one that users see.

    `quote` is the server's text, and may hold secrets or control characters.
    """

    def __init__(
        self,
        what: str,
        quote: str = "",
        remedy: str = "",
        *,
        status: int | None = None,
        retryable: bool = False,
        kind: ErrorKind | None = None,
    ) -> None:
        super().__init__(what, status=status, retryable=retryable, kind=kind)
        self.quote = quote
        self.remedy = remedy
        #: The error object that the server sent, if it sent one.
        self.fields: dict[str, Any] = {}

    @property
    def names_unknown_model(self) -> bool:
        worded = re.search(
            r"not a valid model|model (not exist|identifier)|invalid model", self.quote, re.I
        )
        return bool(worded or _UNKNOWN_MODEL_CODES & _codes(self.fields))

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """Take what the reply's headers say of this failure. `headers` ignores case."""
        self.request_id = (
            next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None) or self.request_id
        )
        if (seconds := _retry_after(headers)) is not None:
            self.retry_after = seconds
        advice = headers.get("x-should-retry", "").lower()
        if advice in ("true", "false") and self.kind != "quota":
            self.retryable = advice == "true"
        # Mistral calls it a rate limit when one request is larger than a minute's tokens.
        left = headers.get("x-ratelimit-remaining-tokens-minute")
        is_unspent = left and left == headers.get("x-ratelimit-limit-tokens-minute")
        if is_unspent and "1300" in _codes(self.fields):
            self.kind, self.retryable = "context_overflow", False

    def public(self, where: str, secrets: Iterable[str]) -> ProviderError:
        """The error that users see: one printable line, with no secret and no cause."""
        secrets = sorted(filter(None, secrets), key=len, reverse=True)
        quote = _printable(self.quote, secrets)
        said = f"{where} {self}: {quote}" if quote else f"{where} {self}"
        return ProviderError(
            f"{said}{'' if said[-1] in '.?!' else '.'} {self.remedy}".rstrip(),
            status=self.status,
            retryable=self.retryable,
            retry_after=self.retry_after,
            kind=self.kind,
            request_id=self.request_id and _printable(self.request_id, secrets),
        )


def _printable(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        # A placeholder key such as "x" must not blank that letter in every word.
        edge = r"\b" if len(secret) < 8 and secret.isalnum() else ""
        text = re.sub(edge + re.escape(secret) + edge, "[hidden]", text)
    text = " ".join(_BASE64.sub("[data]", text).split())
    if len(text) > _MAX_QUOTE:
        text = text[:_MAX_QUOTE] + "..."
    return "".join([c if c.isprintable() else "\ufffd" for c in text])


def cut_short() -> Fault:
    return Fault("ended its reply before it was complete", remedy="Try again.", retryable=True)


def malformed(detail: str) -> Fault:
    remedy = "Check that base_url leads to an API that speaks this client's protocol."
    return Fault("sent a malformed reply", detail, remedy)


def reported(payload: Any) -> Fault:
    """An error that came inside a reply of status 200."""
    status = status_of(_codes(_error_object(payload)))
    return _classified("reported an error", _message_in(payload), payload, status)


def refused(status: int, headers: Mapping[str, str], body: str) -> Fault:
    """An HTTP error. `headers` ignores case."""
    try:
        payload = json.loads(body)
        quote = _message_in(payload)
    except (ValueError, RecursionError):
        payload, quote = None, page_summary(body) if body.lstrip().startswith("<") else body
    if 300 <= status < 400:
        quote = f"a redirect to {headers.get('location', '').partition('?')[0]}"
    return _classified(f"answered HTTP {status}", quote, payload, status)


def _classified(what: str, quote: str, payload: Any, status: int | None) -> Fault:
    fields = _error_object(payload)
    kind = kind_of(status, _codes(fields), quote)
    fault = Fault(what, quote, status=status, kind=kind, retryable=is_transient(status, kind))
    fault.fields = fields
    for detail in _details(fields):  # Gemini gives its wait here, and not in a header.
        if delay := re.fullmatch(r"([0-9]{1,9}(\.[0-9]+)?)s", str(detail.get("retryDelay"))):
            fault.retry_after = float(delay[1])
    if isinstance(payload, dict) and isinstance(payload.get("request_id"), str):
        fault.request_id = payload["request_id"]
    return fault


def _error_object(payload: Any) -> dict[str, Any]:
    if isinstance(payload, list) and len(payload) == 1:
        payload = payload[0]
    if not isinstance(payload, dict):
        return {}
    return payload["error"] if isinstance(payload.get("error"), dict) else payload


def _details(fields: dict[str, Any]) -> list[dict[str, Any]]:
    details = fields.get("details")
    listed = details if isinstance(details, list) else [details]
    return [each for each in listed if isinstance(each, dict)]


def _codes(fields: dict[str, Any]) -> set[str]:
    """Every name that an error object gives to its cause, in lower case."""
    upstream = _error_object(_upstream(fields))
    keys = ("type", "code", "status_code")
    codes = [each.get(key) for each in (fields, upstream) for key in keys]
    for detail in _details(fields):
        codes += [detail.get("reason"), detail.get("error_code")]
        # Gemini words a spent daily quota just as it does a rate limit.
        if "PerDay" in str(detail.get("violations")):
            codes.append("daily_quota")
    return {str(code).lower() for code in codes if isinstance(code, str | int)}


def _upstream(fields: dict[str, Any]) -> Any:
    """The error of the provider behind OpenRouter, whose own message says only that it failed."""
    metadata = fields.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    try:
        return json.loads(raw) if isinstance(raw, str) else raw
    except (ValueError, RecursionError):
        return raw


def page_summary(html: str) -> str:
    title = re.search(r"<title>([^<]*)<", html, re.IGNORECASE)
    return f'an HTML page titled "{title[1].strip()}"' if title else "an HTML page"


def _message_in(error: Any) -> str:
    """An error's message. Servers nest it in many ways, and it is not always a string."""
    if isinstance(error, list) and len(error) == 1:
        return _message_in(error[0])
    if isinstance(error, dict):
        if upstream := _upstream(error):
            return f"{error.get('message') or 'The provider failed'}: {_message_in(upstream)}"
        for key in ("error", "message", "detail"):
            if error.get(key):
                return _message_in(error[key])
    return error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", value := headers.get(name, "").strip()):
            return float(value) / per_second
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
