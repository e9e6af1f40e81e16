"""Real processes on one database."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest

from agents_sync.store import Selection, Write, open_store
from support.processes import python_command, run_python
from support.waiting import wait_until

PRELUDE = """
    import json, os, sys, threading, time
    from agents_sync.errors import *
    from agents_sync.store import *
    store = open_store(sys.argv[1])
"""


@pytest.fixture
def spawn(url):
    with ExitStack() as stack:

        def spawn(code):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            child = stack.enter_context(
                subprocess.Popen(python_command(PRELUDE + code, url), **pipes)
            )
            stack.callback(child.kill)
            return child

        yield spawn


def step(*children):
    """Let each child go on from its `input()`, and return the next line that each prints."""
    for child in children:
        print(file=child.stdin, flush=True)
    return [child.stdout.readline().strip() for child in children]


RACER = """
    import sqlite3
    input(); print("ready"); input()
    try:
        claim = store.claim("prize", None, 600, create=True)
        print("won")
    except ThreadBusyError:
        print("busy")
    input()
    turns = 0
    while turns < 10:
        try:
            claim = store.claim("shared", None, 600, create=True)
        except ThreadBusyError:
            time.sleep(0.005)
            continue
        seq = claim.thread.last_seq + 1
        store.commit(claim, Write(events=[(seq, str(claim.fence))], messages=[str(seq)]))
        store.commit(claim, Write(release=True))
        turns += 1
    print("done")
"""


def test_eight_processes_create_the_tables_and_race(url, spawn):
    children = [spawn(RACER) for _ in range(8)]
    assert step(*children) == ["ready"] * 8
    assert sorted(step(*children)) == ["busy"] * 7 + ["won"]
    assert step(*children) == ["done"] * 8
    with open_store(url) as store:
        incarnation = store.thread("shared").incarnation
        expected = [str(n) for n in range(1, 81)]
        assert store.events(incarnation, 0, 1000) == store.content(incarnation).messages == expected


LATE = """
    input()
    claim = store.claim("t", None, 0.05, create=True)
    print("claimed"); input()
    try:
        store.commit(claim, Write(messages=['"late"'], release=True))
    except ClaimLostError:
        print(store.standing([claim], renew=True))
"""


def test_a_paused_holder_can_write_nothing(url, spawn):
    child = spawn(LATE)
    assert step(child) == ["claimed"]
    with open_store(url) as store:
        wait_until(lambda: not store.thread("t").held)
        claim = store.claim("t", None, 600, create=False)
        assert step(child) == ["['lost']"]
        assert store.content(claim.thread.incarnation).messages == []
        assert store.thread("t").held


KILLED = """
    claim = store.claim("t", None, 600, create=True)
    store.commit(claim, Write(events=[(1, "1")], messages=["1"], tasks={"k": "1"}))

    class Fatal(dict):
        def items(self):  # Requests are written last of all.
            os.kill(os.getpid(), 9)

    big = json.dumps("x" * 3_000_000)  # More than SQLite's cache, so some reaches the log.
    write = Write(events=[(2, "2")], messages=[big], clear_tasks=True, requests=Fatal(r=1))
    store.commit(claim, write)
"""


def test_a_kill_inside_a_commit_keeps_all_before_it_and_none_of_it(url, spawn):
    assert spawn(KILLED).wait() == -signal.SIGKILL
    with open_store(url) as store:
        row = store.thread("t")
        content = store.content(row.incarnation)
        assert (row.last_seq, store.events(row.incarnation, 0, 9)) == (1, ["1"])
        assert (content.messages, content.tasks) == (["1"], {"k": "1"})
        store.commit(store.claim("other", None, 600, create=True), Write(release=True))


FORKS = """
    def write(name):
        store.commit(store.claim(name, None, 600, create=True), Write(release=True))

    def keep_busy():
        while not stop.is_set():
            write(threading.current_thread().name)

    write("before")
    stop = threading.Event()
    workers = [threading.Thread(target=keep_busy, name=f"busy{n}") for n in range(3)]
    for worker in workers:
        worker.start()
    store.watch(lambda thread_id: None)
    (from_parent, to_child), (from_child, to_parent) = os.pipe(), os.pipe()
    if not os.fork():
        try:
            write("child")
            os.write(to_parent, b".")
            os.read(from_parent, 1)
            write("orphan")  # SQLite would lose this if the parent had taken the log away.
        finally:
            os._exit(0)
    os.close(to_parent)
    os.read(from_child, 1)
    stop.set()
    for worker in workers:
        worker.join()
    write("parent")
    store.close()
    os.write(to_child, b".")
    os.wait()
"""


def test_parent_and_child_go_on_after_a_fork_among_busy_threads(url):
    assert "Traceback" not in run_python(PRELUDE + FORKS, url).stderr
    with open_store(url) as store:
        names = {row.thread_id for row in store.thread_page(Selection(), 1000)}
    assert names >= {"before", "child", "parent", "orphan"}


GEVENT = """
    import gevent
    claim = store.claim("t", None, 600, create=True)
    stop = store.watch(lambda thread_id: None)
    if store.notifies:
        import psycopg
        rival = psycopg.connect(sys.argv[1])
        rival.execute("SELECT * FROM agents_sync_threads FOR UPDATE")
    else:
        import sqlite3
        rival = sqlite3.connect(sys.argv[1].removeprefix("sqlite:///"))
        rival.execute("BEGIN IMMEDIATE")
    writers = [gevent.spawn(store.commit, claim, Write(messages=[str(n)])) for n in range(50)]
    gevent.sleep(0.2)  # Would not return until the writers had failed, if they froze the hub.
    assert not any(writer.ready() for writer in writers)
    writers.pop(0).kill()
    writers.pop().kill()
    rival.close()
    gevent.joinall(writers, raise_error=True)
    print(json.dumps(store.content(claim.thread.incarnation).messages))
    stop()
    store.close()
"""


def test_greenlets_run_while_others_wait_for_a_lock(url):
    patch = "\n    from gevent import monkey; monkey.patch_all()"
    done = run_python(patch + PRELUDE + GEVENT, url)
    assert sorted(map(int, json.loads(done.stdout))) == list(range(1, 49))
    assert "Traceback" not in done.stderr
