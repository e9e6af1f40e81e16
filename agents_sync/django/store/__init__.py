"""The store on Django's ORM, which `Runtime("django://ALIAS")` opens."""

from agents_sync.errors import ConfigurationError
from agents_sync.store import Store


def open_alias(alias: str, *, read_only: bool = False) -> Store:
    """The store in one of `DATABASES`. This makes no query."""
    try:
        from django.apps import apps
        from django.conf import settings

        databases = settings.DATABASES
    except Exception as error:  # Django is missing, or has no settings.
        raise ConfigurationError(
            "A django:// store needs a Django project. Use `manage.py`, or set "
            "DJANGO_SETTINGS_MODULE and call django.setup()."
        ) from error
    if not apps.apps_ready:
        raise ConfigurationError(
            "Django's apps are not loaded yet. Make the Runtime in an app's agents.py, and do not "
            "import that from settings.py, celery.py or an __init__.py. In a script, call "
            "django.setup() first."
        )
    if not apps.is_installed("agents_sync.django"):
        raise ConfigurationError(
            'Add "agents_sync.django" to INSTALLED_APPS, and run `manage.py migrate`.'
        )
    if alias not in databases:
        urls = " or ".join(f"django://{name}" for name in databases)
        raise ConfigurationError(f"After django:// comes a key of DATABASES. Use {urls}.")
    from agents_sync.django.store.store import DjangoStore

    return DjangoStore(alias, read_only=read_only)
