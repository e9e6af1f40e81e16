"""`manage.py agents`: the `agents-sync` command on the project's store, with two more commands."""

import argparse
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any

import click
from django.core.management import BaseCommand, CommandError
from django.utils.module_loading import import_string

from agents_sync._text import count_text
from agents_sync.cli import main
from agents_sync.django import runtimes
from agents_sync.django.importing import import_store
from agents_sync.django.store.store import DjangoStore
from agents_sync.runtime import without_local_workers


@click.command()
def sweep() -> None:
    """Deliver what is due, and go on with turns that lost their worker.

    A runtime with a broker queues them. Any other runs them now. Schedule it for every minute.
    """
    count = 0
    for runtime in runtimes.discover():
        if runtimes.alias_of(runtime):
            with without_local_workers(runtime) as sweeper:
                count += sweeper.sweep()
    click.echo(f"Found {count_text(count, 'turn')} to run.")


@click.command("import")
@click.argument("url")
@click.option(
    "--assign",
    metavar="MODULE.FUNCTION",
    help="Gets each conversation's ThreadStatus, and returns its new Owner or None.",
)
def import_(url: str, assign: str | None) -> None:
    """Copy a sqlite:/// or postgresql:// store into the project's database.

    Stop the processes that use it first. Repeating this is safe, and copies what is new. A
    PostgreSQL store of an earlier release is migrated in place. Otherwise the store is only read.
    """
    try:
        function = import_string(assign.replace(":", ".")) if assign else None
    except ImportError as error:
        raise click.BadParameter(str(error), param_hint="--assign") from error
    with DjangoStore(runtimes.database()) as target:
        report = import_store(url, target, function)
    copied = (
        f"{count_text(report.copied, 'conversation')} and {count_text(report.calls, 'model call')}"
    )
    before = f" {report.unchanged} had been imported before." if report.unchanged else ""
    click.echo(f"Imported {copied}.{before}")
    for thread_id, reason in report.left_out.items():
        click.echo(f"Thread {thread_id!r} was left out: {reason}", err=True)
    if report.left_out:
        raise click.ClickException(f"{count_text(len(report.left_out), 'conversation')} left out.")


commands = type(main)(
    commands={**main.commands, "sweep": sweep, "import": import_},
    context_settings=main.context_settings,
    help="Talk to an agent, or manage the project's conversations. --store is the project's own.",
)


class Command(BaseCommand):
    help = commands.help or ""
    requires_system_checks: list[str] = []

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> Any:
        return super().create_parser(prog_name, subcommand, add_help=False, **kwargs)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.handle("--help")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-h", "--help", action="store_true")
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        store = {"store": f"django://{runtimes.database()}"}
        subcommands: Any = main.commands["threads"]
        threads: dict[str, Any] = dict.fromkeys(subcommands.commands, store)
        if len(args) < 2 or args[1] not in threads:  # The group takes --store only by itself.
            threads |= store
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(options.get("stdout") or sys.stdout))
            stack.enter_context(redirect_stderr(options.get("stderr") or sys.stderr))
            try:
                commands.main(
                    args if args and not options.get("help") else ["--help"],
                    "manage.py agents",
                    standalone_mode=False,
                    default_map={"threads": threads, "log": store},
                )
            except click.ClickException as error:
                raise CommandError(error.format_message(), returncode=error.exit_code) from error
            except click.Abort as error:
                raise CommandError("Aborted.") from error
