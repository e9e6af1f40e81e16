"""The ready routes, for any framework."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from agents_sync import Answer
from agents_sync.checks import check_id
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError
from agents_sync.runtime import conversation_of
from agents_sync.web.ai_sdk import views as ai_sdk
from agents_sync.web.page import PageFiles
from agents_sync.web.replies import Refusal, Reply, forbidden, json_reply, or_refusal
from agents_sync.web.requests import Request, bad, check_size, with_keys
from agents_sync.web.routes import listing, uploads
from agents_sync.web.routes.chat import Chat
from agents_sync.web.routes.options import Options, RouteOptions
from agents_sync.web.sse.frames import Encoder, Json, parse_id
from agents_sync.web.sse.slots import Slots
from agents_sync.web.sse.source import Source
from agents_sync.web.sse.streams import Streams

GET = ("GET", "HEAD")
POST = ("POST",)

_ANSWER_FIELDS = {"approve": None, "reject": "reason", "edit": "arguments", "reply": "value"}


@dataclass(frozen=True)
class Route:
    """In `path`, `<name>` stands for one segment, and `<path:name>` for all that are left."""

    name: str
    path: str
    methods: tuple[str, ...]
    view: Callable[[Request], Reply]
    max_body: int

    def handle(self, request: Request) -> Reply:
        """Blocks on the store. A refusal comes before any stream begins, and changes nothing."""
        if request.method not in self.methods:
            allowed = ", ".join(self.methods)
            return Refusal(405, "wrong_method", f"Use {allowed}.", {"Allow": allowed}).reply
        reply = or_refusal(partial(self.view, request))
        if request.method == "HEAD" and not isinstance(reply.body, bytes):
            return Reply(reply.status, headers=reply.headers)  # A HEAD request watches no run.
        return reply


class Routes:
    """Iterate over it for the routes that the options ask for."""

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
        self._page = options.page is not False and PageFiles(
            options.page,
            manage_threads=options.manage_threads,
            max_upload=options.max_upload if options.uploads else None,
            allow_edits=options.allow_edits,
            max_body=options.max_body,
        )

    def __iter__(self) -> Iterator[Route]:
        options = self._options
        yield self._on_thread("turns", POST, _turns, _turn_limit(options))
        yield self._on_thread("events", GET, _events)
        yield self._on_thread("cancel", POST, _cancel)
        yield self._on_thread("answers", POST, _answers)
        yield self._on_thread("recover", POST, _recover)
        yield self._on_thread("history", GET, _history)
        yield self._on_thread("status", GET, _status)
        if options.manage_threads:
            yield Route("threads", "", GET, self._threads, options.max_body)
            yield self._on_thread("rename", POST, _rename)
            yield self._on_thread("rewind", POST, _rewind)
            yield self._on_thread("delete", POST, _delete)
        if options.uploads:
            yield self._on_thread("file", GET, _file)
        if options.ai_sdk:
            limit = ai_sdk.max_body(options)
            yield Route("ai_sdk", "ai-sdk", POST, self._ai_sdk, limit)
            for name, view in (("stream", ai_sdk.resume), ("messages", ai_sdk.messages)):
                path = f"ai-sdk/<thread_id>/{name}"
                yield self._on_thread(f"ai_sdk_{name}", GET, view, path=path)
        if self._page:
            yield Route("page", "ui", GET, partial(_page, self._page), options.max_body)
            path = "ui/<page_version>/<path:page_file>"
            yield Route("page_file", path, GET, partial(_page_file, self._page), options.max_body)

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
        """A large body takes several times its size to decode, so it first needs a slot."""
        small = self._options.max_body
        size = min(request.content_length or math.inf, limit or 0)
        return self._slots.reading() if size > small else nullcontext()

    def _chat(self, request: Request, thread_id: Any) -> Chat:
        check_id("thread_id", thread_id, optional=False)
        # The runtime is looked up each time, so that `override` reaches it.
        conversation = conversation_of(
            self._agent.runtime, thread_id, self._tenant(request, thread_id)
        )
        return Chat(self._agent, self._options, self._streams, self._slots, request, conversation)

    def _tenant(self, request: Request, thread_id: str | None) -> str:
        tenant_id: object = self._options.authorize(request.native, thread_id)
        # "None" is str(user.pk) for an anonymous user. It would make one tenant of them all.
        if not tenant_id or tenant_id == "None":
            raise forbidden()
        if not isinstance(tenant_id, str):
            raise ConfigurationError(
                f"authorize returned a {type(tenant_id).__name__}. It must return the tenant's id "
                "as a string, or None to refuse, and cannot be `async def`."
            )
        return tenant_id

    def _threads(self, request: Request) -> Reply:
        tenant_id = self._tenant(request, None)

        refusals: tuple[type[Exception], ...] = (Refusal, *request.refusals)

        def is_allowed(thread_id: str) -> bool:
            try:
                return self._tenant(request, thread_id) == tenant_id
            except refusals:
                return False

        runtime = self._agent.runtime
        return json_reply(listing.thread_page(runtime, tenant_id, request.query, is_allowed))


# Streams


def _turn_limit(options: Options) -> int:
    return options.max_body + (uploads.encoded_size(options.max_upload) if options.uploads else 0)


def _turns(chat: Chat) -> Reply:
    given = chat.request.json(_turn_limit(chat.options), chat.options.max_body)
    body = with_keys(given, "The body", ["input"], ["request_id", "attachments", "keep_turns"])
    if chat.options.uploads:
        check_size("The input is", body["input"], chat.options.max_body)
    request_id, keep = body.get("request_id"), body.get("keep_turns")
    check_id("request_id", request_id)
    if keep is not None and not chat.options.manage_threads:
        raise Refusal(403, "forbidden", "This server rewinds no thread. Leave keep_turns out.")

    def start() -> Source | None:
        keep_turns = None if keep is None else _keep_turns(body)
        files = chat.attachments(body.get("attachments"))
        return chat.start(body["input"], request_id, files, keep_turns)

    return _run(chat, start)


def _answers(chat: Chat) -> Reply:
    given = _body(chat, "answers")["answers"]
    if not isinstance(given, list):
        bad('"answers" must be a list, such as [{"id": "...", "kind": "approve"}].')
    answers = [_answer(each, chat.options) for each in given]
    return _run(chat, partial(chat.answer, answers))


def _answer(given: object, options: Options) -> Answer:
    kind = given.get("kind") if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in _ANSWER_FIELDS:
        bad(f'Each answer is an object whose "kind" is one of: {", ".join(_ANSWER_FIELDS)}.')
    if kind == "edit" and not options.allow_edits:
        raise Refusal(403, "forbidden", "This server takes no edits. Approve, or reject.")
    field = _ANSWER_FIELDS[kind]
    needs = ["id", "kind", *([field] if field and kind != "reject" else [])]
    answer = with_keys(given, f"An answer of kind {kind}", needs, [field] if field else [])
    if not isinstance(answer.get("reason", ""), str):
        bad('A rejection\'s "reason" must be text.')
    made: Answer = getattr(Answer, kind)(
        answer["id"], *([answer[field]] if field in answer else [])
    )
    return made


def _recover(chat: Chat) -> Reply:
    return _run(chat, chat.recover)


def _run(chat: Chat, start: Callable[[], Source | None]) -> Reply:
    """A request with Last-Event-ID reconnects to its run, and starts no other."""
    cursor = parse_id(chat.request.last_event_id)
    source = chat.streams.reconnect(chat.conversation, cursor) if cursor else start()
    return chat.streams.reply(source, chat.encoder(Encoder()))


def _events(chat: Chat) -> Reply:
    source = chat.streams.follow(chat.conversation, parse_id(chat.request.last_event_id))
    return chat.streams.reply(source, chat.encoder(Encoder()))


# JSON and files


def _status(chat: Chat) -> Reply:
    return json_reply(chat.status_json())


def _history(chat: Chat) -> Reply:
    return json_reply({"messages": chat.history_json(chat.conversation.history())})


def _cancel(chat: Chat) -> Reply:
    chat.conversation.cancel()
    return _status(chat)


def _rename(chat: Chat) -> Reply:
    title = _body(chat, "title")["title"]
    if not isinstance(title, str):
        bad('"title" must be text.')
    chat.conversation.update(title=title)
    return _status(chat)


def _rewind(chat: Chat) -> Reply:
    chat.conversation.keep_turns(_keep_turns(_body(chat, "keep_turns")))
    return _status(chat)


def _delete(chat: Chat) -> Reply:
    return json_reply({"deleted": chat.conversation.delete()})


def _file(chat: Chat) -> Reply:
    return uploads.file_reply(chat.request.query.get("digest"), chat.files)


def _page(files: PageFiles, request: Request) -> Reply:
    return files.reply("/" if request.path.endswith("/") else "", request.csrf_token())


def _page_file(files: PageFiles, request: Request) -> Reply:
    return files.reply("/{page_version}/{page_file}".format_map(request.variables))


def _body(chat: Chat, key: str) -> Json:
    return with_keys(chat.request.json(chat.options.max_body), "The body", [key], [])


def _keep_turns(body: Json) -> int:
    keep: object = body["keep_turns"]
    if type(keep) is not int or keep < 0:
        bad('"keep_turns" is how many turns stay: a whole number from 0.')
    return keep
