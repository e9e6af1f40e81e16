"""The web adapters on real sockets: servers in this process or in their own, and a client.

`Site` serves the same three things from Flask, or from Django under WSGI or ASGI:

    /chat/<thread>/<route>    the ready routes; the X-Tenant header says who asks
    /own                      `sse_response` of whatever `site.session()` gives
    /bare                     the same, but Django's is not given the request
"""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from contextlib import contextmanager, suppress

from support import ROOT
from support.ports import free_port
from support.waiting import PATIENCE, wait_until

CSRF_TOKEN = "a" * 32
EXAMPLES = ROOT / "examples" / "web"


class Response:
    """Reads frames as they come. `last_id` is what a browser would send as Last-Event-ID."""

    def __init__(self, connection):
        self._connection = connection
        self._raw = connection.getresponse()
        self.status = self._raw.status
        self.headers = self._raw.headers
        self.last_id = None
        self.text = ""

    def json(self):
        assert self.headers["Content-Type"] == "application/json", self._raw.read()
        try:
            return json.loads(self._raw.read())
        finally:
            self.close()

    def read(self):
        try:
            return self._raw.read()
        finally:
            self.close()

    def refusal(self):
        return self.status, self.json()["error"]

    def block(self):
        """The lines of the next frame or comment, or none at the end."""
        lines = []
        while (line := self._raw.readline().decode()) not in ("", "\n"):
            self.text += line
            lines.append(line.removesuffix("\n"))
        return lines

    def __iter__(self):
        assert self.status == 200, self._raw.read()
        limit = time.monotonic() + PATIENCE
        while lines := self.block():
            assert time.monotonic() < limit, f"The stream goes on and on: {self.text[-500:]!r}"
            fields = dict(line.partition(": ")[::2] for line in lines)
            self.last_id = fields.get("id", self.last_id)
            if "data" in fields:
                yield json.loads(fields["data"])
        self.close()

    def until(self, kind, **fields):
        """The events up to the first of that kind, with those fields."""
        seen = []
        for event in self:
            seen.append(event)
            if event["type"] == f"agent.{kind}" and fields.items() <= event.items():
                return seen
        raise AssertionError(f"No {kind} with {fields} in {seen}")

    def close(self):
        self._raw.close()
        self._connection.close()


class Client:
    def __init__(self, port):
        self.port = port
        self.responses = []

    def request(self, method, path, body=None, tenant="ann", last_id=None, headers=None):
        """A dict is sent as JSON, and an iterator in chunks. A header of `None` is left out."""
        headers = {
            "X-Tenant": tenant,
            "Cookie": f"csrftoken={CSRF_TOKEN}; visitor={tenant}",
            "X-CSRFToken": CSRF_TOKEN,
            "Content-Type": None if body is None else "application/json",
            "Last-Event-ID": last_id,
            **(headers or {}),
        }
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        sent = json.dumps(body) if isinstance(body, dict) else body
        with suppress(BrokenPipeError, ConnectionResetError):  # refused before all was read
            connection.request(method, path, sent, {k: v for k, v in headers.items() if v})
        self.responses.append(Response(connection))
        return self.responses[-1]

    def get(self, route, thread="t", **options):
        return self.request("GET", f"/chat/{thread}/{route}", **options)

    def post(self, route, body=None, thread="t", **options):
        return self.request("POST", f"/chat/{thread}/{route}", body, **options)

    def ask(self, text="Hello", request_id=None, **options):
        return self.post("turns", {"input": text, "request_id": request_id}, **options)

    def state(self, **options):
        return self.get("status", **options).json()["state"]

    def hang_up(self):
        for response in self.responses:
            response.close()


def kinds(events):
    return [event["type"].removeprefix("agent.") for event in events]


def text_of(events):
    return "".join(event["text"] for event in events if event["type"] == "agent.token")


# In this process


def by_header(request, thread_id):
    return request.headers.get("X-Tenant")


