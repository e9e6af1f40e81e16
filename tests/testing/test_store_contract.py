import os
import subprocess
import sys
from pathlib import Path

import agents_sync

BROKEN_STORE = """
import pytest
from agents_sync.store import MemoryStore
from agents_sync.testing.store_contract import StoreContract

class Broken(MemoryStore):
    def events(self, incarnation, after_seq, limit):
        return ["wrong"]

class TestBroken(StoreContract):
    @pytest.fixture
    def store(self):
        with Broken() as store:
            yield store
"""


def test_a_failure_shows_the_values_that_were_compared(tmp_path):
    (tmp_path / "test_broken.py").write_text(BROKEN_STORE)
    path = str(Path(agents_sync.__file__).parent.parent)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--tb=short", "-k", "events_are_read_in_pages"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "'wrong'" in done.stdout, done.stdout + done.stderr
