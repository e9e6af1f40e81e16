"""The HTML that puts the chat in a page, for each framework's templates."""

from collections.abc import Mapping
from html import escape

from agents_sync.errors import ConfigurationError

_MODES = ("page", "panel", "bubble")


def chat_markup(page_url: str, mode: str, thread_id: object, nonce: object) -> str:
    """The script and the element, for the routes whose own page is at `page_url`."""
    if mode not in _MODES:
        raise ConfigurationError(f"agent_chat's mode is page, panel or bubble, not {mode!r}.")
    prefix = page_url.rstrip("/").removesuffix("ui")
    script = attributes({"type": "module", "src": f"{prefix}ui/agent-chat.js", "nonce": nonce})
    element = attributes({"src": prefix, "mode": mode, "thread": thread_id})
    return f"<script{script}></script><agent-chat{element}></agent-chat>"


def attributes(values: Mapping[str, object]) -> str:
    """Escaped attributes, each after a space. A value of `None` is left out."""
    given = {name: value for name, value in values.items() if value is not None}
    return "".join(f' {name}="{escape(str(value))}"' for name, value in given.items())
