"""A pytest plugin: a real, private redis-server on loopback, which keeps nothing on disk.

Mark tests that use it with `@pytest.mark.workers`. Without the program they fail.
"""

import shutil
import signal
import socket
import subprocess

import pytest

from support.ports import free_port
from support.waiting import PATIENCE, wait_until


class RedisServer:
    """Keeps its port, but none of its data, from `stop` to `start`."""

    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process = None

    def client(self):
        import redis

        return redis.Redis.from_url(self.url, decode_responses=True)

    def start(self):
        if shutil.which("redis-server") is None:
            raise AssertionError("redis-server was not found. Run: apt-get install redis-server")
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._accepts)

    def _accepts(self):
        assert self.process.poll() is None, "redis-server has exited."
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def hang(self):
        """Until `resume`, connections are kept and taken, but nothing is answered."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def text(self):
        """Everything in its streams."""
        with self.client() as client:
            return str([client.xrange(key) for key in client.scan_iter(_type="stream")])

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server
