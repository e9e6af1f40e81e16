"""The benchmarks still run. Nothing here depends on how fast."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support.processes import ROOT, run_python

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "benchmarks"


def script(name, *args):
    command = [sys.executable, BENCHMARKS / name, *args]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def inside(code, *args, **options):
    first = f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r})\n"
    return run_python(first + code, *args, **options)


def test_every_figure_is_measured_and_reported(tmp_path):
    results = tmp_path / "results.json"
    small = ["--only", "agents_sync", "--small", "--repeat", "1", "--json"]
    results.write_text(script("compare.py", *small))
    figures = json.loads(results.read_text())["figures"]
    assert set(figures) == set(inside("import works; print(*works.FIGURES)").stdout.split())
    assert all(row["agents_sync"] > 0 for row in figures.values())

    page = tmp_path / "performance.md"
    page.write_bytes((ROOT / "docs/reference/performance.md").read_bytes())
    tables = script("report.py", results, "--svg", tmp_path / "chart.svg", "--page", page)
    assert f"<!-- results -->\n\n{tables}\n<!-- end" in page.read_text(encoding="utf-8")
    assert tables.startswith("A small run")
    assert "| Per token, 8 listeners (µs)" in tables
    chart = ElementTree.parse(tmp_path / "chart.svg")
    assert len(chart.findall("{*}rect[@class='ours']")) == 6


def test_targets_are_judged_round_by_round_against_the_best_peer():
    samples = {
        "token": {"floor": [10, 20, 10], "agents_sync": [10, 21, 30], "agno": [70] * 3},
        "turn": {"agents_sync": [6], "agno": [30]},
        "cold": {"agents_sync": [2], "agno": [30], "langgraph": [9]},
        "stored.time": {"agents_sync": [10], "agno": [40], "langgraph": [35]},
        "cancel.p99": {"agents_sync": [4]},
    }
    code = "import json, targets; print(json.dumps(targets.judge(json.loads(sys.argv[1]))))"
    verdicts = json.loads(inside(code, json.dumps(samples)).stdout)
    assert [(v["figure"], v["rival"], v["value"], v["met"]) for v in verdicts] == [
        ("token", "floor", 1.05, False),
        ("cold", "langgraph", pytest.approx(4.5), False),
        ("stored.time", "agno", 4, True),
        ("stored.time", "langgraph", pytest.approx(3.5), False),
        ("cancel.p99", None, 4, True),
    ]
    assert verdicts[0]["spread"] == [1, 3]


def test_scaling_runs_each_case_and_fails_on_quadratic_memory():
    code = """
import contextlib, scaling

@contextlib.contextmanager
def quadratic(url, size):
    yield lambda: bytearray(size * size)

scaling.CASES["quadratic"] = (quadratic, 10_000)
sys.exit(scaling.main())
"""
    done = inside(code, "--small", check=False)
    assert done.returncode == 1
    *real, planted = done.stdout.splitlines()[2:]
    assert len(real) == 8, done.stderr
    assert planted.startswith("| quadratic")
    assert planted.endswith("missed |")
