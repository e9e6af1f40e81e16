import json
import random
import re
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from agents_sync.errors import StoreError
from agents_sync.store import InboxWrite, Rating, Selection, SqliteStore, UsageQuery, Write
from agents_sync.store.sql import ledger
from support.processes import run_python
from support.waiting import PATIENCE, wait_until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def claim(store, name="t"):
    return store.claim(name, None, 600, create=True)


def messages(store):
    return store.content(store.thread("t").incarnation).messages


def rival(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def on_disk(path):
    # In another process: closing the file in this one would drop SQLite's locks on it.
    return subprocess.check_output(["cat", *path.parent.iterdir()])


@pytest.mark.parametrize("setup", ["", "page_size = 4096", "encoding = 'UTF-16le'"])
def test_erased_and_deleted_content_is_in_no_file(path, setup):
    """Rows of mixed sizes, coming and going, make SQLite move the survivors between pages."""
    if setup:
        with rival(path) as connection:
            connection.executescript(f"PRAGMA {setup}; CREATE TABLE mine (n)")
    choose = random.Random(1).choice

    def text(marker):
        return f"<{marker}={marker}>" * choose([1, 3, 10, 30, 80])

    def markers():
        # A marker has its name twice, since the halves of two split ones can look like a third.
        written = on_disk(path).replace(b"\0", b"").decode("latin-1")
        return set(re.findall(r"<((?:m|task)\d+)=\1>", written))

    with SqliteStore(path, fsync=False) as store:
        claims = {n: claim(store, str(n)) for n in range(30)}
        for _ in range(900):
            n = choose(range(30))
            store.commit(
                claims[n],
                Write(
                    messages=[text(f"m{n}")],
                    tasks={choose("abcdefghi"): text(f"task{n}")},
                    requests={choose("abc"): text(f"m{n}")},
                    head=text(f"m{n}"),
                ),
            )
        left = markers()
        assert len(left) == 60
        for n in range(0, 30, 2):
            store.commit(claims[n], Write(clear_tasks=True, erase=True))
            store.delete(claims[n + 1].thread.incarnation)
            left -= {f"task{n}", f"task{n + 1}", f"m{n + 1}"}
            assert markers() == left


@pytest.mark.parametrize("setup", ["", "page_size = 1024", "encoding = 'UTF-16le'"])
def test_rewound_messages_and_dropped_files_and_titles_are_in_no_file(path, setup):
    if setup:
        with rival(path) as connection:
            connection.executescript(f"PRAGMA {setup}; CREATE TABLE mine (n)")
    choose = random.Random(2).choice

    def text(marker):
        return f"<{marker}={marker}>" * choose([3, 3, 10, 80])

    def markers():
        written = on_disk(path).replace(b"\0", b"").decode("latin-1")
        return set(re.findall(r"<([a-z]+\d+)=\1>", written))

    with SqliteStore(path, fsync=False) as store:
        claims = {n: claim(store, str(n)) for n in range(30)}
        for n, held in claims.items():
            store.commit(held, Write(messages=[text(f"kept{n}")], title=text(f"gone{n}")))
        for n in [*claims, *[choose(range(30)) for _ in range(600)]]:
            store.update_thread(claims[n].thread.incarnation, metadata=text(f"kept{n}"))
            gone = text(f"gone{n}")
            write = Write(
                messages=[gone],
                files={choose("abcdef"): gone.encode()},
                requests={choose("ab"): gone},
                compaction=gone,
            )
            store.commit(claims[n], write)
        left = markers()
        assert len(left) == 60
        rewind = Write(
            keep_messages=1, keep_files=(), drop_requests="ab", clear_title=True, compaction="null"
        )
        for n in range(15):
            store.commit(claims[n], rewind)
            store.delete(claims[n + 15].thread.incarnation)
            left -= {f"gone{n}", f"gone{n + 15}", f"kept{n + 15}"}
            assert markers() == left


def test_erased_search_text_inboxes_comments_and_results_are_in_no_file(path):
    choose = random.Random(3).choice

    def text(marker):
        return f"<{marker}={marker}>".upper() * choose([3, 3, 10, 80])

    def markers():
        return set(re.findall(r"<([a-z]+\d+)=\1>", on_disk(path).decode("latin-1").lower()))

    with SqliteStore(path, fsync=False) as store:
        claims = {n: claim(store, str(n)) for n in range(20)}
        for n in [*claims, *[choose(range(20)) for _ in range(200)]]:
            row, gone = store.thread(str(n)), text(f"gone{n}")
            said = {"role": "user", "content": [{"kind": "text", "text": gone}]}
            write = Write(
                messages=[json.dumps(said)],
                tasks={choose("abc"): json.dumps({"said": [said]})},
                title=gone,
                inbox=InboxWrite(row.inbox_version, text(f"item{n}")),
            )
            store.commit(claims[n], write)
            store.rate(row, choose("abc"), Rating(1, gone))
            store.save_result(
                f"{n}{choose('abc')}", text(f"map{n}"), tenant_id=str(n), user_id=None
            )
        left = markers()
        assert len(left) == 60
        rewind = Write(keep_messages=0, clear_tasks=True, clear_title=True, keep_ratings=())
        for n in range(10):
            row = store.commit(claims[n], rewind)
            assert markers() == (left := left - {f"gone{n}"})
            store.write_inbox(row.incarnation, InboxWrite(row.inbox_version, None, erase=True))
            assert markers() == (left := left - {f"item{n}"})
            store.delete_results(Selection(str(n)), 9)
            assert markers() == (left := left - {f"map{n}"})


def test_turns_go_on_during_a_report_of_usage(path, monkeypatch):
    reading, written = threading.Event(), threading.Event()

    def long_report(sql, query):
        sql.run("BEGIN")
        before = sql.run("SELECT count(*) FROM agents_sync_threads")
        reading.set()
        assert written.wait(PATIENCE)
        sql.run("COMMIT")
        return before

    monkeypatch.setattr(ledger, "usage", long_report)
    with SqliteStore(path) as store, ThreadPoolExecutor() as pool:
        report = pool.submit(store.usage, UsageQuery(all_tenants=True))
        assert reading.wait(PATIENCE)
        store.commit(claim(store), Write(messages=["1"]))
        assert messages(store) == ["1"]
        written.set()
        assert report.result() == [(0,)]


def test_short_messages_take_under_twice_their_size(path):
    message = '{"role":"user","content":[{"text":"Hi.","kind":"text"}],"agent":null}'
    with SqliteStore(path, fsync=False) as store:
        claims = [claim(store, str(n)) for n in range(10)]
        for held in claims * 200:
            store.commit(held, Write(messages=[message]))
    assert path.stat().st_size < 2 * 2000 * len(message)


def test_a_file_is_stored_once_and_takes_little_more_than_its_size(path):
    image = random.Random(3).randbytes(2_000_000)
    with SqliteStore(path) as store:
        held = claim(store)
        for _ in range(5):
            store.commit(held, Write(files={"digest": image}))
        assert store.file(held.thread.incarnation, "digest") == image
    assert path.stat().st_size < 1.05 * len(image)


def test_a_message_that_is_not_json_cannot_split_in_two(path):
    with SqliteStore(path) as store:
        with pytest.raises(StoreError, match="must be JSON"):
            store.commit(claim(store), Write(messages=["1\x1e2"]))
        assert (messages(store), store.thread("t").message_count) == ([], 0)


def test_erasing_that_a_reader_holds_up_is_finished_by_a_later_write(path, caplog):
    with SqliteStore(path, timeout=0.05) as store, rival(path) as reader:
        held = claim(store)
        store.commit(held, Write(tasks={"k": '"secret"'}))
        reader.executescript("BEGIN; SELECT * FROM agents_sync_tasks")
        store.commit(held, Write(clear_tasks=True, erase=True))
        assert "stays on disk" in caplog.text
        assert b"secret" in on_disk(path)
        reader.rollback()
        store.commit(held, Write())
        assert b"secret" not in on_disk(path)


def test_bytes_grow_linearly_and_stay_small(path):
    def add_turns(store):
        for _ in range(100):
            held = claim(store)
            for n in range(1, 6):
                write = Write(
                    events=[(held.thread.last_seq + n, "e" * 250)],
                    messages=["m" * 200] * 4 * (n == 5),
                    tasks={str(n): "t" * 400},
                    clear_tasks=n == 1,
                    release=n == 5,
                )
                store.commit(held, write)

    sizes = []
    for _ in range(3):
        with SqliteStore(path, fsync=False) as store:
            add_turns(store)
            with_log = len(on_disk(path))
        sizes.append(path.stat().st_size)
        assert with_log - sizes[-1] < 1_200_000
    assert sizes[0] < 800_000
    assert sizes[2] - sizes[1] == pytest.approx(sizes[1] - sizes[0], rel=0.05)


@pytest.mark.parametrize(("fsync", "level"), [(False, 1), (True, 2)])
def test_fsync_chooses_the_synchronous_level(path, fsync, level):
    with SqliteStore(path, fsync=fsync) as store:
        assert store._query("PRAGMA synchronous", []) == [(level,)]


def test_by_default_only_leases_do_not_wait_for_the_disk(path):
    with SqliteStore(path) as store:
        held = claim(store)
        levels = store._query("PRAGMA synchronous", [])
        for write in (
            lambda: store.commit(held, Write(messages=["1"])),
            lambda: store.standing([held], renew=True),
            lambda: store.delete(held.thread.incarnation),
        ):
            write()
            levels += store._query("PRAGMA synchronous", [])
    assert levels == [(1,), (2,), (1,), (2,)]


def test_a_thousand_leases_are_renewed_in_a_few_statements(path):
    with SqliteStore(path) as store:
        claims = [store.claim(f"t{n}", None, 30, create=True) for n in range(1000)]
        store.delete(claims[7].thread.incarnation)
        store.request_cancel(claims[600].thread.incarnation, claims[600].fence)
        statements = []
        store._main.connection._raw.set_trace_callback(statements.append)
        found = dict(enumerate(store.standing(claims, renew=True)))
    assert {n: each for n, each in found.items() if each != "held"} == {
        7: "lost",
        600: "cancel_requested",
    }
    assert len(statements) == 7  # A PRAGMA, BEGIN, two for each 500 leases, and COMMIT


def test_a_locked_database_is_explained_and_still_read(path):
    with SqliteStore(path, timeout=0.05) as store, rival(path) as other:
        held = claim(store)
        store.commit(held, Write(messages=["1"]))
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="runs.db stayed locked for 0.05 s. End the"):
            store.commit(held, Write(messages=["2"]))
        other.rollback()
        store.commit(held, Write(messages=["3"]))
        assert messages(store) == ["1", "3"]


