"""Python in a subprocess, which sees the same agents_sync as the tests, and `support`."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python_command(code, *args):
    """The command that runs `code` (dedented) with `args` in `sys.argv[1:]`, for `Popen`."""
    # -P keeps the working folder, which may be the source tree, off the front of the path.
    source = f"__import__('sys').path.append({str(ROOT)!r})\n{textwrap.dedent(code)}"
    forking = "-Wignore:This process:DeprecationWarning"  # Some tests fork while threads run.
    return [sys.executable, "-P", "-u", forking, "-c", source, *map(str, args)]


def run_python(code, *args, env=None, cwd=None, input="", timeout=90, check=True):
    """Run `code` to its end and return the `CompletedProcess`, with its output as text.

    `env` is added to the environment. With `check`, any status but 0 fails the test.
    """
    __tracebackhide__ = True
    done = subprocess.run(
        python_command(code, *args),
        env={**os.environ, **(env or {})},
        cwd=cwd,
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    if check and done.returncode:
        raise AssertionError(f"Exit status {done.returncode}.\n{done.stdout}\n{done.stderr}")
    return done
