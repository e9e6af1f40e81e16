"""`agents-sync threads` and its subcommands, which read and change stored conversations."""

import sys
from datetime import datetime
from typing import Any, get_args

import click

from agents_sync.cli import cursors
from agents_sync.cli.conversation import existing_store
from agents_sync.cli.options import (
    STORE_HELP,
    json_object,
    json_option,
    moment,
    options,
    store_option,
    tenant_option,
)
from agents_sync.cli.pipes import write
from agents_sync.cli.text import clock_text, count_text, whose_text
from agents_sync.conversations import ThreadStatus
from agents_sync.runtime import conversation_of
from agents_sync.store import rules
from agents_sync.store.base import StoredState

#: What `threads --json` prints, for the scripts that rely on exactly these.
_BRIEF_FIELDS = ("thread_id", "state", "agent_id", "run_id", "last_seq", "updated_at")

_one_thread = options(click.argument("thread"), store_option, tenant_option)
_many_threads = options(
    store_option,
    click.option("--tenant", metavar="ID", help="Only this tenant. Default: no tenant."),
    click.option("--all-tenants", is_flag=True, help="Every tenant, and no tenant."),
)


@click.group(invoke_without_command=True)
@click.option("--store", metavar="URL", help=STORE_HELP)
@tenant_option
@json_option
@click.pass_context
def threads(ctx: click.Context, store: str | None, tenant: str | None, as_json: bool) -> None:
    """List, read, rename, rewind and delete threads, and add up usage.

    Without a command, it lists all of a tenant's threads, the latest first.
    """
    if command := ctx.invoked_subcommand:
        # Ignoring a --tenant here would make the command act on other threads than were meant.
        if store is not None or tenant is not None or as_json:
            raise click.UsageError(f"Put the flags after the command: threads {command} --store")
        return
    if store is None:
        raise click.UsageError("Missing option '--store'.")
    from agents_sync.cli import tables

    with existing_store(store) as runtime:
        found = runtime.threads(tenant_id=tenant)
    if as_json:
        tables.print_json({key: getattr(each, key) for key in _BRIEF_FIELDS} for each in found)
    elif found:
        tables.print_threads(found, with_tenants=False)
    else:
        _say_none("threads", tenant, False)


@threads.command("list")
@_many_threads
@click.option(
    "--state",
    type=click.Choice([*get_args(StoredState), "interrupted"], case_sensitive=False),
    help="Only the threads in this state.",
)
@click.option("--limit", metavar="N", type=click.IntRange(1), default=50, help="Default: 50.")
@click.option("--before", metavar="CURSOR", type=cursors.parse, help="The page after this cursor.")
@json_option
def list_(
    store: str,
    tenant: str | None,
    all_tenants: bool,
    state: Any,
    limit: int,
    before: ThreadStatus | None,
    as_json: bool,
) -> None:
    """List a page of threads, the latest first."""
    from agents_sync.cli import tables

    _check_tenants(tenant, all_tenants)
    with existing_store(store) as runtime:
        found = runtime.threads(
            tenant_id=tenant, all_tenants=all_tenants, state=state, limit=limit + 1, before=before
        )
    page = found[:limit]
    if as_json:
        tables.print_json({**tables.status_data(e), "cursor": cursors.of(e)} for e in page)
    elif page:
        tables.print_threads(page, with_tenants=all_tenants)
    else:
        _say_none(f"{'more ' if before else ''}{state or ''} threads", tenant, all_tenants)
    if len(found) > limit:
        write(sys.stderr, f"For the next page, add --before {cursors.of(page[-1])}\n")


