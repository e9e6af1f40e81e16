"""A server's process, which cannot outlive ours.

The server runs in a process group led by a small shell, the guard. The guard reads a pipe that
only we hold open, so it wakes however we end, even by SIGKILL, and then kills its group. That
also reaches what a launcher such as `npx` started. While the guard lives, the group's id cannot
pass to another process.
"""

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import IO, cast

from agents_sync._concurrency import forks
from agents_sync._concurrency.forks import ForkAware, inherited
from agents_sync.mcp.failures import Failure

#: All that a server gets of our environment: no keys.
INHERITED_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "USER")

_GUARD = "trap '' HUP TERM; read line; kill -s TERM -- -$$; sleep 1; kill -s KILL -- -$$"
_TERM_SECONDS = 1.0

# Held while a process starts, and across a fork. A child that was forked half-way through a start
# would hold pipes that it does not know of. Reentrant, because gevent's `Popen` forks.
_starting = threading.RLock()


def _reset_in_child() -> None:
    global _starting
    _starting = threading.RLock()


forks.around(
    before=lambda: _starting.acquire(),
    after_in_parent=lambda: _starting.release(),
    after_in_child=_reset_in_child,
)


class ServerProcess(ForkAware):
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        with _starting:
            self._start(command, env, cwd)
            self._follow_forks()

    def _start(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        base = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        self._origin = forks.Origin()
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            bufsize=0,
            env={"PATH": os.defpath},
            process_group=0,
        )
        try:
            # Unbuffered, because a buffer has a lock that a fork could leave held.
            self._server = subprocess.Popen(
                command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                bufsize=0,
                env={**base, **env},
                cwd=cwd,
                process_group=self._guard.pid,
            )
        except BaseException as error:
            self._kill_group()
            if isinstance(error, OSError):
                remedy = "Check that it is installed and on PATH, and that cwd= exists."
                raise Failure("could not be started", str(error), remedy) from None
            raise
        self.stdin = cast(IO[bytes], self._server.stdin)
        self.stdout = cast(IO[bytes], self._server.stdout)
        self.stderr = cast(IO[bytes], self._server.stderr)

    @property
    def running(self) -> bool:
        return self._server.poll() is None

    def stop(self, grace: float) -> str:
        """Give the server `grace` seconds to exit, then end its group. Says how it ended."""
        if self._origin.inherited:  # Greenlets survive a fork, and so get here in the child.
            return "belongs to the parent process"
        status = self._wait(grace)
        if status is None:
            self._signal(signal.SIGTERM)
            self._wait(_TERM_SECONDS)
        self._kill_group()
        self._server.kill()  # In case it has left the group.
        self._server.wait()
        if status is None:
            return "closed its standard output"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _wait(self, seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._server.wait(seconds)
        return None

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)

    def _kill_group(self) -> None:
        self._signal(signal.SIGKILL)
        cast(IO[bytes], self._guard.stdin).close()
        self._guard.wait()

    def _after_fork_in_child(self) -> None:
        """Let go of the pipes, or the child would keep the server alive and take its replies."""
        inherited.append(self)
        # Replaced and not closed: their file objects must never reach a reused descriptor.
        null = os.open(os.devnull, os.O_RDWR)
        for pipe in (self._guard.stdin, self.stdin, self.stdout, self.stderr):
            if pipe and not pipe.closed:
                os.dup2(null, pipe.fileno(), inheritable=False)
        os.close(null)
