"""`close()` in a SIGTERM handler, wherever in the library the signal finds the main thread."""

import signal
import sys
from contextlib import suppress

import pytest

from agents_sync import AgentsError, Runtime
from agents_sync import runtime as runtime_module
from agents_sync._concurrency import interrupts
from agents_sync.store import open_store
from support.consumers import playing, runtime_threads
from support.processes import run_python
from support.stored import worker
from support.waiting import wait_until

LOCKING = (
    "queue",
    *(
        f"agents_sync.{part}"
        for part in (
            "runtime",
            "kernel",
            "hooks",
            "streaming",
            "conversations",
            "_concurrency",
            "store",
        )
    ),
)
WAYS = {
    "invoke": lambda agent, **options: agent.invoke("go", **options),
    "iterate": lambda agent, **options: list(agent.session("go", **options).iter_text()),
    "follow": lambda agent, **options: (
        agent.stream("go", **options),
        list(agent.runtime.follow(options["thread_id"])),
    ),
}


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda action: signal.signal(signal.SIGTERM, lambda *_: action())
    signal.signal(signal.SIGTERM, before)


def signal_somewhere_new(action, tried):
    """Send SIGTERM once, as the first built-in returns in a function that has not had it yet.

    In a `with lock:` block, that is while the lock is held.
    """
    before = len(tried)

    def strike(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith(LOCKING)
        if ours and event == "c_return" and frame.f_code not in tried:
            sys.setprofile(None)
            tried.add(frame.f_code)
            signal.raise_signal(signal.SIGTERM)

    try:
        sys.setprofile(strike)
        with suppress(AgentsError):
            action()
    finally:
        sys.setprofile(None)
    return len(tried) > before


@pytest.mark.parametrize("way", WAYS)
def test_close_in_a_handler_returns_and_frees_the_thread_at_any_step(
    way, tmp_path, on_sigterm, monkeypatch
):
    monkeypatch.setattr(interrupts, "_HANDOVER_SECONDS", 0.01)
    monkeypatch.setattr(runtime_module, "_UNWIND_SECONDS", 0.005)
    tried, closed, held = set(), [], []

    def handler():
        runtime.close(0)
        closed.append(runtime)

    def turn():
        WAYS[way](playing("a", "b", runtime=runtime), thread_id=thread_id, timeout=3600)

    on_sigterm(handler)
    with open_store(f"sqlite:///{tmp_path}/runs.db") as store:
        store.thread("warm")
        while True:
            runtime, thread_id = Runtime(store), f"t{len(tried)}"
            if not signal_somewhere_new(turn, tried):
                break
            wait_until(lambda: not runtime_threads())
            if (row := store.thread(thread_id)) and row.held:
                held.append(thread_id)
    assert len(closed) == len(tried) > 20
    assert held == []


def test_a_script_that_closes_on_sigterm_in_a_commit_leaves_a_turn_to_recover(tmp_path):
    code = """
        import signal, sys
        from agents_sync import Runtime
        from agents_sync._concurrency import interrupts
        from support.stored import tap, worker

        interrupts._HANDOVER_SECONDS = 0.2
        runtime = Runtime(sys.argv[1])
        signal.signal(signal.SIGTERM, lambda *_: (runtime.close(), sys.exit(7)))
        tap(runtime._storage.store, "commit", after=lambda: signal.raise_signal(15), call=3)
        worker(runtime).invoke("go", thread_id="t")
    """
    done = run_python(code, url := f"sqlite:///{tmp_path}/runs.db", check=False)
    assert (done.returncode, done.stderr) == (7, "")
    with Runtime(url) as runtime:
        assert runtime.status("t").state == "cancelled"
        ran = []
        assert worker(runtime, lambda task, key: ran.append(task)).recover("t") == "ABC"
    assert ran == ["b", "c", "answer"]
