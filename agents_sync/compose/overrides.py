"""The models and runtimes that `override` has put in place of runnables' own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple

from agents_sync.errors import ConfigurationError
from agents_sync.model import ModelClient
from agents_sync.runtime import Runtime, with_store


class Override(NamedTuple):
    model: ModelClient | None = None
    runtime: Runtime | None = None


_NONE = Override()
_overrides: ContextVar[Mapping[object, Override]] = ContextVar(
    "overrides", default=MappingProxyType({})
)


def client_of(model: ModelClient | str) -> ModelClient:
    """The client that a `model=` stands for. Only a name imports the providers."""
    if isinstance(model, str):
        from agents_sync.providers import client_for

        return client_for(model)
    if not isinstance(model, ModelClient):
        raise ConfigurationError(
            "A model is a name such as 'ollama:llama3.2', or an instance of a ModelClient "
            f"subclass, not a {type(model).__name__}."
        )
    return model


def override_of(identity: object) -> Override:
    return _overrides.get().get(identity, _NONE)


def is_override(client: ModelClient) -> bool:
    return any(each.model is client for each in _overrides.get().values())


@contextmanager
def overriding(identities: Iterable[object], new: Override) -> Iterator[None]:
    """What `new` leaves as `None` stays as an outer block has set it."""
    given = {name: value for name, value in new._asdict().items() if value is not None}
    added = {each: override_of(each)._replace(**given) for each in identities}
    with applying({**_overrides.get(), **added}):
        yield


def current() -> Mapping[object, Override]:
    """The overrides in force, for `applying` in a thread that does the caller's work."""
    return _overrides.get()


@contextmanager
def applying(overrides: Mapping[object, Override]) -> Iterator[None]:
    reset = _overrides.set(overrides)
    try:
        yield
    finally:
        _overrides.reset(reset)


@contextmanager
def overriding_store(
    identities: Iterable[object], new: Override, original: Runtime, url: str
) -> Iterator[None]:
    with with_store(original, url) as copy, overriding(identities, new._replace(runtime=copy)):
        yield
