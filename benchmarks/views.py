"""A chat's WSGI application in Flask and in Django: our routes, or else a bare view.

The bare view is the floor. It relays the provider's text as server-sent events, and stores nothing.
"""

import io
import json
import types

from contenders import FLOOR, MODEL, lookup, our_client

_PATH = "/chat/t/turns"
_CSRF = "x" * 32


def _bare_frames(url):
    import requests
    import sseclient

    http = requests.Session()

    def frames(prompt):
        body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "stream": True}
        response = http.post(f"{url}/v1/chat/completions", json=body, stream=True)
        for event in sseclient.SSEClient(response.iter_content(None)).events():
            choices = event.data != "[DONE]" and json.loads(event.data)["choices"]
            if text := choices and choices[0]["delta"].get("content"):
                yield f"data: {json.dumps({'text': text})}\n\n"

    return frames


def _agent(url, db):
    from agents_sync import Agent, Runtime, store

    runtime = Runtime(store.SqliteStore(db))
    return Agent("a", model=our_client(url), tools=[lookup], runtime=runtime)


def flask_app(contender, url, db):
    from flask import Flask, Response, request

    app = Flask(__name__)
    if contender == FLOOR:
        frames = _bare_frames(url)

        @app.post(_PATH)
        def view():
            return Response(frames(request.json["input"]), mimetype="text/event-stream")
    else:
        from agents_sync.web.flask import blueprint

        routes = blueprint(_agent(url, db), authorize=lambda request, thread_id: "acme")
        app.register_blueprint(routes, url_prefix="/chat")
    return app


def django_app(contender, url, db):
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import StreamingHttpResponse
    from django.urls import include, path

    urlconf = types.ModuleType("urls")
    settings.configure(ROOT_URLCONF=urlconf, ALLOWED_HOSTS=["*"], SECRET_KEY="bench")
    app = get_wsgi_application()
    if contender == FLOOR:
        frames = _bare_frames(url)

        def view(request):
            prompt = json.loads(request.body)["input"]
            return StreamingHttpResponse(frames(prompt), content_type="text/event-stream")

        urlconf.urlpatterns = [path(_PATH[1:], view)]
    else:
        from agents_sync.web.django import urls

        routes = urls(_agent(url, db), authorize=lambda request, thread_id: "acme")
        urlconf.urlpatterns = [path("chat/", include(routes))]
    return app


def post(app, prompt, socket):
    """Do as a WSGI server does: call the application, and send each piece as it comes."""
    body = json.dumps({"input": prompt}).encode()
    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": _PATH,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": str(len(body)),
        "HTTP_COOKIE": f"csrftoken={_CSRF}",
        "HTTP_X_CSRFTOKEN": _CSRF,
        "wsgi.input": io.BytesIO(body),
        "wsgi.url_scheme": "http",
    }
    response = app(environ, lambda status, headers: None)
    try:
        for piece in response:
            socket.sendall(piece)
    finally:
        response.close()
