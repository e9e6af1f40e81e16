"""The npm packages in package.json, installed on first use."""

import fcntl
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from support import ROOT

MANIFEST = Path(__file__).with_name("package.json")
FOLDER = ROOT / ".venv-npm"


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed.")


def require_node(major):
    found = shutil.which("node") and shutil.which("npm")
    version = subprocess.check_output(["node", "--version"], text=True) if found else "v0."
    if int(version[1:].partition(".")[0]) < major:
        missing(f"Node {major} or later, with npm,")


@cache
def node_modules():
    require_node(20)
    FOLDER.mkdir(exist_ok=True)
    stamp = FOLDER / "installed.json"
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_bytes() != MANIFEST.read_bytes():
            shutil.copy(MANIFEST, FOLDER)
            options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
            subprocess.run(["npm", "install", *options], cwd=FOLDER, check=True)
            shutil.copy(MANIFEST, stamp)
    return FOLDER / "node_modules"


def node_command(package, *args):
    script = node_modules() / "@modelcontextprotocol" / package / "dist" / "index.js"
    return ["node", str(script), *map(str, args)]


def provide_to_npx(folder):
    """Have `npx`, when it runs in `folder`, find the pinned servers and download nothing."""
    (folder / "node_modules").symlink_to(node_modules())
    shutil.copy(MANIFEST, folder)
    (folder / ".npmrc").write_text("offline=true\nupdate-notifier=false\n")
