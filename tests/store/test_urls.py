import traceback

import pytest
from sqlalchemy import URL

from agents_sync.errors import ConfigurationError
from agents_sync.store import MemoryStore, PostgresStore, SqliteStore, open_store
from agents_sync.store.postgres.url import options_in
from support.processes import run_python


@pytest.mark.parametrize("url", ["memory://", " Memory://\r\n", "memory:///"])
def test_memory(url):
    assert isinstance(open_store(url), MemoryStore)


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///Runs.db",
        "sqlite+aiosqlite:///Runs.db",
        " SQLite:///./Runs.db\n",
        "sqlite:///{}/Runs.db",
        "sqlite:///~/Runs.db",
    ],
)
def test_a_sqlite_path_is_fixed_at_once_and_created_on_first_use(url, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with open_store(url.format(tmp_path)) as store:
        assert list(tmp_path.iterdir()) == []
        monkeypatch.chdir(tmp_path.parent)
        assert store.thread("t") is None
    assert [path.name for path in tmp_path.iterdir()] == ["Runs.db"]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:5/Runs",
        " POSTGRES://me:hunter%402@127.0.0.1:5/Runs\n",
        "postgres://127.0.0.1:5/Runs?password=hunter2&user=me@corp",
    ],
)
def test_postgres_shows_no_password(url):
    with open_store(url) as store:
        assert repr(store) == "<PostgresStore 127.0.0.1:5/Runs>"


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("", "not a store's URL"),
        (None, "not a store's URL"),
        ("runs.db", "sqlite:///runs.db"),
        ("mysql://me:hunter2@127.0.0.1/db", "postgresql://"),
        ("memory://shared", "same MemoryStore"),
        ("sqlite://runs.db", "three slashes"),
        ("sqlite:///runs.db?mode=ro", "no options"),
        ("sqlite:///", "path of a file"),
        ("sqlite:///:memory:", "memory://"),
        ("postgres://me:a@hunter2@127.0.0.1/db", "percent-encoded"),
        ("postgres://me:a/hunter2@127.0.0.1/db", "percent-encoded"),
        ("postgres://me:hunter2%zz@127.0.0.1/db", "percent-encoded"),
        ("postgres://me:hunter2%ff@127.0.0.1/db", "percent-encoded"),
        ("postgres://me:hunter2/db", "malformed"),
        ("postgres://me:hunter2@127.0.0.1/db?colour=red", "option 'colour'"),
    ],
)
def test_a_bad_url_gets_advice_and_is_not_repeated(url, advice):
    with pytest.raises(ConfigurationError, match=advice) as raised:
        open_store(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ({"ssl": "require", "prepared_statement_cache_size": "0"}, {"sslmode": "require"}),
        ({"options": "-c search_path=chat"}, {"options": "-c search_path=chat"}),
        ({"host": "/run/postgresql"}, {"host": "/run/postgresql"}),
        ({"host": ["a:5", "b:6"]}, {"host": "a,b", "port": "5,6"}),
    ],
)
@pytest.mark.parametrize("driver", ["", "+psycopg2", "+asyncpg"])
def test_a_url_that_sqlalchemy_wrote(driver, query, options):
    url = URL.create(f"postgresql{driver}", "me", "a b+c@/%", database="shop", query=query)
    text = url.render_as_string(hide_password=False)
    assert options_in(text) == {"user": "me", "password": "a b+c@/%", "dbname": "shop", **options}
    with open_store(text) as store:
        assert isinstance(store, PostgresStore)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), None])
def test_a_bad_timeout(timeout):
    with pytest.raises(ConfigurationError, match="timeout"):
        SqliteStore("runs.db", timeout=timeout)


def test_a_bad_pool_size():
    with pytest.raises(ConfigurationError, match="max_connections"):
        PostgresStore("postgres://127.0.0.1/db", max_connections=0)


def test_drivers_are_imported_on_use_and_a_missing_one_is_explained():
    done = run_python("""
        import sys
        from agents_sync.store import open_store
        assert not {"sqlite3", "psycopg"} & sys.modules.keys()
        sys.modules["psycopg"] = None
        try:
            open_store("postgres://127.0.0.1/db")
        except ValueError as error:
            print(error)
    """)
    assert "`postgres` extra" in done.stdout
