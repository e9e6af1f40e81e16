"""Telling what caused an error, from its status and from the codes and words that servers use."""

import re
from collections.abc import Set

from agents_sync.errors import ErrorKind

_BY_CODE: dict[ErrorKind, set[str]] = {
    "context_overflow": {
        "context_length_exceeded",
        "exceed_context_size_error",
        "request_too_large",
        "string_above_max_length",
        "image_too_large",
        "image_file_too_large",
        "file_above_max_size",
    },
    "content_filter": {
        "content_filter",
        "content_policy_violation",
        "image_content_policy_violation",
        "misalignment_policy_violation",
        "bio_policy",
        "cyber_policy",
    },
    "quota": {
        "insufficient_quota",
        "billing_error",
        "billing_hard_limit_reached",
        "credit_balance_exhausted",
        "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded",
        "organization_usage_limit_exceeded",
        "enforced_spend_limit_reached",
        "usage_limit_reached",
        "daily_quota",
    },
    "auth": {"authentication_error", "permission_error", "invalid_api_key", "api_key_invalid"},
}
_BY_WORDS: dict[ErrorKind, str] = {
    "context_overflow": (
        r"context.?(window|length|size|limit)|(prompt|input) (is )?too long"
        r"|maximum (prompt|model) length"
        r"|input token count.{0,40}(exceeds|only supports)|reduce the length of the messages"
        r"|\b(image|file|pdf|document|payload|request (body|entity|size)).{0,40}(exceed|too large)"
        r"|too (many|much) (images|media)|(maximum of|at most) \d+ (pdf pages|image)"
    ),
    "content_filter": r"content (filtering|management) policy|(prompt|input) was flagged",
    "quota": r"credit balance is too low|reached your specified .{0,20}usage limits",
    "auth": r"API key (not valid|expired)|pass a valid API key|incorrect API key",
}
_BY_STATUS: dict[int | None, ErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "timeout",
    413: "context_overflow",
    429: "rate_limit",
    504: "timeout",
}
#: The status that an error would have had, if it had not come inside a reply of status 200.
_STATUS_BY_CODE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "timeout_error": 504,
    "overloaded": 503,
    "overloaded_error": 503,
    "server_is_overloaded": 503,
    "service_unavailable": 503,
    "service_unavailable_error": 503,
    "api_error": 500,
    "server_error": 500,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
}


def status_of(codes: Set[str]) -> int | None:
    """The status that an error's codes stand for. Some gateways give the status as the code."""
    numbers = [int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)]
    named = [status for code, status in _STATUS_BY_CODE.items() if code in codes]
    return next(iter([*sorted(numbers), *named]), None)


def kind_of(status: int | None, codes: Set[str], message: str) -> ErrorKind | None:
    """The cause of an error. A code is the surest sign of it, and a status the least sure."""
    for kind, known in _BY_CODE.items():
        if not known.isdisjoint(codes):
            return kind
    if 429 in (status, status_of(codes)):
        # A request that is larger than the account's tokens per minute never passes. Any other
        # words are ignored, since messages about rate limits speak of tokens and quotas too.
        never_fits = status == 413 or "request too large" in message[:4000].lower()
        return "context_overflow" if never_fits else "rate_limit"
    for kind, pattern in _BY_WORDS.items():
        if re.search(pattern, message[:4000], re.IGNORECASE):
            return kind
    return _BY_STATUS.get(status)


def is_transient(status: int | None, kind: ErrorKind | None) -> bool:
    """Whether the same request may succeed later."""
    if kind is not None:
        return kind in ("rate_limit", "timeout")
    return status is not None and (status == 409 or 500 <= status < 600)
