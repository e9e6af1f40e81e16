"""A pytest plugin: a real, private PostgreSQL server on loopback.

Mark tests that use it with `@pytest.mark.postgres`. Without the server's programs they fail.
`pgbouncer_url` reaches it through a real PgBouncer, and `hanging_proxy` through a proxy that can
stop answering.
"""

import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.ports import free_port
from support.waiting import PATIENCE, wait_until


def _programs():
    """The folder of the newest Debian server, or else of the one on PATH."""
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    initdb = max(debian, key=lambda path: float(path.parts[-3]), default=shutil.which("initdb"))
    if initdb is None:
        pytest.fail("PostgreSQL's initdb was not found. Run: apt-get install postgresql")
    return Path(initdb).resolve().parent


def _accepts(url):
    import psycopg

    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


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
        self.port = free_port()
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
        assert self._process.poll() is None, self._log.read_text()
        return _accepts(self.url())

    @contextmanager
    def pgbouncer(self, url, mode="transaction"):
        """Run a PgBouncer before this server, and give the URL that reaches `url` through it."""
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if program is None:
            pytest.fail("PgBouncer was not found. Run: apt-get install pgbouncer")
        port = free_port()
        settings = self._log.with_name(f"pgbouncer-{port}.ini")
        settings.write_text(
            "[databases]\n"
            f"* = host=127.0.0.1 port={self.port} user=tests password={self.password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\n"
        )
        settings.chmod(0o644)
        pooled = url.replace(f":{self.port}/", f":{port}/")
        with subprocess.Popen([program, "-q", settings], **self._as_user) as process:
            try:
                wait_until(lambda: _accepts(pooled))
                yield pooled
            finally:
                process.kill()


class HangingProxy:
    """Stands before the loopback server at `url`. Connect to its own `url`, and `close` it.

    From `hang` to `resume` it keeps its connections and takes new ones, but passes nothing on.
    """

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._flowing = threading.Event()
        self._flowing.set()
        self._closed = False
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}/", f":{self._socket.getsockname()[1]}/")
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def hang(self):
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def close(self):
        self._closed = True
        self.resume()
        for thread in self._threads:  # The first is the one that adds the others.
            thread.join(PATIENCE)
        self._socket.close()

    def _accept(self):
        while not self._closed:
            if select.select([self._socket], [], [], 0.05)[0]:
                thread = threading.Thread(target=self._carry, args=[self._socket.accept()[0]])
                self._threads.append(thread)
                thread.start()

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as db:
            for end in (client, db):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closed:
                for source in select.select([client, db], [], [], 0.05)[0]:
                    self._flowing.wait()
                    if not (data := source.recv(65536)):
                        return
                    (db if source is client else client).sendall(data)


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


@pytest.fixture
def pgbouncer_url(postgres_server, postgres_url):
    """The URL of a new, empty database behind PgBouncer in transaction mode."""
    with postgres_server.pgbouncer(postgres_url) as url:
        yield url


@pytest.fixture
def hanging_proxy(postgres_url):
    """A `HangingProxy` before a new, empty database."""
    with closing(HangingProxy(postgres_url)) as proxy:
        yield proxy
