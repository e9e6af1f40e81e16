"""The replies under `<prefix>/ui`: the chat's own page, its settings, its scripts and styles.

None of them holds a visitor's data, so they are served without `authorize`.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from html import escape
from pathlib import Path
from string import Template

from agents_sync.errors import ConfigurationError
from agents_sync.web.page.markup import attributes
from agents_sync.web.page.options import Page, theme
from agents_sync.web.page.words import replacements, shipped, shipped_language
from agents_sync.web.replies import Refusal, Reply

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".json": "application/json"}
_FOR_EVER = "public, max-age=31536000, immutable"
#: For the files whose address is the same in every release.
_BRIEFLY = "public, max-age=300"

_POLICY = "; ".join(
    [
        "default-src 'none'",
        "script-src 'self'",
        "style-src 'self'",
        "font-src 'self'",
        "img-src 'self' data:",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'self'",
        # The browser then refuses HTML from any string but the chat's own templates.
        "require-trusted-types-for 'script'",
        "trusted-types lit-html",
    ]
)


@cache
def _files() -> dict[str, bytes]:
    paths = [path for path in sorted(_STATIC.rglob("*")) if path.suffix in _TYPES]
    return {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}


@cache
def _version() -> str:
    """Part of each file's URL, so that a browser may keep the file for ever."""
    return hashlib.sha256(b"".join(_files().values())).hexdigest()[:12]


def file_reply(version: str, name: str) -> Reply:
    if name not in _files():
        raise Refusal(404, "not_found", "The page has no such file.")
    # During a deployment, a page from one process may ask another for its files.
    caching = _FOR_EVER if version == _version() else "no-store"
    return _reply(_files()[name], _TYPES[Path(name).suffix], caching)


def element_reply() -> Reply:
    return _reply(_files()["agent-chat.js"], _TYPES[".js"], _BRIEFLY)


def client_reply() -> Reply:
    code = f'export * from "./{_version()}/client/index.js";\n'
    return _reply(code.encode(), _TYPES[".js"], _BRIEFLY)


class PageFiles:
    """The replies that depend on a `Page`. `abilities` tell the chat what its routes can do."""

    def __init__(self, page: Page | bool, abilities: Mapping[str, object]) -> None:
        if not isinstance(page, Page | bool):
            raise ConfigurationError(
                f"page is True, or a Page, such as Page(title='Help'), not {page!r}."
            )
        self._page = page if isinstance(page, Page) else Page()
        self._abilities = abilities

    def settings(self, lang: str) -> Reply:
        page, words = self._page, self._words(lang)
        settings = {
            **self._abilities,
            "version": _version(),
            "language": shipped_language(lang),
            "title": words["title"],
            "words": words,
            "suggestions": list(page.suggestions),
            "links": list(page.links.items()),
            "theme": theme(page),
            "script": page.script,
            "signInUrl": page.sign_in_url,
        }
        text = json.dumps(settings, default=str, separators=(",", ":"))
        return _reply(text.encode(), _TYPES[".json"], "no-store")

    def html(self, *, has_slash: bool, lang: str | None) -> Reply:
        """The chat's own page. Its URLs are relative, so it works under any prefix or proxy."""
        page = self._page
        lang = str(page.lang or lang or "")
        own_style = attributes({"rel": "stylesheet", "href": page.stylesheet})
        text = Template((_STATIC / "index.html").read_text(encoding="utf-8")).substitute(
            lang=attributes({"lang": lang or None}),
            title=escape(str(self._words(lang)["title"])),
            prefix="../" if has_slash else "./",
            version=_version(),
            own_style=f"<link{own_style}>" if page.stylesheet else "",
        )
        headers = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "same-origin"}
        return _reply(text.encode(), "text/html", "no-store", headers)

    def _words(self, lang: str) -> dict[str, str]:
        """The application's texts, and the title, which a closed bubble needs."""
        page = self._page
        named = {"title": page.title, "greeting": page.greeting}
        return {
            "title": shipped()[shipped_language(lang)]["title"],
            **{name: text for name, text in named.items() if text is not None},
            **replacements(page.words, lang),
        }


def _reply(
    body: bytes, media_type: str, caching: str, others: Mapping[str, str] | None = None
) -> Reply:
    headers = {
        "Content-Type": f"{media_type}; charset=utf-8",
        "Cache-Control": caching,
        "X-Content-Type-Options": "nosniff",
    }
    return Reply(200, body, {**headers, **(others or {})})
