"""The app in projects made by `startproject`. Their own tests are in support/django_app/shop."""

import re

import pytest

from support.django_app import new_database

ROUTED = """
DATABASE_ROUTERS = ["shop.routing.ChatsApart"]
INSTALLED_APPS.remove("shop.bookmarks")
"""
SLOW_SQLITE = pytest.param("sqlite", marks=pytest.mark.slow)

UNTOUCHED = """
    from django.db import connection
    assert connection.introspection.table_names() == []
"""


def assert_passed(done):
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) > 25
    assert "no issues" in done.stdout + done.stderr
    assert "Exception in thread" not in done.stderr, done.stderr


def test_manage_py_test_passes_in_parallel_and_leaves_the_real_database_alone(make_project):
    project = make_project(migrate=False)
    assert_passed(project.manage("test", "--parallel", 2))
    project.python(UNTOUCHED)


@pytest.mark.parametrize("kind", [SLOW_SQLITE])
def test_a_router_can_keep_conversations_in_a_second_database(make_project, request, tmp_path):
    project = make_project(ROUTED, False, chats=new_database("sqlite", request, tmp_path))
    assert_passed(project.manage("test"))


@pytest.mark.parametrize("kind", [SLOW_SQLITE])
def test_it_works_without_time_zones(make_project):
    assert_passed(make_project("USE_TZ = False", False).manage("test"))
