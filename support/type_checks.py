"""Running mypy on a program whose wrong lines end in `# rejected`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import agents_sync


def assert_rejects_only_marked_lines(program, folder, *options):
    (folder / "program.py").write_text(program)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--strict",
            "--follow-imports=silent",
            *options,
            "program.py",
        ],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(agents_sync.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )
    rejected = {int(line) for line in re.findall(r"^program\.py:(\d+): error", done.stdout, re.M)}
    marked = {n for n, line in enumerate(program.split("\n"), 1) if line.endswith("# rejected")}
    assert rejected == marked, f"Marked {marked}, rejected {rejected}:\n{done.stdout}{done.stderr}"
