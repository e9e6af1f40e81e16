import csv
import re

import pytest

from support import ROOT, run_python
from support.programs import RUN

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]


def test_the_example_compares_two_prompts_and_labels_every_row(large_model, tmp_path):
    example = ROOT / "examples" / "label_tickets.py"
    shown = run_python(RUN, example, env=large_model.environ, cwd=tmp_path, timeout=1500).stdout
    for variant in ("terse", "guided"):
        assert re.search(rf"(?m)^{variant} +\d+% +\d+% to \d+% +12 ", shown), shown
    with open(tmp_path / "labelled.csv", encoding="utf-8-sig") as file:
        teams = [row["team"] for row in csv.DictReader(file)]
    assert len(teams) == 12 and all(teams), teams
    # One answer for every row would get 4 right.
    assert sum(map(str.__eq__, teams, ["billing", "shipping", "account"] * 4)) > 4, teams
