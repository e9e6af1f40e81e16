"""Flags that several commands share, and the types of their values."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

STORE_HELP = "sqlite:///runs.db, or postgresql://..."

# A bare "m" is refused: someone who meant months would delete all but the last few minutes.
_AGE = re.compile(r"(\d+(?:\.\d+)?) *(s|seconds?|min|minutes?|h|hours?|d|days?|w|weeks?)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def options(*each: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several click options as one decorator."""

    def decorate(command: F) -> F:
        for option in reversed(each):
            option(command)
        return command

    return decorate


store_option = click.option("--store", metavar="URL", required=True, help=STORE_HELP)
tenant_option = click.option(
    "--tenant", "tenant_id", metavar="ID", help="The tenant that owns the thread."
)
user_option = click.option(
    "--user",
    "user_id",
    metavar="ID",
    callback=lambda ctx, option, value: ... if value is None else value,
    help="Reach only this user's threads.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
attach_option = click.option(
    "-a", "paths", metavar="FILE", multiple=True, help="Attach an image or a document."
)
about_option = click.option(
    "--about", metavar="TEXT", help="What a new thread concerns, such as order:7."
)
#: A command takes these two as `**owner`, and passes them on to the `Runtime`.
owner_options = options(tenant_option, user_option)


def moment(text: str, *, ahead: bool = False) -> datetime:
    """An age such as `30d`, or an ISO date or time, which is local unless it has an offset.

    With `ahead`, `30d` is a delay from now instead.
    """
    text = text.strip()
    try:
        if age := _AGE.fullmatch(text.lower()):
            span = timedelta(seconds=float(age[1]) * _UNIT_SECONDS[age[2][0]])
            return (datetime.now(UTC) + (span if ahead else -span)).astimezone()
        return datetime.fromisoformat(text.upper()).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither {'a delay' if ahead else 'an age'}, such as 90min, 12h, 30d or "
            "2w, nor a date or time, such as 2026-03-01 or 2026-03-01T09:00."
        ) from None


def json_object(text: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise click.BadParameter("""It must be a JSON object, such as '{"pinned": true}'.""")
    return data
