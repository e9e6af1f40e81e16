import os
import subprocess
import sys
from pathlib import Path

import agents_sync
from support import ROOT


def test_a_type_checker_knows_the_output_and_rejects_wrong_uses(tmp_path):
    # Outside the checkout, so that an installed package is the one that is read, by its py.typed.
    sample = tmp_path / "sample.py"
    sample.write_bytes(Path(__file__).with_name("typed_agent.py").read_bytes())
    from_source = Path(agents_sync.__file__).parent.parent.samefile(ROOT)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", sample.name],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT) if from_source else ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
