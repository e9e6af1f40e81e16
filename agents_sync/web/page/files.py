"""The replies under `<prefix>/ui`: the page itself, and its scripts and styles."""

import hashlib
import html
import json
from pathlib import Path
from string import Template

from agents_sync.errors import ConfigurationError
from agents_sync.web.page.options import Page, theme_css
from agents_sync.web.replies import Refusal, Reply

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8"}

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
        # The browser then refuses HTML from any string that has not been through the sanitiser.
        "require-trusted-types-for 'script'",
        "trusted-types dompurify",
    ]
)
_PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",  # it may hold a CSRF token
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class PageFiles:
    """Reads the files once. The keywords tell the page what its routes can do."""

    def __init__(
        self,
        page: Page | bool,
        *,
        manage_threads: bool,
        max_upload: int | None,
        allow_edits: bool,
        max_body: int,
    ) -> None:
        if not isinstance(page, Page | bool):
            raise ConfigurationError(
                f"page is True, or a Page, such as Page(title='Help'), not {page!r}."
            )
        self._page = page if isinstance(page, Page) else Page()
        self._abilities = {
            "manageThreads": manage_threads,
            "maxUpload": max_upload,
            "allowEdits": allow_edits,
            "maxBody": max_body,
        }
        self._template = Template((_STATIC / "index.html").read_text(encoding="utf-8"))
        self._files = {
            path.relative_to(_STATIC).as_posix(): path.read_bytes()
            for path in sorted(_STATIC.rglob("*"))
            if path.suffix in _TYPES
        }
        self._files["styles/theme.css"] = theme_css(self._page).encode()
        # Part of each file's URL, so that a browser may keep the file for ever.
        self._version = hashlib.sha256(b"".join(self._files.values())).hexdigest()[:12]

    def reply(self, path: str, csrf_token: str | None = None) -> Reply:
        """`path` is all that follows "ui": nothing, "/", or "/<version>/<file>"."""
        if path in ("", "/"):
            return Reply(200, self._html(path, csrf_token).encode(), _PAGE_HEADERS)
        version, _, name = path.removeprefix("/").partition("/")
        if name not in self._files:
            raise Refusal(404, "not_found", "The page has no such file.")
        # During a deployment, a page from one process may ask another for its files.
        is_current = version == self._version
        headers = {
            "Content-Type": _TYPES[Path(name).suffix],
            "Cache-Control": "public, max-age=31536000, immutable" if is_current else "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        return Reply(200, self._files[name], headers)

    def _html(self, path: str, csrf_token: str | None) -> str:
        """Its URLs are relative, so it works under any prefix, and behind a proxy that adds one."""
        page = self._page
        settings = {
            **self._abilities,
            "routes": "../" if path else "./",
            "csrfToken": csrf_token,
            "title": page.title,
            "suggestions": list(page.suggestions),
            "links": list(page.links.items()),
            "signInUrl": page.sign_in_url,
        }
        own_style = f'<link rel="stylesheet" href="{_escaped(page.stylesheet)}">'
        return self._template.substitute(
            files=self._version if path else f"ui/{self._version}",
            title=_escaped(page.title),
            greeting=_escaped(page.greeting),
            settings=_escaped(json.dumps(settings, default=str)),
            own_style=own_style if page.stylesheet else "",
        )


def _escaped(text: object) -> str:
    return html.escape(str(text))
