"""What the clouds share: the rule for whose credentials are used, and their renewal.

The vendors' libraries fetch credentials with requests that we cannot cancel. So a fetch runs on a
thread of its own, which the first caller starts and which ends with the fetch. Callers only wait.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from importlib.util import find_spec
from typing import Generic, TypeVar
from urllib.parse import SplitResult

from agents_sync._concurrency.forks import Origin
from agents_sync._concurrency.waits import Wakeup
from agents_sync._concurrency.workers import spawn
from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen
from agents_sync.model import CancelToken
from agents_sync.model.cancel import on_cancel_inline
from agents_sync.providers.faults import Fault
from agents_sync.providers.http.credentials import Endpoint

T = TypeVar("T")

#: The vendors' names for a failure to reach the server that gives credentials.
_NETWORK_ERRORS = {"TransportError", "ConnectionError", "HTTPClientError", "TimeoutError"}


@frozen(slots=True)
class Cloud:
    """How to reach one model on Bedrock or Vertex."""

    #: The service's name in OpenTelemetry's conventions.
    provider: str
    #: Its URL is that of Claude's model, or else the base URL of OpenAI's protocols.
    endpoint: Endpoint
    #: The model's name in a request's body, and the service whose dialect it speaks, if any.
    model: str
    dialect: str | None = None
    only_responses: bool = False


def check_one_kind(api_key: object, credentials: object) -> None:
    if api_key is not None and credentials is not None:
        raise ConfigurationError("Pass api_key= or credentials=, but not both.")


def check_installed(module: str, extra: str, otherwise: str) -> None:
    """Refuse a client that would need a missing library, without importing it."""
    try:
        is_installed = find_spec(module) is not None
    except ImportError:
        is_installed = False
    if not is_installed:
        raise ConfigurationError(
            f"Finding credentials needs the `{extra}` extra. Install agents_sync again from the "
            f"same place, with [{extra}] added. Or else {otherwise}."
        )


class RenewingSigner(ABC, Generic[T]):
    """Signs requests with credentials that one thread renews for all the others."""

    #: What to do if no credentials can be had.
    remedy: str

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        # Guards _renewal, so that callers who find the credentials stale start only one.
        self._lock = threading.Lock()
        self._renewal: Future[T] | None = None
        self._origin = Origin()

    @abstractmethod
    def current(self) -> T | None:
        """The credentials, if they need no renewal. This must not block."""

    @abstractmethod
    def renew(self) -> T:
        """Block until there are fresh credentials."""

    @abstractmethod
    def sign(self, credentials: T, url: SplitResult, body: bytes) -> tuple[str, Mapping[str, str]]:
        """The request's final URL, and the headers that authenticate it."""

    def __call__(
        self, url: SplitResult, body: bytes, cancel: CancelToken
    ) -> tuple[str, Mapping[str, str]]:
        return self.sign(self.current() or self._renewed(cancel), url, body)

    def _renewed(self, cancel: CancelToken) -> T:
        if self._origin.inherited:  # The parent's thread does not exist in a forked child.
            self._reset()
        with self._lock:
            renewal = self._renewal
            if renewal is None or renewal.done():
                renewal = Future()
                spawn("credentials", lambda: self._renew_into(renewal))
                self._renewal = renewal
        woken = Wakeup()
        renewal.add_done_callback(lambda _: woken.set())
        with on_cancel_inline(cancel, woken.set):
            woken.wait()
        cancel.check()
        if error := renewal.exception():
            raise self._fault(error)
        return renewal.result()

    def _renew_into(self, renewal: Future[T]) -> None:
        try:
            renewal.set_result(self.current() or self.renew())
        except BaseException as error:
            renewal.set_exception(error)

    def _fault(self, error: BaseException) -> Fault:
        kind = type(error)
        # The message of any other error may hold a secret.
        is_vendors = kind.__module__.startswith(("botocore.", "google.auth."))
        quote = f"{kind.__name__}: {error}" if is_vendors else kind.__name__
        what = "was not called, since no credentials could be had"
        is_passing = not _NETWORK_ERRORS.isdisjoint([each.__name__ for each in kind.__mro__])
        if is_passing or getattr(error, "retryable", False):
            return Fault(what, quote, "Try again.", retryable=True)
        return Fault(what, quote, self.remedy, kind="auth")
