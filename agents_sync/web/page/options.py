"""What an application can set on the chat page."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from agents_sync.checks import check_container
from agents_sync.errors import ConfigurationError

_COLOUR = re.compile(r"#?([0-9a-f]{3}|[0-9a-f]{6})")


@dataclass(frozen=True, kw_only=True)
class Page:
    """The chat page's words, colours and links. Give it to the routes as `page=`.

    `suggestions` are first messages that a visitor can click. `accent` colours the buttons, and
    `dark_accent` replaces it in dark mode. `stylesheet` is the path of a CSS file on the same
    site. `links` maps labels to URLs. `sign_in_url` is offered to a visitor who is refused.

    Texts and URLs are read at each request, so Django's lazy ones work.
    """

    title: str = "Assistant"
    greeting: str = "How can I help?"
    suggestions: Sequence[str] = ()
    accent: str = "#2f5bea"
    dark_accent: str | None = None
    stylesheet: str | None = None
    links: Mapping[str, str] = field(default_factory=dict)
    sign_in_url: str | None = None

    def __post_init__(self) -> None:
        check_container("Page(suggestions=)", self.suggestions, list)
        check_container("Page(links=)", self.links, dict)
        object.__setattr__(self, "accent", _colour("accent", self.accent))
        if self.dark_accent is not None:
            object.__setattr__(self, "dark_accent", _colour("dark_accent", self.dark_accent))
        if isinstance(self.stylesheet, str) and re.match(r"\s*(\w+:)?//", self.stylesheet):
            raise ConfigurationError(
                "The page loads nothing from another host, so Page(stylesheet=) takes a path, "
                f"such as '/static/chat.css', not {self.stylesheet!r}."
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


def theme_css(page: Page) -> str:
    light, dark = (
        f":root {{ --accent: {colour}; --on-accent: {_text_on(colour)}; }}"
        for colour in (page.accent, page.dark_accent or page.accent)
    )
    return f"{light}\n@media (prefers-color-scheme: dark) {{ {dark} }}\n"


def _text_on(colour: str) -> str:
    """Black or white, whichever has more contrast by WCAG 2. That is always over 4.5 to 1."""
    red, green, blue = (
        value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4
        for value in (byte / 255 for byte in bytes.fromhex(colour[1:]))
    )
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000" if (luminance + 0.05) / 0.05 > 1.05 / (luminance + 0.05) else "#fff"
