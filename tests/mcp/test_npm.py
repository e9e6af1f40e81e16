"""The reference servers and the official conformance suite, from npm."""

import base64
import json
import shlex
import subprocess
import sys

import pytest

from agents_sync import Agent, ToolError, UserProgress
from agents_sync.mcp import McpServer
from agents_sync.model import File
from support.files import png
from support.mcp.npm import node_command, require_node
from support.mcp.servers import HERE, NEW, OLD, agent_calling, tool_names, use
from support.provider_server import Call

pytestmark = [pytest.mark.mcp, pytest.mark.timeout(300)]


def test_server_everything():
    with McpServer.stdio(node_command("server-everything", "stdio")) as server:
        assert agent_calling(server, "get-sum", {"a": 2, "b": 3}).invoke("Go.").endswith("is 5.")
        [image] = [part for part in use(server, "get-tiny-image") if isinstance(part, File)]
        assert (image.media_type, image.data[:4]) == ("image/png", b"\x89PNG")
        assert use(server, "get-resource-links", {"count": 2}).count("Link: demo://") == 2
        weather = use(server, "get-structured-content", {"location": "Chicago"})
        assert "temperature" in json.loads(weather)
        assert "declined" in use(server, "trigger-elicitation-request")

        arguments = {"duration": 0.1, "steps": 3}
        run = agent_calling(server, "trigger-long-running-operation", arguments).session("Go.")
        progress = [e.payload["progress"] for e in run.iter_events() if isinstance(e, UserProgress)]
        assert progress == [1, 2, 3]


def test_server_everything_takes_a_reply():
    command = node_command("server-everything", "stdio")
    with McpServer.stdio(command, on_question=lambda question: {"name": "Ann"}) as server:
        assert "Name: Ann" in use(server, "trigger-elicitation-request")


def test_server_filesystem(tmp_path):
    folder = tmp_path / "shared"
    folder.mkdir()
    (tmp_path / "private.txt").write_text("no")
    with McpServer.stdio(node_command("server-filesystem", folder), prefix="fs_") as server:
        assert len(tool_names(server)) == 14
        note = {"path": str(folder / "note.txt")}
        agent_calling(server, "fs_write_file", note | {"content": "Grüße"}).invoke("Go.")
        assert (folder / "note.txt").read_text(encoding="utf-8") == "Grüße"
        assert agent_calling(server, "fs_read_text_file", note).invoke("Go.") == "Grüße"
        with pytest.raises(ToolError, match="Access denied"):
            use(server, "fs_read_text_file", {"path": str(tmp_path / "private.txt")})


def test_an_image_from_a_folder_reaches_the_provider(tmp_path, provider_server):
    image = png(marker=bytes(range(256)) * 4000)
    (tmp_path / "chart.png").write_bytes(image)
    provider_server.reply(Call("read_media_file", {"path": str(tmp_path / "chart.png")}))
    provider_server.reply("A rise.")
    model = provider_server.client()
    with McpServer.stdio(node_command("server-filesystem", tmp_path)) as server:
        Agent("test", model=model, tools=[server]).invoke("What does the chart show?")
    sent = json.dumps(provider_server.requests[-1].body)
    assert sent.count(f"data:image/png;base64,{base64.b64encode(image).decode()}") == 1


@pytest.mark.parametrize(
    ("revision", "scenario"),
    [
        (OLD, "initialize"),
        (OLD, "tools_call"),
        (OLD, "sse-retry"),
        (OLD, "elicitation-sep1034-client-defaults"),
        (NEW, "tools_call"),
        (NEW, "request-metadata"),
        (NEW, "sep-2322-client-request-state"),
        (NEW, "http-standard-headers"),
        (NEW, "http-custom-headers"),
        (NEW, "http-invalid-tool-headers"),
        (NEW, "json-schema-ref-no-deref"),
        (NEW, "json-schema-2020-12-preservation"),
    ],
)
def test_conformance(revision, scenario, tmp_path):
    require_node(22)
    client = shlex.join([sys.executable, "-P", str(HERE / "conformance_client.py")])
    options = ["--command", client, "--scenario", scenario, "--spec-version", revision]
    command = node_command("conformance", "client", *options, "--timeout", 90_000)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = done.stdout + done.stderr
    assert done.returncode == 0 and "OVERALL: PASSED" in report, report