def test_a_writer_waits_for_a_lock_while_reads_go_on(path):
    with SqliteStore(path, timeout=PATIENCE) as store, ThreadPoolExecutor() as pool:
        held = claim(store)
        with rival(path) as other:
            other.execute("BEGIN IMMEDIATE")
            commit = pool.submit(store.commit, held, Write(messages=["1"]))
            wait_until(lambda: store._writers._queue)
            assert messages(store) == []
        commit.result()
        assert messages(store) == ["1"]


def test_a_full_database_loses_nothing(path):
    with SqliteStore(path) as store:
        held = claim(store)
        store.commit(held, Write(messages=["1"]))
        store._query("PRAGMA max_page_count = 100", [])  # Gives a full disk's error code.
        with pytest.raises(StoreError, match="disk is full. Free some space"):
            store.commit(held, Write(messages=["2", "2" * 500_000]))
        store.commit(held, Write(messages=["3"]))
        assert messages(store) == ["1", "3"]


def test_a_write_that_the_system_refuses_loses_nothing(path):
    code = """
        import resource, sys
        from agents_sync.errors import StoreError
        from agents_sync.store import SqliteStore, Write
        store = SqliteStore(sys.argv[1])
        held = store.claim("t", None, 600, create=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        try:
            for n in range(100):
                store.commit(held, Write(messages=["1" * 10_000]))
        except StoreError as error:
            print(n, error)
    """
    count, error = run_python(code, path).stdout.split(" ", 1)
    assert "free space" in error
    with SqliteStore(path) as store:
        assert len(messages(store)) == int(count) > 0


