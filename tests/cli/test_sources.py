import json

from agents_sync import Agent, Source
from agents_sync.model import EndChunk
from agents_sync.testing import ScriptedModel, call

LISTED = [
    r"[2] [red]Returns\u001b[2J policy  https://example.com/\u001b]8;;x",
    "[web] https://example.org",
]


def search():
    """Search."""
    hostile = Source("[red]Returns\x1b[2J\npolicy", "https://example.com/\x1b]8;;x", "Free.")
    return [Source("Unused"), hostile]


def agent():
    page = Source("", "https://example.org")
    model = ScriptedModel(call("search"), ["Free [2].", EndChunk(sources=(page,))])
    return Agent("helper", model=model, tools=[search])


def test_chat_lists_what_the_answer_cites(chat):
    out = chat(agent(), "Returns?")
    assert "\n".join(["Free [2].", *LISTED]) in "\n".join(map(str.rstrip, out.splitlines()))
    assert "[1] Unused  [2]" in out
    assert "\x1b" not in out


def test_run_and_show_list_them_too(cli, store):
    result = cli("run", "Returns?", "--store", store, "--thread", "t", agent=agent())
    assert (result.stdout, result.stderr.splitlines()) == ("Free [2].\n", LISTED)
    assert cli("threads", "show", "t", "--store", store).stdout.splitlines()[-2:] == LISTED
    shown = json.loads(cli("threads", "show", "t", "--store", store, "--json").stdout)
    assert [each["number"] for each in shown["messages"][-1]["sources"]] == [2, None]
