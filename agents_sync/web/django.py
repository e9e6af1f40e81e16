"""Django: a streaming response for a view of your own, and ready urls. Both for WSGI and ASGI."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Unpack

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.middleware.csrf import CsrfViewMiddleware, get_token
from django.urls import URLPattern, re_path
from django.utils.asyncio import async_unsafe
from django.views.decorators.csrf import csrf_exempt, ensure_csrf_cookie

from agents_sync.compose.runnable import Runnable
from agents_sync.sessions import Session
from agents_sync.web.replies import Refusal, Reply, StreamingBody, forbidden, or_refusal
from agents_sync.web.requests import Request
from agents_sync.web.reveal import Reveal
from agents_sync.web.routes.options import RouteOptions
from agents_sync.web.sse.body import Body
from agents_sync.web.sse.streams import (
    DEFAULT_REVEAL,
    GRACE_SECONDS,
    HEARTBEAT_SECONDS,
    Streams,
    Visit,
)
from agents_sync.web.table import Route, Routes

__all__ = ["sse_response", "urls"]

# The longest delay that a browser's timer can hold: 24 days.
_NEVER_RECONNECT = b"retry: 2147483647\n\n"


@async_unsafe(
    "sse_response blocks on the store. Call it in a sync view, or use "
    "`await sync_to_async(sse_response)(session, request)`."
)
def sse_response(
    session: Session[Any],
    request: HttpRequest | None = None,
    *,
    heartbeat: float = HEARTBEAT_SECONDS,
    grace: float | None = GRACE_SECONDS,
    reveal: Reveal = DEFAULT_REVEAL,
) -> HttpResponseBase:
    """Start the session and stream it, or give its refusal as JSON. Call it in a sync view.

    The run is cancelled once no browser has watched it for `grace` seconds. A `request` with
    Last-Event-ID starts nothing: it gets what it missed. Without `request`, coming back would run
    the turn again, so EventSource is told not to.
    """
    visit = Visit("POST", None, nullcontext)
    if request is not None:
        last_event_id = request.headers.get("Last-Event-ID")
        visit = Visit(request.method or "", last_event_id, nullcontext)
    reply = or_refusal(partial(Streams(heartbeat, grace, reveal).run, session, visit))
    if request is None and isinstance(reply.body, Body):
        reply.body.opening = _NEVER_RECONNECT
    return _response(reply, request)


def urls(
    agent: Runnable[Any, Any], *, name: str = "agent", **options: Unpack[RouteOptions]
) -> tuple[list[URLPattern], str]:
    """The ready routes, for `include`, in the namespace `name`.

    `authorize(request, thread_id)` gives an `Owner` or a tenant's id, or `None` to refuse.
    `RouteOptions` describes the other keywords. Every POST must pass Django's CSRF check, with or
    without its middleware.
    """
    routes = Routes(agent, **options)

    def view(route: Route, request: HttpRequest, /, **variables: object) -> HttpResponseBase:
        if _fails_csrf(request):
            advice = "The CSRF check failed. Send the page's token in the X-CSRFToken header."
            return _response(Refusal(403, "cross_site", advice).reply, request)
        length = request.headers.get("Content-Length", "")
        neutral = Request(
            method=request.method or "",
            last_event_id=request.headers.get("Last-Event-ID"),
            worker_context=nullcontext,
            native=request,
            variables=variables,
            path=request.path,
            query=request.GET,
            media_type=request.content_type or "",
            content_length=int(length) if length.isdecimal() and len(length) < 20 else 0,
            read=request.read,
            for_later=_for_later,
            refusals=(PermissionDenied, Http404),
            csrf_token=partial(get_token, request),
        )
        try:
            return _response(route.handle(neutral), request)
        except PermissionDenied:
            return _response(forbidden().reply, request)

    def view_of(route: Route) -> Any:
        made: Any = partial(view, route)
        if route.name in ("page", "visitor"):
            made = ensure_csrf_cookie(made)
        # These hold nobody's data, and a public page needs them to offer a sign-in.
        if route.name.startswith("page_"):
            made.login_required = False
        # The middleware's refusal is a page, so the view makes the same check itself.
        made = csrf_exempt(made)
        # A run's tools could not see what the request's transaction wrote, and might wait for it.
        for alias in settings.DATABASES:
            made = transaction.non_atomic_requests(alias)(made)
        return made

    return [re_path(_pattern(each), view_of(each), name=each.name) for each in routes], name


def _pattern(route: Route) -> str:
    """A route's path as a regular expression, which also matches with a trailing slash."""
    pattern = re.sub(r"<(\w+)>", r"(?P<\1>[^/]+)", route.path)
    pattern = re.sub(r"<path:(\w+)>", r"(?P<\1>.+)", pattern)
    return rf"^{pattern}/?\Z" if pattern else r"^\Z"  # Django warns of a leading slash.


def _fails_csrf(request: HttpRequest) -> bool:
    def checked_view(request: HttpRequest) -> HttpResponse:
        return HttpResponse()

    return CsrfViewMiddleware(checked_view).process_view(request, checked_view, (), {}) is not None


def _close_idle_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


def _for_later(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it closes its connections. Under ASGI, no request would."""

    def call(*args: object) -> Any:
        try:
            return function(*args)
        finally:
            _close_idle_connections()

    return call


def _response(reply: Reply, request: HttpRequest | None) -> HttpResponseBase:
    if isinstance(reply.body, bytes):
        return HttpResponse(reply.body, status=reply.status, headers=dict(reply.headers))
    _close_idle_connections()  # Or else they would lie idle until the stream ends.
    return _EventStream(reply.body, hasattr(request, "scope"), dict(reply.headers))


class _EventStream(StreamingHttpResponse):
    """Gives WSGI a sync iterator and ASGI an async one. Django would buffer the wrong kind."""

    def __init__(self, body: StreamingBody, is_asgi: bool, headers: dict[str, str]) -> None:
        super().__init__(aiter(body) if is_asgi else body, headers=headers)
        self._body = body

    def __aiter__(self) -> AsyncIterator[bytes]:
        # Without a request, `__init__` assumed WSGI.
        unwrapped = getattr(self, "_iterator", None) is self._body
        return aiter(self._body) if unwrapped else super().__aiter__()

    def close(self) -> None:
        self._body.close()
        super().close()
