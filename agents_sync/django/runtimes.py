"""Finding the project's runtimes, for the admin, the checks and `manage.py agents`.

The app has no setting that names them. A `Runtime` exists once its module is imported, which is
either an app's `agents.py` or something that the URLconf imports.
"""

from functools import cache

from django.conf import settings
from django.db import router
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

from agents_sync.django.models import Conversation
from agents_sync.django.store.store import DjangoStore
from agents_sync.runtime import Runtime, open_runtimes, setup_of


def database() -> str:
    """The alias that has the app's tables."""
    return router.db_for_write(Conversation)


def discover() -> list[Runtime]:
    """Every runtime of the project's, whatever its store. This makes no query."""
    autodiscover_modules("agents")
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018  Reading this imports the URLconf.
    return open_runtimes()


def alias_of(runtime: Runtime) -> str | None:
    given = setup_of(runtime).store
    return given.alias if isinstance(given, DjangoStore) else None


def runtime_for(agent_id: str | None) -> Runtime:
    """The runtime with which an agent is registered, or else any that has the conversations."""
    alias = database()
    runtimes = [each for each in discover() if alias_of(each) == alias] or [_spare(alias)]
    return max(runtimes, key=lambda each: agent_id in setup_of(each).runnables)


def store() -> DjangoStore:
    return _store(database())


@cache
def _store(alias: str) -> DjangoStore:
    return DjangoStore(alias)


@cache
def _spare(alias: str) -> Runtime:
    return Runtime(_store(alias))
