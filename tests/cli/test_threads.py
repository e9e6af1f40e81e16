"""The subcommands of `agents-sync threads`."""

import json
import re
import sqlite3
import time
from contextlib import closing, suppress
from datetime import datetime, timedelta

import pytest

import agents_sync as a
from agents_sync.cli.options import moment
from agents_sync.testing import ScriptedModel, call
from support.files import PNG
from support.terminal import COMMAND, Terminal

NASTY = "\x1b]0;title\x07\u202e[/red]"
TENANTS = {"mine": None, "a1": "acme", "a2": "acme", "b1": "bolt"}


@pytest.fixture
def runtime(store):
    with a.Runtime(store) as runtime:
        yield runtime


@pytest.fixture
def helper(runtime):
    model = ScriptedModel(lambda request: "Hi.", usage=a.Usage(1000, 5), price=a.Price(1, 2))
    helper = a.Agent("helper", model=model, runtime=runtime)
    for thread, tenant in TENANTS.items():
        helper.invoke(f"About {thread}", thread_id=thread, tenant_id=tenant)
    return helper


@pytest.fixture
def threads(cli, store, runtime):
    return lambda command, *args: cli("threads", command, "--store", store, *args)


def lines(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def left(runtime):
    return {each.thread_id for each in runtime.threads(all_tenants=True)}


def test_users_are_listed_searched_moved_counted_and_purged(threads, helper, runtime):
    acme = ("--tenant", "acme")
    for user, query in [("ann", "Größe 42"), ("bob", "Size 43")]:
        helper.invoke(query, thread_id=user, tenant_id="acme", user_id=user, about=f"order:{user}")

    def found(*flags):
        return [each["thread_id"] for each in lines(threads("list", "--json", *acme, *flags))]

    assert found("--user", "ann") == found("--search", "GRÖSSE") == found("--about", "order:ann")
    assert found("--user", "ann") == ["ann"]
    assert re.match(r"THREAD +USER .*\nbob +bob ", threads("list", *acme).stdout)
    assert "user ann · about order:ann" in threads("show", "ann", *acme).stdout
    assert "not belong to this user" in threads("show", "ann", *acme, "--user", "bob").stderr
    none = threads("list", *acme, "--user", "bob", "--search", "42").stderr
    assert "no such threads of user 'bob' " in none

    heading, *rows = threads("usage", *acme, "--by", "user", "--by", "day").stdout.splitlines()
    assert heading.split()[:4] == ["TENANT", "DAY", "USER", "MODEL"]
    assert [row.split()[2] for row in rows[:3]] == ["-", "ann", "bob"]
    assert rows[3].split()[:2] == ["total", "4,000"]
    [row] = lines(threads("usage", "--json", *acme, "--thread", "bob", "--by", "day"))
    assert (row["usage"]["input_tokens"], len(row["day"])) == (1000, 10)

    assert threads("reassign", "a1", *acme).exit_code == 2
    assert threads("reassign", "a1", *acme, "--to-user", "ann").exit_code == 0
    assert threads("purge", "-y", *acme, "--user", "ann").stdout == "Deleted 2 threads.\n"
    assert left(runtime) == {"mine", "a2", "b1", "bob"}


def test_the_inbox_is_listed(threads, helper):
    assert "Nothing waits" in threads("inbox", "mine").stderr
    helper.submit(NASTY, thread_id="mine", after=timedelta(days=1), hidden=True, request_id="n")
    _, item = threads("inbox", "mine").stdout.splitlines()
    assert item.split()[:3] == ["n", "queue", "application"] and "\x1b" not in item
    assert [each["text"] for each in lines(threads("inbox", "mine", "--json"))] == [NASTY]
    assert "another tenant" in threads("inbox", "a1").stderr
    threads("take-over", "mine", "--by", "eva")
    assert "completed (taken over)" in threads("list").stdout


def test_an_answer_is_rated_and_found_by_its_rating(threads, helper):
    def answer():
        return lines(threads("show", "mine", "--json"))[0]["messages"][-1]

    assert threads("rate", "mine", answer()["id"], "DOWN", "--comment", NASTY).exit_code == 0
    assert (answer()["rating"], answer()["rating_comment"]) == (-1, NASTY)
    assert "Rated down: \\u001b" in threads("show", "mine").stdout
    [found] = lines(threads("list", "--all-tenants", "--rating", "down", "--json"))
    assert found["thread_id"] == "mine"
    threads("rate", "mine", answer()["id"], "none")
    assert answer()["rating"] is None


def test_a_list_has_titles_and_crosses_tenants_only_when_asked(threads, helper):
    for flags, ids in [((), "mine"), (("--tenant", "acme"), "a2 a1")]:
        assert [
            each["thread_id"] for each in lines(threads("list", "--json", *flags))
        ] == ids.split()
    heading, first, *rest = threads("list", "--all-tenants").stdout.splitlines()
    assert heading.split() == ["THREAD", "TENANT", "STATE", "AGENT", "EVENTS", "UPDATED", "TITLE"]
    assert re.fullmatch(r"b1 +bolt +completed +helper +3 +\S+ \S+  About b1", first)
    assert len(rest) == 3


def test_pages_follow_their_cursors(threads, helper, runtime):
    helper.invoke("Odd", thread_id="a b:'c%20", tenant_id="acme")
    seen, flags = [], []
    while True:
        result = threads("list", "--all-tenants", "--limit", "1", "--json", *flags)
        [row] = lines(result)
        seen.append(row["thread_id"])
        if not result.stderr:
            break
        flags = result.stderr.split()[-2:]
        assert flags == ["--before", row["cursor"]] and re.fullmatch(r"[\w.:%]+", flags[1])
        runtime.delete_thread(row["thread_id"], tenant_id=row["tenant_id"])
    assert seen == ["a b:'c%20", *reversed(TENANTS)]


def test_a_list_is_filtered_by_state_and_says_why_a_turn_was_cancelled(threads, helper, runtime):
    model = ScriptedModel(["Half", lambda: runtime.cancel("cut", wait=False), 60.0])
    with suppress(a.RunCancelledError):
        a.Agent("helper", model=model, runtime=runtime).invoke("go", thread_id="cut")
    _, row = threads("list", "--state", "Cancelled").stdout.splitlines()
    assert row.startswith("cut     cancelled (requested)")
    assert "● helper\nHalf\n■ This answer was stopped.\n" in threads("show", "cut").stdout
    empty = threads("list", "--state", "failed")
    assert (empty.stdout, empty.exit_code) == ("", 0) and "no failed threads" in empty.stderr


def test_show_names_files_and_keeps_text_harmless(threads, runtime):
    def snap() -> a.File:
        return a.File(PNG.data, "image/png", "shot.png")

    @a.tool(needs_approval=True)
    def pay(to: str) -> str:
        return "paid"

    model = ScriptedModel([NASTY, call("snap")], call("pay", to=NASTY))
    agent = a.Agent("helper", model=model, tools=[snap, pay], runtime=runtime)
    with suppress(a.RunSuspendedError):
        agent.invoke(NASTY, thread_id="t", attachments=[a.File(b"x" * 1500, "text/csv", NASTY)])
    runtime.update_thread("t", metadata={NASTY: NASTY})
    shown = threads("show", "t").stdout
    assert (shown + threads("list").stdout).replace("\n", "").isprintable()
    assert re.search(
        r"(?s)\nsuspended · created.*\(text/csv, 1\.5 kB\)\n\n● helper\n.*→ snap.*✓ snap.*"
        rf"\+ shot\.png \(image/png, {PNG.size} bytes\).*\? helper wants to call pay",
        shown,
    ), shown
    [data] = lines(threads("show", "t", "--json"))
    query, _, result, _ = data["messages"]
    assert (query["text"], data["metadata"]) == (NASTY, {NASTY: NASTY})
    assert query["files"] == [{"name": NASTY, "media_type": "text/csv", "size": 1500}]
    assert result["tool_results"][0]["files"][0]["name"] == "shot.png"
    assert data["pending"][0]["arguments"] == {"to": NASTY}


def test_update_sets_only_what_is_given(threads, helper, runtime):
    assert threads("update", "a1", "--tenant", "acme", "--title", "Trip").exit_code == 0
    assert threads("update", "a1", "--tenant", "acme", "--metadata", '{"pin": 1}').exit_code == 0
    status = runtime.status("a1", tenant_id="acme")
    assert (status.title, status.metadata) == ("Trip", {"pin": 1})


def test_rewind_prints_what_it_removed(threads, helper, runtime):
    for query in ("two", "three"):
        helper.invoke(query, thread_id="mine")
    shown = threads("rewind", "mine", "--turns", "2").stdout
    assert re.fullmatch(r"(?s)Removed 2 turns:\n\n› two\n.*› three\n\n● helper\nHi\.\n", shown)
    assert [message.text for message in runtime.history("mine")] == ["About mine", "Hi."]


@pytest.mark.parametrize("command", ["show", "update --title x", "rewind", "delete"])
@pytest.mark.parametrize(("thread", "message"), [("a1", "another tenant"), ("no", "no thread")])
def test_a_thread_that_is_not_ours_is_refused(threads, helper, runtime, command, thread, message):
    before = runtime.threads(all_tenants=True)
    result = threads(*command.split(), thread)
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr
    assert runtime.threads(all_tenants=True) == before


@pytest.mark.parametrize(
    ("command", "deleted"),
    [
        ("delete a1 --tenant acme", "a1"),
        ("purge -y --tenant acme", "a1 a2"),
        ("purge -y --older-than CUT", "mine"),
        ("purge -y --older-than CUT --tenant acme", "a1"),
        ("purge -y --older-than CUT --all-tenants", "mine a1"),
        ("purge -y --older-than 1h --all-tenants", ""),
    ],
)
def test_deleting_takes_only_what_was_named(threads, helper, runtime, command, deleted):
    times = [runtime.status(each, tenant_id="acme").updated_at for each in ("a1", "a2")]
    cut = datetime.fromtimestamp(sum(times) / 2).isoformat()
    result = threads(*command.replace("CUT", cut).split())
    assert re.fullmatch(
        rf"Deleted ({len(deleted.split())} threads?|thread 'a1')\.\n", result.stdout
    )
    assert left(runtime) == TENANTS.keys() - deleted.split()


@pytest.mark.parametrize(("typed", "status", "gone"), [("y", 0, {"a1", "a2"}), ("", 1, set())])
def test_purge_asks_first_in_a_terminal(helper, runtime, store, typed, status, gone):
    with Terminal([*COMMAND, "threads", "purge", "--store", store, "--tenant", "acme"]) as terminal:
        terminal.expect("Delete every thread of tenant 'acme'?")
        terminal.send(f"{typed}\r")
        assert terminal.status() == status
    assert left(runtime) == TENANTS.keys() - gone


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("purge -y", "Say which threads"),
        ("purge -y --all-tenants", "Say which threads"),
        ("purge -y --tenant=", "1 to 256 characters"),
        ("purge --tenant acme", "add --yes"),
        ("purge -y --tenant acme --all-tenants --older-than 0s", "not both"),
        ("purge -y --older-than 6m", "neither an age"),
        ("purge -y --older-than 30", "neither an age"),
        ("purge -y --older-than 99999999999d", "neither an age"),
        ("delete --tenant acme", "Missing argument"),
        ("update mine", "--title, --metadata"),
        ("update mine --metadata [1]", "JSON object"),
        ("rewind mine --turns 0", "--turns"),
        ("list --before a1", "cursor"),
        ("usage --tenant acme --all-tenants", "not both"),
    ],
)
def test_wrong_usage_changes_nothing(threads, helper, runtime, command, message):
    before = runtime.threads(all_tenants=True)
    result = threads(*command.split())
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert runtime.threads(all_tenants=True) == before