def flask_app(agent, site, own, options):
    import flask

    from agents_sync.web.flask import blueprint, sse_response

    app = flask.Flask("site")
    app.register_blueprint(blueprint(agent, **options), url_prefix="/chat")
    for name in ("own", "bare"):
        app.add_url_rule(
            f"/{name}", name, lambda: sse_response(site.session(), **own), methods=["GET", "POST"]
        )
    return app


def set_up_django():
    """With the middleware and the setting that most often get in a stream's way."""
    import django
    from django.conf import settings

    if not settings.configured:
        settings.configure(
            ALLOWED_HOSTS=["127.0.0.1", "testserver"],
            DATABASES={
                "default": {
                    "ENGINE": "django.db.backends.sqlite3",
                    "NAME": "file::memory:",
                    "ATOMIC_REQUESTS": True,
                }
            },
            LOGGING_CONFIG=None,
            MIDDLEWARE=[
                "django.middleware.gzip.GZipMiddleware",
                "django.middleware.http.ConditionalGetMiddleware",
                "django.middleware.common.CommonMiddleware",
                "django.middleware.csrf.CsrfViewMiddleware",
            ],
            ROOT_URLCONF=(),  # each site brings its own
            SECRET_KEY="only for tests",
        )
        django.setup()


def django_app(agent, site, own, options, asgi):
    set_up_django()
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.urls import include, path

    from agents_sync.web.django import sse_response, urls

    urlconf = types.ModuleType("urls")
    urlconf.urlpatterns = [
        path("chat/", include(urls(agent, **options))),
        path("own", lambda request: sse_response(site.session(), request, **own)),
        path("bare", lambda request: sse_response(site.session(), **own)),
    ]
    handler = ASGIHandler() if asgi else WSGIHandler()
    handler.request_class = type("Request", (handler.request_class,), {"urlconf": urlconf})
    return handler


@contextmanager
def _wsgi_server(app):
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log_request(self, *args):
            pass

    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def _asgi_server(app):
    import uvicorn

    config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


class Site(Client):
    def __init__(self, framework, agent, **options):
        self.agent = agent
        self.session = lambda: agent.session("Hello")
        options = {"authorize": by_header, "heartbeat": 0.02, **options}
        own = {key: options[key] for key in ("heartbeat", "grace", "reveal") if key in options}
        if framework == "flask":
            self.app = flask_app(agent, self, own, options)
        else:
            self.app = django_app(agent, self, own, options, asgi=framework == "django-asgi")
        self._server = (_asgi_server if framework == "django-asgi" else _wsgi_server)(self.app)

    def __enter__(self):
        super().__init__(self._server.__enter__())
        return self

    def __exit__(self, *exc_info):
        self.hang_up()
        self._server.__exit__(None, None, None)


# In processes of their own


class Server(Client):
    """Runs `python ARGUMENTS`, with "{port}" filled in. It can import examples and `support`."""

    def __init__(self, arguments, folder, env, port=None):
        super().__init__(port or free_port())
        self.url = f"http://127.0.0.1:{self.port}/"
        self._log = folder / f"server-{self.port}.log"
        # A link, since the checkout itself on the path would hide an installed agents_sync.
        with suppress(FileExistsError):
            (folder / "support").symlink_to(ROOT / "support")
        path = os.pathsep.join(filter(None, [str(EXAMPLES), str(folder), os.getenv("PYTHONPATH")]))
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, *[str(each).format(port=self.port) for each in arguments]],
                cwd=folder,
                env={**os.environ, "PYTHONPATH": path, "PORT": str(self.port), **env},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_up(self):
        def is_up():
            assert self.process.poll() is None, self.log
            with suppress(ConnectionError):
                return self.request("HEAD", "/").status < 500

        wait_until(is_up, 2 * PATIENCE)
        return self

    def kill(self):
        """Its workers too: they are the process group that it leads."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.hang_up()
        self.kill()
