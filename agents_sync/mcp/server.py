"""An MCP server as a `Toolset`."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from agents_sync.agent.tools.define import NeedsApproval, tool
from agents_sync.agent.tools.toolset import Toolset
from agents_sync.checks import check_seconds
from agents_sync.codec import clip
from agents_sync.errors import ConfigurationError
from agents_sync.hooks.callbacks import hook
from agents_sync.kernel.context import RunContext
from agents_sync.mcp.calls import Call
from agents_sync.mcp.definitions import Definition, names_for_model, read_definitions
from agents_sync.mcp.failures import Failure, Secrets
from agents_sync.mcp.pool import SessionPool
from agents_sync.mcp.request import Deadline
from agents_sync.mcp.session import Session, Tools
from agents_sync.mcp.targets import Credentials, HttpTarget, Path, StdioTarget, Target

OnQuestion = Callable[[dict[str, Any]], object] | Callable[[dict[str, Any], RunContext], object]

_MAX_TIMEOUT = 1e6  # Sockets refuse a time-out that is much longer.


class McpServer(Toolset):
    """The tools of one MCP server. Make one with `stdio` or `http`, and put it in `tools=`.

    It connects on first use, and again after a failure, a fork or `close`. Any number of threads
    and agents may share it. Both constructors take these options:

    - `prefix` goes before each tool's name.
    - `only` lists the tools to offer, by the server's names for them.
    - `needs_approval` is a flag or a function of the call, as in `tool()`.
    - `timeout` is the seconds that one call or one listing may take, connecting included. The
      default is 60.
    - `on_question` replies to the server's questions at once, so that no run is suspended.
    """

    def __init__(
        self,
        target: Target,
        prefix: str,
        only: Collection[str] | None,
        needs_approval: NeedsApproval,
        timeout: float,
        on_question: OnQuestion | None,
    ) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise ConfigurationError(
                f"prefix= is up to 32 ASCII letters, digits, '_' or '-'; {prefix!r} is not."
            )
        is_list = isinstance(only, Collection) and not isinstance(only, str)
        if only is not None and not (is_list and all(isinstance(name, str) for name in only)):
            raise ConfigurationError(f"only= must be a list of tool names, not {only!r}.")
        if not isinstance(needs_approval, bool):
            hook("needs_approval", needs_approval)
        self._target = target
        self._prefix = prefix
        self._only = None if only is None else frozenset(only)
        self._needs_approval = needs_approval
        self._timeout = timeout
        self._on_question = None if on_question is None else hook("on_question", on_question)
        self._pool = SessionPool(target.capacity)
        # Tenants that are offered the same tool share its function, so an agent inspects it once.
        self._functions: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()

    @classmethod
    def stdio(
        cls,
        command: Sequence[Path],
        *,
        env: Credentials | None = None,
        cwd: Path | None = None,
        prefix: str = "",
        only: Collection[str] | None = None,
        needs_approval: NeedsApproval = False,
        timeout: float = 60.0,
        on_question: OnQuestion | None = None,
    ) -> Self:
        """A server that runs as a child process. `command` is the program and its arguments.

        It gets `env`, which may be a function of the `RunContext`, and a few variables such as
        PATH. Each tenant has its own process, since a server may remember what it was given, as a
        browser does.
        """
        target = StdioTarget(command, env, cwd)
        return cls(target, prefix, only, needs_approval, _seconds(timeout), on_question)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Credentials | None = None,
        ca_bundle: Path | None = None,
        prefix: str = "",
        only: Collection[str] | None = None,
        needs_approval: NeedsApproval = False,
        timeout: float = 60.0,
        on_question: OnQuestion | None = None,
    ) -> Self:
        """A server that speaks streamable HTTP.

        `headers` may be a function of the `RunContext`, which is called for each use. Runs share
        a session and a list of tools only if they have the same tenant and the same headers.
        """
        timeout = _seconds(timeout)
        target = HttpTarget(url, headers, timeout, ca_bundle)
        return cls(target, prefix, only, needs_approval, timeout, on_question)

    def tools(self, ctx: RunContext) -> Sequence[Callable[..., Any]]:
        """The server's tools for this run. It blocks unless they are cached."""
        with self._lease(ctx) as session:
            return tuple(session.tools(Deadline.start(ctx, self._timeout), self._build))

    def close(self) -> None:
        """End the server's process, or its sessions. Calls in flight raise `McpError`.

        It blocks for a few seconds at most, and happens by itself at exit.
        """
        self._pool.close()
        self._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<McpServer {self._target.label}>"

    @contextmanager
    def _lease(self, ctx: RunContext) -> Iterator[Session]:
        """This run's session. Failures within the block come out as `McpError`."""
        target = self._target
        credentials = target.credentials(ctx)

        def create() -> Session:
            secrets = Secrets([*credentials.values(), *target.secrets])
            return Session(partial(target.open, credentials), secrets)

        with self._pool.lease(target.session_key(ctx, credentials), create) as session:
            try:
                yield session
            except Failure as failure:
                raise failure.public(target.label, session.secrets) from None

    def _build(self, listed: list[Any]) -> Tools:
        definitions = read_definitions(listed, self._target.label)
        wanted = definitions.keys() if self._only is None else self._only
        # With credentials for each run, a missing tool may be one that this user may not have.
        if (missing := sorted(wanted - definitions.keys())) and not self._target.varies:
            raise ConfigurationError(
                f"only= names {missing[0]!r}, which the MCP server {self._target.label} does not "
                f"have. Its tools are: {clip(repr(list(definitions))[1:-1], 1000) or 'none'}."
            )
        names = names_for_model(definitions, self._prefix)
        return [
            self._tool(each, names[name]) for name, each in definitions.items() if name in wanted
        ]

    def _tool(self, definition: Definition, name: str) -> Callable[..., Any]:
        def call(ctx: RunContext, /, **arguments: Any) -> Any:
            options = self._timeout, self._on_question
            return Call(ctx, self._lease, definition, name, arguments, *options).run()

        call.__name__ = name
        function = tool(
            call,
            name=name,
            description=definition.description,
            parameters=definition.schema,
            needs_approval=self._needs_approval,
        )
        key = json.dumps([name, definition.name, definition.description, definition.schema])
        return self._functions.setdefault(key, function)


def _seconds(timeout: float) -> float:
    check_seconds("An MCP server's timeout", timeout, ConfigurationError)
    return min(timeout, _MAX_TIMEOUT)
