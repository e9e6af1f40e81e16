import pytest

from support import ROOT
from support.programs import run_program

# The demo needs a model that calls tools: live_tests/ runs it.
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.name != "demo.py")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_and_prints(example, tmp_path, provider_server):
    assert run_program(example, tmp_path, provider_server).stdout.strip()
