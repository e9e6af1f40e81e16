import re

import pytest

from support import ROOT, run_python
from support.programs import RUN

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]


def test_the_model_calls_the_tool_and_gives_a_typed_answer(large_model, tmp_path):
    demo = ROOT / "examples" / "demo.py"
    shown = run_python(RUN, demo, env=large_model.environ, cwd=tmp_path, timeout=600).stdout
    # Only the tool knows that it is 7 degrees.
    assert re.search(r"(?s)✓ get_weather.*Oslo.*\nWeather\(city='Oslo', celsius=7,", shown)
