"""An app for gunicorn to load, made from FRAMEWORK, STORE and GRACE.

Each reply names its process in X-Worker, and a process turns away a request whose
X-Not-Worker names it. So a test can choose which of two workers it talks to. Leases and
watchers' marks last until the test ends them.
"""

import os
import types

from agents_sync import Agent, Runtime
from support.clocks import LONG_LEASE
from support.web import by_header, django_app, flask_app


def charge() -> str:
    """Charge the customer."""
    with open("charges", "a") as file:
        file.write("charged\n")
    return "Charged."


_runtime = Runtime(os.environ["STORE"], lease=LONG_LEASE, poll_interval=0.05)
_mark_watched = _runtime._store.mark_watched
_runtime._store.mark_watched = lambda incarnation, seconds: _mark_watched(incarnation, LONG_LEASE)
_agent = Agent("helper", model="openai:test-model", tools=[charge], runtime=_runtime)
_options = {"authorize": by_header, "heartbeat": 0.05, "grace": float(os.environ["GRACE"])}
_site = types.SimpleNamespace()

if os.environ["FRAMEWORK"] == "flask":
    _app = flask_app(_agent, _site, {}, _options)
else:
    _app = django_app(_agent, _site, {}, _options, asgi=False)


def wsgi(environ, start_response):
    worker = str(os.getpid())
    if environ.get("HTTP_X_NOT_WORKER") == worker:
        start_response("421 Misdirected Request", [("Content-Length", "0")])
        return []
    return _app(
        environ, lambda status, headers: start_response(status, [*headers, ("X-Worker", worker)])
    )
