import pytest

from support import ROOT
from support.browser import Visitor, chromium
from support.mcp.npm import provide_to_npx
from support.programs import run_program
from support.provider_server import Call
from support.web import Server

# The demo needs a model that calls tools, so live_tests/ runs it. The other needs Node.
TESTED_APART = ("demo.py", "ask_a_folder.py")
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.name not in TESTED_APART)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_and_prints(example, tmp_path, provider_server):
    assert run_program(example, tmp_path, provider_server).stdout.strip()


@pytest.mark.mcp
def test_ask_a_folder_reads_a_file_through_the_real_server(tmp_path, provider_server):
    provide_to_npx(tmp_path)
    (tmp_path / "weather.txt").write_text("Oslo has sun today.")
    provider_server.reply(Call("read_text_file", {"path": str(tmp_path / "weather.txt")}))
    done = run_program(ROOT / "examples/ask_a_folder.py", tmp_path, provider_server)
    first, second = [request.body for request in provider_server.requests]
    assert len(first["tools"]) == 3
    assert second["messages"][-1]["content"] == "Oslo has sun today."
    assert done.stdout.endswith("It is sunny in Oslo.\n")


@pytest.mark.browser
@pytest.mark.parametrize("framework", ["flask", "django"])
def test_a_web_example_chats_in_chromium(framework, tmp_path, provider_server):
    provider_server.reply("Hello there.")
    env = provider_server.environ | {"MODEL": "openai:test-model"}
    command = [ROOT / "examples" / "web" / f"{framework}_app.py"]
    with (
        Server(command, tmp_path, env) as server,
        chromium() as browser,
        Visitor(browser) as visitor,
    ):
        chat = visitor.open(server.wait_until_up().url)
        chat.say("Hi.")
        chat.shows("Hi.", "Hello there.")
