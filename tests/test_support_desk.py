"""examples/support_desk: its own tests."""

import os
import subprocess
import sys

import pytest

from support import ROOT

MANAGE = ROOT / "examples" / "support_desk" / "manage.py"


def settings(folder, broker=""):
    """The developer's own variables do not count."""
    path = os.environ.get("PYTHONPATH", "")
    return {
        "DATA": str(folder),
        "BROKER": broker,
        "STORE": "",
        "PREMIUM_MODEL": "",
        "PYTHONPATH": path,
    }


@pytest.mark.parametrize("command", ["test desk", "makemigrations --check"])
def test_manage_py_succeeds(command, tmp_path):
    env = os.environ | settings(tmp_path)
    done = subprocess.run([sys.executable, MANAGE, *command.split()], env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert b"Ran 0 tests" not in done.stderr
    assert b"WARNINGS" not in done.stderr  # from Django's system checks
