"""Public names and signatures, compared with `public_api.txt`.

The file makes every change to them show up in review. Run this module as a script to rewrite
the file, then read the diff.
"""

import enum
import inspect
import re
import subprocess
import sys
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
# The Django app's classes have many members that only Django and the store use. These are public.
ADMIN_METHODS = ["get_tenants", "has_action_permission", "is_for_staff", "is_own"]
MODEL_FIELDS = ["about", "about_key", "created_at", "tenant_id", "thread_id", "title", "updated_at"]
MODEL_FIELDS += ["user", "user_key"]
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


def django_app_api():
    """Setting Django up changes the whole process, so this runs in one of its own."""
    import django
    from django.conf import settings

    apps = [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes")]
    settings.configure(INSTALLED_APPS=[*apps, "agents_sync.django"])
    django.setup()
    from agents_sync.django import admin, models
    from agents_sync.django.templatetags.agents_sync import agent_chat

    for module in (admin, models):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), module.__name__.removeprefix("agents_sync.")
            if inspect.isclass(value):
                yield f"class {path}.{name}({value.__base__.__name__})"
            else:
                yield f"{path}.{name}{signature(value)}"
    for name in ADMIN_METHODS:
        method = getattr(admin.ConversationAdmin, name)
        yield f"django.admin.ConversationAdmin.{name}{signature(method)}"
    meta = models.Conversation._meta
    for name in MODEL_FIELDS:
        yield f"django.models.Conversation.{name}: {type(meta.get_field(name)).__name__}"
    yield f"django: user.{meta.get_field('user').remote_field.related_name}"
    for model in django.apps.apps.get_app_config("agents_sync").get_models():
        meta = model._meta
        names = [f"{action}_{meta.model_name}" for action in meta.default_permissions]
        for name in sorted([*names, *dict(meta.permissions)]):
            yield f"django: permission {meta.app_label}.{name}"
    yield f"django: template tag agent_chat{signature(agent_chat)}"


def snapshot():
    command = [sys.executable, __file__, "--django"]
    app = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [*public_api(), *app.splitlines()]


def test_names_and_signatures_are_those_of_the_snapshot():
    assert snapshot() == SNAPSHOT.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    if sys.argv[1:] == ["--django"]:
        print(*django_app_api(), sep="\n")
    else:
        SNAPSHOT.write_text("".join(f"{line}\n" for line in snapshot()), encoding="utf-8")
