"""The README and docs/: their code runs, their links resolve and the tests they name exist."""

import ast
import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from support import ROOT
from support.mcp.npm import provide_to_npx
from support.processes import run_python
from support.programs import run_program

PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")])
TUTORIALS = ROOT / "docs" / "tutorials"
#: Pages whose blocks are files of a project. Each has a test of its own.
PROJECTS = {TUTORIALS / "script.md", TUTORIALS / "flask.md", *ROOT.glob("docs/*/django.md")}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def program(page):
    """The page's Python blocks, each on the lines it has there, so that tracebacks fit."""
    lines = []
    for token in tokens(page):
        if token.type == "fence" and token.info.lower().split()[:1] in (["python"], ["py"]):
            lines += [""] * (token.map[0] + 1 - len(lines))
            lines += token.content.split("\n")
    return "\n".join(lines)


def anchors(page):
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    for link in filter(None, [token.attrGet("href") or token.attrGet("src") for token in inline]):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (
            url.fragment and target.suffix == ".md" and unquote(url.fragment) not in anchors(target)
        ):
            yield link


def missing_tests(page):
    for path, names in re.findall(r"([\w./-]+\.py)((?:::\w+)+)", page.read_text(encoding="utf-8")):
        file = ROOT / path
        nodes = ast.walk(ast.parse(file.read_bytes())) if file.exists() else ()
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        if not defined.issuperset(names.split("::")[1:]):
            yield path + names


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run_page(page, folder, provider_server):
    script = folder / f"{page.stem}_md.py"
    script.write_text(program(page), encoding="utf-8")
    return run_program(script, folder, provider_server)


def needs_node(page):
    return '"npx"' in program(page)


@each([page for page in PAGES if program(page) and not (needs_node(page) or page in PROJECTS)])
def test_code_runs(page, tmp_path, provider_server):
    run_page(page, tmp_path, provider_server)


@pytest.mark.mcp
@each([page for page in PAGES if needs_node(page)])
def test_code_that_needs_node_runs(page, tmp_path, provider_server):
    provide_to_npx(tmp_path)
    run_page(page, tmp_path, provider_server)


def follow(tutorial, folder, provider_server):
    """Save each file that it shows, run each script and test, and return what they print."""
    printed = []
    for block in [token for token in tokens(TUTORIALS / tutorial) if token.type == "fence"]:
        words = block.content.split()
        if block.info == "python":  # Its first line is a comment with the file's name.
            (folder / words[1]).write_text(block.content, encoding="utf-8")
        elif words[0] == "python" and words[1].endswith(".py"):
            reply = '{"value": "other"}' if words[1] == "sort.py" else ["It has ", "shipped."]
            provider_server.respond = lambda request, reply=reply: reply
            code = f"import sys; sys.path.insert(0, ''); import {words[1].removesuffix('.py')}"
            printed.append(run_python(code, cwd=folder, env=provider_server.environ).stdout)
        elif words == ["pytest"]:
            printed.append(run_python("import pytest; pytest.main(['-q'])", cwd=folder).stdout)
    return printed


def test_the_script_tutorial_can_be_followed(tmp_path, provider_server):
    streamed, stored, sorted_, tested = follow("script.md", tmp_path, provider_server)
    assert streamed == "It has shipped.\n"
    assert stored.endswith("4 messages are stored.\n")
    assert sorted_ == "Where is my kettle? other\nI want to send this back. other\n"
    assert tested.splitlines()[-1].startswith("1 passed"), tested


def test_the_flask_tutorial_can_be_followed(tmp_path, provider_server):
    [tested] = follow("flask.md", tmp_path, provider_server)
    assert tested.splitlines()[-1].startswith("1 passed"), tested


@each(PAGES)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


@each(PAGES)
def test_named_tests_exist(page):
    assert list(missing_tests(page)) == []


FAULTY_PAGE = """\
# The `first` title

```python
divisor = 0
```

- In a list:

  ```python
  1 / divisor
  ```

| [here](#the-first-title) [away](https://example.com) | [no file](gone.md) |
|---|---|
| [no title](page.md#second) | ![no picture](gone.png) |

`tests/test_docs.py::test_code_runs`, `tests/test_docs.py::test_gone`, `gone.py::test_code_runs`
"""


def test_the_checks_find_each_fault(tmp_path, provider_server):
    page = tmp_path / "page.md"
    page.write_text(FAULTY_PAGE)
    assert list(broken_links(page)) == ["gone.md", "page.md#second", "gone.png"]
    assert list(missing_tests(page)) == ["tests/test_docs.py::test_gone", "gone.py::test_code_runs"]
    with pytest.raises(AssertionError, match=r"(?s)page_md.py\", line 10.*ZeroDivisionError"):
        run_page(page, tmp_path, provider_server)
