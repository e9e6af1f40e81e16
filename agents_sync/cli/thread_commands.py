"""`agents-sync threads` and its subcommands, which read and change stored conversations."""

import re
import sys
from datetime import datetime
from typing import Any, get_args
from urllib.parse import quote, unquote

import click

from agents_sync._text import clock_text, count_text, whose_text
from agents_sync.cli.conversation import existing_store
from agents_sync.cli.options import (
    STORE_HELP,
    json_object,
    json_option,
    moment,
    options,
    owner_options,
    store_option,
    tenant_option,
    user_option,
)
from agents_sync.cli.pipes import write
from agents_sync.conversations import LISTED_STATES, ThreadStatus
from agents_sync.errors import InputError
from agents_sync.runtime import conversation_of
from agents_sync.store import rules
from agents_sync.store.ledger import Grouping

#: The fields that `threads --json` prints. `threads list --json` prints them all.
_BRIEF_FIELDS = ("thread_id", "state", "agent_id", "run_id", "last_seq", "updated_at")

_RATINGS: dict[str, Any] = {"up": 1, "down": -1}

_one_thread = options(click.argument("thread"), store_option, owner_options)
_by = click.option("--by", metavar="NAME", required=True, help="Who you are.")
_many_threads = options(
    store_option,
    click.option("--tenant", "tenant_id", metavar="ID", help="Only this tenant. Default: none."),
    click.option("--all-tenants", is_flag=True, help="Every tenant, and no tenant."),
    user_option,
)


def _cursor_of(status: ThreadStatus) -> str:
    """A thread's position in a list, as one word that a shell needs no quotes for."""
    return f"{status.updated_at!r}:{quote(status.thread_id, safe='')}"


def _parse_cursor(text: str) -> ThreadStatus:
    """Turn a cursor back into as much of a status as `Runtime.threads(before=)` needs."""
    found = re.fullmatch(r"(\d{1,12}\.\d+):(\S+)", text.strip())
    if found is None:
        raise click.BadParameter("It must be a cursor that the previous page printed.")
    return ThreadStatus(thread_id=unquote(found[2]), state="new", updated_at=float(found[1]))


@click.group(invoke_without_command=True)
@click.option("--store", metavar="URL", help=STORE_HELP)
@tenant_option
@json_option
@click.pass_context
def threads(ctx: click.Context, store: str | None, tenant_id: str | None, as_json: bool) -> None:
    """List, read, rename, rewind and delete threads, and add up usage.

    Without a command, it lists all of a tenant's threads, the latest first.
    """
    if command := ctx.invoked_subcommand:
        # Ignoring a --tenant here would make the command act on other threads than were meant.
        if store is not None or tenant_id is not None or as_json:
            raise click.UsageError(f"Put the flags after the command: threads {command} --store")
        return
    if store is None:
        raise click.UsageError("Missing option '--store'.")
    from agents_sync.cli import tables

    with existing_store(store) as runtime:
        found = runtime.threads(tenant_id=tenant_id)
    if as_json:
        tables.print_json({key: getattr(each, key) for key in _BRIEF_FIELDS} for each in found)
    elif found:
        tables.print_threads(found, with_tenants=False)
    else:
        _say_none("threads", {"tenant_id": tenant_id, "all_tenants": False, "user_id": ...})


@threads.command("list")
@_many_threads
@click.option(
    "--state",
    type=click.Choice(LISTED_STATES, case_sensitive=False),
    help="Only the threads in this state.",
)
@click.option("--search", metavar="WORDS", help="Only those whose title and messages have these.")
@click.option("--about", metavar="TEXT", help="Only those that concern this, such as order:7.")
@click.option(
    "--rating",
    type=click.Choice(list(_RATINGS), case_sensitive=False),
    help="Only those with an answer rated so.",
)
@click.option("--limit", metavar="N", type=click.IntRange(1), default=50, help="Default: 50.")
@click.option("--before", metavar="CURSOR", type=_parse_cursor, help="The page after this cursor.")
@json_option
def list_(
    store: str,
    state: Any,
    search: str | None,
    about: str | None,
    rating: str | None,
    limit: int,
    before: ThreadStatus | None,
    as_json: bool,
    **scope: Any,
) -> None:
    """List a page of threads, the latest first."""
    from agents_sync.cli import tables

    _check_tenants(scope)
    with existing_store(store) as runtime:
        found = runtime.threads(
            state=state,
            search=search,
            about=about,
            rating=_RATINGS.get(rating or ""),
            limit=limit + 1,
            before=before,
            **scope,
        )
    page = found[:limit]
    if as_json:
        tables.print_json({**tables.status_data(e), "cursor": _cursor_of(e)} for e in page)
    elif page:
        tables.print_threads(page, with_tenants=scope["all_tenants"])
    else:
        such = "such" if search or about or rating else ""
        _say_none(f"{'more' if before else ''} {such} {state or ''} threads", scope)
    if len(found) > limit:
        write(sys.stderr, f"For the next page, add --before {_cursor_of(page[-1])}\n")


