"""The middleware that comes with the package: `Retry` and `Fallback`."""

from collections.abc import Callable
from dataclasses import replace

from agents_sync._log import logger
from agents_sync.agent.models import Model, ModelChoice
from agents_sync.checks import check_limit
from agents_sync.compose.overrides import is_override
from agents_sync.errors import ConfigurationError, ProviderError
from agents_sync.hooks.middleware import Middleware, ModelCall
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope
from agents_sync.model import LlmResponse
from agents_sync.model.retrying import LONGEST_WAIT, retry_wait


def _is_worth_retrying(error: ProviderError) -> bool:
    lasting = error.status is not None or error.kind not in (None, "timeout", "rate_limit")
    return error.retryable or not lasting


class Retry(Middleware):
    """Calls the model again after a `ProviderError`, even one in the middle of a reply.

    `attempts` includes the first, and the client then makes no retries of its own. The wait
    doubles from `delay` seconds, unless the provider names one. An error that cannot get better,
    such as a 401, is not retried, and nor is one that asks for a wait of over two minutes.
    """

    def __init__(self, attempts: int = 3, *, delay: float = 0.5) -> None:
        if not isinstance(delay, int | float) or not 0 <= delay <= LONGEST_WAIT:
            raise ConfigurationError(f"delay is 0 to {LONGEST_WAIT:g} seconds, not {delay!r}.")
        self._attempts = check_limit("attempts", attempts)
        self._delay = delay

    def wrap_model(
        self, ctx: RunContext, call: ModelCall, call_next: Callable[[ModelCall], LlmResponse]
    ) -> LlmResponse:
        call = replace(call, request=replace(call.request, retries=False))
        for retries in range(self._attempts - 1):
            try:
                return call_next(call)
            except ProviderError as error:
                wait = retry_wait(error, retries, self._delay)
                if wait is None or not _is_worth_retrying(error):
                    raise
            ctx.sleep(wait)
        return call_next(call)


class Fallback(Middleware):
    """After a `ProviderError`, tries each of these models in turn. The last error is raised.

    Each is a name, a client, or a function of the `RunContext` that gives one when it is needed.
    """

    def __init__(self, *models: Model) -> None:
        if not models:
            raise ConfigurationError("Fallback needs at least one model to fall back on.")
        self._models = [ModelChoice("Fallback", model) for model in models]

    def _check_web_search(self) -> None:
        for model in self._models:
            model.check_web_search()

    def wrap_model(
        self, ctx: RunContext, call: ModelCall, call_next: Callable[[ModelCall], LlmResponse]
    ) -> LlmResponse:
        for model in self._models:
            try:
                return call_next(call)
            except ProviderError as error:
                # A test's model replaces these too, or its scripted failure would reach a provider.
                if not is_override(call.client):
                    call = replace(call, client=model.fixed or model.client(Scope.of(ctx)))
                logger.info("Falling back to %r: %s", call.client.model, error)
        return call_next(call)
