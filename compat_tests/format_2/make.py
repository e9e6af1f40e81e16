"""The program that wrote runs.db and runs.sql, whose agents go on with them in test_format_2.py.

It needs the URL of an empty PostgreSQL database as its argument, and pg_dump on PATH. Once format
2 is released, every later release must open, read, resume and continue both files, so never make
them again. A new format gets a new folder.
"""

import runpy
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

from agents_sync import (
    Agent,
    Answer,
    File,
    Price,
    ProviderError,
    RunContext,
    Runtime,
    StoreError,
    Summarize,
    Usage,
)
from agents_sync.model import Message
from agents_sync.store import open_store
from agents_sync.testing import ScriptedModel, call

HERE = Path(__file__).parent
format_1 = SimpleNamespace(**runpy.run_path(str(HERE.with_name("format_1") / "make.py")))
unfinished = format_1.unfinished

# This is no valid image, which `File` itself would notice.
_PHOTO = {"data": b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "media_type": "image/png"}
[PHOTO] = Message.from_dict(
    {"role": "user", "content": [{**_PHOTO, "name": "photo.png", "kind": "file"}]}
).files
REPORT = File("size,größe\n".encode(), "text/csv", "report.csv")
METADATA = {"pinned": True, "tags": ["größe"]}
LONG_QUERY = "word " * 50


def agents(runtime, ran, down=False):
    """Format 1's agents, and some that use what is new. Each task adds its name to `ran`.

    If `down`, `writer` stops after its first words, and waits to be cancelled.
    """
    writing = threading.Event()

    def export(ctx: RunContext) -> File:
        """Export the report."""
        ran.append("export")
        return REPORT

    def read(request):
        last = request.messages[-1]
        if last.text == "refuse":
            raise ProviderError("Not allowed.", kind="content_filter")
        return call("export") if last.role == "user" else "Read."

    def summarize(request):
        ran.append("summary")
        return "The gist."

    def model(reply, name):
        return ScriptedModel(reply, model=name, usage=Usage(10, 5), price=Price(1, 2))

    def write(request):
        return ["Once upon", writing.set, 60.0] if down else "Once upon a time."

    policy = Summarize(200, model(summarize, "small"))
    new = {
        "reader": Agent("reader", model=model(read, "vision"), tools=[export]),
        "talker": Agent("talker", model=model(lambda request: "Yes.", "large"), compaction=policy),
        "writer": Agent("writer", model=model(write, "large")),
    }
    return SimpleNamespace(
        **vars(format_1.agents(runtime, ran, down)),
        **{name: each.with_runtime(runtime) for name, each in new.items()},
        writing=writing,
    )


def crash_at_the_end_of(thread_id, store):
    """Leave that thread as a crash would: without its last commit."""
    commit = store.commit

    def crashing(claim, write):
        if claim.thread.thread_id == thread_id and write.release and write.events:
            raise StoreError("A crash.")
        return commit(claim, write)

    store.commit = crashing


def write_threads(url):
    with open_store(url) as store:
        crash_at_the_end_of("interrupted", store)
        runtime = Runtime(store, queue=lambda thread_id, tenant_id: None)
        shop = agents(runtime, [], down=True)
        clerk, reader = shop.clerk, shop.reader
        runtime.register(clerk)
        runtime.register(reader)

        reader.invoke("Look.", thread_id="files", tenant_id="acme", attachments=[PHOTO])
        runtime.update_thread("files", title="Größe", metadata=METADATA, tenant_id="acme")
        reader.invoke("Look.", thread_id="deleted", tenant_id="gone")
        runtime.delete_threads(tenant_id="gone")
        unfinished(reader.invoke, "refuse", thread_id="refused")
        for _ in range(4):
            shop.talker.invoke(LONG_QUERY, thread_id="compacted")
        for query in ("first", "second"):
            clerk.invoke(query, thread_id="rewound", request_id=query)
        runtime.rewind("rewound")

        unfinished(clerk.invoke, "pay pay", thread_id="suspended", request_id="r1")
        first, _ = runtime.status("suspended").pending
        unfinished(clerk.resume, "suspended", [Answer.edit(first.id, {"amount": 4}, by="ann")])
        unfinished(shop.composed.invoke, "hello", thread_id="composed")
        unfinished(clerk.invoke, "fail", thread_id="failed", request_id="r1")
        unfinished(clerk.invoke, "crash", thread_id="interrupted")
        unfinished(clerk.invoke, "rude", thread_id="blocked")

        reader.submit("Look.", thread_id="queued", request_id="r1", attachments=[PHOTO])
        unfinished(clerk.invoke, "pay", thread_id="answered")
        [approval] = runtime.status("answered").pending
        clerk.submit_answers("answered", [Answer.reject(approval.id, "No.", by="bob")])

        for thread_id, stop in [
            ("stopped", runtime.cancel),
            ("shut down", lambda _: runtime.close(0)),
        ]:
            shop.writing.clear()
            session = shop.writer.session("A story.", thread_id=thread_id, request_id="r1")
            session.start()
            shop.writing.wait()
            stop(thread_id)
            unfinished(session.result)


def main(postgres_url):
    if (HERE / "runs.db").exists():
        sys.exit("runs.db exists, and must stay as it is.")
    write_threads(f"sqlite:///{HERE / 'runs.db'}")
    write_threads(postgres_url)
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", postgres_url], text=True)
    # Comments and psql's own commands are left out, so that any client can run the file.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (HERE / "runs.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
