"""docs/guides/django.md, followed from its first command to its last file."""

import re
import subprocess
import sys

from markdown_it import MarkdownIt

from support import ROOT


def test_the_guide_can_be_followed(tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    printed = ""
    for block in MarkdownIt().parse((ROOT / "docs/guides/django.md").read_text(encoding="utf-8")):
        if block.info == "sh":
            for program, *arguments in map(str.split, block.content.splitlines()):
                if program != "pip":
                    printed += run(*["-m", "django"] * (program == "django-admin"), *arguments)
        elif block.type == "fence":  # Its first line is a comment with the file's name.
            name, adds = re.match(r"\S+ ([\w./]+)(, at the end)?", block.content).groups()
            (tmp_path / name).parent.mkdir(exist_ok=True)
            with (tmp_path / name).open("a" if adds else "w") as file:
                file.write(block.content)
    assert "Ran 1 test" in printed
    assert "WARNINGS" not in printed
    run("manage.py", "shell", "-c", "import shop.admin, shop.moving, shop.views")
