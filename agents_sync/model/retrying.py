"""How long to wait before a model call is repeated. The clients and `Retry` share this policy."""

import random
from contextvars import ContextVar

from agents_sync.errors import ProviderError

LONGEST_WAIT = 120.0

#: Whether a call that is refused for its rate keeps trying, whatever its number of retries, until
#: nothing has been accepted for `LONGEST_WAIT`. `map` sets it, since a lost row costs more.
outlasts_rate_limits: ContextVar[bool] = ContextVar("outlasts_rate_limits", default=False)


def retry_wait(error: ProviderError, retries_done: int, delay: float = 0.5) -> float | None:
    """The seconds to wait after `error`, or `None` if the server asks for too long a wait.

    Unless the server names a wait, it doubles from `delay` up to 16 times that. Up to a quarter
    is taken off at random, so that calls which failed together do not return together.
    """
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    return min(delay * 2.0 ** min(retries_done, 4), LONGEST_WAIT) * random.uniform(0.75, 1)
