"""A chat in Django, in one file: `MODEL=ollama:llama3.2 python examples/web/django_app.py`."""

import os
import secrets
from pathlib import Path

from assistant import agent, reveal
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.urls import include, path
from django.views.decorators.csrf import ensure_csrf_cookie
from django.views.static import serve

from agents_sync.web.django import urls

STATIC = {"document_root": Path(__file__).parent / "static"}

settings.configure(
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    MIDDLEWARE=["django.middleware.csrf.CsrfViewMiddleware"],
    ROOT_URLCONF=__name__,
    SECRET_KEY=secrets.token_hex(),  # This app signs nothing. Yours needs a lasting key.
    WSGI_APPLICATION=f"{__name__}.wsgi",
)
wsgi = get_wsgi_application()
asgi = get_asgi_application()


def authorize(request, thread_id):
    """Each browser is a tenant. With accounts, return the signed-in user's id instead."""
    return request.COOKIES.get("visitor")


@ensure_csrf_cookie
def page(request):
    response = serve(request, "index.html", **STATIC)
    if "visitor" not in request.COOKIES:
        response.set_cookie("visitor", secrets.token_hex(16), httponly=True, samesite="Lax")
    return response


urlpatterns = [
    path("", page),
    path("static/<path:path>", serve, STATIC),
    path("chat/", include(urls(agent, authorize=authorize, reveal=reveal))),
]

if __name__ == "__main__":
    call_command("runserver", os.environ.get("PORT", "8000"), "--noreload")
