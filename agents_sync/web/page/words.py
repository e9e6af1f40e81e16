"""The chat's own texts, which are in `static/words/`, and an application's replacements."""

import difflib
import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from agents_sync.errors import ConfigurationError

_FOLDER = Path(__file__).parent / "static" / "words"
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][a-z0-9]{2,8})*", re.IGNORECASE)
#: These name the application's own tools and fields, so any name may follow.
_LABELS = ("tool.", "field.")

Words = Mapping[str, str | Mapping[str, str]]


@cache
def shipped() -> dict[str, dict[str, str]]:
    """The texts of each language that the chat has, by name."""
    return {path.stem: json.loads(path.read_bytes()) for path in _FOLDER.glob("*.json")}


def check_words(words: Words) -> None:
    """Refuse a misspelt name, which would otherwise change nothing."""
    for name, text in words.items():
        if not isinstance(text, Mapping):
            _check_name(name)
        elif _LANGUAGE.fullmatch(name):
            for each in text:
                _check_name(each)
        else:
            raise ConfigurationError(
                f"In Page(words=), a dict goes under a language, such as 'pt-BR', not {name!r}."
            )


def _check_name(name: str) -> None:
    if name not in shipped()["en"] and not name.startswith(_LABELS):
        near = difflib.get_close_matches(name, shipped()["en"], n=1)
        advice = f"Did you mean {near[0]!r}?" if near else f"See {_FOLDER / 'en.json'}."
        raise ConfigurationError(f"Page(words=) has no text named {name!r}. {advice}")


def shipped_language(tag: str) -> str:
    """The shipped language for a tag such as "de-AT". It is English if there is none."""
    language = _normal(tag).partition("-")[0]
    return language if language in shipped() else "en"


def replacements(words: Words, tag: str) -> dict[str, str]:
    """The application's texts for a language. Those for "pt-BR" win over those for "pt"."""
    found = {name: text for name, text in words.items() if not isinstance(text, Mapping)}
    for language, texts in sorted(words.items(), key=lambda item: len(item[0])):
        if isinstance(texts, Mapping) and f"{_normal(tag)}-".startswith(f"{_normal(language)}-"):
            found |= texts
    return found


def _normal(tag: str) -> str:
    return tag.strip().lower().replace("_", "-")
