"""A pytest plugin: a real, private MariaDB server on loopback.

Mark tests that use it with `@pytest.mark.mariadb`. Without the server's programs they fail.
"""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from support.ports import free_port
from support.waiting import PATIENCE, wait_until


def _program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if found is None:
        pytest.fail(f"MariaDB's {name} was not found. Run: apt-get install mariadb-server")
    return found


class MariaDbServer:
    """Has Debian's defaults, whose collation ignores case. Only syncing is turned off."""

    def __init__(self, folder):
        self.port, self.password = free_port(), secrets.token_hex(12)
        self._folder, self._process = folder, None
        self._options = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=32M"]
        if os.geteuid() == 0:
            self._options.append("--user=root")
        install = [_program("mariadb-install-db"), *self._options, "--skip-test-db"]
        done = subprocess.run(install, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        grant = f"GRANT ALL ON *.* TO tests@'127.0.0.1' IDENTIFIED BY '{self.password}';\n"
        (folder / "grant.sql").write_text(grant)

    def start(self):
        """Return once the server takes connections. Does nothing if it is running."""
        if self._process:
            return
        options = [
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self._folder}/socket",
            f"--init-file={self._folder}/grant.sql",
            "--character-set-server=utf8mb4",
            "--skip-name-resolve",
            "--innodb-flush-log-at-trx-commit=0",
            "--debug-no-sync",
        ]
        with (self._folder / "log").open("ab") as log:
            command = [_program("mariadbd"), *self._options, *options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._is_ready)

    def stop(self):
        process, self._process = self._process, None
        if process:
            process.terminate()
            process.wait(PATIENCE)

    def restart(self):
        self.stop()
        self.start()

    def execute(self, statement):
        import MySQLdb

        account = {"user": "tests", "password": self.password}
        with closing(MySQLdb.connect("127.0.0.1", port=self.port, **account)) as connection:
            connection.cursor().execute(statement)

    def _is_ready(self):
        import MySQLdb

        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            self.execute("SELECT 1")
        except MySQLdb.OperationalError:
            return False
        return True


@pytest.fixture(scope="session")
def mariadb_server():
    # Not under pytest's own folder, whose path can be too long for a socket's.
    with tempfile.TemporaryDirectory(prefix="agents-sync-mariadb-") as folder:
        server = MariaDbServer(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()
