import os
import shutil
import subprocess
import sys
from pathlib import Path

import agents_sync
from support import ROOT


def test_a_type_checker_infers_what_fits_and_rejects_wrong_uses(tmp_path):
    # Outside the checkout, so that an installed package is the one that is read, by its py.typed.
    samples = [shutil.copy(path, tmp_path) for path in Path(__file__).parent.glob("typed_*.py")]
    assert len(samples) == 3
    from_source = Path(agents_sync.__file__).parent.parent.samefile(ROOT)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *samples],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT) if from_source else ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
