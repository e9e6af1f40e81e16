"""The examples of a released manual keep running.

`manual_0_1/` holds the Python blocks of each page of version 0.1.0. Never edit those files.
"""

from pathlib import Path

import pytest

from support.programs import run_program

PAGES = sorted(Path(__file__).parent.glob("manual_*/*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.stem}")
def test_its_examples_run(page, tmp_path, provider_server):
    run_program(page, tmp_path, provider_server)
