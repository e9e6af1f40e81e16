"""The cache and the server's lifetime, with a stand-in for Ollama. live_tests/ has the real one."""

import os
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from scripts import local_model
from scripts.local_model import SetupError, build_once, listening, serving
from support import PATIENCE, python_command, wait_until

# Like Ollama, it has a child that must end with it. Both hold the port.
STAND_IN = f"""#!{sys.executable}
import os, socket, time
server = socket.create_server(("127.0.0.1", int(os.environ["OLLAMA_HOST"].rpartition(":")[2])))
os.fork()
time.sleep(120)
"""

MAIN = "import sys; from scripts.local_model import main; sys.exit(main())"


def is_up(url):
    return listening(("127.0.0.1", urlsplit(url).port))


def install(prefix, text=STAND_IN):
    ollama = prefix / "bin" / "ollama"
    ollama.parent.mkdir()
    ollama.write_text(text)
    ollama.chmod(0o755)
    return ollama


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts the script on a cache that is ready, with some Python as its command."""
    monkeypatch.setenv("AGENTS_SYNC_CACHE", str(tmp_path))
    monkeypatch.setattr(local_model, "install_ollama", install)
    monkeypatch.setattr(local_model, "import_model", lambda *_: None)
    with local_model.local_model(local_model.SMALL):
        pass
    return lambda code: subprocess.Popen(
        python_command(MAIN, "--small", "--", *python_command(code)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_an_interrupted_build_is_redone_from_nothing(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_once(tmp_path / "model", "recipe", interrupted)
    found = []
    build_once(tmp_path / "model", "recipe", lambda folder: found.append([*folder.iterdir()]))
    assert found == [[]]


def test_a_build_is_kept_until_its_recipe_changes(tmp_path):
    built = []
    for recipe in "old", "old", "new", "new":
        build_once(tmp_path / "model", recipe, lambda _, recipe=recipe: built.append(recipe))
    assert built == ["old", "new"]


def test_a_server_that_dies_is_reported(tmp_path):
    with pytest.raises(SetupError, match="ollama.log"):
        with serving(install(tmp_path, "#!/bin/sh\necho broken"), tmp_path):
            pass
    assert (tmp_path / "ollama.log").read_text() == "broken\n"


def test_the_command_gets_the_model_and_gives_the_status(start):
    with start("import os; print(os.environ['MODEL'], os.environ['OLLAMA_HOST']); exit(3)") as run:
        model, url = run.stdout.read().split()
    assert (model, run.returncode) == ("ollama:smollm2-135m", 3)
    wait_until(lambda: not is_up(url))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_from_the_terminal_stops_the_server(start, ending):
    with start("import os; print(os.environ['OLLAMA_HOST']); input()") as run:
        url = run.stdout.readline().strip()
        assert is_up(url)
        os.killpg(run.pid, ending)
        assert run.wait(PATIENCE) == 128 + ending
    wait_until(lambda: not is_up(url))


def test_the_server_ends_even_if_the_script_is_killed(start):
    with start("import os; print(os.environ['OLLAMA_HOST']); input()") as run:
        url = run.stdout.readline().strip()
        assert is_up(url)
        os.killpg(run.pid, signal.SIGKILL)
    wait_until(lambda: not is_up(url))


def test_the_server_outlives_a_ctrl_c_that_the_command_survives(start):
    code = """
        import os, signal
        signal.signal(signal.SIGINT, lambda *_: None)
        os.killpg(0, signal.SIGINT)
        print(os.environ["OLLAMA_HOST"])
        input()
    """
    with start(code) as run:
        assert is_up(run.stdout.readline().strip())
        run.communicate("\n", PATIENCE)
    assert run.returncode == 0
