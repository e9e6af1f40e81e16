"""What went wrong in a call, whether to try again, and how to say it without a secret."""

import json
import random
import re
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from agents_sync.errors import ProviderError

MAX_RETRY_AFTER = 120.0
_MAX_QUOTE = 600
_TRANSIENT_KINDS = (
    "overloaded_error",
    "rate_limit_error",
    "api_error",
    "timeout_error",
    "server_error",
    "rate_limit_exceeded",
)


class Fault(ProviderError):
    """A failure as it is first seen. `quote` is foreign text, and may hold anything."""

    def __init__(
        self,
        what: str,
        quote: str = "",
        remedy: str = "",
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(what, status=status, retryable=retryable, retry_after=retry_after)
        self.quote = quote
        self.remedy = remedy

    def public(self, where: str, secrets: Iterable[str]) -> ProviderError:
        """The error that users see: one printable line, with no secret and no cause."""
        quote = self.quote
        for secret in sorted(secrets, key=len, reverse=True):
            # A placeholder key such as "x" must not blank that letter in every word.
            edge = r"\b" if len(secret) < 8 and secret.isalnum() else ""
            quote = re.sub(edge + re.escape(secret) + edge, "[hidden]", quote)
        quote = " ".join(quote.split())
        if len(quote) > _MAX_QUOTE:
            quote = quote[:_MAX_QUOTE] + "..."
        quote = "".join([c if c.isprintable() else "\ufffd" for c in quote])
        said = f"{where} {self}: {quote}" if quote else f"{where} {self}"
        return ProviderError(
            f"{said}{'' if said[-1] in '.?!' else '.'} {self.remedy}".rstrip(),
            status=self.status,
            retryable=self.retryable,
            retry_after=self.retry_after,
        )

    def wait(self, retries_done: int) -> float | None:
        """Seconds to wait before another attempt, or `None` if there should be none."""
        if not self.retryable:
            return None
        if self.retry_after is not None:
            return self.retry_after if self.retry_after <= MAX_RETRY_AFTER else None
        return 0.5 * 2.0 ** min(retries_done, 4) * random.uniform(0.75, 1)


def cut_short() -> Fault:
    return Fault("ended its reply before it was complete", remedy="Try again.", retryable=True)


def malformed(detail: str) -> Fault:
    remedy = "Check that base_url leads to an API that speaks this client's protocol."
    return Fault("sent a malformed reply", detail, remedy)


def reported(payload: Any) -> Fault:
    """An error that came inside a reply of status 200."""
    error = (payload.get("error") or payload) if isinstance(payload, dict) else payload
    fields = error if isinstance(error, dict) else {}
    marks = [fields.get("type"), fields.get("code"), fields.get("status_code")]
    transient = any(
        _is_transient(mark) if isinstance(mark, int) else mark in _TRANSIENT_KINDS for mark in marks
    )
    return Fault("reported an error", _message_in(payload), retryable=transient)


def refused(status: int, headers: Mapping[str, str], body: str, remedy: str) -> Fault:
    """An HTTP error. `headers` ignores case."""
    try:
        quote = _message_in(json.loads(body))
    except (ValueError, RecursionError):
        quote = page_summary(body) if body.lstrip().startswith("<") else body
    if 300 <= status < 400:
        quote = f"a redirect to {headers.get('location', '').partition('?')[0]}"
    advice = headers.get("x-should-retry", "").lower()
    return Fault(
        f"answered HTTP {status}",
        quote,
        remedy,
        status=status,
        retryable=advice == "true" or (advice != "false" and _is_transient(status)),
        retry_after=_retry_after(headers),
    )


def page_summary(html: str) -> str:
    title = re.search(r"<title>([^<]*)<", html, re.IGNORECASE)
    return f'an HTML page titled "{title[1].strip()}"' if title else "an HTML page"


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or 500 <= status < 600


def _message_in(error: Any) -> str:
    """Servers nest their message in many ways, and it is not always a string."""
    if isinstance(error, list) and len(error) == 1:
        return _message_in(error[0])
    if isinstance(error, dict):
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
