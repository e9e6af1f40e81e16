"""A Celery app whose turns can be watched, held and killed through files in a folder.

A turn's input is its thread's id. It passes the `POINTS` in order, and at each one adds a line to
`<thread>.log`. While `<thread>.<point>.hold` exists it waits there, and if `<thread>.<point>.die`
does, it kills its process. A thread whose id begins with "ask" needs an approval before "second",
and one whose id begins with "huge" gets 20 MB from "first".
"""

import json
import os
import signal
from pathlib import Path

from celery import Celery, Task
from celery.signals import worker_ready

from agents_sync import Agent, Limit, RunContext, Runtime, tool
from agents_sync.celery import CeleryQueue
from agents_sync.testing import ScriptedModel, call

POINTS = ["plan", "first", "replan", "second", "answer"]
ANSWER = ["It ", "is ", "done ", "now."]
#: Marks a message that is sent through the inbox after the first, and is only acknowledged.
NOTE = "[note]"


class Prompt(Task):
    """Looks at a held turn again within a second, however long the lease is."""

    def retry(self, *, countdown):
        return super().retry(countdown=min(countdown, 1))


def make(store, redis_url, folder, lease, pause=0.0, running=None):
    """The Celery app and the agent. `pause` is how long each point takes.

    `running` is how many turns each tenant may have under way.
    """
    app = Celery(broker=redis_url, set_as_current=False, task_cls=Prompt)
    app.conf.worker_prefetch_multiplier = 1
    app.conf.broker_transport_options = {"socket_timeout": 5, "socket_connect_timeout": 5}
    app.conf.beat_schedule = {"sweep": {"task": "agents_sync.sweep", "schedule": 0.5}}

    def point(thread_id, name, sleep, key=""):
        with open(Path(folder, f"{thread_id}.log"), "a") as log:
            log.write(json.dumps({"point": name, "pid": os.getpid(), "key": key}) + "\n")
        if Path(folder, f"{thread_id}.{name}.die").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        sleep(pause)
        while Path(folder, f"{thread_id}.{name}.hold").exists():
            sleep(0.01)

    def step(name: str, ctx: RunContext) -> str:
        """Do one step."""
        point(ctx.thread_id, name, ctx.sleep, ctx.idempotency_key)
        if ctx.thread_id.startswith("huge") and name == "first":
            return "x" * 20_000_000
        return f"{name} for {ctx.context}"

    def reply(request):
        if NOTE in request.messages[-1].text:
            return [5 * pause, "Noted."]
        thread_id, done = request.messages[0].text, len(request.messages) // 2

        def passing(name):
            return lambda: point(thread_id, name, request.cancel.sleep)

        if done == 0:
            return [passing("plan"), call("step", name="first")]
        if done == 1:
            name = "ask" if thread_id.startswith("ask") else "step"
            return [passing("replan"), call(name, name="second")]
        return [*ANSWER[:2], passing("answer"), *ANSWER[2:]]

    queue = CeleryQueue(app)
    limits = [Limit(running=running)] if running else []
    runtime = Runtime(store, relay=redis_url, queue=queue, lease=lease, limits=limits)
    tools = [step, tool(step, name="ask", needs_approval=True)]
    agent = Agent("helper", model=ScriptedModel(reply), tools=tools, runtime=runtime)
    runtime.register(agent, context=lambda status: status.tenant_id)
    return app, agent


if "WORKERS_APP" in os.environ:  # This is `celery -A support.workers_app`.
    app, _ = make(**json.loads(os.environ["WORKERS_APP"]))
    worker_ready.connect(lambda **_: Path(f"{os.getpid()}.ready").touch(), weak=False)
