"""vcrpy records, replays and blocks a client's requests."""

import re
import subprocess
import sys
import threading

import pytest
import vcr
from vcr.errors import CannotOverwriteExistingCassetteException

from agents_sync import Agent, ProviderError
from agents_sync.model import CancelToken
from agents_sync.model.cancel import Interrupted
from support.processes import ROOT, run_python
from support.provider_server import Call, Hold, HttpError
from support.waiting import PATIENCE
from tests.providers.frames import hello


@pytest.fixture
def cassette(tmp_path):
    return lambda mode: vcr.use_cassette(tmp_path / "tape.yaml", record_mode=mode)


def look() -> str:
    return "Seen."


@pytest.mark.parametrize("streaming", [True, False])
def test_a_turn_is_recorded_and_replayed(provider_server, protocol, cassette, streaming):
    provider_server.reply(Call("look", {}))
    provider_server.reply("It is ", "sunny.")
    agent = Agent("a", model=provider_server.client(protocol), tools=[look], streaming=streaming)
    for mode in ("once", "none"):
        with cassette(mode):
            assert "".join(agent.session("Go.").iter_text()) == "It is sunny."
    assert len(provider_server.requests) == 2


def test_an_error_is_replayed(provider_server, cassette):
    provider_server.reply(HttpError(401, "Who are you?"))
    for mode in ("once", "none"):
        with cassette(mode), pytest.raises(ProviderError, match="Who are you"):
            provider_server.client().chat(hello())


def test_an_open_connection_does_not_get_round_a_cassette(provider_server, cassette):
    provider_server.respond = lambda request: ["Hi."]
    with provider_server.client() as client:
        client.chat(hello())
        with cassette("none"), pytest.raises(CannotOverwriteExistingCassetteException):
            client.chat(hello())
        assert len(provider_server.requests) == 1
        assert client.chat(hello()).message.text == "Hi."


def test_a_cancel_closes_the_socket_while_recording(provider_server, cassette):
    provider_server.reply("One", Hold())
    token = CancelToken()

    def cancel():
        provider_server.wait_for_request().held.wait(PATIENCE)
        token.cancel()

    threading.Thread(target=cancel).start()
    with cassette("once"), pytest.raises(Interrupted):
        list(provider_server.client().chat_stream(hello(cancel=token)))
    assert provider_server.requests[0].closed.wait(PATIENCE)


def test_the_first_client_of_a_process_may_be_made_in_a_cassette(provider_server, tmp_path):
    provider_server.respond = lambda request: ["Hi."]
    program = f"""
import vcr
from agents_sync import Agent
for mode in ("once", "none"):
    with vcr.use_cassette({str(tmp_path / "tape.yaml")!r}, record_mode=mode):
        print(Agent("a", model="ollama:m").invoke("Go."))
print(Agent("a", model="ollama:m").invoke("Go."))
"""
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, env=provider_server.environ, text=True)
    assert (printed.split(), len(provider_server.requests)) == (["Hi."] * 3, 2)


def test_the_guides_recipe_records_replays_and_notices_a_new_prompt(provider_server, tmp_path):
    guide = (ROOT / "docs" / "guides" / "testing.md").read_text(encoding="utf-8")
    [recipe] = [each for each in re.findall(r"(?s)```python\n(.*?)```", guide) if "vcr" in each]

    def run(source, *flags):
        (tmp_path / "test_recipe.py").write_text(source)
        code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
        return run_python(code, *flags, cwd=tmp_path, env=provider_server.environ, check=False)

    provider_server.reply("It is sunny in Oslo.")
    assert [run(recipe, *flags).returncode for flags in (["--record-mode=once"], [])] == [0, 0]
    assert "CannotOverwrite" in run(recipe.replace("Be brief.", "Be verbose.")).stdout
    [cassette] = tmp_path.glob("cassettes/*/*.yaml")
    assert len(provider_server.requests) == 1
    assert "test-key" not in cassette.read_text()
