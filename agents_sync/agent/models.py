"""Which model an agent calls."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

from agents_sync.checks import check_function
from agents_sync.compose.overrides import client_of, override_of
from agents_sync.compose.runnable import Runnable
from agents_sync.errors import ConfigurationError
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope
from agents_sync.model import File, ModelClient

Model = ModelClient | str | Callable[[RunContext], ModelClient | str]


class ModelChoice:
    """A model that `owner` was given. `fixed` is its client, unless a function chooses that.

    An `override` of the runnable with this `identity` replaces it.
    """

    def __init__(self, owner: str, model: Model, identity: object = None) -> None:
        self._identity = identity
        self._owner = owner
        self.fixed: ModelClient | None = None
        if isinstance(model, ModelClient | str | type) or not callable(model):
            self.fixed = client_of(model)  # type: ignore[arg-type]
        else:
            check_function(f"A model of {owner!r} that is not a name or a client", model, "ctx")
            self._choose = model
            # One client for each name, so that its connections are used again.
            self._named = lru_cache(maxsize=128)(client_of)

    def _known(self, *others: object) -> ModelClient | None:
        """The override for its own identity or else for one of `others`, or its fixed client."""
        for identity in (self._identity, *others):
            if (overridden := override_of(identity).model) is not None:
                return overridden
        return self.fixed

    def check_file(self, file: File) -> None:
        """Check the file if the client is known. One that a function chooses checks it later."""
        if (client := self._known()) is not None:
            client.check_file(file)

    def check_web_search(self) -> None:
        """Check a fixed client. One that a function chooses is checked when it is called."""
        if self.fixed is not None:
            self.fixed.check_web_search()

    def client(self, scope: Scope) -> ModelClient:
        # The outermost's override also covers an agent that is run by `ctx.run` but is no member.
        outermost = cast("Runnable[Any, Any]", scope.outermost)
        if (client := self._known(outermost._identity)) is not None:
            return client
        with scope.user_code():
            chosen = self._choose(scope)
        if not isinstance(chosen, ModelClient | str):
            raise ConfigurationError(
                f"The model function of {self._owner!r} must return a name such as "
                f"'ollama:llama3.2', or a ModelClient, not a {type(chosen).__name__}."
            )
        return self._named(chosen) if isinstance(chosen, str) else chosen
