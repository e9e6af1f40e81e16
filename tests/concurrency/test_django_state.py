"""Each thread that runs the user's code gets Django's locale, and closes its connections."""

from support.processes import run_python

PROGRAM = """
import asyncio
import django
from django.conf import settings

settings.configure(USE_TZ=True, TIME_ZONE="UTC")
django.setup()
from django.utils import timezone, translation

from agents_sync import *
from agents_sync.testing import ScriptedModel, call

seen = {}

def now():
    return timezone.get_current_timezone_name(), translation.get_language()

def note(place):
    seen.setdefault(place, set()).add(now())
    return place

def plain() -> str:
    return note("tool")

@tool(timeout=60)
def timed() -> str:
    return note("timed tool")

async def awaited() -> str:
    await asyncio.sleep(0)
    note("async tool")
    timezone.activate("Africa/Cairo")  # It must reach neither the caller nor the next tool.
    return ""

def reply(request):
    note("model")
    names = ["plain", "plain", "timed", "awaited", "awaited"]
    return "Done." if request.messages[-1].role == "tool" else [call(name) for name in names]

def member(name):
    options = {"tools": [plain, timed, awaited], "prompt": lambda ctx: note("prompt")}
    return Agent(name, model=ScriptedModel(reply), parallel_tools=True, **options)

class Both(Runnable):
    def run(self, ctx, input):
        return ctx.run_all([(member("a"), input), (member("b"), input)])[0]

root = Both("both", runtime=Runtime(listeners=[lambda event: note("listener")]))

async def awaiting(zone, language):
    with timezone.override(zone), translation.override(language):
        await root.ainvoke("go")
        note("caller")

def blocking(way):
    def run(zone, language):
        with timezone.override(zone), translation.override(language):
            way()
            note("caller")
    return run

for run in (
    blocking(lambda: root.invoke("go")),
    blocking(lambda: root.session("go").result()),
    lambda *locale: asyncio.run(awaiting(*locale)),
):
    for locale in [("Asia/Tokyo", "de"), ("UTC", "en-us"), ("America/Lima", "fr")]:
        seen.clear()
        run(*locale)
        assert len(seen) == 7 and all(each == {locale} for each in seen.values()), seen
        assert now() == ("UTC", "en-us")
print("ok")
"""


def test_every_kind_of_worker_has_the_callers_and_leaks_none():
    assert run_python(PROGRAM).stdout == "ok\n"


def test_a_program_without_django_does_not_import_it():
    code = """
        import sys
        from support.consumers import playing
        print(playing("a").session("go").result(), "django" in sys.modules)
    """
    assert run_python(code).stdout == "a False\n"


CONNECTIONS = """
import asyncio, sys
import django
from django.conf import settings

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}
settings.configure(DATABASES={"default": database})
django.setup()
from django.db import connections

from agents_sync import *
from agents_sync.testing import ScriptedModel, call
from support.consumers import runtime_threads
from support.waiting import wait_until

used = {}

def query(place):
    connections["default"].cursor().execute("SELECT 1")
    used.setdefault(place, []).append(connections["default"])
    return place

def plain() -> str:
    return query("tool")

@tool(timeout=60)
def timed() -> str:
    return query("timed tool")

async def awaited() -> str:
    return await asyncio.to_thread(query, "async tool's thread")

calls = [call(name) for name in ("plain", "plain", "timed", "awaited")]
options = {"tools": [plain, timed, awaited], "prompt": lambda ctx: query("prompt")}
agent = Agent("a", model=ScriptedModel(calls, "Done."), parallel_tools=True, **options)
query("caller")
agent.stream("go", lambda event: query("listener")).result()
wait_until(lambda: not runtime_threads())
print(len(used), *[place for place, each in used.items() if any(c.connection for c in each)])
"""


def test_every_kind_of_worker_closes_its_connections_and_leaves_the_callers_open(tmp_path):
    assert run_python(CONNECTIONS, str(tmp_path / "db")).stdout == "6 caller\n"
