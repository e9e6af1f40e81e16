import sys
from subprocess import run

import pytest

from support.processes import ROOT

pytestmark = pytest.mark.slow


def test_it_measures_each_case_and_loses_no_row():
    command = [sys.executable, ROOT / "benchmarks" / "rows.py", "--small"]
    done = run(command, capture_output=True, text=True, timeout=200)
    rows = [line.split("|")[1:] for line in done.stdout.splitlines() if line.startswith("|")]
    assert len(rows) == 11, done.stderr
    assert [row[1].strip() for row in rows[2:6]] == ["0"] * 4
    assert done.returncode == ("missed" in done.stdout)
