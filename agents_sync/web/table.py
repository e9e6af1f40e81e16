"""The table of the ready routes, and what is checked before any view. It knows no framework."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from agents_sync.checks import check_id
from agents_sync.compose.runnable import Runnable
from agents_sync.conversations import ThreadStatus
from agents_sync.errors import ConfigurationError
from agents_sync.runtime import conversation_of
from agents_sync.web.ai_sdk import views as ai_sdk
from agents_sync.web.owner import Reach, reach_of
from agents_sync.web.replies import Refusal, Reply, forbidden, json_reply, or_refusal
from agents_sync.web.requests import Request
from agents_sync.web.routes import listing, page, views
from agents_sync.web.routes.chat import Chat
from agents_sync.web.routes.follow_ups import FollowUps
from agents_sync.web.routes.options import Options, RouteOptions
from agents_sync.web.sse.slots import Slots
from agents_sync.web.sse.streams import Streams

GET = ("GET", "HEAD")
POST = ("POST",)


@dataclass(frozen=True)
class Route:
    """One route. In `path`, `<name>` stands for one segment, and `<path:name>` for the rest."""

    name: str
    path: str
    methods: tuple[str, ...]
    view: Callable[[Request], Reply]
    max_body: int

    def handle(self, request: Request) -> Reply:
        """Serve a request, blocking on the store. A refusal comes before any stream or change."""
        if request.method not in self.methods:
            allowed = ", ".join(self.methods)
            return Refusal(405, "wrong_method", f"Use {allowed}.", {"Allow": allowed}).reply
        reply = or_refusal(partial(self.view, request))
        if request.method == "HEAD" and not isinstance(reply.body, bytes):
            return Reply(reply.status, headers=reply.headers)  # A HEAD request watches no run.
        return reply


class Routes:
    """The routes that the options ask for. Iterate over it to get them."""

    def __init__(self, agent: Runnable[Any, Any], **given: Unpack[RouteOptions]) -> None:
        if not isinstance(agent, Runnable):
            raise ConfigurationError(
                f"The routes serve an agent, operator or graph, not a {type(agent).__name__}."
            )
        self._agent = agent
        self._options = options = Options(**given)
        conversation_of(agent.runtime, "any", None)  # Refuse a missing store before any request.
        # A worker's run does not depend on any browser.
        marks = not options.submit
        self._streams = Streams(options.heartbeat, options.grace, options.reveal, marks)
        self._slots = Slots(options.max_runs)
        self._follow_ups = FollowUps(agent, self._streams, self._slots)
        has_page = options.page is not False
        self._open_views = list(page.open_views(agent, options)) if has_page else []

    def __iter__(self) -> Iterator[Route]:
        options = self._options
        yield self._on_thread("turns", POST, views.turns, views.turn_limit(options))
        yield self._on_thread("events", GET, views.events)
        yield self._on_thread("cancel", POST, views.cancel)
        yield self._on_thread("withdraw", POST, views.withdraw)
        yield self._on_thread("answers", POST, views.answers)
        yield self._on_thread("recover", POST, views.recover)
        yield self._on_thread("history", GET, views.history)
        yield self._on_thread("status", GET, views.status)
        if options.manage_threads:
            yield Route("threads", "", GET, self._threads, options.max_body)
            yield self._on_thread("rename", POST, views.rename)
            yield self._on_thread("regenerate", POST, views.regenerate)
            yield self._on_thread("rewind", POST, views.rewind)
            yield self._on_thread("delete", POST, views.delete)
        if options.feedback:
            yield self._on_thread("rate", POST, views.rate)
        if options.uploads:
            yield self._on_thread("file", GET, views.file)
        if options.ai_sdk:
            limit = ai_sdk.max_body(options)
            yield Route("ai_sdk", "ai-sdk", POST, self._ai_sdk, limit)
            for name, view in (("stream", ai_sdk.resume), ("messages", ai_sdk.messages)):
                path = f"ai-sdk/<thread_id>/{name}"
                yield self._on_thread(f"ai_sdk_{name}", GET, view, path=path)
        for name, path, open_view in self._open_views:
            yield Route(name, path, GET, open_view, options.max_body)
        if options.page:
            yield self._on_thread("visitor", GET, partial(page.visitor, self._latest))
        if options.page and options.uploads:
            yield self._on_thread("check", POST, page.check, views.turn_limit(options))

    def _on_thread(
        self,
        name: str,
        methods: tuple[str, ...],
        view: Callable[[Chat], Reply],
        max_body: int | None = None,
        path: str | None = None,
    ) -> Route:
        def on_request(request: Request) -> Reply:
            chat = self._chat(request, request.variables["thread_id"])
            with self._reading(request, max_body):
                return view(chat)

        path = path or f"<thread_id>/{name}"
        return Route(name, path, methods, on_request, max_body or self._options.max_body)

    def _ai_sdk(self, request: Request) -> Reply:
        with self._reading(request, ai_sdk.max_body(self._options)):
            return ai_sdk.post(self._chat, self._options, request)

    def _reading(self, request: Request, limit: int | None) -> AbstractContextManager[None]:
        """Hold a slot while a large body is read, since decoding takes several times its size."""
        small = self._options.max_body
        size = min(request.content_length or math.inf, limit or 0)
        return self._slots.reading() if size > small else nullcontext()

    def _chat(self, request: Request, thread_id: Any) -> Chat:
        check_id("thread_id", thread_id, optional=False)
        tenant_id, user_id, about = self._reach(request, thread_id)
        # The runtime is looked up each time, so that `override` reaches it.
        conversation = conversation_of(self._agent.runtime, thread_id, tenant_id, user_id)
        if about is not None and (row := conversation.find()) and row.about != about:
            raise forbidden()
        shared = self._streams, self._slots, self._follow_ups
        return Chat(self._agent, self._options, request, conversation, about, *shared)

    def _reach(self, request: Request, thread_id: str | None) -> Reach:
        return reach_of(self._options.authorize(request.native, thread_id))

    def _threads(self, request: Request) -> Reply:
        return json_reply(self._listed(request, self._reach(request, None), request.query))

    def _latest(self, chat: Chat) -> str | None:
        """The visitor's newest conversation, if they could list it or it is a user's own."""
        conversation = chat.conversation
        if not (self._options.manage_threads or isinstance(conversation.user_id, str)):
            return None
        reach = self._reach(chat.request, conversation.thread_id)
        listed = self._listed(chat.request, reach, {"limit": "1"})["threads"]
        return listed[0]["thread_id"] if listed else None

    def _listed(self, request: Request, reach: Reach, query: Mapping[str, Any]) -> dict[str, Any]:
        refusals: tuple[type[Exception], ...] = (Refusal, *request.refusals)

        def is_allowed(status: ThreadStatus) -> bool:
            try:
                return self._reach(request, status.thread_id).covers(status)
            except refusals:
                return False

        threads = partial(self._agent.runtime.threads, **reach._asdict())
        return listing.thread_page(threads, query, is_allowed)
