"""Functions that a model may call."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, overload

from agents_sync.agent.tools.arguments import Arguments, SchemaArguments
from agents_sync.agent.tools.results import Materializer
from agents_sync.agent.tools.signature import Signature, docstring_of, layers, read_docstring
from agents_sync.checks import (
    check_expiry,
    check_function,
    check_handler,
    check_seconds,
    check_text,
)
from agents_sync.errors import ConfigurationError, OutputError, ToolError
from agents_sync.hooks.callbacks import hook, name_of
from agents_sync.hooks.middleware import ToolInvocation
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.parallel import WorkersTimedOut
from agents_sync.kernel.scope import Scope
from agents_sync.model import ToolSpec

F = TypeVar("F", bound=Callable[..., Any])

ErrorHandler = Callable[[Exception, ToolInvocation], str]
NeedsApproval = (
    bool | Callable[[ToolInvocation], bool] | Callable[[ToolInvocation, RunContext], bool]
)


_OPTIONS = "_agents_sync_options"


@overload
def tool(
    function: F,
    /,
    *,
    name: str | None = ...,
    description: str | None = ...,
    on_error: ErrorHandler | None = ...,
    timeout: float | None = ...,
    needs_approval: NeedsApproval = ...,
    parameters: Mapping[str, Any] | None = ...,
    enabled: Callable[[RunContext], bool] | None = ...,
    idempotent: bool = ...,
    expires: timedelta | None = ...,
) -> F: ...


@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    on_error: ErrorHandler | None = ...,
    timeout: float | None = ...,
    needs_approval: NeedsApproval = ...,
    parameters: Mapping[str, Any] | None = ...,
    enabled: Callable[[RunContext], bool] | None = ...,
    idempotent: bool = ...,
    expires: timedelta | None = ...,
) -> Callable[[F], F]: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    on_error: ErrorHandler | None = None,
    timeout: float | None = None,
    needs_approval: NeedsApproval | None = None,
    parameters: Mapping[str, Any] | None = None,
    enabled: Callable[[RunContext], bool] | None = None,
    idempotent: bool | None = None,
    expires: timedelta | None = None,
) -> Any:
    """Set a tool's options. This returns a new function, and leaves the original unchanged.

    `on_error(exception, call)` returns text for the model, or raises. After `timeout` seconds the
    model is told, and the tool is left to end by itself. `needs_approval` is a flag or a function
    of the call. `parameters` is a JSON Schema to use in place of the function's types; the function
    gets the arguments as keywords. The tool is offered only while `enabled(ctx)` is true.
    `idempotent` says that running it twice does no harm, so an approved call that was interrupted
    runs again with no new approval. An approval that is not given within `expires` is rejected.
    Options that the function already has stay, unless they are given again.

    The model cannot see or set an argument that a `functools.partial` has bound. `*args` and
    `**kwargs` are left empty, but the keys of `**options: Unpack[Options]` become parameters.
    Arguments are checked against `parameters`, apart from `format` and a `$ref` to another
    document, and its defaults are not filled in.
    """
    if timeout is not None:
        check_seconds("A tool's timeout", timeout)
    check_expiry(expires)
    check_handler(on_error)
    check_text("A tool's description", description or "")
    given = {
        "name": name,
        "description": description,
        "on_error": on_error,
        "timeout": timeout,
        "needs_approval": needs_approval,
        "parameters": parameters,
        "enabled": enabled,
        "idempotent": idempotent,
        "expires": expires,
    }
    options = {key: value for key, value in given.items() if value is not None}

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise ConfigurationError(f"tool() takes a function and keywords, not {function!r}.")

        @wraps(function, updated=())
        def decorated(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        decorated.__name__ = name_of(function)
        decorated.__doc__ = docstring_of(function)
        setattr(decorated, _OPTIONS, options)
        return decorated

    return decorate if function is None else decorate(function)


def handled(
    handler: ErrorHandler | None, scope: Scope, error: Exception, call: ToolInvocation
) -> str:
    """What an `on_error` handler tells the model. With no handler, the error is raised."""
    if handler is None or scope.is_block(error):
        raise error
    with scope.user_code():
        text: object = handler(error, call)
    if not isinstance(text, str):
        raise OutputError(
            f"on_error must return text for the model, or raise; for {call.name!r} it "
            f"returned {type(text).__name__}."
        ) from error
    return text


class Tool(ABC):
    """Whatever a model can call: a function, a subagent or a handoff."""

    on_error: ErrorHandler | None = None
    #: Whether a call may have to wait for approval.
    gated = False
    #: Whether one approval covers any number of runs.
    idempotent = False
    #: How long an approval may take.
    expires: timedelta | None = None
    #: Whether a call gets the run's context, with which it can start members of its own.
    gets_context = True
    #: Whether neighbouring calls of such tools run at once.
    concurrent = False
    #: Says whether the tool is offered in a model call. `None` is always.
    enabled: Callable[[RunContext], bool] | None = None

    def __init__(self, name: str, description: str, arguments: Arguments | SchemaArguments) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ConfigurationError(
                f"A tool's name is 1 to 64 ASCII letters, digits, '_' or '-'; {name!r} is not. "
                "Use tool(function, name=...)."
            )
        self.name = name
        self.arguments = arguments
        self.spec = ToolSpec(name, description, arguments.schema)

    def needs_approval(self, scope: Scope, call: ToolInvocation) -> bool:
        return False

    @abstractmethod
    def call(self, scope: Scope, arguments: dict[str, Any]) -> Any: ...


class FunctionTool(Tool):
    """A user's function, with the options that `tool()` gave it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ConfigurationError(
                f"A tool is a function, not a {type(function).__name__}. "
                "An agent belongs in subagents=."
            )
        # Options come from every wrapper, so a partial of a tool keeps its need for approval.
        within = list(layers(function))
        options: dict[str, Any] = {}
        for layer in reversed(within):
            options |= getattr(layer, _OPTIONS, {})
        name, inner = options.get("name", name_of(function)), within[-1]
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ConfigurationError(
                f"Tool {name!r} is a generator. Return a value, and report with ctx.progress()."
            )
        signature = self._signature = Signature(name, function)
        description, descriptions = read_docstring(docstring_of(function))
        arguments = (
            SchemaArguments(name, options["parameters"], signature.for_model, signature.reserved)
            if "parameters" in options
            else Arguments(name, signature.typed(), descriptions)
        )
        super().__init__(name, options.get("description", description), arguments)
        self._function: Any = function
        self.gets_context = bool(signature.leading_contexts or signature.named_contexts)
        self.idempotent = options.get("idempotent", False)
        self._timeout: float | None = options.get("timeout")
        approval = options.get("needs_approval", False)
        self._predicate = None if isinstance(approval, bool) else hook("needs_approval", approval)
        self.gated = approval is not False
        self.expires = options.get("expires")
        if self.expires and not self.gated:
            raise ConfigurationError(f"expires= of tool {name!r} needs needs_approval= too.")
        self.on_error = options.get("on_error")
        self.enabled = options.get("enabled")
        if self.enabled is not None:
            check_function(f"enabled= of tool {name!r}", self.enabled, "ctx")

    def calling(self, function: Callable[..., Any] | None) -> "FunctionTool":
        """A copy that calls `function`, which is not inspected."""
        tool = object.__new__(FunctionTool)
        vars(tool).update(vars(self), _function=function)
        return tool

    def needs_approval(self, scope: Scope, call: ToolInvocation) -> bool:
        return bool(self._predicate(scope, call)) if self._predicate else self.gated

    def call(self, scope: Scope, arguments: dict[str, Any]) -> Any:
        with scope.user_code():
            if self._timeout is None:
                return self._call(scope, arguments)

            def timed(worker: Scope) -> Any:
                return Materializer(worker.token).of(self._call(worker, arguments))

            try:
                return scope.on_worker(timed, self._timeout)
            except WorkersTimedOut:
                scope.token.check()
                raise ToolError(
                    f"{self.name} timed out after {self._timeout:g} s. It may still take effect."
                ) from None

    def _call(self, scope: Scope, arguments: dict[str, Any]) -> Any:
        leading = [scope] * self._signature.leading_contexts
        named = dict.fromkeys(self._signature.named_contexts, scope)
        result = self._function(*leading, **arguments, **named)
        if inspect.iscoroutine(result):
            from agents_sync.agent.tools.async_tools import run_async

            for_tenant = scope.tenant_id is not None
            return scope.on_worker(lambda own: run_async(result, own.token, for_tenant=for_tenant))
        return result
