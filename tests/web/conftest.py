from contextlib import ExitStack

import pytest

from agents_sync import Agent, Runtime
from agents_sync.conversations import playing
from agents_sync.store import MemoryStore
from agents_sync.streaming.tape_cache import TapeCache, kept_tapes
from agents_sync.testing import ScriptedModel
from support.web import Site


@pytest.fixture(params=["flask", "django", pytest.param("django-asgi", marks=pytest.mark.servers)])
def framework(request):
    return request.param


@pytest.fixture
def stack(no_thread_leaks):
    with ExitStack() as stack:
        yield stack
    kept_tapes.clear()


@pytest.fixture
def store(stack):
    return stack.enter_context(MemoryStore())


@pytest.fixture
def make_agent(stack, store):
    """Each agent has a runtime of its own, on the one store."""

    def make(*replies, name="helper", model=None, lease=30, relay=None, **options):
        runtime = Runtime(store, poll_interval=0.01, lease=lease, relay=relay)
        stack.callback(runtime.close, 0)
        return Agent(name, model=model or ScriptedModel(*replies), runtime=runtime, **options)

    return make


@pytest.fixture
def serve(stack, framework):
    return lambda agent, **options: stack.enter_context(Site(framework, agent, **options))


@pytest.fixture
def elsewhere(monkeypatch):
    """From this call on, followers find no kept tape, as in a process that did not run the turn."""
    return lambda: monkeypatch.setattr(playing, "kept_tapes", TapeCache())
