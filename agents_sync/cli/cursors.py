"""A place in a list of threads, as one word that a shell needs no quotes for."""

import re
from urllib.parse import quote, unquote

import click

from agents_sync.conversations import ThreadStatus


def of(status: ThreadStatus) -> str:
    return f"{status.updated_at!r}:{quote(status.thread_id, safe='')}"


def parse(text: str) -> ThreadStatus:
    """As much of a status as `Runtime.threads(before=)` needs."""
    found = re.fullmatch(r"(\d{1,12}\.\d+):(\S+)", text.strip())
    if found is None:
        raise click.BadParameter("It must be a cursor that the previous page printed.")
    return ThreadStatus(thread_id=unquote(found[2]), state="new", updated_at=float(found[1]))
