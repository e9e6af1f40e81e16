"""A MkDocs hook that makes the API reference from the names in compat_tests/public_api.txt.

It also has the Griffe extension that gives mkdocstrings the whole signatures.
"""

import inspect
import json
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import griffe
from mkdocs.structure.files import File

SNAPSHOT = Path(__file__).parents[2] / "compat_tests" / "public_api.txt"
#: The title of each page, by the part of the package that defines its names.
PAGES = {
    "agent": "Agents and tools",
    "compose": "Runnables and composition",
    "runtime": "Runtime, sessions and contexts",
    "events": "Events",
    "errors": "Errors",
    "model": "Messages and models",
    "providers": "Providers",
    "store": "Stores",
    "web": "Flask and Django",
    "celery": "Celery",
    "mcp": "MCP",
    "testing": "Testing",
    "evals": "Evaluation",
    "tracing": "Tracing",
    "cli": "Terminal",
}
#: Parts with no page of their own. The rest of those go with the runtime.
OTHER_PARTS = {"hooks": "agent"}
#: A line's module (if any), name and member (if any).
LINE = re.compile(r"(?:class |async )?((?:[a-z]+\.)*)(\w+)(?:\.(\w+))?")


def public_names():
    """Each public name in full, with its public methods and properties."""
    names = defaultdict(list)
    for line in SNAPSHOT.read_text(encoding="utf-8").splitlines():
        if line.removeprefix("class ").startswith("django"):
            # The app can be imported only in a Django project. api.md links to its source.
            continue
        module, name, member = LINE.match(line).groups()
        names[f"agents_sync.{module}{name}"] += [member] if member else []
    return names


def value_of(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def page_of(path):
    defined_in = path if path.count(".") > 1 else value_of(path).__module__
    if not defined_in.startswith("agents_sync."):
        return "events"  # StreamEvent is a union, which has no module of ours.
    part = defined_in.split(".")[1]
    return part if part in PAGES else OTHER_PARTS.get(part, "runtime")


def entry(path, members):
    value = value_of(path)
    fields = inspect.get_annotations(value) if inspect.isclass(value) else ()
    shown = [name for name in fields if not name.startswith("_")]
    shown += [name for name in members if name != "__init__"]
    options = {"members": shown, "inherited_members": shown}
    # The library makes some objects itself, and their constructors are not public.
    options["merge_init_into_class"] = "__init__" in members
    return f"::: {path}\n    options: {json.dumps(options)}\n"


def on_config(config):
    [section] = [each["Reference"] for each in config.nav if "Reference" in each]
    section.insert(0, {"API in full": [f"api/{page}.md" for page in PAGES]})


def on_files(files, config):
    entries = {page: [f"# {title}\n"] for page, title in PAGES.items()}
    seen = []
    for path, members in public_names().items():
        if (value := value_of(path)) not in seen:  # A few names are exported by two modules.
            seen.append(value)
            entries[page_of(path)].append(entry(path, members))
    for page, parts in entries.items():
        files.append(File.generated(config, f"api/{page}.md", content="\n".join(parts)))


class WholeSignatures(griffe.Extension):
    """Reads `@frozen` classes as dataclasses, and lists the keys of `**options: Unpack[...]`."""

    def on_function(self, *, func, **_):
        for options in [each for each in func.parameters if "Unpack[" in str(each.annotation)]:
            # Griffe's own unpack_typeddict would leave out the keys that Options inherits.
            keys = func.modules_collection[options.annotation.slice.canonical_path].all_members
            del func.parameters[options.name]
            for name, key in keys.items():
                default = None if str(key.annotation).startswith("Required[") else "..."
                keyword = {"kind": griffe.ParameterKind.keyword_only, "default": default}
                func.parameters.add(griffe.Parameter(name, annotation=key.annotation, **keyword))
            described = [
                f"- `{name}`: {key.docstring.value}" for name, key in keys.items() if key.docstring
            ]
            own = func.docstring.value if func.docstring else ""
            func.docstring = griffe.Docstring("\n\n".join([own, *described]), parent=func)

    def on_class_instance(self, *, cls, **_):
        for decorator in cls.decorators:
            if decorator.callable_path == "agents_sync.frozen.frozen":
                decorator.value.function = griffe.ExprName("dataclasses.dataclass")
