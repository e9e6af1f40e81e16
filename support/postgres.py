"""A pytest plugin: a real, private PostgreSQL server on loopback.

Mark tests that use it with `@pytest.mark.postgres`. Without the server's programs they fail.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.waiting import PATIENCE, wait_until


def _programs():
    """The folder of the newest Debian server, or else of the one on PATH."""
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    initdb = max(debian, key=lambda path: float(path.parts[-3]), default=shutil.which("initdb"))
    if initdb is None:
        pytest.fail("PostgreSQL's initdb was not found. Run: apt-get install postgresql")
    return Path(initdb).resolve().parent


class PostgresServer:
    """Keeps its port and its data from `stop` to `start`."""

    def __init__(self, folder):
        self.password = secrets.token_hex(12)
        self._programs = _programs()
        self._data = folder / "data"
        self._log = folder / "log"
        self._process = None
        self._as_user = {"cwd": folder}
        (folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            import pwd

            nobody = pwd.getpwnam("nobody")
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        options = "-U tests --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        done = subprocess.run(
            [self._programs / "initdb", "-D", self._data, *options.split()],
            capture_output=True,
            text=True,
            **self._as_user,
        )
        assert done.returncode == 0, done.stderr

    def url(self, database="postgres"):
        return f"postgresql://tests:{self.password}@127.0.0.1:{self.port}/{database}"

    def start(self):
        """Return once the server takes connections. Does nothing if it is running."""
        if self._process:
            return
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [self._programs / "postgres", "-D", self._data, *options.split()],
                stdout=log,
                stderr=log,
                **self._as_user,
            )
        wait_until(self._is_ready)

    def stop(self, crash=False):
        """Drop every client and stop. After a `crash`, the next start has to recover."""
        process, self._process = self._process, None
        if process:
            process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            process.wait(PATIENCE)

    def restart(self, crash=False):
        self.stop(crash)
        self.start()

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def _is_ready(self):
        import psycopg

        assert self._process.poll() is None, self._log.read_text()
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True


@pytest.fixture(scope="session")
def postgres_server():
    # Not under pytest's own folder, which an unprivileged user cannot enter.
    with tempfile.TemporaryDirectory(prefix="agents-sync-postgres-") as folder:
        server = PostgresServer(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty database. The server is started again if the test stopped it."""
    name = f"test_{secrets.token_hex(8)}"
    postgres_server.execute(f"CREATE DATABASE {name}")
    yield postgres_server.url(name)
    postgres_server.start()
    postgres_server.execute(f"DROP DATABASE {name} WITH (FORCE)")