@threads.command()
@_one_thread
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def show(thread: str, store: str, tenant: str | None, as_json: bool) -> None:
    """Show a thread's status and its messages."""
    from agents_sync.cli import tables, transcript

    with existing_store(store) as runtime:
        status = runtime.status(thread, tenant_id=tenant)
        messages = conversation_of(runtime, thread, tenant).history()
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
    thread: str, store: str, tenant: str | None, title: str | None, metadata: dict[str, Any] | None
) -> None:
    """Set a thread's title or metadata."""
    if title is None and metadata is None:
        raise click.UsageError("Give --title, --metadata or both.")
    with existing_store(store, writable=True) as runtime:
        runtime.update_thread(thread, title=title, metadata=metadata, tenant_id=tenant)
    write(sys.stdout, f"Updated thread {thread!r}.\n")


@threads.command()
@_one_thread
@click.option("--turns", metavar="N", type=click.IntRange(1), default=1, help="Default: 1.")
def rewind(thread: str, store: str, tenant: str | None, turns: int) -> None:
    """Remove a thread's last turns, and print them."""
    from agents_sync.cli import transcript
    from agents_sync.cli.screen import Screen

    with existing_store(store, writable=True) as runtime:
        transcript.print_removed(Screen(), runtime.rewind(thread, turns, tenant_id=tenant))


@threads.command()
@_one_thread
def delete(thread: str, store: str, tenant: str | None) -> None:
    """Delete one thread, with its files and its log."""
    with existing_store(store, writable=True) as runtime:
        if not runtime.delete_thread(thread, tenant_id=tenant):
            raise rules.not_found(thread)
    write(sys.stdout, f"Deleted thread {thread!r}.\n")


@threads.command()
@_many_threads
@click.option("--older-than", metavar="WHEN", type=moment, help="An age like 30d, or a date.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def purge(
    store: str, tenant: str | None, all_tenants: bool, older_than: datetime | None, yes: bool
) -> None:
    """Delete old threads, or all of a tenant's.

    It needs --older-than, --tenant or both. A thread's age counts from its last turn.
    """
    _check_tenants(tenant, all_tenants)
    if tenant is None and older_than is None:
        raise click.UsageError("Say which threads to delete, with --older-than, --tenant or both.")
    which = f"thread {whose_text(tenant, all_tenants)}"
    if older_than:
        which += f" that was last used before {clock_text(older_than.timestamp())}"
    if not (yes or (sys.stdin and sys.stdin.isatty())):
        raise click.UsageError(f"To delete every {which}, add --yes.")
    if not yes:
        click.confirm(f"Delete every {which}?", abort=True, err=True)
    with existing_store(store, writable=True) as runtime:
        count = runtime.delete_threads(
            tenant_id=tenant, all_tenants=all_tenants, older_than=older_than
        )
    write(sys.stdout, f"Deleted {count_text(count, 'thread')}.\n")


@threads.command()
@_many_threads
@click.option("--since", metavar="WHEN", type=moment, help="An age like 30d, or a date.")
@click.option("--until", metavar="WHEN", type=moment, help="An age or a date, exclusive.")
@json_option
def usage(
    store: str,
    tenant: str | None,
    all_tenants: bool,
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
) -> None:
    """Add up tokens and cost, by tenant and model."""
    from agents_sync.cli import tables

    _check_tenants(tenant, all_tenants)
    with existing_store(store) as runtime:
        rows = runtime.usage(tenant_id=tenant, all_tenants=all_tenants, since=since, until=until)
    if as_json:
        tables.print_json(rows)
    elif rows:
        tables.print_usage(rows)
    else:
        _say_none("model calls", tenant, all_tenants)


def _check_tenants(tenant: str | None, all_tenants: bool) -> None:
    if tenant is not None and all_tenants:
        raise click.UsageError("Give --tenant or --all-tenants, not both.")


def _say_none(what: str, tenant: str | None, all_tenants: bool) -> None:
    hint = " For a tenant's, pass --tenant." if tenant is None and not all_tenants else ""
    what = " ".join(what.split())
    write(sys.stderr, f"There are no {what} {whose_text(tenant, all_tenants)}.{hint}\n")
