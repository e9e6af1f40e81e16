"""Flask: a streaming response for a view of your own, and a blueprint of ready routes."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Unpack
from urllib.parse import urlsplit

from flask import (
    Blueprint,
    Flask,
    Response,
    copy_current_request_context,
    current_app,
    g,
    request,
    url_for,
)
from markupsafe import Markup
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.routing import BuildError

from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError
from agents_sync.sessions import Session
from agents_sync.web.page import chat_markup
from agents_sync.web.replies import Refusal, Reply, forbidden, or_refusal
from agents_sync.web.requests import Request
from agents_sync.web.reveal import Reveal
from agents_sync.web.routes.options import RouteOptions
from agents_sync.web.sse.streams import (
    DEFAULT_REVEAL,
    GRACE_SECONDS,
    HEARTBEAT_SECONDS,
    Streams,
    Visit,
)
from agents_sync.web.table import Route, Routes

__all__ = ["blueprint", "sse_response"]

_ALL_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


def sse_response(
    session: Session[Any],
    *,
    heartbeat: float = HEARTBEAT_SECONDS,
    grace: float | None = GRACE_SECONDS,
    reveal: Reveal = DEFAULT_REVEAL,
) -> Response:
    """Start the session and stream it, or give its refusal as JSON. Call it in a view.

    The run is cancelled once no browser has watched it for `grace` seconds. A request with
    Last-Event-ID starts nothing: it gets what it missed. Tools run in an app context.
    """
    visit = Visit(request.method, request.headers.get("Last-Event-ID"), _app().app_context)
    return _response(or_refusal(partial(Streams(heartbeat, grace, reveal).run, session, visit)))


def blueprint(
    agent: Runnable[Any, Any],
    *,
    name: str = "agent",
    trusted_origins: Collection[str] = (),
    **options: Unpack[RouteOptions],
) -> Blueprint:
    """The ready routes, as a blueprint. `RouteOptions` describes the keywords.

    `authorize(request, thread_id)` gives an `Owner` or a tenant's id, or `None` to refuse.
    A browser's POST from another origin is refused, unless that is one of `trusted_origins`.
    """
    routes = Routes(agent, **options)
    trusted = {_origin(each) for each in trusted_origins}

    def view(route: Route, /, **variables: object) -> Response:
        if request.method == "POST" and _is_cross_site(trusted):
            advice = "This request came from another site. The server must trust its origin."
            return _response(Refusal(403, "cross_site", advice).reply)
        apps_limit = request.max_content_length
        request.max_content_length = min(route.max_body, apps_limit or route.max_body) + 1
        neutral = Request(
            method=request.method,
            last_event_id=request.headers.get("Last-Event-ID"),
            worker_context=_app().app_context,
            native=request._get_current_object(),  # type: ignore[attr-defined]
            variables=variables,
            path=request.script_root + request.path,
            query=request.args,
            media_type=request.mimetype,
            content_length=request.content_length or 0,
            read=lambda size: request.get_data()[:size],
            for_later=_for_later,
            refusals=(HTTPException,),
            max_body=apps_limit,
        )
        try:
            return _response(route.handle(neutral))
        except Forbidden:
            return _response(forbidden().reply)

    made = Blueprint(name, __name__)
    for route in routes:
        rule, handler = f"/{route.path}", partial(view, route)
        made.add_url_rule(rule, route.name, handler, methods=_ALL_METHODS, strict_slashes=False)
    made.add_app_template_global(agent_chat)
    return made


def agent_chat(
    name: str = "agent",
    /,
    *,
    mode: str = "panel",
    thread: object = None,
    nonce: object = None,
    **values: Any,
) -> Markup:
    """The chat for the blueprint of that `name`. Every template can call it.

    `mode` is "panel", "bubble" or "page". With `thread`, the chat shows only that conversation.
    `nonce` is for a Content-Security-Policy. `values` fill in the blueprint's `url_prefix`.
    """
    try:
        page_url = url_for(f"{name}.page", **values)
    except BuildError as error:
        raise ConfigurationError(
            f"agent_chat found no chat named {name!r} that takes those arguments. Register "
            f"blueprint(agent, name={name!r}, page=True, ...), and pass what its prefix needs."
        ) from error
    return Markup(chat_markup(page_url, mode, thread, nonce))


def _for_later(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it runs in this request's context.

    That includes `g`, where the user is often kept. Flask's own copy would leave it empty.
    """
    kept = vars(g._get_current_object())

    @copy_current_request_context
    def call(*args: object) -> Any:
        vars(g._get_current_object()).update(kept)
        return function(*args)

    return call


def _app() -> Flask:
    app: Flask = current_app._get_current_object()  # type: ignore[attr-defined]
    return app


def _response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, dict(reply.headers))


def _origin(text: str) -> str:
    url = urlsplit(text.strip().lower())
    if not url.scheme or not url.netloc or url.path.strip("/"):
        raise ConfigurationError(
            "trusted_origins is a list of origins, such as ['https://app.example.com']; "
            f"{text!r} is not one."
        )
    return f"{url.scheme}://{url.netloc}"


def _is_cross_site(trusted: Collection[str]) -> bool:
    """Whether a browser sent the request from an origin that is not trusted.

    A page cannot forge Origin or Sec-Fetch-Site, and a request with neither is not a browser's.
    """
    origin = request.headers.get("Origin", "").lower()
    if origin in trusted:
        return False
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    return bool(origin) and origin.partition("://")[2] != request.host.lower()
