"""Helpers shared by tests/, compat_tests/ and live_tests/.

`support.provider_server` is a scripted model provider on loopback; its docstring has the rest.
"""

from support.processes import ROOT, python_command, run_python
from support.waiting import PATIENCE, assert_threads_end, wait_until

__all__ = ["PATIENCE", "ROOT", "assert_threads_end", "python_command", "run_python", "wait_until"]
