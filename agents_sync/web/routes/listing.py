"""A tenant's threads, a page at a time."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

from agents_sync.checks import check_id
from agents_sync.conversations.status import ThreadStatus
from agents_sync.runtime import Runtime
from agents_sync.web.requests import bad
from agents_sync.web.sse.frames import Json

DEFAULT_LIMIT = 30
MAX_LIMIT = 100

_FIELDS = ("thread_id", "title", "state", "created_at", "updated_at")


def thread_page(runtime: Runtime, tenant_id: str, query: Mapping[str, Any]) -> Json:
    limit, before = _limit(query.get("limit", "").strip()), _before(query.get("before", "").strip())
    found = runtime.threads(tenant_id=tenant_id, limit=limit + 1, before=before)
    return {
        "threads": [{field: getattr(each, field) for field in _FIELDS} for each in found[:limit]],
        "next": _cursor(found[limit - 1]) if len(found) > limit else None,
    }


def _limit(text: str) -> int:
    if not text:
        return DEFAULT_LIMIT
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_LIMIT):
        bad(f"limit is a whole number from 1 to {MAX_LIMIT}.")
    return int(text)


def _cursor(last: ThreadStatus) -> str:
    text = json.dumps([last.updated_at, last.thread_id])
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def _before(cursor: str) -> ThreadStatus | None:
    if not cursor:
        return None
    try:
        updated_at, thread_id = json.loads(base64.urlsafe_b64decode(f"{cursor}=="))
        check_id("before", thread_id, optional=False)
        if math.isfinite(updated_at):
            return ThreadStatus(thread_id=thread_id, state="new", updated_at=float(updated_at))
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    bad('before must be the "next" of the previous page.')
