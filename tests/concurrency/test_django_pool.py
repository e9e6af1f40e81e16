"""Worker threads give their connections back to Django's pool, on a real PostgreSQL."""

import json

import pytest

from support.django_app import new_database
from support.processes import run_python

PROGRAM = """
import asyncio, json, sys
from django.conf import settings
from django.db import connection
from agents_sync import Agent, tool
from agents_sync.testing import ScriptedModel, call

settings.configure(DATABASES={"default": json.loads(sys.argv[1])})

def look_up() -> int:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
        return cursor.fetchone()[0]

async def in_executor() -> int:
    return await asyncio.to_thread(look_up)

for function in (look_up, tool(look_up, timeout=30), in_executor):
    for tenant in (None, "a") * 3:
        model = ScriptedModel([call("work"), call("work")], "Done.")
        agent = Agent("a", model=model, tools=[tool(function, name="work")], parallel_tools=True)
        print(*agent.session("Hi", tenant_id=tenant).iter_text())
"""


@pytest.mark.postgres
def test_a_pool_of_two_serves_many_turns(request, tmp_path):
    database = new_database("pool", request, tmp_path)
    database["OPTIONS"]["pool"]["timeout"] = 10
    done = run_python(PROGRAM, json.dumps(database))
    assert done.stdout.split() == ["Done."] * 18, done.stderr
