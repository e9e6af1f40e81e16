import pytest

from support.django_app import MARIADB, POSTGRES, Project, new_database


@pytest.fixture(params=["sqlite", POSTGRES, MARIADB])
def kind(request):
    return request.param


@pytest.fixture
def make_project(kind, request, tmp_path):
    """Makes a project whose `default` database is a new one of each kind."""

    def make(settings="", migrate=True, **others):
        databases = {"default": new_database(kind, request, tmp_path), **others}
        project = Project(tmp_path / "project", databases, settings, driver=kind)
        project.manage("makemigrations", "shop", *["bookmarks"] * (not others))
        if migrate:
            project.manage("migrate")
        return project

    return make
