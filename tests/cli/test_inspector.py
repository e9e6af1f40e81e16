import json
import re
import sqlite3
from contextlib import closing, suppress

import pytest

import agents_sync as a
from agents_sync.cli.timeline import Timeline
from agents_sync.testing import ScriptedModel, call


def drawn(*batches):
    timeline = Timeline()
    return [line.plain for batch in batches for line in timeline.lines(batch)]


def model_call(time, duration, **fields):
    fields = {"run_id": "r", "model": "m", "attempts": 1, "tool_calls": 0, **fields}
    return a.ModelCallCompleted(time=time, duration=duration, **fields)


LOG = [
    a.RunStarted(agent_id="boss", run_id="r", time=100),
    model_call(104, 4, usage=a.Usage(1000, 5), estimated_cost=0.01),
    model_call(112, 8, agent_id="kid", path=("0",), attempts=2),
    a.ToolExecuted(
        run_id="r",
        time=112,
        call_id="c",
        tool_name="t",
        duration=0.002,
        outcome="denied",
        answered_by="ann",
    ),
    a.RunFailed(run_id="r", time=116, error_type="KeyError"),
]


def test_bars_lie_where_the_time_went():
    heading, *rows = drawn(LOG)
    assert re.fullmatch(r"boss started 19\S+ \S+  r", heading)
    assert rows == [
        "  model m                      ████               4.0 s  1,000 in, 5 out · $0.0100",
        "  kid: model m                     ████████       8.0 s  attempt 2",
        "  tool t                                   ▏       2 ms  denied · answered by ann",
        "  failed · KeyError · 16.0 s · 1,000 in, 5 out · $0.0100",
    ]


def test_a_run_under_way_has_a_cell_a_second_and_a_crash_is_named():
    rows = drawn(LOG[:1], LOG[1:2], [a.RunRecovered(agent_id="boss", run_id="s", time=200)])
    assert " ▒▒▒▒ " in rows[1] and rows[2].startswith("  interrupted · 1,000 in")
    assert rows[4].startswith("boss recovered")


@pytest.fixture
def filled(store):
    def note(ctx: a.RunContext) -> str:
        ctx.emit("app.note", 1, "\x1b[2J\u202e[/red]")
        return "ok"

    def boom() -> str:
        raise KeyError("secret")

    model = ScriptedModel(call("note"), "A", call("boom"), "B", usage=a.Usage(10, 1), model="m\x1b")
    with a.Runtime(store) as runtime:
        agent = a.Agent("helper", model=model, tools=[note, boom], runtime=runtime)
        agent.invoke("one", thread_id="[/t]")
        with suppress(KeyError):
            agent.invoke("two", thread_id="[/t]")
        agent.invoke("three", thread_id="theirs", tenant_id="acme")
    return store


def test_log_shows_every_run_and_a_total(cli, filled):
    shown = cli("log", "[/t]", "--store", filled).stdout
    assert shown.replace("\n", "").isprintable() and "secret" not in shown
    assert re.search(
        r"(?s)event app.note.*\\u001b\[2J.*tool note.*completed.*20 in, 2 out\n\nhelper started.*"
        r"tool boom.*raised KeyError.*failed · KeyError.*\n\n2 runs · 30 in, 3 out\n$",
        shown,
    ), shown


def test_log_shows_queueing_compaction_and_rewinds(cli, store):
    with a.Runtime(store, queue=lambda thread_id, tenant_id: None) as runtime:
        model = ScriptedModel(lambda request: "Yes.")
        agent = a.Agent("helper", model=model, compaction=a.KeepRecent(50), runtime=runtime)
        runtime.register(agent)
        agent.invoke("word " * 50, thread_id="t")
        agent.submit("two", thread_id="t")
        runtime.work("t", None)
        runtime.rewind("t")
        agent.submit("three", thread_id="t")
    shown = cli("log", "t", "--store", store).stdout
    assert re.search(
        r"(?s)helper queued.*helper started.*history compacted.*2 old messages left out.*"
        r"rewound by 1 turn.*helper queued [^\n]+\n\n2 runs\n$",
        shown,
    ), shown
    assert "interrupted" not in shown
    assert cli("threads", "--store", store).stdout.splitlines()[1].split()[:2] == ["t", "queued"]


def test_tenants_see_only_their_own(cli, filled):
    shown = cli("threads", "--store", filled).stdout
    assert [line.split()[:3] for line in shown.splitlines()] == [
        ["THREAD", "STATE", "AGENT"],
        ["[/t]", "failed", "helper"],
    ]
    listed = cli("threads", "--store", filled, "--tenant", "acme", "--json").stdout
    assert json.loads(listed)["thread_id"] == "theirs"
    empty = cli("threads", "--store", filled, "--tenant", "other")
    assert (empty.exit_code, empty.stdout) == (0, "") and "no threads" in empty.stderr
    for flags in (), ("--follow",):
        refused = cli("log", "theirs", "--store", filled, *flags)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "another tenant" in refused.stderr and "acme" not in refused.stderr


def test_a_missing_thread_is_an_error(cli, filled):
    result = cli("log", "nope", "--store", filled)
    assert result.exit_code == 1 and "no thread 'nope'" in result.stderr


@pytest.mark.parametrize("command", [["threads"], ["log", "t"], ["log", "t", "--follow"]])
def test_a_mistyped_path_creates_nothing(cli, store, tmp_path, command):
    result = cli(*command, "--store", store)
    assert result.exit_code == 2 and "no database at" in result.stderr
    assert list(tmp_path.iterdir()) == []
    assert cli(*command, "--store", "memory://").exit_code == 2


def test_a_file_that_is_no_database_is_an_error(cli, store, tmp_path):
    (tmp_path / "runs.db").write_text("Not a database, but long enough to have a header. " * 9)
    result = cli("threads", "--store", store)
    assert result.exit_code == 1 and "not a SQLite database" in result.stderr


@pytest.mark.parametrize("command", [["threads"], ["log", "t"], ["log", "t", "--follow"]])
def test_an_unrelated_database_is_left_as_it_is(cli, store, tmp_path, command):
    with closing(sqlite3.connect(path := tmp_path / "runs.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    before = path.read_bytes()
    result = cli(*command, "--store", store)
    assert result.exit_code == 2 and "no agents_sync tables" in result.stderr
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.postgres
def test_postgres_is_read_and_never_given_tables(cli, postgres_url):
    for _ in range(2):  # the second would find what the first had made
        result = cli("threads", "--store", postgres_url)
        assert result.exit_code == 2 and "no agents_sync tables" in result.stderr
    with a.Runtime(postgres_url) as runtime:
        a.Agent("helper", model=ScriptedModel("A"), runtime=runtime).invoke("go", thread_id="t")
    assert "completed" in cli("log", "t", "--store", postgres_url).stdout
