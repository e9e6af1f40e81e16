"""JSON-RPC as lines on a child process's standard streams.

Four threads start with the process and end with it: one for each stream, so that a full pipe
never blocks a caller, and a supervisor that stops the process when it is told to.
"""

import queue
from collections.abc import Generator

from agents_sync._concurrency import waits
from agents_sync.mcp.channel import Channel, start_thread
from agents_sync.mcp.failures import Exited, Failure, closed
from agents_sync.mcp.pipes import READ_BYTES, PipeWriter, read_lines
from agents_sync.mcp.process import ServerProcess
from agents_sync.mcp.protocol import Json, decode, encode, is_broken_message
from agents_sync.mcp.request import Request

_STDERR_BYTES = 16384
_MAX_STRAY_BYTES = 2**20  # The most output that is not JSON-RPC between two messages.
_MAX_BACKLOG = 10_000  # Progress reports that wait for a slow caller.
_EXIT_SECONDS = 2.0
_DRAIN_SECONDS = 0.5
_POLL_SECONDS = 0.25
_STDOUT_REMEDY = "A stdio server must write its logs to stderr."


class StdioChannel(Channel):
    def __init__(self, process: ServerProcess) -> None:
        super().__init__()
        self._process = process
        self._input = PipeWriter(process.stdin)
        # Each item asks the supervisor to stop the process, and is the time it has to exit.
        self._stops: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._stopping = False
        self._stderr = b""
        self._stray_line = ""
        self._stray_bytes = 0
        self._streams = [
            start_thread("stdin", self._write),
            start_thread("stdout", self._read),
            start_thread("stderr", self._read_stderr),
        ]
        self._supervisor = start_thread("supervisor", self._supervise)

    @property
    def usable(self) -> bool:
        return super().usable and not self._stopping and self._process.running

    def notify(self, request: Request) -> None:
        self._send(request.message)

    def close(self) -> None:
        self._fail(closed())
        self._stop(_EXIT_SECONDS)

    def retire(self) -> None:
        if self.usable:  # Otherwise the supervisor is about to say how the process ended.
            self._fail(Failure("stopped answering"))
        self._stop(0)

    def wait_closed(self) -> None:
        self._supervisor.join(3 * _EXIT_SECONDS)

    def discard(self) -> None:
        self._stop(_EXIT_SECONDS)

    def _break_off(self, failure: Failure) -> None:
        self._fail(failure)
        self._stop(0)

    def _stop(self, grace: float) -> None:
        self._stopping = True
        self._stops.put(grace)

    def _supervise(self) -> None:
        grace = self._stops.get()
        self._input.close()  # The end of its input tells a server to exit.
        ending = self._process.stop(grace)
        for thread in self._streams:
            thread.join(_DRAIN_SECONDS)
        self._fail(Exited(ending))

    def _exchange(self, request: Request) -> Generator[Json, None, None]:
        self._send(request.message)
        while True:
            request.deadline.check()
            try:
                message = waits.get(request.inbox, min(request.deadline.remaining, _POLL_SECONDS))
            except queue.Empty:
                if not self._process.running:  # Its own children may hold its output open.
                    self._stop(0)
                continue
            if message is None:
                request.check()
                continue
            yield message
            if "method" not in message:
                return

    def _explain(self, failure: Failure) -> None:
        failure.stderr = self._stderr.decode(errors="replace")
        if self._stray_line and not failure.quote:
            failure.quote = f"it wrote text that is not JSON-RPC: {self._stray_line}"

    def _send(self, message: Json) -> None:
        if not self._input.write(encode(message) + b"\n"):
            self._break_off(Failure("does not read its standard input"))

    _send_soon = _send

    def _write(self) -> None:
        self._input.drain()
        self._stop(_DRAIN_SECONDS)

    def _read(self) -> None:
        try:
            with self._process.stdout as stdout:
                for line in read_lines(stdout):
                    self._take(line.decode(errors="replace"))
        except Failure as failure:
            self._break_off(failure)
        finally:
            self._stop(_DRAIN_SECONDS)

    def _take(self, line: str) -> None:
        messages = decode(line)
        if not messages:
            self._skip(line)
        for message in messages:
            self._stray_line, self._stray_bytes = "", 0
            request = self._receive(message)
            # Progress is dropped when the caller is far behind. A response never is.
            if request and (request.inbox.qsize() < _MAX_BACKLOG or "method" not in message):
                request.inbox.put(message)

    def _skip(self, line: str) -> None:
        """Ignore a line that is not JSON-RPC, such as a banner. Raise if there is too much."""
        if is_broken_message(line):
            raise Failure("sent a malformed message", line)
        self._stray_line = line.strip()[:_STDERR_BYTES] or self._stray_line
        self._stray_bytes += len(line) + 1
        if self._stray_bytes > _MAX_STRAY_BYTES:
            what = "keeps writing text that is not JSON-RPC"
            raise Failure(what, self._stray_line, _STDOUT_REMEDY)

    def _read_stderr(self) -> None:
        with self._process.stderr as stderr:
            while data := stderr.read(READ_BYTES):
                self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
