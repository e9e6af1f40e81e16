"""`agents-sync submit`, which stores a message for the application's workers to answer."""

import sys
from typing import Any, get_args

import click

from agents_sync.cli.conversation import imported_runnable, read_input
from agents_sync.cli.options import about_option, attach_option, moment, owner_options
from agents_sync.cli.pipes import reserved_stdout, write
from agents_sync.cli.run import whole_prompt
from agents_sync.conversations import IfBusy
from agents_sync.errors import ConfigurationError
from agents_sync.model import File
from agents_sync.runtime import setup_of, without_local_workers


@click.command()
@click.argument("prompt", nargs=-1)
@click.option("--agent", metavar="MODULE:ATTRIBUTE", required=True, help="The agent to answer it.")
@click.option("--thread", "thread_id", metavar="ID", required=True, help="The conversation.")
@owner_options
@about_option
@attach_option
@click.option(
    "--if-busy",
    type=click.Choice(get_args(IfBusy), case_sensitive=False),
    default="refuse",
    show_default=True,
    help="What to do if a turn is under way.",
)
@click.option(
    "--after",
    metavar="WHEN",
    type=lambda text: moment(text, ahead=True),
    help="A delay like 1d, or a date.",
)
@click.option("--hidden", is_flag=True, help="Show it to the model, but not to users.")
@click.option("--request-id", metavar="ID", help="Makes the command safe to repeat.")
def submit(prompt: tuple[str, ...], agent: str, paths: tuple[str, ...], **options: Any) -> None:
    """Store a message for a worker, and print its request id.

    It goes to the store of the agent's own runtime. Piped input is added to PROMPT.
    """
    from agents_sync.store import MemoryStore

    files = [File.from_path(path) for path in paths]
    with reserved_stdout() as out:
        runnable = imported_runnable(agent)
        setup = setup_of(runnable.runtime)
        if setup.store is None or isinstance(setup.store, MemoryStore):
            raise ConfigurationError(
                f"No worker could find the message. Give {runnable.name!r} a runtime with a "
                "database, such as Runtime('sqlite:///runs.db')."
            )
        input = read_input(runnable, whole_prompt(prompt))
        with without_local_workers(runnable.runtime) as runtime:
            request_id = runnable.with_runtime(runtime).submit(input, attachments=files, **options)
            write(out, f"{request_id}\n")
        if runnable.name not in setup.runnables:  # A worker's own module may still register it.
            write(sys.stderr, "Warning: it waits until a worker calls runtime.register(agent).\n")
