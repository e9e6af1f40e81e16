"""Attaching files, with `-a` and with `/attach`."""

import pytest

from agents_sync import Agent, File
from agents_sync.cli import live_show
from agents_sync.testing import ScriptedModel, call
from support.files import PDF, PNG

SHOT = f"(image/png, {PNG.size} bytes)"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    contents = {
        "Ann's shot.PNG": PNG.data,
        "a.pdf": PDF.data,
        "b.csv": b"1,2",
        "empty.txt": b"",
        "x.exe": b"MZ" + bytes(range(256)),
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)


@pytest.fixture
def helper():
    return Agent("helper", model=ScriptedModel(lambda request: "Seen."))


def sent(agent):
    """For each model call, the names of its query's files."""
    return [[file.name for file in each.messages[-1].files] for each in agent.model.requests]


def test_run_sends_its_files_in_order(cli, helper):
    result = cli("run", "Look", "-a", "Ann's shot.PNG", "-a", "b.csv", agent=helper)
    assert (result.exit_code, result.stdout) == (0, "Seen.\n")
    assert [file.data for file in helper.model.requests[0].messages[0].files] == [PNG.data, b"1,2"]


@pytest.mark.parametrize("command", [["run", "Look"], ["chat"]])
@pytest.mark.parametrize(
    ("name", "message"),
    [("no.png", "Cannot read"), ("empty.txt", "is empty"), ("x.exe", "export a PDF")],
)
def test_a_bad_file_is_wrong_usage(cli, helper, command, name, message):
    result = cli(*command, "-a", name, agent=helper, input="Look\n")
    assert (result.exit_code, sent(helper)) == (2, []) and message in result.stderr
    assert "media_type" not in result.stderr


def test_the_flag_of_chat_is_for_the_first_message(cli, helper):
    result = cli("chat", "-a", "b.csv", agent=helper, input="one\ntwo\n/history\n")
    assert sent(helper) == [["b.csv"], []]
    assert "› one\n  + b.csv (text/csv, 3 bytes)\n\n● helper\nSeen.\n" in result.stdout


@pytest.mark.parametrize(
    "typed", ["Ann's shot.PNG", '"Ann\'s shot.PNG" ', r"Ann\'s\ shot.PNG", "~/Ann's shot.PNG\r"]
)
def test_attach_takes_a_path_as_it_is_typed_or_dragged_in(chat, helper, typed):
    shown = chat(helper, f"/Attach {typed}", "Look")
    assert f"+ Ann's shot.PNG {SHOT}" in shown and sent(helper) == [["Ann's shot.PNG"]]


def test_files_gather_until_they_are_sent_or_detached(chat, helper):
    typed = ["/attach a.pdf b.csv", "/attach no.png", "/attach", "one"]
    shown = chat(helper, *typed, "/attach b.csv", "/detach", "two")
    assert sent(helper) == [["a.pdf", "b.csv"], []] and "Cannot read 'no.png'" in shown


def test_files_stay_attached_if_the_turn_is_refused(cli, provider_server):
    provider_server.reply("Seen.")
    model = ["--model", "ollama:test-model", "--base-url", provider_server.url]
    result = cli("chat", *model, "-a", "a.pdf", input="one\n/detach\ntwo\n")
    assert result.stdout.count("+ a.pdf") == 2 and "Error: " in result.stdout
    [request] = provider_server.requests
    assert [message["content"] for message in request.body["messages"]] == ["two"]
    assert cli("run", "one", *model, "-a", "a.pdf").exit_code == 2


def test_live_show_names_a_users_files_and_a_tools(capsys):
    def snap() -> File:
        return File(PNG.data, "image/png", "new.png")

    agent = Agent("helper", model=ScriptedModel(call("snap"), "Seen."), tools=[snap])
    assert live_show(agent, "Look", attachments=[File(PNG.data, "image/png", "old.png")]) == "Seen."
    shown = capsys.readouterr().out
    assert f"› Look\n  + old.png {SHOT}\n" in shown and f"  + new.png {SHOT}\n" in shown
