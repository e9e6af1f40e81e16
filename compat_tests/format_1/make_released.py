"""The program that wrote released.db and released.sql, which test_migration.py migrates.

It ran with the package of commit bb4a6c9 on PYTHONPATH, the URL of an empty PostgreSQL database
as its argument, and pg_dump on PATH. Both files have the threads of make.py, and a hidden row of
the web routes. Never make them again.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from agents_sync import StoreError
from agents_sync.store import PostgresStore, open_store

HERE = Path(__file__).parent


class CrashingPostgresStore(PostgresStore):
    def commit(self, claim, write):
        if claim.thread.thread_id == "interrupted" and write.release and write.events:
            raise StoreError("A crash.")
        super().commit(claim, write)


def watch(url):
    from agents_sync.web.marks import Mark

    with open_store(url) as store:
        Mark(store, store.thread("finished").incarnation, grace=10).keep()


def main(url):
    write_threads = runpy.run_path(str(HERE / "make.py"))["main"]
    write_threads(HERE / "released.db")
    watch(f"sqlite:///{HERE / 'released.db'}")

    write_threads.__globals__["Store"] = lambda path: CrashingPostgresStore(url)
    with tempfile.TemporaryDirectory() as folder:
        write_threads(Path(folder, "unused"))
    watch(url)
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
    # Comments and psql's own commands are left out, so that any client can run the file.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (HERE / "released.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
