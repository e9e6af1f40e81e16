"""A MkDocs hook that adds the README to the site, and each file outside docs/ that a page links to.

Pages link to each other and to examples by their paths in the repository, so that they can be read
on a code host. This hook gives each such file a page, and points the links at it.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
DOCS, README = ROOT / "docs", ROOT / "README.md"
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
CODE_BLOCK = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)


def site_path(file):
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    if file == README:
        return "index.md"
    return f"source/{file.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def markdown_of(file):
    title = f"# {file.relative_to(ROOT).as_posix()}\n\n"
    if file.is_dir():
        entries = sorted(each for each in file.iterdir() if each.suffix in (".py", ".md"))
        return title + "".join(f"- [{each.name}]({file.name}/{each.name})\n" for each in entries)
    text = file.read_text(encoding="utf-8")
    return text if file.suffix == ".md" else f"{title}````{file.suffix[1:]}\n{text}````\n"


def for_the_site(page):
    """The page with its links pointing into the site, and the files that it links to."""
    text, targets = markdown_of(page), []
    blocks = [range(*block.span()) for block in CODE_BLOCK.finditer(text)]

    def relink(link):
        target = (page.parent / link[0]).resolve()
        if not target.exists() or any(link.start() in block for block in blocks):
            return link[0]
        targets.append(target)
        return os.path.relpath(site_path(target), Path(site_path(page)).parent)

    # A code host needs the bar in a table's `a \| b` escaped, but MkDocs would show the backslash.
    return RELATIVE_LINK.sub(relink, text).replace(r" \| ", " | "), targets


def on_files(files, config):
    pages = [README, *DOCS.rglob("*.md")]
    for page in pages:
        text, targets = for_the_site(page)
        pages += sorted({each for each in targets if not each.is_relative_to(DOCS)} - set(pages))
        if existing := files.get_file_from_path(site_path(page)):
            existing.content_string = text
        else:
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, site_path(page), content=text, inclusion=unlisted))
