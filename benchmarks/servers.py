"""A private PostgreSQL and Redis on loopback, as the tests start them. This needs Linux."""

import os
import signal
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

from support.postgres import PostgresServer
from support.redis_server import RedisServer


@contextmanager
def running():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server is left behind.
    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        postgres = PostgresServer(Path(folder))
        try:
            postgres.start()
            yield postgres, redis
        finally:
            postgres.stop()


def _stats():
    """Each process's id, its parent's, and the ticks that it and its dead children have used."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat") as stat:  # It may just have ended.
            fields = stat.read().rpartition(")")[2].split()
            yield int(pid), int(fields[1]), sum(map(int, fields[11:15]))


def cpu_seconds(pid):
    """What a process and its children, living or dead, have used."""
    ticks = sum(ticks for own, parent, ticks in _stats() if pid in (own, parent))
    return ticks / os.sysconf("SC_CLK_TCK")
