import pytest

from support.processes import ROOT, run_python

pytestmark = pytest.mark.slow


def test_it_measures_each_case_and_fails_on_a_missed_target():
    code = """
        import sys
        sys.path.insert(0, sys.argv.pop(1))
        import delivery
        delivery.DRAFTS_LIMIT = 0
        sys.exit(delivery.main())
    """
    done = run_python(code, ROOT / "benchmarks", "--small", check=False)
    *listeners, drafts = done.stdout.splitlines()[2:] or [done.stderr]
    assert (done.returncode, len(listeners)) == (1, 4), drafts
    assert drafts.startswith("| iter_partial") and drafts.endswith("missed |")
