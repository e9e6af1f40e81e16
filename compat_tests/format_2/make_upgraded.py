"""The program that wrote upgraded.db and upgraded.sql, which test_migration.py migrates.

Both began as the first release's databases in format_1/. The package of commit 2aca63b migrated
them, and then left the threads below. It ran with that package on PYTHONPATH, the URL of an empty
PostgreSQL database as its argument, and pg_dump on PATH. Never make them again.
"""

import base64
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from agents_sync import Agent, Answer, Middleware, ProviderError, Runtime, StoreError, tool
from agents_sync.store import open_store
from agents_sync.testing import ScriptedModel, call

HERE = Path(__file__).parent
FORMAT_1 = HERE.with_name("format_1")
format_1 = SimpleNamespace(**runpy.run_path(str(FORMAT_1 / "make.py")))
unfinished = format_1.unfinished


def cashier(runtime, ran):
    """An agent that refunds on approval, with a key that middleware adds to the arguments."""

    @tool(needs_approval=True)
    def refund(amount: int, key: str = "") -> str:
        """Refund an amount."""
        ran.append(amount)
        return f"refunded {amount}"

    class AddKey(Middleware):
        def wrap_tool(self, ctx, invocation, call_next):
            return call_next(replace(invocation, arguments=invocation.arguments | {"key": "K"}))

    def serve(request):
        last = request.messages[-1]
        if "fail" in last.text:
            raise ProviderError("The model is down.")
        return call("refund", amount=5) if "refund" in last.text else "Done."

    model = ScriptedModel(serve)
    return Agent("cashier", model=model, tools=[refund], middleware=[AddKey()], runtime=runtime)


def edit_and_fail(agent):
    from flask import Flask

    from agents_sync.web.flask import blueprint

    app = Flask(__name__)
    options = {"manage_threads": True, "uploads": True}
    app.register_blueprint(blueprint(agent, authorize=lambda *_: "acme", **options))
    for text, more in [("KEPT", {}), ("REPLACED", {}), ("fail", {"keep_turns": 1})]:
        file = {"name": "a.txt", "data": base64.b64encode(f"FILE {text}".encode()).decode()}
        body = {"input": text, "attachments": [file], **more}
        app.test_client().post("/edited/turns", json=body).get_data()


def write_threads(url):
    with open_store(url) as store, Runtime(store) as runtime:
        ran = []
        clerk, agent = format_1.agents(runtime, ran).clerk, cashier(runtime, ran)
        runtime.rewind("finished")
        clerk.invoke("third", thread_id="finished", request_id="r3")
        clerk.invoke("after the block", thread_id="blocked")
        edit_and_fail(agent)

        def wait(thread_id):
            unfinished(agent.invoke, "refund", thread_id=thread_id)
            return runtime.status(thread_id).pending[0].id

        agent.resume("decided", [Answer.edit(wait("decided"), {"amount": 4}, by="eva")])
        agent.resume("decided", [Answer.reject(wait("decided"), "Too late.")])
        wait("waiting")
        clerk.invoke("after the stop", thread_id="cancelled")
        unfinished(agent.invoke, "fail", thread_id="endings")
        wait("endings")
        runtime.cancel("endings")
        agent.invoke("Thanks.", thread_id="endings")

        commit = store.commit

        def crash_once_the_tool_has_run(claim, write):
            if ran and (write.events or write.tasks):
                raise StoreError("A crash.")
            commit(claim, write)

        store.commit = crash_once_the_tool_has_run
        for thread_id in ("paying", "stopping"):
            ran.clear()
            unfinished(agent.resume, thread_id, [Answer.approve(wait(thread_id))])
        row = store.thread("stopping")
        store.request_cancel(row.incarnation, row.fence)


def main(postgres_url):
    import psycopg

    if (HERE / "upgraded.db").exists():
        sys.exit("upgraded.db exists, and must stay as it is.")
    write_threads(f"sqlite:///{shutil.copy(FORMAT_1 / 'released.db', HERE / 'upgraded.db')}")
    with psycopg.connect(postgres_url) as connection:
        connection.execute((FORMAT_1 / "released.sql").read_text())
    write_threads(postgres_url)
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", postgres_url], text=True)
    # Comments and psql's own commands are left out, so that any client can run the file.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (HERE / "upgraded.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
