"""The `agents-sync` command: its flags, and how each way of ending becomes an exit status."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from agents_sync._text import error_text
from agents_sync._version import VERSION
from agents_sync.cli.conversation import (
    Conversation,
    choose_runnable,
    existing_store,
    imported,
    open_conversation,
)
from agents_sync.cli.options import (
    STORE_HELP,
    about_option,
    attach_option,
    json_option,
    options,
    owner_options,
    store_option,
)
from agents_sync.cli.pipes import prepare_streams, reserved_stdout
from agents_sync.cli.run import run_once, whole_prompt
from agents_sync.cli.submit import submit
from agents_sync.cli.thread_commands import threads
from agents_sync.errors import ConfigurationError, InputError
from agents_sync.model import File
from agents_sync.store import open_store
from agents_sync.store.rules import OlderFormatError

# The exit statuses that a shell gives for SIGINT, SIGPIPE and SIGTERM.
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        prepare_streams()
        # By default SIGTERM skips all cleanup. Exiting cancels the run and releases its claim.
        before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            # Python flushes stdout at exit, and would report the closed pipe again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_PIPE_CLOSED)
        except (ConfigurationError, InputError) as error:
            raise click.UsageError(error_text(error)) from error
        except Exception as error:
            raise click.ClickException(error_text(error)) from error
        finally:
            signal.signal(signal.SIGTERM, before)


@click.group("agents-sync", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="agents-sync %(version)s")
def main() -> None:
    """Talk to an agent, run it from a script, or manage its stored threads."""


_run_options = options(
    click.option("--model", metavar="PROVIDER:NAME", help="A model, such as ollama:llama3.2."),
    click.option("--base-url", metavar="URL", help="Where the --model is served."),
    click.option("--system", metavar="TEXT", help="A system prompt for the --model."),
    click.option("--agent", metavar="MODULE:ATTRIBUTE", help="Your own agent, instead of --model."),
    click.option("--store", metavar="URL", help=STORE_HELP),
    click.option("--thread", metavar="ID", help="The stored conversation to start or continue."),
    owner_options,
    about_option,
    click.option("--timeout", metavar="SECONDS", type=float, help="A limit for each run."),
    attach_option,
)


@contextmanager
def _open_from_flags(
    model: str | None,
    base_url: str | None,
    system: str | None,
    agent: str | None,
    store: str | None,
    thread: str | None,
    **options: Any,
) -> Iterator[Conversation]:
    runnable = choose_runnable(model, base_url, system, agent)
    with open_conversation(runnable, store, thread, **options) as conversation:
        yield conversation


@main.command()
@_run_options
def chat(paths: tuple[str, ...], **flags: Any) -> None:
    """Talk to a model or an agent, and watch it work."""
    from agents_sync.cli.chat import Chat

    files = [File.from_path(path) for path in paths]
    with _open_from_flags(**flags) as conversation:
        Chat(conversation, files).repl()


@main.command()
@click.argument("prompt", nargs=-1)
@_run_options
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
@click.option("--no-stream", is_flag=True, help="Print nothing until the answer is whole.")
def run(
    prompt: tuple[str, ...], paths: tuple[str, ...], as_json: bool, no_stream: bool, **flags: Any
) -> None:
    """Run one turn, and print only its answer.

    Piped input is added to PROMPT. The exit status is 0 for an answer, 1 for a run that gave
    none, 2 for wrong usage and 130 for Ctrl-C.
    """
    if flags["store"] is not None and flags["thread"] is None:
        raise click.UsageError("--store needs a --thread to keep the turn in.")
    files = [File.from_path(path) for path in paths]
    with reserved_stdout() as out, _open_from_flags(**flags) as conversation:
        run_once(
            conversation, whole_prompt(prompt), files, out, as_json=as_json, stream=not no_stream
        )


@main.command("eval")
@click.argument("target", metavar="MODULE:ATTRIBUTE")
@click.option(
    "--save",
    metavar="FILE",
    type=click.Path(dir_okay=False, writable=True),
    help="Also write the report as an HTML page.",
)
@click.option(
    "--fail-under",
    metavar="RATE",
    type=click.FloatRange(0, 1),
    help="The pass rate that the last variant needs. For a lone variant it is 1 by default.",
)
def eval_command(target: str, save: str | None, fail_under: float | None) -> None:
    """Print an evaluation's report.

    ATTRIBUTE is a function that returns what evaluate() does, or the report itself. The exit
    status is 1 if a case got worse, a run could not be checked or the pass rate is too low.
    """
    from agents_sync.cli.screen import Screen
    from agents_sync.evals import Report

    # Check this first, since the evaluation costs money.
    if save and not os.path.isdir(os.path.dirname(os.path.expanduser(save)) or "."):
        raise click.UsageError(f"There is no folder for {save!r}.")
    found = imported("eval", target)
    report = found() if callable(found) else found
    if not isinstance(report, Report):
        raise ConfigurationError(
            f"{target} gives a {type(report).__name__}. Name a function that returns evaluate(...)."
        )
    Screen().console.print(report)
    if save:
        report.save(save)
    *others, last = dict.fromkeys(each.variant for each in report.results)
    if fail_under is None:  # A lone variant has nothing to be compared with, so it must pass fully.
        fail_under = 1 if report.pass_rates and not others else 0
    if report.regressions or report.errors:
        sys.exit(1)
    if report.pass_rates.get(last, 0) < fail_under:
        raise click.ClickException(f"The pass rate is below {fail_under:g}.")
    if all(each.error for each in report.results if each.variant == last):
        raise click.ClickException("No run gave an answer.")


main.add_command(submit)
main.add_command(threads)


@main.command()
@store_option
def migrate(store: str) -> None:
    """Bring a database of an earlier release up to date.

    Back it up first, and stop the processes of that release. Repeating this is safe.
    """
    try:
        with existing_store(store) as runtime:
            runtime.threads(limit=1)
    except OlderFormatError:
        with open_store(store) as writable:
            writable.thread("any")  # Its first call migrates.
        click.echo("Migrated the database.")
    else:
        click.echo("The database is up to date.")


@main.command()
@click.argument("thread")
@store_option
@owner_options
@json_option
@click.option("-f", "--follow", is_flag=True, help="Go on to show new events, until Ctrl-C.")
def log(thread: str, store: str, as_json: bool, follow: bool, **owner: Any) -> None:
    """Show a timeline of a thread's runs."""
    from agents_sync.cli.log import show_log

    with existing_store(store) as runtime:
        show_log(runtime, thread, owner, as_json=as_json, follow=follow)
