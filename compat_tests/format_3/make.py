"""The program that wrote runs.db and runs.sql, whose agents go on with them in test_format_3.py.

It needs the URL of an empty PostgreSQL database as its argument, the extra `files`, and pg_dump on
PATH. Once format 3 is released, every later release must open, read, resume and continue both
files, so never make them again. A new format gets a new folder.

The databases have format 2's conversations, and those of `write_new_threads`. Each due time is
either a moment or two centuries after the writing, so the tests do not depend on today's date.
"""

import io
import runpy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

from agents_sync import Agent, File, Limit, Price, Runtime, Source, Usage, tool
from agents_sync.model import EndChunk
from agents_sync.testing import ScriptedModel, call

HERE = Path(__file__).parent
format_2 = SimpleNamespace(**runpy.run_path(str(HERE.with_name("format_2") / "make.py")))
unfinished = format_2.unfinished

MOMENT = timedelta(milliseconds=1)
CENTURIES = timedelta(days=200 * 365)
ANN = {"tenant_id": "shop", "user_id": "ann"}
BOB = {"tenant_id": "shop", "user_id": "bob"}
LIMITS = [Limit(cost=1, per="month"), Limit(turns=100, per="day", by="user"), Limit(running=4)]
ROWS = ["kettle", "größe"]


def agents(runtime, ran):
    """The agents of the new conversations. Each tool and each row adds its name to `ran`."""

    def search() -> list[Source]:
        """Search the help articles."""
        ran.append("search")
        return [
            Source("Shipping", "https://example.com/shipping", "Two days."),
            Source("Rückgabe", "https://example.com/returns", "Free for 30 days."),
        ]

    @tool(needs_approval=True, expires=CENTURIES)
    def refund() -> str:
        """Refund the order."""
        ran.append("refund")
        return "Refunded."

    @tool(needs_approval=True, expires=MOMENT)
    def hold() -> str:
        """Hold the parcel back."""
        ran.append("hold")
        return "Held."

    def serve(request):
        last = request.messages[-1]
        if last.text in ("search", "refund", "hold"):
            return call(last.text)
        if last.text == "A story.":
            return ["Once upon", EndChunk(Usage(10, 5), "length")]
        return "It is free [2]."

    def shout(request):
        ran.append(request.messages[-1].text)
        return ran[-1].upper()

    def model(reply, name):
        return ScriptedModel(reply, model=name, usage=Usage(10, 5), price=Price(1, 2))

    tools = [search, refund, hold]
    return SimpleNamespace(
        desk=Agent("desk", model=model(serve, "desk"), tools=tools, runtime=runtime),
        label=Agent("label", model=model(shout, "label"), runtime=runtime),
    )


def workbook():
    from openpyxl import Workbook

    book, data = Workbook(), io.BytesIO()
    book.active.append(["item", "price"])
    book.active.append(["kettle", 25])
    book.save(data)
    return File(data.getvalue(), name="prices.xlsx")


def write_new_threads(url):
    with Runtime(url, limits=LIMITS, queue=lambda thread_id, tenant_id: None) as runtime:
        shop = agents(runtime, [])
        desk = shop.desk
        runtime.register(desk)

        desk.invoke("search", thread_id="cited", about="order:7", **ANN)
        runtime.rate("cited", runtime.history("cited", **ANN)[-1].id, -1, "Zu kurz.", **ANN)
        desk.invoke("Read this.", thread_id="document", attachments=[workbook()], **BOB)
        unfinished(desk.invoke, "A story.", thread_id="cut off", **BOB)

        waiting = {"thread_id": "waiting", **ANN}
        unfinished(desk.invoke, "refund", **waiting)
        photo = [format_2.PHOTO]
        desk.submit("And this?", if_busy="queue", request_id="next", attachments=photo, **waiting)
        desk.submit("Much later.", hidden=True, after=CENTURIES, request_id="far", **waiting)

        desk.invoke("Hello.", thread_id="timer", **ANN)
        desk.submit("Check again.", thread_id="timer", hidden=True, after=MOMENT * 500, **ANN)
        unfinished(desk.invoke, "hold", thread_id="expired", **ANN)

        desk.invoke("A person, please.", thread_id="taken over", **BOB)
        runtime.take_over("taken over", by="eva", **BOB)
        runtime.append("taken over", "This is Eva.", by="eva", **BOB)
        desk.submit("Thank you.", thread_id="taken over", **BOB)

        list(shop.label.map(ROWS, concurrency=1, resume="night", **ANN))


def main(postgres_url):
    if (HERE / "runs.db").exists():
        sys.exit("runs.db exists, and must stay as it is.")
    for url in (f"sqlite:///{HERE / 'runs.db'}", postgres_url):
        format_2.write_threads(url)
        write_new_threads(url)
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", postgres_url], text=True)
    # Comments and psql's own commands are left out, so that any client can run the file.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (HERE / "runs.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