@threads.command()
@_one_thread
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def show(thread: str, store: str, as_json: bool, **owner: Any) -> None:
    """Show a thread's status and its messages."""
    from agents_sync.cli import tables, transcript

    with existing_store(store) as runtime:
        status = runtime.status(thread, **owner)
        messages = conversation_of(runtime, thread, **owner).history()
    if as_json:
        data = [transcript.message_data(message) for message in messages]
        tables.print_json([{**tables.status_data(status), "messages": data}])
    else:
        transcript.print_thread(status, messages)


@threads.command()
@_one_thread
@click.option("--title", metavar="TEXT", help="The new title.")
@click.option("--metadata", metavar="JSON", type=json_object, help="An object to replace the old.")
def update(
    thread: str, store: str, title: str | None, metadata: dict[str, Any] | None, **owner: Any
) -> None:
    """Set a thread's title or metadata."""
    if title is None and metadata is None:
        raise click.UsageError("Give --title, --metadata or both.")
    with existing_store(store, writable=True) as runtime:
        runtime.update_thread(thread, title=title, metadata=metadata, **owner)
    write(sys.stdout, f"Updated thread {thread!r}.\n")


@threads.command()
@_one_thread
@click.option("--to-tenant", metavar="ID", help="Its new tenant.")
@click.option("--to-user", metavar="ID", help="Its new user.")
def reassign(
    thread: str, store: str, to_tenant: str | None, to_user: str | None, **owner: Any
) -> None:
    """Give a thread to another tenant or user."""
    given = {"to_tenant": to_tenant, "to_user": to_user}
    if not (new := {keyword: id for keyword, id in given.items() if id is not None}):
        raise click.UsageError("Give --to-tenant, --to-user or both.")
    with existing_store(store, writable=True) as runtime:
        runtime.reassign(thread, **new, **owner)
    write(sys.stdout, f"Reassigned thread {thread!r}.\n")


@threads.command()
@_one_thread
@click.option("--turns", metavar="N", type=click.IntRange(1), default=1, help="Default: 1.")
def rewind(thread: str, store: str, turns: int, **owner: Any) -> None:
    """Remove a thread's last turns, and print them."""
    from agents_sync.cli import transcript
    from agents_sync.cli.screen import Screen

    with existing_store(store, writable=True) as runtime:
        transcript.print_removed(Screen(), runtime.rewind(thread, turns, **owner))


@threads.command()
@_one_thread
@click.argument("text")
@_by
def append(thread: str, store: str, text: str, by: str, **owner: Any) -> None:
    """Reply in a thread as a person, with no model call."""
    with existing_store(store, writable=True) as runtime:
        runtime.append(thread, text, by=by, **owner)
    write(sys.stdout, f"Appended to thread {thread!r}.\n")


@threads.command("take-over")
@_one_thread
@_by
def take_over(thread: str, store: str, by: str, **owner: Any) -> None:
    """Keep a thread's agent from running, until it is handed back."""
    with existing_store(store, writable=True) as runtime:
        runtime.take_over(thread, by=by, **owner)
    write(sys.stdout, f"Took thread {thread!r} over.\n")


@threads.command("hand-back")
@_one_thread
def hand_back(thread: str, store: str, **owner: Any) -> None:
    """Let a thread's agent run again."""
    with existing_store(store, writable=True) as runtime:
        runtime.hand_back(thread, **owner)
    write(sys.stdout, f"Handed thread {thread!r} back.\n")


@threads.command()
@_one_thread
@click.argument("message_id")
@click.argument("rating", type=click.Choice([*_RATINGS, "none"], case_sensitive=False))
@click.option("--comment", metavar="TEXT", help="Why.")
def rate(
    thread: str, store: str, message_id: str, rating: str, comment: str | None, **owner: Any
) -> None:
    """Rate an answer, by the id that `threads show --json` gives it."""
    with existing_store(store, writable=True) as runtime:
        runtime.rate(thread, message_id, _RATINGS.get(rating), comment, **owner)
    write(sys.stdout, f"Rated message {message_id!r}.\n")


