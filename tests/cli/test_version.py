import re

from support.processes import ROOT


def test_the_version_is_the_latest_in_the_changelog(cli):
    latest = re.search(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1]
    result = cli("--version")
    assert (result.exit_code, result.stdout) == (0, f"agents-sync {latest}\n")
