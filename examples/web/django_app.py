"""A chat in Django, in one file: `MODEL=ollama:llama3.2 python examples/web/django_app.py`."""

import os
import secrets

from assistant import agent, reveal
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.shortcuts import redirect
from django.urls import include, path

from agents_sync.web.django import urls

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


def home(request):
    response = redirect("/chat/ui")
    if "visitor" not in request.COOKIES:
        response.set_cookie("visitor", secrets.token_hex(16), httponly=True, samesite="Lax")
    return response


chat = urls(agent, authorize=authorize, reveal=reveal, page=True, manage_threads=True)
urlpatterns = [path("", home), path("chat/", include(chat))]

if __name__ == "__main__":
    call_command("runserver", os.environ.get("PORT", "8000"), "--noreload")