@threads.command()
@_one_thread
@json_option
def inbox(thread: str, store: str, as_json: bool, **owner: Any) -> None:
    """List the messages that wait in a thread's inbox."""
    from agents_sync.cli import tables

    with existing_store(store) as runtime:
        items = runtime.status(thread, **owner).inbox
    if as_json:
        tables.print_json(items)
    elif items:
        tables.print_inbox(items)
    else:
        write(sys.stderr, f"Nothing waits in thread {thread!r}.\n")


@threads.command()
@_one_thread
@click.argument("request_id")
def withdraw(thread: str, store: str, request_id: str, **owner: Any) -> None:
    """Remove a message that waits in a thread's inbox."""
    with existing_store(store, writable=True) as runtime:
        if not runtime.withdraw(thread, request_id, **owner):
            raise InputError(f"No message {request_id!r} waits in thread {thread!r}.")
    write(sys.stdout, f"Withdrew {request_id!r}.\n")


@threads.command()
@_one_thread
def delete(thread: str, store: str, **owner: Any) -> None:
    """Delete one thread, with its files and its log."""
    with existing_store(store, writable=True) as runtime:
        if not runtime.delete_thread(thread, **owner):
            raise rules.not_found(thread)
    write(sys.stdout, f"Deleted thread {thread!r}.\n")


@threads.command()
@_many_threads
@click.option("--older-than", metavar="WHEN", type=moment, help="An age like 30d, or a date.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def purge(store: str, older_than: datetime | None, yes: bool, **scope: Any) -> None:
    """Delete old threads, or all of a tenant's or a user's.

    It needs --older-than, --tenant or --user. A thread's age counts from its last turn.
    """
    _check_tenants(scope)
    if scope["tenant_id"] is None and scope["user_id"] is ... and older_than is None:
        raise click.UsageError(
            "Say which threads to delete, with --older-than, --tenant or --user."
        )
    which = f"thread {_whose(scope)}"
    if older_than:
        which += f" that was last used before {clock_text(older_than.timestamp())}"
    if not (yes or (sys.stdin and sys.stdin.isatty())):
        raise click.UsageError(f"To delete every {which}, add --yes.")
    if not yes:
        click.confirm(f"Delete every {which}?", abort=True, err=True)
    with existing_store(store, writable=True) as runtime:
        count = runtime.delete_threads(older_than=older_than, **scope)
    write(sys.stdout, f"Deleted {count_text(count, 'thread')}.\n")


@threads.command()
@_many_threads
@click.option("--since", metavar="WHEN", type=moment, help="An age like 30d, or a date.")
@click.option("--until", metavar="WHEN", type=moment, help="An age or a date, exclusive.")
@click.option("--thread", metavar="ID", help="Only this thread.")
@click.option(
    "--by",
    type=click.Choice(get_args(Grouping), case_sensitive=False),
    multiple=True,
    help="Also split the rows by this. Repeat it for more. Days are in UTC.",
)
@json_option
def usage(
    store: str,
    since: datetime | None,
    until: datetime | None,
    thread: str | None,
    by: tuple[Grouping, ...],
    as_json: bool,
    **scope: Any,
) -> None:
    """Add up tokens and cost, by tenant and model."""
    from agents_sync.cli import tables

    _check_tenants(scope)
    with existing_store(store) as runtime:
        rows = runtime.usage(thread_id=thread, since=since, until=until, by=by, **scope)
    if as_json:
        tables.print_json(rows)
    elif rows:
        tables.print_usage(rows, by)
    else:
        _say_none("model calls", scope)


def _check_tenants(scope: dict[str, Any]) -> None:
    if scope["tenant_id"] is not None and scope["all_tenants"]:
        raise click.UsageError("Give --tenant or --all-tenants, not both.")


def _whose(scope: dict[str, Any]) -> str:
    user = "" if scope["user_id"] is ... else f"of user {scope['user_id']!r} "
    return user + whose_text(scope["tenant_id"], scope["all_tenants"])


def _say_none(what: str, scope: dict[str, Any]) -> None:
    named = scope["tenant_id"] is not None or scope["all_tenants"]
    hint = "" if named else " For a tenant's, pass --tenant."
    write(sys.stderr, f"There are no {' '.join(what.split())} {_whose(scope)}.{hint}\n")
