"""Copy the chat page's libraries from npm, unchanged, with their licences. It needs `npm`.

python scripts/vendor_page.py            the versions in vendor/versions.json
python scripts/vendor_page.py --latest   the latest versions, which it writes there
"""

import argparse
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

VENDOR = Path(__file__).parent.parent / "agents_sync/web/page/static/vendor"

LIT_MODULES = ["lit-html", "directive", "directive-helpers"]
LIT_MODULES += [f"directives/{name}" for name in ("guard", "live", "repeat", "unsafe-html")]

# For each package: our name for a file, and its path in the package.
FILES = {
    "marked": {"marked.js": "lib/marked.esm.js", "marked.LICENSE.txt": "LICENSE"},
    "lit-html": {
        "lit-html.LICENSE.txt": "LICENSE",
        **{f"lit-html/{module}.js": f"{module}.js" for module in LIT_MODULES},
    },
    "@highlightjs/cdn-assets": {
        "highlight.js": "es/highlight.min.js",
        "highlight.LICENSE.txt": "LICENSE",
    },
}


def download(package, version, paths):
    """The content of each of `paths`. npm checks the archive's hash, and runs no script of it."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["npm", "pack", "--silent", "--ignore-scripts", f"{package}@{version}"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        with tarfile.open(next(Path(folder).glob("*.tgz"))) as archive:
            return {path: archive.extractfile(f"package/{path}").read() for path in paths}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--latest", action="store_true", help="update to the latest versions")
    latest = parser.parse_args().latest
    versions = json.loads((VENDOR / "versions.json").read_text())
    for package, files in FILES.items():
        version = "latest" if latest else versions[package]
        content = download(package, version, ["package.json", *files.values()])
        versions[package] = json.loads(content["package.json"])["version"]
        for name, path in files.items():
            (VENDOR / name).parent.mkdir(parents=True, exist_ok=True)
            (VENDOR / name).write_bytes(content[path])
        print(package, versions[package])
    (VENDOR / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")


if __name__ == "__main__":
    main()
