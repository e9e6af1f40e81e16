"""The options of the ready routes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Required, TypedDict, get_args

from agents_sync.checks import check_limit, check_seconds
from agents_sync.conversations import IfBusy
from agents_sync.errors import ConfigurationError
from agents_sync.events import Pending
from agents_sync.web.owner import Owner
from agents_sync.web.page import Page
from agents_sync.web.reveal import Reveal
from agents_sync.web.sse.streams import DEFAULT_REVEAL, GRACE_SECONDS, HEARTBEAT_SECONDS


class RouteOptions(TypedDict, total=False):
    """The keywords of `blueprint` and `urls`. `Options`, below, has their defaults."""

    #: A function of the request and the conversation's id, which is `None` for the list. It returns
    #: an `Owner`, a tenant's id for all of that tenant's conversations, or `None` to refuse.
    authorize: Required[Callable[[Any, Any], Owner | str | None]]
    #: A function of the request that returns the run's `ctx.context`.
    context: Callable[[Any], object] | None
    #: A function of the request and a pending item. Without it, whoever may chat may answer. For an
    #: edit, it must allow the item with both its old and its new arguments.
    may_answer: Callable[[Any, Pending], bool] | None
    #: A function of the request that names whoever answers, for the log.
    answered_by: Callable[[Any], str | None] | None
    #: What the browser gets beyond the answer's text.
    reveal: Reveal
    #: Lets the browser replace the arguments of a call that waits for approval.
    allow_edits: bool
    #: Adds the routes that list, search, rename, regenerate, edit and delete conversations.
    manage_threads: bool
    #: Accepts attachments.
    uploads: bool
    #: Adds the route `rate`.
    feedback: bool
    #: What becomes of a message during a turn, unless its request says.
    if_busy: IfBusy
    #: Serves the chat, for your own pages and at `<prefix>/ui`.
    page: Page | bool
    #: Adds the routes for the Vercel AI SDK's `useChat`.
    ai_sdk: bool
    #: Runs turns on the runtime's queue.
    submit: bool
    #: Seconds for each run.
    timeout: float | None
    #: Seconds of silence before a stream sends a heartbeat. The default is 5.
    heartbeat: float
    #: Seconds that a run goes on after the browser leaves, 15 by default. With `None` it runs to
    #: its end.
    grace: float | None
    #: Runs at once in each process, 32 by default. A run that timed out counts until its tool
    #: returns. As many large bodies may be read at once.
    max_runs: int
    #: Bytes in a request's body, not counting its files. The default is 256 KiB.
    max_body: int
    #: Bytes in all the files of one message. The default is 10 MiB.
    max_upload: int


_FUNCTIONS = {
    "context": "the request",
    "may_answer": "the request and a pending item",
    "answered_by": "the request",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """`RouteOptions`, checked and with their defaults."""

    authorize: Callable[[Any, Any], Owner | str | None]
    context: Callable[[Any], object] | None = None
    may_answer: Callable[[Any, Pending], bool] | None = None
    answered_by: Callable[[Any], str | None] | None = None
    reveal: Reveal = DEFAULT_REVEAL
    allow_edits: bool = False
    manage_threads: bool = False
    uploads: bool = False
    feedback: bool = False
    if_busy: IfBusy = "refuse"
    page: Page | bool = False
    ai_sdk: bool = False
    submit: bool = False
    timeout: float | None = None
    heartbeat: float = HEARTBEAT_SECONDS
    grace: float | None = GRACE_SECONDS
    max_runs: int = 32
    max_body: int = 256 * 1024
    max_upload: int = 10 * 1024 * 1024

    def __post_init__(self) -> None:
        if not callable(self.authorize):
            raise ConfigurationError(
                "authorize is a function of the request and the thread's id. It returns an "
                "Owner, a tenant's id, or None to refuse. The routes are never open without one."
            )
        for keyword, arguments in _FUNCTIONS.items():
            if (given := getattr(self, keyword)) is not None and not callable(given):
                raise ConfigurationError(f"{keyword} is a function of {arguments}, or None.")
        for keyword in ("allow_edits", "manage_threads", "uploads", "feedback", "ai_sdk", "submit"):
            if type(given := getattr(self, keyword)) is not bool:
                raise ConfigurationError(f"{keyword} is True or False, not {given!r}.")
        if self.if_busy not in get_args(IfBusy):
            raise ConfigurationError(
                f"if_busy is 'refuse', 'queue' or 'steer'; not {self.if_busy!r}."
            )
        for keyword in ("max_runs", "max_body", "max_upload"):
            check_limit(keyword, getattr(self, keyword))
        if self.timeout is not None:
            check_seconds("timeout", self.timeout, ConfigurationError)
