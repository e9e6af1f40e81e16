import sys
from subprocess import run

import pytest

from support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.postgres]


def test_it_measures_each_list_of_the_admin_and_a_stored_turn():
    command = [sys.executable, ROOT / "benchmarks" / "django_app.py", "--small"]
    done = run(command, capture_output=True, text=True, timeout=200)
    rows = [line for line in done.stdout.splitlines() if line.startswith("|")]
    assert len(rows) == 49, done.stderr
    assert "a stored turn" in rows[-1]
    assert done.returncode == ("missed" in done.stdout)
