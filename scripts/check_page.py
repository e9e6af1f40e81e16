"""Type-check the chat's JavaScript with TypeScript, and check its formatting. It needs `npm`.

python scripts/check_page.py            check
python scripts/check_page.py --format   format the files first
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "agents_sync/web/page"
TOOLS = {"typescript": "7.1.2", "prettier": "3.10.3"}
# Whitespace in a template can be visible, so Prettier leaves templates as they are written.
STYLE = ["--print-width=100", "--embedded-language-formatting=off", "--log-level=warn"]


def install(folder):
    """Install the tools, and the vendored libraries' own packages, which have their types."""
    versions = json.loads((PAGE / "static/vendor/versions.json").read_text())
    versions["highlight.js"] = versions.pop("@highlightjs/cdn-assets")
    (folder / "package.json").write_text(json.dumps({"dependencies": {**TOOLS, **versions}}))
    command = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--prefer-offline"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "node_modules/.bin"


def copy_with_types(folder):
    """Copy the chat's files, with a declaration in place of each vendored one."""
    shutil.copy(PAGE / "tsconfig.json", folder)
    vendor = shutil.copytree(PAGE / "static", folder / "static") / "vendor"
    for path in list(vendor.rglob("*.js")):
        name = path.relative_to(vendor).as_posix()
        module = {"marked.js": "marked", "lit-html/lit-html.js": "lit-html"}.get(name, name)
        names = "{ default }" if name == "highlight.js" else "*"
        path.with_suffix(".d.ts").write_text(f'export {names} from "{module}";\n')
        path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--format", action="store_true", help="format the files first")
    action = "--write" if parser.parse_args().format else "--check"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tools = install(folder)
        prettier = [tools / "prettier", action, *STYLE, "**/*.{js,ts}", "!vendor/**"]
        style = subprocess.run(prettier, cwd=PAGE / "static", check=False)
        copy_with_types(folder)
        types = subprocess.run([tools / "tsc", "--pretty", "false"], cwd=folder, check=False)
    return style.returncode or types.returncode


if __name__ == "__main__":
    sys.exit(main())
