"""What an application can set on the chat."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from agents_sync.checks import check_container
from agents_sync.errors import ConfigurationError
from agents_sync.web.page.words import Words, check_words

_COLOUR = re.compile(r"#?([0-9a-f]{3}|[0-9a-f]{6})")


@dataclass(frozen=True, kw_only=True)
class Page:
    """The chat's words, colours and links. Give it to the routes as `page=`.

    Texts and URLs are read at each request, so Django's lazy ones work.

    Attributes:
        title: The assistant's name. The default is "Assistant", in the visitor's language.
        greeting: What a new chat shows.
        suggestions: First messages that a visitor can click.
        accent: The colour of the buttons, in hex. Their text is black or white to suit it.
        dark_accent: The same in dark mode.
        stylesheet: The path of a CSS file on your site, which `<prefix>/ui` loads.
        script: The path of a JavaScript module on your site. The chat loads it before it draws,
            and calls its default export with the element.
        links: Labels and URLs for the header of a chat that fills the page.
        sign_in_url: Offered to a visitor who is refused. Its `next` parameter leads back.
        words: Replaces the chat's texts, by name. A dict under a language, such as "ar", applies
            only to that one. "tool.NAME" and "field.NAME" label your tools and their fields.
        lang: The language of `<prefix>/ui`. The default is the one that Django's
            `LocaleMiddleware` chose, or else the browser's.
    """

    title: str | None = None
    greeting: str | None = None
    suggestions: Sequence[str] = ()
    accent: str = "#2f5bea"
    dark_accent: str | None = None
    stylesheet: str | None = None
    script: str | None = None
    links: Mapping[str, str] = field(default_factory=dict)
    sign_in_url: str | None = None
    words: Words = field(default_factory=dict)
    lang: str | None = None

    def __post_init__(self) -> None:
        check_container("Page(suggestions=)", self.suggestions, list)
        check_container("Page(links=)", self.links, dict)
        check_container("Page(words=)", self.words, dict)
        check_words(self.words)
        object.__setattr__(self, "accent", _colour("accent", self.accent))
        if self.dark_accent is not None:
            object.__setattr__(self, "dark_accent", _colour("dark_accent", self.dark_accent))
        for keyword in ("stylesheet", "script"):
            if isinstance(url := getattr(self, keyword), str) and re.match(r"\s*(\w+:)?//", url):
                raise ConfigurationError(
                    f"The chat loads nothing from another host, so Page({keyword}=) takes a path "
                    f"on your site, such as '/static/...', not {url!r}."
                )


def _colour(keyword: str, given: object) -> str:
    """The colour as `#rrggbb`."""
    found = _COLOUR.fullmatch(given.strip().lower()) if isinstance(given, str) else None
    if not found:
        raise ConfigurationError(
            f"Page({keyword}=) takes a colour in hex, such as '#0f766e', not {given!r}."
        )
    digits = found[1]
    return "#" + (digits if len(digits) == 6 else "".join(digit * 2 for digit in digits))


def theme(page: Page) -> dict[str, str]:
    """The page's colours, as values of CSS variables."""
    light, dark = page.accent, page.dark_accent or page.accent
    return {
        "--page-accent": f"light-dark({light}, {dark})",
        "--page-on-accent": f"light-dark({_text_on(light)}, {_text_on(dark)})",
    }


def _text_on(colour: str) -> str:
    """Black or white, whichever has more contrast by WCAG 2. That is always over 4.5 to 1."""
    red, green, blue = (
        value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4
        for value in (byte / 255 for byte in bytes.fromhex(colour[1:]))
    )
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000" if (luminance + 0.05) / 0.05 > 1.05 / (luminance + 0.05) else "#fff"