@pytest.mark.parametrize("kept", [0, 100, 8192])
def test_a_corrupt_file_is_explained_untouched_and_can_be_restored(path, kept):
    with SqliteStore(path) as store:
        store.commit(claim(store), Write(messages=["1"]))
    sound = path.read_bytes()
    damaged = sound[:kept].ljust(len(sound), b"\xa5")
    path.write_bytes(damaged)
    with SqliteStore(path) as store:
        with pytest.raises(StoreError, match="damaged.*backup"):
            messages(store)
        assert path.read_bytes() == damaged
        path.write_bytes(sound)
        assert messages(store) == ["1"]


@pytest.mark.parametrize("name", [".", "missing/runs.db"])
def test_a_path_that_cannot_be_opened(tmp_path, name):
    with SqliteStore(tmp_path / name) as store, pytest.raises(StoreError, match="writable folder"):
        store.thread("t")


def test_a_fork_that_skips_pythons_hooks_is_refused(path):
    code = """
        import ctypes, os, sys
        from agents_sync.errors import StoreError
        from agents_sync.store import SqliteStore
        store = SqliteStore(sys.argv[1])
        store.thread("t")
        if not ctypes.PyDLL(None).fork():
            try:
                store.thread("t")
            except StoreError as error:
                print(error)
            store.close()
            os._exit(0)
        os.wait()
        store.claim("t", None, 600, create=True)
    """
    assert "only after the fork" in run_python(code, path).stdout
