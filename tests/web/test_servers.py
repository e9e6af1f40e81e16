"""Real servers, with two worker processes on one store."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from agents_sync.store import open_store
from support import ROOT
from support.clocks import let_a_lease_pass
from support.ports import free_port
from support.provider_server import Call, Hold
from support.waiting import PATIENCE, wait_until
from support.web import Client, Server, kinds, text_of

pytestmark = pytest.mark.servers

WORKERS = {"gthread": "-k gthread --threads 8 --preload", "gevent": "-k gevent"}
DEPLOYMENT = ROOT / "docs" / "guides" / "deployment.md"

each_setup = pytest.mark.parametrize(
    ("framework", "worker_class", "database"),
    [
        ("flask", "gthread", "sqlite"),
        ("django", "gevent", "sqlite"),
        pytest.param("django", "gthread", "postgres", marks=pytest.mark.postgres),
        pytest.param("flask", "gevent", "postgres", marks=pytest.mark.postgres),
    ],
)


@pytest.fixture
def store_url(request, database, tmp_path):
    if database == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/t.db"


@pytest.fixture
def gunicorn(store_url, provider_server, stack, tmp_path, framework, worker_class):
    def start(grace=60):
        env = {"FRAMEWORK": framework, "STORE": store_url, "GRACE": str(grace)}
        command = f"-m gunicorn -b 127.0.0.1:{{port}} -w 2 {WORKERS[worker_class]}"
        env |= provider_server.environ | {"HOME": str(tmp_path)}
        server = Server([*command.split(), "support.web_app:wsgi"], tmp_path, env)
        return stack.enter_context(server).wait_until_up()

    return start


def on_other_worker(first, send, *args, **options):
    def attempt():
        response = send(*args, headers={"X-Not-Worker": first.headers["X-Worker"]}, **options)
        return response.close() if response.status == 421 else response

    return wait_until(attempt)


@each_setup
def test_two_workers_share_a_thread(gunicorn, provider_server):
    server, hold = gunicorn(), Hold()
    provider_server.reply("One ", hold, "two.")
    first = server.ask(request_id="r")
    first.until("token")
    second = on_other_worker(first, server.get, "events", last_id=first.last_id)
    same = on_other_worker(second, server.get, "events", last_id=first.last_id)
    repeat = on_other_worker(first, server.ask, request_id="r")
    first.close()
    assert kinds(second.until("live_gap")) == ["live_gap"]
    hold.event.set()
    assert text_of(same) == "two."
    assert [list(each)[-1]["output"] for each in (second, repeat)] == ["One two."] * 2
    assert len(provider_server.requests) == 1

    provider_server.reply("Three ", Hold())
    third = server.ask()
    third.until("token")
    assert on_other_worker(third, server.post, "cancel").json()["state"] == "cancelled"
    assert kinds(third)[-1] == "cancelled"
    assert provider_server.requests[1].closed.wait(PATIENCE)
    assert "Traceback" not in server.log


@each_setup
def test_a_run_lives_while_any_worker_has_a_browser(gunicorn, provider_server, stack, store_url):
    def marked_until():
        query = "SELECT watched_until FROM agents_sync_threads"
        return store._read(lambda sql: sql.run(query))[0][0]

    def end_marks():
        store._write(lambda sql: sql.run("UPDATE agents_sync_threads SET watched_until = 0"))

    server, store = gunicorn(grace=0), stack.enter_context(open_store(store_url))
    provider_server.reply("One ", Hold())
    first = server.ask()
    first.until("token")
    second = on_other_worker(first, server.get, "events", last_id=first.last_id)
    second.until("live_gap")
    marks = {wait_until(marked_until)}
    first.close()
    # The first worker looks at the mark every second, which is also how often it is renewed.
    wait_until(lambda: marks.add(marked_until()) or len(marks) > 2)
    assert (second.block(), server.state()) == ([":"], "running")
    second.close()
    closed = provider_server.requests[0].closed
    wait_until(lambda: end_marks() or closed.wait(0.1))  # A last renewal may be on its way.
    wait_until(lambda: server.state() == "cancelled")


@each_setup
def test_a_killed_workers_turn_is_recovered_by_another(
    gunicorn, provider_server, store_url, tmp_path
):
    server = gunicorn()
    provider_server.reply(Call("charge", {}))
    provider_server.reply("You have ", Hold())
    provider_server.reply("You have paid.")
    first = server.ask()
    first.until("token")
    second = on_other_worker(first, server.get, "events", last_id=first.last_id)
    os.kill(int(first.headers["X-Worker"]), signal.SIGKILL)
    let_a_lease_pass(store_url)
    assert list(second)[-1]["error_type"] == "Interrupted"
    assert server.state() == "interrupted"
    events = list(server.post("recover"))
    assert (kinds(events)[0], events[-1]["output"]) == ("run_recovered", "You have paid.")
    assert (tmp_path / "charges").read_text() == "charged\n"
    assert len(provider_server.requests) == 3


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", DEPLOYMENT.read_text(), re.DOTALL)


def example(command, stack, tmp_path, provider_server):
    """An example app, started by one of the guide's commands."""
    arguments = ["-m", *command.replace("8000", "{port}").split()]
    env = provider_server.environ | {"MODEL": "openai:test-model", "HOME": str(tmp_path)}
    return stack.enter_context(Server(arguments, tmp_path, env)).wait_until_up()


def assert_streams(client, provider_server):
    hold = Hold()
    provider_server.reply("One ", hold, "two.")
    response = client.ask(headers={"Accept-Encoding": "gzip"})
    assert text_of(response.until("token")) == "One "
    hold.event.set()
    assert list(response)[-1]["output"] == "One two."


@pytest.mark.parametrize("line", range(3))
def test_the_guides_commands_serve_the_examples(stack, tmp_path, provider_server, line):
    commands = blocks("sh")[0].splitlines()
    assert len(commands) == 3
    assert_streams(example(commands[line], stack, tmp_path, provider_server), provider_server)


def test_the_guides_nginx_block_streams(stack, tmp_path, provider_server):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    assert program, "nginx was not found. Run: apt-get install nginx-light"
    server = example(blocks("sh")[0].splitlines()[0], stack, tmp_path, provider_server)
    client = Client(free_port())
    folders = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; gzip on; gzip_types *;
            {" ".join(f"{name}_temp_path {name};" for name in folders)}
            server {{
                listen 127.0.0.1:{client.port};
                {blocks("nginx")[0].replace("8000", str(server.port))}
            }}
        }}""")
    nginx = subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    for step in (nginx.wait, nginx.kill, client.hang_up):
        stack.callback(step)

    def is_up():
        assert nginx.poll() is None
        with suppress(ConnectionError):
            return client.get("history").status == 200

    wait_until(is_up)
    assert_streams(client, provider_server)
    own_origin = {"Origin": f"http://127.0.0.1:{client.port}"}
    assert client.post("cancel", headers=own_origin).status == 200
