"""Start Redis, a Celery worker and the web server for `app.py`. Ctrl-C ends all three.

MODEL=ollama:llama3.2 python examples/workers/run.py
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def running(*command, env=None):
    """Ctrl-C does not reach the process, so that the three can be ended in order."""
    process = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()  # A worker first finishes its turns.
        try:
            process.wait()
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def main():
    if shutil.which("redis-server") is None:
        sys.exit("redis-server was not found. Install it, as with: apt-get install redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        redis_port = str(probe.getsockname()[1])
    port = os.environ.get("PORT") or "8000"
    path = filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
    env = os.environ | {
        "REDIS_URL": f"redis://127.0.0.1:{redis_port}/0",
        "PYTHONPATH": os.pathsep.join(path),
    }
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        redis = ["--bind", "127.0.0.1", "--port", redis_port, "--save", "", "--loglevel", "warning"]
        worker = ["worker", "--concurrency", "2", "--beat", "--schedule", f"{folder}/beat"]
        commands = {
            "Redis": ["redis-server", *redis],
            "The worker": [sys.executable, "-m", "celery", "-q", "-A", "app:celery", *worker],
            "The web server": [sys.executable, "-m", "flask", "-A", "app:web", "run", "-p", port],
        }
        started = {name: stack.enter_context(running(*c, env=env)) for name, c in commands.items()}
        print(f"Redis is at {env['REDIS_URL']}", flush=True)
        is_up = False
        while not (ended := [name for name, each in started.items() if each.poll() is not None]):
            if not is_up and (is_up := listening(port)):
                print(
                    f'\nOpen http://127.0.0.1:{port}/ and ask it to "audit my orders".', flush=True
                )
            time.sleep(0.2)
    sys.exit(f"{ended[0]} has ended. Its own message is above.")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
