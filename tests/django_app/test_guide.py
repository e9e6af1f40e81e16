"""The Django tutorial and then the guide, followed from the first command to the last file."""

import re
import shlex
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
    pages = [ROOT / "docs" / folder / "django.md" for folder in ("tutorials", "guides")]
    for block in MarkdownIt().parse("\n".join(page.read_text(encoding="utf-8") for page in pages)):
        if block.info == "sh":
            for program, *arguments in map(str.split, block.content.splitlines()):
                if program != "pip":
                    printed += run(*["-m", "django"] * (program == "django-admin"), *arguments)
        elif block.info == "console":  # The other two commands wait for a person.
            run(*shlex.split(block.content.splitlines()[1])[2:])
        elif block.type == "fence":  # Its first line is a comment with the file's name.
            name, adds = re.match(r"\S+ ([\w./]+)(, at the end)?", block.content).groups()
            (tmp_path / name).parent.mkdir(exist_ok=True)
            with (tmp_path / name).open("a" if adds else "w") as file:
                file.write(block.content)
    assert "Ran 1 test" in printed
    assert "WARNINGS" not in printed
    run("manage.py", "shell", "-c", "import shop.admin, shop.moving, shop.views")
