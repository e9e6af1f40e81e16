"""A pytest plugin that runs the project's tests of SQLite on `django://default` instead.

It keeps those that take the `url` or `any_url` fixture, and empties the tables before each.
"""

import pytest

FIXTURES = ("url", "any_url")


def pytest_collection_modifyitems(items):
    def is_for_sqlite(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return any(parameters.get(name) == "sqlite" for name in FIXTURES)

    items[:] = filter(is_for_sqlite, items)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname not in FIXTURES:
        return None
    from django.apps import apps
    from django.db import connection

    with connection.cursor() as cursor:
        for model in reversed(list(apps.get_app_config("agents_sync").get_models())):
            cursor.execute(f"DELETE FROM {model._meta.db_table}")
    connection.close()  # Some tests fork.
    fixturedef.cached_result = ("django://default", fixturedef.cache_key(request), None)
    return "django://default"
