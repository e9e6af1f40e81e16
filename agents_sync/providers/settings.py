"""Checks on the settings of a client. No message repeats a value that may be secret."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import SplitResult, urlsplit

from agents_sync.errors import ConfigurationError


def unquoted(value: str) -> str:
    """The value without the white space and quotes that an env file may leave around it."""
    value = value.strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1].strip() if is_quoted else value


def variable(*names: str) -> str | None:
    """The first of these environment variables that is not blank."""
    return next(filter(None, (unquoted(os.environ.get(name, "")) for name in names)), None)


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Refuse a value that is neither `None` nor of that kind."""
    if value is not None and not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be {wanted}, not {type(value).__name__}.")


def check_number(name: str, value: object, least: float, *, whole: bool = False) -> None:
    fits = isinstance(value, int | float) and least <= value < (2**31 if whole else 1e9)
    if not fits or isinstance(value, bool) or (whole and not isinstance(value, int)):
        wanted = "a whole number" if whole else "a finite number"
        raise ConfigurationError(f"{name} must be {wanted}, {least:g} or more, not {value!r}.")


def checked_choice(name: str, value: object, choices: Collection[str]) -> str:
    """One of `choices`, given in any case."""
    choice = value.strip().lower() if isinstance(value, str) else ""
    if choice not in choices:
        raise ConfigurationError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return choice


def checked_model(model: str) -> str:
    if not isinstance(model, str) or not model.strip() or not model.strip().isprintable():
        raise ConfigurationError(f"model must be a model's name, not {model!r}.")
    return model.strip()


def checked_url(name: str, url: str) -> SplitResult:
    """The URL in parts, with no slash at the end of its path."""
    check_type(name, url, str, "a string")
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url.strip()):
        raise ConfigurationError(
            f"{name} must be an http:// or https:// URL, such as http://localhost:8000."
        )
    return parts._replace(path=parts.path.rstrip("/"), fragment="")


def with_path(base: SplitResult, path: str) -> SplitResult:
    """`path` under `base`, which may already end with some or all of it."""
    steps = path.split("/")
    given = max(n for n in range(1, len(steps) + 1) if base.path.endswith("/".join(steps[:n])))
    return base._replace(path="/".join([base.path, *steps[given:]]))


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers, with their names in lower case."""
    for name, value in headers.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigurationError("A name in extra_headers is not a valid header name.")
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]*", value.strip()):
            raise ConfigurationError(f"{name} in extra_headers must be one line of ASCII text.")
    return {name.lower(): value.strip() for name, value in headers.items()}
