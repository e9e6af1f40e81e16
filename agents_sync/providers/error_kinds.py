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
        "daily_quota",
    },
    "auth": {"authentication_error", "permission_error", "invalid_api_key", "api_key_invalid"},
    "rate_limit": {"rate_limit_error", "rate_limit_exceeded"},
    "timeout": {"timeout_error"},
}
_BY_WORDS: dict[ErrorKind, str] = {
    "context_overflow": (
        r"(prompt|input) (is )?too long|maximum (context|prompt|model) length"
        r"|(exceed\w*|longer than|greater than) .{0,30}context (window|length|size|limit)"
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
_TRANSIENT_CODES = {
    "overloaded_error",
    "api_error",
    "server_error",
    "service_unavailable_error",
    "server_is_overloaded",
}


def kind_of(status: int | None, codes: Set[str], message: str) -> ErrorKind | None:
    """A code is the surest sign, and a status the least sure."""
    for kind, known in _BY_CODE.items():
        if not known.isdisjoint(codes):
            return kind
    if status != 429:  # Messages about rate limits speak of tokens and quotas too.
        for kind, pattern in _BY_WORDS.items():
            if re.search(pattern, message[:4000], re.IGNORECASE):
                return kind
    return _BY_STATUS.get(status)


def is_transient(status: int | None, codes: Set[str], kind: ErrorKind | None) -> bool:
    """Whether the same request may succeed later."""
    if kind is not None:
        # With status 413, a rate limit is one that this request can never fit.
        return kind in ("rate_limit", "timeout") and status != 413
    if status is None:
        return not _TRANSIENT_CODES.isdisjoint(codes)
    return status == 409 or 500 <= status < 600
