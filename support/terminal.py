"""The command line in a subprocess: on pipes, or in a pseudo-terminal that pyte interprets."""

import os
import subprocess
import sys
import time

import pexpect
import pyte

from support.waiting import PATIENCE

# -P: as under the installed script, the working folder is not on the path.
COMMAND = [sys.executable, "-P", "-m", "agents_sync"]
_TERMINAL_SETTINGS = ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES")


def environment(extra=None):
    env = {key: value for key, value in os.environ.items() if key not in _TERMINAL_SETTINGS}
    return {**env, "TERM": "xterm-256color", "PYTHONUTF8": "1", **(extra or {})}


def start(*args, env=None, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, args)], env=environment(env), **pipes | options)


def run(*args, input=b"", env=None, cwd=None):
    """The exit status, stdout and stderr. Line endings are left as they are."""
    with start(*args, env=env, cwd=cwd, stdin=subprocess.PIPE) as process:
        try:
            out, err = process.communicate(input, timeout=3 * PATIENCE)
        finally:
            process.kill()
    assert b"Traceback" not in err, err.decode()
    return process.returncode, out.decode(), err.decode()


class Terminal:
    """`raw` is all that the program has written, and `text` what a user could scroll through."""

    def __init__(self, command, *, env=None, cwd=None, rows=24, columns=80):
        self.raw = ""
        self.screen = pyte.HistoryScreen(columns, rows, history=100_000)
        self._stream = pyte.Stream(self.screen)
        self._child = pexpect.spawn(
            command[0],
            [str(each) for each in command[1:]],
            env=environment(env),
            cwd=cwd,
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        self._child.delaybeforesend = None
        self.screen.write_process_input = self._child.send  # it answers "where is the cursor?"

    @property
    def text(self):
        columns = range(self.screen.columns)
        gone = ["".join(line[x].data for x in columns) for line in self.screen.history.top]
        return "\n".join(line.rstrip() for line in [*gone, *self.screen.display]).rstrip()

    def _read(self):
        """False once the program has ended."""
        try:
            data = self._child.read_nonblocking(65536, 0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True

    def wait(self, condition):
        __tracebackhide__ = True
        deadline = time.monotonic() + PATIENCE
        while not condition(self.text):
            assert self._read() and time.monotonic() < deadline, f"The screen is:\n{self.text}"

    def expect(self, text):
        self.wait(lambda shown: text in shown)

    def prompt(self, prompt="›"):
        """Wait for an empty prompt on the last line."""
        self.wait(lambda shown: shown.rpartition("\n")[2] == prompt)

    def enter(self, line, prompt="›"):
        self.prompt(prompt)
        self.send(line)
        self.wait(lambda shown: shown.endswith(f"{prompt} {line}"))
        self.send("\r")

    def send(self, keys):
        self._child.send(keys)

    def status(self, patience=PATIENCE):
        """Wait for the program's end."""
        deadline = time.monotonic() + patience
        while self._read():
            assert time.monotonic() < deadline, f"The screen is:\n{self.text}"
        return self._child.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._child.close(force=True)
