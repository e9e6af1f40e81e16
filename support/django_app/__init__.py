"""For tests of the Django app: its databases, and projects made by `startproject`.

Django is set up once in a process, so each of these tests runs it in processes of its own.
"""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.processes import run_python

SQLITE_OPTIONS = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}
POSTGRES = pytest.param("psycopg", marks=pytest.mark.postgres)
PSYCOPG2 = pytest.param("psycopg2", marks=pytest.mark.postgres)
MARIADB = pytest.param("mariadb", marks=pytest.mark.mariadb)


def postgres_settings(url, **options):
    parts = urlsplit(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
        "OPTIONS": options,
    }


def new_database(kind, request, folder):
    """The entry of `DATABASES` for an empty database of one kind."""
    if kind == "sqlite":
        name = str(folder / f"{secrets.token_hex(4)}.db")
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": name, "OPTIONS": SQLITE_OPTIONS}
    if kind == "mariadb":
        server, name = request.getfixturevalue("mariadb_server"), f"db_{secrets.token_hex(8)}"
        server.execute(f"CREATE DATABASE {name}")
        account = {"USER": "tests", "PASSWORD": server.password, "NAME": name}
        address = {"HOST": "127.0.0.1", "PORT": server.port}
        return {"ENGINE": "django.db.backends.mysql", **account, **address}
    if kind == "pgbouncer":
        return postgres_settings(request.getfixturevalue("pgbouncer_url"))
    url = request.getfixturevalue("postgres_url")
    return postgres_settings(
        url, **({"pool": {"min_size": 1, "max_size": 2}} if kind == "pool" else {})
    )


class Project:
    """What `startproject` makes, with the app `shop` from beside this file.

    `settings` is added to the end of its settings.py. With `driver="psycopg2"`, its processes
    cannot import psycopg 3, which Django would prefer.
    """

    def __init__(self, folder, databases, settings="", driver=None):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        start = [sys.executable, "-m", "django", "startproject", "site_", folder]
        subprocess.run(start, check=True)
        shutil.copytree(Path(__file__).with_name("shop"), folder / "shop")
        with (folder / "site_/settings.py").open("a") as file:
            file.write(f"DATABASES = {databases!r}\n")
            file.write(f"from shop.settings import *\nINSTALLED_APPS += APPS\n{settings}\n")
        if driver == "psycopg2":
            (folder / "psycopg.py").write_text("raise ImportError('This project has psycopg2.')")
        path = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"DJANGO_SETTINGS_MODULE": "site_.settings", "PYTHONPATH": os.pathsep.join(path)}

    def manage(self, *arguments, **options):
        code = "import runpy; runpy.run_path('manage.py', run_name='__main__')"
        return run_python(code, *arguments, **self._options(options))

    def python(self, code, *arguments, **options):
        """Run `code` once Django is set up."""
        setup = (
            "import django, sys, textwrap; django.setup(); exec(textwrap.dedent(sys.argv.pop(1)))"
        )
        return run_python(setup, code, *arguments, **self._options(options))

    def pytest(self, *arguments, **options):
        code = "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
        return run_python(
            code, "-q", "-p", "no:cacheprovider", *arguments, **self._options(options)
        )

    def _options(self, options):
        return {
            "cwd": self.folder,
            "timeout": 120,
            **options,
            "env": self.env | options.get("env", {}),
        }
