"""Public names and signatures, compared with `public_api.txt`.

The file makes every change to them show up in review. Run this module as a script to rewrite
the file, then read the diff.
"""

import enum
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin

from agents_sync import Event

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = ["", "cli", "model", "providers", "store", "testing", "mcp", "tracing", "web"]
MODULES += ["web.django", "web.flask", "celery", "evals"]
# Only the library makes these, so their constructors are its own business.
HANDED_OUT = {"McpServer", "RunContext", "Session", "Stream", "Subscription", "ThreadTrace"}
HANDED_OUT |= {"PassRate", "Report"}
PUBLIC = re.compile(r"[a-z].*|__(init|call|or|add|await|a?(enter|exit|iter|next))__")


def default(value):
    is_plain = value is None or isinstance(value, str | int | float | tuple)
    return repr(value) if is_plain else "..."


def signature(function):
    """Names, kinds and defaults. The type-checker tests cover the annotations."""
    words, parameters = [], list(inspect.signature(function).parameters.values())
    for p, following in zip(parameters, [*parameters[1:], None], strict=False):
        if p.name == "self":
            continue
        by_keyword = p.kind is p.KEYWORD_ONLY or get_origin(p.annotation) is Unpack
        if by_keyword and not any(word.startswith("*") for word in words):
            words.append("*")
        if get_origin(p.annotation) is Unpack:
            words += [f"{key}=..." for key in sorted(get_args(p.annotation)[0].__annotations__)]
        else:
            stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
            words.append(
                stars + p.name + ("" if p.default is p.empty else f"={default(p.default)}")
            )
        if p.kind is p.POSITIONAL_ONLY and (following is None or following.kind is not p.kind):
            words.append("/")
    return f"({', '.join(words)})"


def describe_class(name, cls, exported):
    bases = [base for base in cls.__mro__[1:] if base in exported or base.__module__ == "builtins"]
    yield f"class {name}({', '.join(base.__name__ for base in bases if base is not object)})"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    if issubclass(cls, Event) and cls.name:
        yield f"{name} is {cls.name!r}, version {cls.version}"
    listed_elsewhere = {inherited for base in bases for inherited in base.__mro__}
    own = [base for base in cls.__mro__ if base not in listed_elsewhere]
    members = {key: value for base in reversed(own) for key, value in vars(base).items()}
    for key, value in sorted(members.items()):
        function = cls.__init__ if key == "__init__" else getattr(value, "__func__", value)
        is_ours = getattr(function, "__module__", "").startswith("agents_sync")
        if key == "__init__" and cls.__name__ in HANDED_OUT:
            continue
        if inspect.isfunction(function) and is_ours and PUBLIC.fullmatch(key):
            prefix = "async " if inspect.iscoroutinefunction(function) else ""
            yield f"{prefix}{name}.{key}{signature(getattr(cls, key))}"
        elif isinstance(value, property) and PUBLIC.fullmatch(key):
            yield f"{name}.{key}"


def public_api():
    modules = {name: import_module(f"agents_sync.{name}".rstrip(".")) for name in MODULES}
    values = {
        f"{prefix}.{name}".lstrip("."): getattr(module, name)
        for prefix, module in modules.items()
        for name in sorted(module.__all__)
    }
    exported = {value for value in values.values() if inspect.isclass(value)}
    for name, value in values.items():
        if inspect.isclass(value):
            yield from describe_class(name, value, exported)
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")


def test_names_and_signatures_are_those_of_the_snapshot():
    assert list(public_api()) == SNAPSHOT.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in public_api()), encoding="utf-8")
