"""What holds for every test in tests/, compat_tests/ and live_tests/."""

import gc
import os
import re
import signal
import sys
import threading
from pathlib import Path

import hypothesis
import pytest

ROOT = Path(__file__).parent

# Last on the path: `support` can be imported, and an installed agents_sync still comes first.
sys.path.append(str(ROOT))

pytest_plugins = [
    "support.mariadb",
    "support.postgres",
    "support.provider_server",
    "support.redis_server",
]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

DEVELOPERS_SETTINGS = re.compile(
    r"(OPENAI|AZURE_OPENAI|ANTHROPIC|OLLAMA|OTEL|AWS|GOOGLE|CLOUD_ML)_.*|.*_API_KEY|.*_PROXY|MODEL",
    re.IGNORECASE,
)


def pytest_addoption(parser):
    parser.addoption(
        "--installed",
        action="store_true",
        help="refuse to run if agents_sync comes from the source tree",
    )


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    if session.config.getoption("--installed"):
        import agents_sync

        if Path(agents_sync.__file__).parent.samefile(ROOT / "agents_sync"):
            raise pytest.UsageError("--installed: agents_sync was imported from the source tree.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep what is collected, which lives to the end, out of the garbage collector's way."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def no_thread_leaks():
    """Fail a test if a thread that it started outlives it by more than a few seconds."""
    from support.waiting import assert_threads_end

    before = threading.enumerate()
    yield
    assert_threads_end(before)


@pytest.fixture(autouse=True)
def clean_environment(no_thread_leaks, monkeypatch):
    """Hide the developer's keys, hosts and proxies, from subprocesses too."""
    for name in list(os.environ):
        if DEVELOPERS_SETTINGS.fullmatch(name):
            monkeypatch.delenv(name)