def test_a_flag_before_the_command_is_not_ignored(cli, store, helper, runtime):
    result = cli("threads", "--tenant", "acme", "purge", "--store", store, "--older-than=0s", "-y")
    assert result.exit_code == 2 and "after the command" in result.stderr
    assert left(runtime) == TENANTS.keys()
    assert cli("threads").exit_code == 2


@pytest.mark.parametrize("command", ["update t --title x", "rewind t", "purge -y --tenant a"])
def test_a_command_that_writes_makes_no_store(cli, store, tmp_path, command):
    result = cli("threads", *command.split(), "--store", store)
    assert "no database at" in result.stderr and list(tmp_path.iterdir()) == []
    with closing(sqlite3.connect(path := tmp_path / "runs.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    before = path.read_bytes()
    result = cli("threads", *command.split(), "--store", store)
    assert "no agents_sync tables" in result.stderr and path.read_bytes() == before


def test_usage_is_by_tenant_and_outlives_the_threads(threads, helper):
    threads("purge", "--tenant", "acme", "--yes")
    assert threads("usage", "--all-tenants", "--since", "1h").stdout.splitlines() == [
        "TENANT  MODEL     INPUT  CACHED  OUTPUT     COST",
        "-       scripted  1,000       0       5  $0.0010",
        "acme    scripted  2,000       0      10  $0.0020",
        "bolt    scripted  1,000       0       5  $0.0010",
        "total             4,000       0      20  $0.0040",
    ]
    [row] = lines(threads("usage", "--tenant", "acme", "--json"))
    assert (row["tenant_id"], row["usage"]["input_tokens"]) == ("acme", 2000)
    assert row["cost"] == pytest.approx(0.00202)
    assert [each["tenant_id"] for each in lines(threads("usage", "--json"))] == [None]
    assert "no model calls without a tenant" in threads("usage", "--until", "2020-01-01").stderr


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90min", 5400), (" 1.5H\n", 5400), ("30 days", 30 * 86400), ("1w", 604800)],
)
def test_an_age_is_read_as_people_write_it(text, seconds):
    before = time.time()
    assert before - 0.001 <= moment(text).timestamp() + seconds <= time.time() + 0.001


def test_a_date_is_local_unless_it_has_an_offset():
    assert moment("2026-03-01").timestamp() == datetime(2026, 3, 1).timestamp()
    assert moment("1970-01-02t00:00z").timestamp() == 86400


def test_staff_take_over_reply_withdraw_and_hand_back(threads, helper, runtime):
    helper.submit("Nudge", thread_id="mine", hidden=True, after=timedelta(days=1), request_id="n")
    assert threads("take-over", "mine", "--by", "eva").exit_code == 0
    assert threads("append", "mine", "Eva here.", "--by", "eva").exit_code == 0
    shown = threads("show", "mine").stdout
    assert re.search(r"(?s)taken over by eva.*● eva\nEva here\..*waiting \(n, due .*Nudge", shown)
    [data] = lines(threads("show", "mine", "--json"))
    assert (data["inbox"][0]["text"], data["messages"][-1]["by"]) == ("Nudge", "eva")
    assert [threads("withdraw", "mine", "n").exit_code != 0 for _ in range(2)] == [False, True]
    threads("hand-back", "mine")
    assert (runtime.status("mine").taken_over_by, runtime.status("mine").inbox) == (None, ())
