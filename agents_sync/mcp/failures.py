"""What can go wrong with a server, and how to say it briefly and without a secret."""

import os
import re
from collections.abc import Iterable

from agents_sync.errors import AgentsError

_MAX_QUOTE = 400
_MAX_STDERR = 1200
_MIN_SECRET = 6  # Shorter values, such as "1" or "true", would blank ordinary words.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class McpError(AgentsError):
    """An MCP server could not be reached, died, timed out or broke the protocol."""


class Failure(Exception):
    """An internal error, which `public` turns into an `McpError`.

    `quote` and `stderr` come from the server, and may hold secrets or control characters.
    """

    def __init__(self, what: str, quote: str = "", remedy: str = "") -> None:
        super().__init__(what)
        self.quote = quote
        self.remedy = remedy
        self.stderr = ""

    def public(self, server: str, secrets: "Secrets") -> McpError:
        text = f"The MCP server {server} {self}"
        if quote := " ".join(_printable(secrets.hide(self.quote)[: 20 * _MAX_QUOTE]).split()):
            text += f": {quote[:_MAX_QUOTE]}{'...' if len(quote) > _MAX_QUOTE else ''}"
        text = f"{text}{'' if text[-1] in '.?!' else '.'} {self.remedy}".rstrip()
        if stderr := _printable(secrets.hide(self.stderr)).strip():
            text += f"\nThe end of its stderr:\n{stderr[-_MAX_STDERR:]}"
        return McpError(text)


class TimedOut(Failure):
    """The server did not answer in time."""


class Exited(Failure):
    """The server's process ended."""


class Refused(Failure):
    """The server answered, but not with JSON-RPC. It may not know the method."""


class SessionExpired(Failure):
    """The server refused a request without running it, because it has forgotten the session."""


def closed() -> Failure:
    return Failure("was closed during the call")


class Secrets:
    """Takes the values of headers and environment variables out of a server's error texts."""

    def __init__(self, values: Iterable[str]) -> None:
        # The last word is the token of "Bearer TOKEN". Folders stay, since errors need them.
        parts = {part for value in values for part in (value, value.rpartition(" ")[2])}
        secrets = [part for part in parts if len(part) >= _MIN_SECRET and not _is_path(part)]
        self._secrets = sorted(secrets, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


def _is_path(value: str) -> bool:
    return os.path.isabs(value) and os.path.exists(value)


def _printable(text: str) -> str:
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    return "".join([c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text])
