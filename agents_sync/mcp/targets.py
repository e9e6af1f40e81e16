"""The two ways to reach a server, and the checks on their settings.

No message repeats a value that may be secret.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise

from agents_sync.errors import ConfigurationError
from agents_sync.kernel.context import RunContext
from agents_sync.mcp.channel import Channel
from agents_sync.mcp.headers import HEADER_NAME
from agents_sync.mcp.process import ServerProcess
from agents_sync.mcp.stdio import StdioChannel

Path = str | os.PathLike[str]
#: Headers or environment variables, or a function that gives them for a run.
Credentials = Mapping[str, str] | Callable[[RunContext], Mapping[str, str]]

# The value of an option such as --api-key, or the password in a URL. NUL separates arguments.
_SECRET_ARGUMENT = re.compile(
    r"(?:(?:key|token|secret|password)[=\0]|://[^:/\0]*:(?=[^\0]*@))([^@\0]+)", re.IGNORECASE
)


class Target(ABC):
    #: What errors call the server.
    label: str
    #: How many sessions are kept.
    capacity: int
    #: Parts of the address that errors must not show.
    secrets: Sequence[str] = ()

    def __init__(self, keyword: str, credentials: Credentials | None) -> None:
        self._keyword = keyword
        self._function = credentials if callable(credentials) else None
        self._fixed = {} if self._function or credentials is None else self._checked(credentials)

    @property
    def varies(self) -> bool:
        """Whether the credentials, and so perhaps the tools, depend on the run."""
        return self._function is not None

    def credentials(self, ctx: RunContext) -> dict[str, str]:
        return self._checked(self._function(ctx)) if self._function else self._fixed

    def session_key(self, ctx: RunContext, credentials: dict[str, str]) -> Hashable:
        """Runs share a session, and its list of tools, only if their keys are equal."""
        return ctx.tenant_id, frozenset(credentials.items())

    def _checked(self, credentials: object) -> dict[str, str]:
        if not isinstance(credentials, Mapping):
            raise ConfigurationError(
                f"{self._keyword}= must be a dict of strings, or a function of the RunContext "
                f"that returns one. It gave a {type(credentials).__name__}."
            )
        return dict(self._checked_item(*item) for item in credentials.items())

    @abstractmethod
    def _checked_item(self, name: object, value: object) -> tuple[str, str]: ...

    @abstractmethod
    def open(self, credentials: dict[str, str]) -> Channel: ...

    def close(self) -> None:  # noqa: B027
        """Free what the channels share."""


class StdioTarget(Target):
    capacity = 16

    def __init__(self, command: Sequence[Path], env: Credentials | None, cwd: Path | None) -> None:
        super().__init__("env", env)
        is_list = isinstance(command, Sequence) and not isinstance(command, str)
        if not (is_list and command and all(map(_is_text, command))):
            raise ConfigurationError(
                "The command must be a list of the program and its arguments, "
                'such as ["npx", "-y", "@modelcontextprotocol/server-filesystem", "docs"].'
            )
        if not (cwd is None or _is_text(cwd)):
            raise ConfigurationError(f"cwd= must be a path, not a {type(cwd).__name__}.")
        self._command = [os.fspath(part) for part in command]
        self._cwd = None if cwd is None else os.fspath(cwd)
        self.label = repr(_short_name(self._command))
        self.secrets = _SECRET_ARGUMENT.findall("\0".join(self._command))

    def _checked_item(self, name: object, value: object) -> tuple[str, str]:
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise ConfigurationError("A name in env= is not a valid name for a variable.")
        if not isinstance(value, str | os.PathLike) or not _is_text(value):
            raise ConfigurationError(f"{name} in env= must be text, not {type(value).__name__}.")
        return name, os.fspath(value)

    def open(self, credentials: dict[str, str]) -> Channel:
        return StdioChannel(ServerProcess(self._command, credentials, self._cwd))


class HttpTarget(Target):
    capacity = 128

    def __init__(
        self, url: str, headers: Credentials | None, timeout: float, ca_bundle: Path | None
    ) -> None:
        from agents_sync.mcp.endpoint import Endpoint  # It imports requests, which stdio does not.

        super().__init__("headers", headers)
        self._endpoint = Endpoint(url, timeout, ca_bundle)
        self.label = f"at {self._endpoint.label}"
        self.secrets = self._endpoint.secrets

    def _checked_item(self, name: object, value: object) -> tuple[str, str]:
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ConfigurationError("A name in headers= is not a valid header name.")
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]*", value.strip()):
            raise ConfigurationError(f"{name} in headers= must be one line of ASCII text.")
        return name.lower(), value.strip()

    def open(self, credentials: dict[str, str]) -> Channel:
        from agents_sync.mcp.http import HttpChannel

        return HttpChannel(self._endpoint, credentials)

    def close(self) -> None:
        self._endpoint.close()


def _is_text(value: object) -> bool:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(path, str) and "\0" not in path


def _short_name(command: Sequence[str]) -> str:
    """The program, and the package or script that it runs. Other arguments may be secret."""
    program = os.path.basename(command[0])
    for before, argument in pairwise(command):
        is_script = re.fullmatch(r"[\w@./-]*((mcp|server)-[\w@./-]+|[-_]mcp|\.(py|m?js))", argument)
        if is_script and not argument.startswith("-") and not before.startswith("--"):
            return f"{program} {os.path.basename(argument)}"
    return program
