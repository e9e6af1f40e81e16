"""Starting the test servers, and using a server's tools from inside a run."""

import importlib.util
import json
import subprocess
import sys
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from agents_sync import Agent, Middleware, RunContext
from agents_sync.testing import ScriptedModel, call
from support.mcp.npm import missing
from support.waiting import wait_until

OLD, NEW = "2025-11-25", "2026-07-28"
HERE = Path(__file__).parent


class Log:
    """What a test server says has happened."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, event, **fields):
        lines = self.path.read_text().split("\n")[:-1]
        wanted = {"event": event, **fields}.items()
        return [entry for entry in map(json.loads, lines) if wanted <= entry.items()]

    def wait_for(self, event, **fields):
        return wait_until(lambda: self(event, **fields))


def fake_command(transport, revision, log, *quirks):
    script = HERE / "fake_server.py"
    return [sys.executable, "-I", "-S", str(script), transport, revision, str(log.path), *quirks]


def sdk_command(transport, log):
    if importlib.util.find_spec("mcp") is None:
        missing("The Python package mcp")
    return [sys.executable, "-P", str(HERE / "sdk_server.py"), transport, str(log.path)]


@contextmanager
def listening(command):
    """Run an HTTP server that prints its port, and give its URL."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


def is_running(pid):
    """A zombie does not count: it has ended, and only waits for a parent to notice."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def in_run(work, **options):
    """Return or raise what `work(ctx)` does in a tool of a real run, which takes `options`."""
    results, errors = [], []

    def step(ctx: RunContext) -> None:
        try:
            results.append(work(ctx))
        except Exception as error:
            errors.append(error)

    Agent("test", model=ScriptedModel(call("step"), "Done."), tools=[step]).invoke("Go.", **options)
    if errors:
        raise errors[0]
    return results[0]


def tool_names(server, **options):
    """The names that an agent's model is offered."""
    model = ScriptedModel("Done.")
    Agent("test", model=model, tools=[server]).invoke("Go.", **options)
    return [each.name for each in model.requests[0].tools]


def use(server, name, arguments=None, **options):
    """Have an agent call the server's tool. Return or raise what the tool gave to its loop."""
    outcome = Future()

    class Capture(Middleware):
        def wrap_tool(self, ctx, call, call_next):
            try:
                outcome.set_result(call_next(call))
            except Exception as error:
                outcome.set_exception(error)
            return "Captured."

    told = agent_calling(server, name, arguments, middleware=[Capture()]).invoke("Go.", **options)
    assert told == "Captured.", told
    return outcome.result()


def agent_calling(server, name, arguments=None, **options):
    """An agent that calls one tool, and answers with its result."""

    def reply(request):
        results = request.messages[-1].tool_results
        return results[0].content if results else call(name, **arguments or {})

    return Agent("test", model=ScriptedModel(reply), tools=[server], **options)
