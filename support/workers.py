"""Real Celery workers for `support.workers_app`, and this process as their web process."""

import itertools
import json
import os
import signal
import subprocess
from contextlib import suppress

from support import workers_app
from support.clocks import LONG_LEASE
from support.processes import python_command
from support.waiting import PATIENCE, wait_until

_CELERY = "import sys; from celery.__main__ import main; sys.argv[0] = 'celery'; main()"


class Cluster:
    """A context manager that ends every process that it started.

    `pool` is Celery's, and `more` is for `workers_app.make`.
    """

    def __init__(self, store, redis_url, folder, pool, *, lease=LONG_LEASE, concurrency=2, **more):
        self.store, self.folder, self.pool = store, folder, pool
        self._concurrency = concurrency
        self._settings = {"store": store, "redis_url": redis_url, "folder": str(folder)}
        self._settings |= {"lease": lease, **more}
        self.app, self.agent = workers_app.make(**self._settings)
        self.runtime = self.agent.runtime
        self._numbers = itertools.count()
        self._processes = []
        self._workers = []

    def celery(self, *args):
        """Run a `celery` command in a process group of its own."""
        with open(self.folder / "celery.out", "ab") as out:
            process = subprocess.Popen(
                python_command(_CELERY, "-A", "support.workers_app", *args),
                env=os.environ | {"WORKERS_APP": json.dumps(self._settings), "C_FORCE_ROOT": "1"},
                cwd=self.folder,
                stdout=out,
                stderr=out,
                process_group=0,
            )
        self._processes.append(process)
        return process

    def workers(self, count):
        """Start or kill workers until there are `count`, and return them."""
        self._workers = [each for each in self._workers if each.poll() is None]
        while len(self._workers) > count:
            self.kill(self._workers.pop())
        while len(self._workers) < count:
            self._workers.append(self.worker(self.pool))
        for each in self._workers:
            self.wait_until_ready(each)
        return list(self._workers)

    def worker(self, pool):
        options = f"-P {pool} -c {self._concurrency} -n w{next(self._numbers)}@tests"
        quiet = "--without-mingle --without-gossip --without-heartbeat"
        return self.celery("worker", *options.split(), *quiet.split())

    def wait_until_ready(self, worker):
        ready = self.folder / f"{worker.pid}.ready"
        wait_until(lambda: ready.exists() or worker.poll() is not None, 2 * PATIENCE)

    def kill(self, process):
        """`kill -9` it and its children."""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(PATIENCE)
        self._processes.remove(process)

    def passed(self, thread_id):
        """Each point that a thread's turn has reached: its `point`, `pid` and idempotency `key`."""
        log = self.folder / f"{thread_id}.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return list(map(json.loads, lines))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in list(self._processes):
            self.kill(process)
        self.runtime.close()
        self.app.close()
