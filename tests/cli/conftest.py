import io
import sys

import pytest
from click.testing import CliRunner

from agents_sync.cli import live_show, main


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")


@pytest.fixture
def cli(monkeypatch):
    """Run a command in this process. `agent=` is a runnable to pass as --agent."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(*args, agent=None, input=None):
        if agent:
            module = type(sys)("under_test")
            module.agent = agent
            monkeypatch.setitem(sys.modules, "under_test", module)
            args += ("--agent", "under_test:agent")
        return CliRunner().invoke(main, args, input=input, catch_exceptions=False)

    return invoke


@pytest.fixture
def chat(monkeypatch, capsys):
    """Type lines into `live_show`, and return what it printed."""

    def talk(runnable, *lines, **options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        live_show(runnable, **options)
        return capsys.readouterr().out

    return talk


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"
