import django
from django.conf import settings

settings.configure(
    ALLOWED_HOSTS=["testserver"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    ROOT_URLCONF=__name__,
    SECRET_KEY="change me",
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
)
django.setup()


from django.contrib.auth.models import User
from django.urls import include, path

from agents_sync import Agent, RunContext, Runtime
from agents_sync.testing import ScriptedModel, call
from agents_sync.web.django import urls


def my_email(ctx: RunContext) -> str:
    """The user's email address."""
    return User.objects.get(pk=ctx.context).email


def authorize(request, thread_id):
    return str(request.user.pk) if request.user.is_authenticated else None


model = ScriptedModel(call("my_email"), "Found it.", "Hello.")  # or "ollama:llama3.2"
agent = Agent("helper", model=model, tools=[my_email], runtime=Runtime("sqlite:///chat.db"))
routes = urls(agent, authorize=authorize, context=lambda request: request.user.pk)
urlpatterns = [path("chat/", include(routes))]


from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0)
client = Client()
assert client.get("/chat/t1/history").status_code == 403

client.force_login(User.objects.create_user("ann", "ann@example.com"))
stream = client.post("/chat/t1/turns", {"input": "My email?"}, content_type="application/json")
assert b'"output":"Found it."' in stream.getvalue()
assert model.requests[1].messages[-1].tool_results[0].content == "ann@example.com"


from agents_sync.web.django import sse_response


def ask(request):
    return sse_response(agent.session(request.GET["q"]), request, heartbeat=5, grace=15)


urlpatterns.append(path("ask", ask))
assert b'"output":"Hello."' in client.get("/ask?q=Hi").getvalue()
