"""A tenant's conversations, a page at a time."""

import base64
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from agents_sync.checks import check_id
from agents_sync.conversations import ThreadStatus
from agents_sync.web.requests import bad, number_in
from agents_sync.web.sse.frames import Json

DEFAULT_LIMIT = 30
MAX_LIMIT = 100
#: Once `authorize` has refused this many conversations, the page ends early.
MAX_REFUSED = 500

_FIELDS = ("thread_id", "title", "state", "created_at", "updated_at")


def thread_page(
    threads: Callable[..., list[ThreadStatus]],
    query: Mapping[str, Any],
    is_allowed: Callable[[ThreadStatus], bool],
) -> Json:
    """A page of the `threads` that `is_allowed` passes. Its cursor never names a refused one."""
    limit, before = number_in(query, "limit", MAX_LIMIT) or DEFAULT_LIMIT, _before(query)
    search = query.get("search", "").strip() or None
    shown: list[ThreadStatus] = []
    cursor, refused = None, 0
    for status in _all(partial(threads, search=search), limit + 1, before):
        if before and refused >= MAX_REFUSED and status.updated_at != before.updated_at:
            cursor = _cursor(before.updated_at, "")
            break
        before = status
        if not is_allowed(status):
            refused += 1
        elif len(shown) < limit:
            shown.append(status)
        else:
            cursor = _cursor(shown[-1].updated_at, shown[-1].thread_id)
            break
    listed = [{field: getattr(each, field) for field in _FIELDS} for each in shown]
    return {"threads": listed, "next": cursor}


def _all(
    threads: Callable[..., list[ThreadStatus]], size: int, before: ThreadStatus | None
) -> Iterator[ThreadStatus]:
    while True:
        yield from (page := threads(limit=size, before=before))
        if len(page) < size:
            return
        before, size = page[-1], MAX_LIMIT


def _cursor(updated_at: float, thread_id: str) -> str:
    text = json.dumps([updated_at, thread_id])
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def _before(query: Mapping[str, Any]) -> ThreadStatus | None:
    if not (cursor := query.get("before", "").strip()):
        return None
    try:
        updated_at, thread_id = json.loads(base64.urlsafe_b64decode(f"{cursor}=="))
        if thread_id != "":
            check_id("before", thread_id, optional=False)
        if math.isfinite(updated_at):
            return ThreadStatus(thread_id=thread_id, state="new", updated_at=float(updated_at))
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    bad('before must be the "next" of the previous page.')
