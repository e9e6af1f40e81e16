"""A request of either framework, and reading its JSON body."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from agents_sync.web.replies import Refusal
from agents_sync.web.sse.frames import Json
from agents_sync.web.sse.streams import Visit


@dataclass(frozen=True)
class Request(Visit):
    """A request, in the form that the Flask and Django adapters both give to the routes."""

    #: The framework's own request, for the application's functions.
    native: Any
    #: The variables of the route's path, and of any prefix.
    variables: Mapping[str, Any]
    path: str
    query: Mapping[str, Any]
    media_type: str
    content_length: int
    #: Gives at most that many bytes of the body.
    read: Callable[[int], bytes]
    #: Wraps a function so that it can still use the request once the view has returned.
    for_later: Callable[[Callable[..., Any]], Callable[..., Any]]
    #: The framework's exceptions by which the application refuses a request.
    refusals: tuple[type[Exception], ...]
    #: Gives the token that a page must send with each POST, if the framework wants one.
    csrf_token: Callable[[], str | None] = lambda: None
    #: The application's own limit on any body, if it has one.
    max_body: int | None = None

    def json(self, limit: int, max_values: int | None = None) -> object:
        """Parse the body, which may have `limit` bytes.

        `max_values` limits the number of JSON values, which take far more memory than their text.
        """
        if self.media_type.lower() != "application/json":
            bad("Send the body as JSON, with Content-Type: application/json.")
        limit = min(limit, self.max_body or limit)
        # A chunked body declares no length, so one byte too many is asked for.
        if self.content_length > limit or len(body := self.read(limit + 1)) > limit:
            too_large("The body is", limit)
        if not body:
            bad("The body is empty, or came with no Content-Length. Send JSON, with its length.")
        # Each value but the first follows one of these, and base64 has none of them.
        if max_values and sum(map(body.count, (b",", b"[", b"{"))) > max_values:
            too_large("The body, without its files, is", max_values)
        try:
            return json.loads(body, parse_constant=lambda name: bad(f"{name} is not JSON."))
        except json.JSONDecodeError as error:
            bad(f"The body is not JSON: see line {error.lineno}, column {error.colno}.")
        except (ValueError, RecursionError):
            bad("The body is not JSON in UTF-8, or has too deep a value or too long a number.")


def with_keys(given: object, what: str, required: list[str], optional: list[str]) -> Json:
    """Check that `given` is an object with just these keys, and return it.

    An unknown key is refused, since a misspelt `request_id` would otherwise be lost.
    """
    if not isinstance(given, dict) or not {*required} <= given.keys() <= {*required, *optional}:
        extra = [key for key in optional if key not in required]
        perhaps = f", perhaps {json.dumps(extra)}," if extra else ""
        bad(f"{what} must be an object with the keys {json.dumps(required)}{perhaps} and no other.")
    return given


def text_in(body: Json, key: str) -> str | None:
    if not isinstance(value := body.get(key), str | None):
        bad(f'"{key}" must be text.')
    return value


def number_in(query: Mapping[str, Any], name: str, most: int) -> int | None:
    """A parameter of the query string that is a whole number from 1, if it is there."""
    if not (text := query.get(name, "").strip()):
        return None
    if not (text.isdecimal() and len(text) < 12 and 1 <= int(text) <= most):
        bad(f"{name} is a whole number from 1 to {most}.")
    return int(text)


def check_size(what: str, value: object, limit: int) -> None:
    """Refuse a part of a body whose JSON is over `limit` bytes."""
    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        bad("The body has too deep a value.")
    if len(text.encode(errors="replace")) > limit:
        too_large(what, limit)


def too_large(what: str, limit: int) -> NoReturn:
    raise Refusal(413, "too_large", f"{what} over the limit of {limit} bytes. Send less.")


def bad(message: str) -> NoReturn:
    raise Refusal(400, "bad_request", message)
