"""The ready routes. An adapter turns its framework's request into a `Request`, and no more."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Required, TypedDict

from agents_sync.checks import check_id, check_limit, check_seconds
from agents_sync.compose.base import ContinueOptions
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError
from agents_sync.runtime.answers import Answer
from agents_sync.web.frames import Cursor, Json
from agents_sync.web.records import history_json, status_json
from agents_sync.web.replies import Refusal, Reply, forbidden, json_reply, or_refusal
from agents_sync.web.reveal import Reveal
from agents_sync.web.streams import GRACE_SECONDS, HEARTBEAT_SECONDS, NOTHING_MORE, Streams, Visit
from agents_sync.web.threads import Thread, holding_output, store_of

#: Each route is at `<thread_id>/<its name>`.
METHODS = {
    "turns": ("POST",),
    "events": ("GET", "HEAD"),
    "cancel": ("POST",),
    "answers": ("POST",),
    "recover": ("POST",),
    "history": ("GET", "HEAD"),
    "status": ("GET", "HEAD"),
}

_ANSWER_FIELDS = {"approve": None, "reject": "reason", "edit": "arguments", "reply": "value"}


class RouteOptions(TypedDict, total=False):
    authorize: Required[Callable[[Any, str], str | None]]
    context: Callable[[Any], object] | None
    reveal: Reveal
    allow_edits: bool
    timeout: float | None
    heartbeat: float
    grace: float | None
    max_runs: int
    max_body: int


@dataclass(frozen=True)
class Request(Visit):
    native: Any  # the framework's own, for the application's callbacks
    media_type: str
    content_length: int
    read: Callable[[int], bytes]  # gives at most that many bytes of the body


class Routes:
    def __init__(
        self,
        agent: Runnable[Any, Any],
        *,
        authorize: Callable[[Any, str], str | None],
        context: Callable[[Any], object] | None = None,
        reveal: Reveal = NOTHING_MORE,
        allow_edits: bool = False,
        timeout: float | None = None,
        heartbeat: float = HEARTBEAT_SECONDS,
        grace: float | None = GRACE_SECONDS,
        max_runs: int = 32,
        max_body: int = 256 * 1024,
    ) -> None:
        if not isinstance(agent, Runnable):
            raise ConfigurationError(
                f"The routes serve an agent, operator or graph, not a {type(agent).__name__}."
            )
        if not callable(authorize):
            raise ConfigurationError(
                "authorize is a function of the request and the thread's id. It returns the "
                "tenant's id, or None to refuse. The routes are never open without one."
            )
        if context is not None and not callable(context):
            raise ConfigurationError("context is a function of the request, or None.")
        check_limit("max_runs", max_runs)
        check_limit("max_body", max_body)
        if timeout is not None:
            check_seconds("timeout", timeout, ConfigurationError)
        store_of(agent.runtime)  # Refuse one with no store now, not at the first request.
        self._agent = agent
        self._authorize = authorize
        self._context = context
        self._allow_edits = allow_edits
        self._timeout = timeout
        self._streams = Streams(heartbeat, grace, reveal)
        self._slots = threading.Semaphore(max_runs)
        self.max_body = max_body

    def handle(self, route: str, thread_id: str, request: Request) -> Reply:
        """Blocks on the store. A refusal comes before any stream begins, and changes nothing."""

        def work() -> Reply:
            if request.method not in METHODS[route]:
                allowed = ", ".join(METHODS[route])
                raise Refusal(405, "wrong_method", f"Use {allowed}.", {"Allow": allowed})
            check_id("thread_id", thread_id)
            tenant_id = self._tenant(request, thread_id)
            thread = Thread(self._agent.runtime, thread_id, tenant_id)
            reply: Reply = getattr(self, f"_{route}")(thread, request)
            return reply

        return or_refusal(work)

    def _tenant(self, request: Request, thread_id: str) -> str:
        tenant_id: object = self._authorize(request.native, thread_id)
        # "None" is str(user.pk) for an anonymous user. It would make one tenant of them all.
        if not tenant_id or tenant_id == "None":
            raise forbidden()
        if not isinstance(tenant_id, str):
            raise ConfigurationError(
                f"authorize returned a {type(tenant_id).__name__}. It must return the tenant's id "
                "as a string, or None to refuse, and cannot be `async def`."
            )
        return tenant_id

    def _options(self, thread: Thread, request: Request) -> ContinueOptions:
        context = self._context(request.native) if self._context else None
        return {"tenant_id": thread.tenant_id, "timeout": self._timeout, "context": context}

    # The routes

    def _turns(self, thread: Thread, request: Request) -> Reply:
        body = _object(self._json(request), "The body", ["input"], ["request_id"])
        check_id("request_id", body.get("request_id"))
        session = self._agent.session(
            body["input"],
            thread_id=thread.id,
            request_id=body.get("request_id"),
            **self._options(thread, request),
        )
        return self._streams.run(session, request, self._slots)

    def _answers(self, thread: Thread, request: Request) -> Reply:
        given = _object(self._json(request), "The body", ["answers"], [])["answers"]
        if not isinstance(given, list):
            _bad('"answers" must be a list, such as [{"id": "...", "kind": "approve"}].')
        answers = [self._answer(each) for each in given]
        session = self._agent.resume_session(thread.id, answers, **self._options(thread, request))
        return self._streams.run(session, request, self._slots)

    def _recover(self, thread: Thread, request: Request) -> Reply:
        session = self._agent.recover_session(thread.id, **self._options(thread, request))
        return self._streams.run(session, request, self._slots)

    def _events(self, thread: Thread, request: Request) -> Reply:
        source = self._streams.follow(thread, Cursor.parse(request.last_event_id))
        reply = self._streams.reply(source)
        return Reply(reply.status, headers=reply.headers) if request.method == "HEAD" else reply

    def _cancel(self, thread: Thread, request: Request) -> Reply:
        thread.runtime.cancel(thread.id, tenant_id=thread.tenant_id)
        return self._status(thread, request)

    def _status(self, thread: Thread, request: Request) -> Reply:
        status = thread.runtime.status(thread.id, tenant_id=thread.tenant_id)
        return json_reply(status_json(status, self._streams.reveal))

    def _history(self, thread: Thread, request: Request) -> Reply:
        messages = thread.runtime.history(thread.id, tenant_id=thread.tenant_id)
        return json_reply(history_json(messages, self._streams.reveal, holding_output(self._agent)))

    # Bodies

    def _json(self, request: Request) -> object:
        if request.media_type.lower() != "application/json":
            _bad("Send the body as JSON, with Content-Type: application/json.")
        # A chunked body declares no length, so one byte too many is asked for.
        too_long = request.content_length > self.max_body
        if too_long or len(body := request.read(self.max_body + 1)) > self.max_body:
            advice = f"The body is over the limit of {self.max_body} bytes. Send less."
            raise Refusal(413, "too_large", advice)
        if not body:
            _bad("The body is empty, or came with no Content-Length. Send JSON, with its length.")
        try:
            return json.loads(body, parse_constant=lambda name: _bad(f"{name} is not JSON."))
        except json.JSONDecodeError as error:
            _bad(f"The body is not JSON: see line {error.lineno}, column {error.colno}.")
        except (ValueError, RecursionError):
            _bad("The body is not JSON in UTF-8, or has too deep a value or too long a number.")

    def _answer(self, given: object) -> Answer:
        kind = given.get("kind") if isinstance(given, dict) else None
        if not isinstance(kind, str) or kind not in _ANSWER_FIELDS:
            _bad(f'Each answer is an object whose "kind" is one of: {", ".join(_ANSWER_FIELDS)}.')
        if kind == "edit" and not self._allow_edits:
            raise Refusal(403, "forbidden", "This server takes no edits. Approve, or reject.")
        field = _ANSWER_FIELDS[kind]
        needs = ["id", "kind", *([field] if field and kind != "reject" else [])]
        answer = _object(given, f"An answer of kind {kind}", needs, [field] if field else [])
        if not isinstance(answer.get("reason", ""), str):
            _bad('A rejection\'s "reason" must be text.')
        made: Answer = getattr(Answer, kind)(
            answer["id"], *([answer[field]] if field in answer else [])
        )
        return made


def _object(given: object, what: str, required: list[str], optional: list[str]) -> Json:
    """A misspelt key is refused: ignored, it could cost a request its `request_id`."""
    if not isinstance(given, dict) or not {*required} <= given.keys() <= {*required, *optional}:
        extra = [key for key in optional if key not in required]
        perhaps = f", perhaps {json.dumps(extra)}," if extra else ""
        _bad(
            f"{what} must be an object with the keys {json.dumps(required)}{perhaps} and no other."
        )
    return given


def _bad(message: str) -> NoReturn:
    raise Refusal(400, "bad_request", message)
