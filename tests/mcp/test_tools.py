"""A server's tools in an agent: names, options, caching, and results."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents_sync import Agent, Answer, ConfigurationError, RunSuspendedError, Runtime, ToolError
from agents_sync.mcp import McpError, McpServer, session
from agents_sync.mcp.definitions import names_for_model, read_definitions
from agents_sync.mcp.failures import Failure
from agents_sync.mcp.headers import argument_headers, mirrors_in
from agents_sync.mcp.protocol import result_of
from agents_sync.mcp.results import value_of
from agents_sync.model import File
from agents_sync.store import MemoryStore
from agents_sync.testing import ScriptedModel, call
from support.clocks import Clock
from support.files import png
from support.mcp.servers import NEW, OLD, agent_calling, fake_command, in_run, tool_names, use
from support.processes import run_python
from support.waiting import PATIENCE

PNG = png(side=1)


def test_prefix_and_only_decide_what_the_model_is_offered(stdio):
    model = ScriptedModel(call("a_echo", text="hi"), call("a_pid"), "Done.")
    Agent("test", model=model, tools=[stdio(prefix="a_", only=["echo", "fail"])]).invoke("Go.")
    assert [each.name for each in model.requests[0].tools] == ["a_echo", "a_fail"]
    echoed, hidden = [request.messages[-1].tool_results[0] for request in model.requests[1:]]
    assert echoed.content == "hi"
    assert "no tool named 'a_pid'" in hidden.content


def test_an_image_reaches_the_model_now_and_in_later_turns(stdio, tmp_path):
    model = ScriptedModel(call("picture"), "A dot.", "Still a dot.")
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        agent = Agent("test", model=model, tools=[stdio()], runtime=runtime)
        for text in ("Look.", "And now?"):
            agent.invoke(text, thread_id="t")
    for request in model.requests[1:]:
        [result] = [each for message in request.messages for each in message.tool_results]
        assert "Here." in result.content
        assert [(f.media_type, f.data) for f in result.files] == [("image/png", PNG)]


def test_a_mistyped_name_in_only_lists_the_real_ones(stdio):
    with pytest.raises(ConfigurationError, match="only= names 'Echo'.* 'echo', 'pid'"):
        tool_names(stdio(only=["Echo"]))


def test_two_tools_of_one_name_are_an_error_that_mentions_prefix(stdio):
    agent = Agent("test", model=ScriptedModel("Hi."), tools=[stdio(), stdio()])
    with pytest.raises(ConfigurationError, match="prefix="):
        agent.invoke("Go.")


def test_a_call_that_needs_approval_reaches_the_server_only_after_it(stdio, log):
    server = stdio(needs_approval=lambda call: call.name == "echo")
    with Runtime(MemoryStore()) as runtime:
        agent = agent_calling(server, "echo", {"text": "paid"}, runtime=runtime)
        with pytest.raises(RunSuspendedError) as suspension:
            agent.invoke("Go.", thread_id="t")
        assert log("call") == []
        server.close()
        assert agent.resume("t", [Answer.approve(suspension.value.pending[0].id)]) == "paid"


def test_a_question_outlasts_the_servers_process_and_the_call_is_not_repeated(stdio, log):
    server = stdio(revision=NEW)
    with Runtime(MemoryStore()) as runtime:
        agent = agent_calling(server, "book", runtime=runtime)
        with pytest.raises(RunSuspendedError) as suspension:
            agent.invoke("Go.", thread_id="t")
        server.close()
        assert agent.resume("t", [Answer.reply(suspension.value.pending[0].id, None)]) == "decline"
    assert (len(log("started")), len(log("call"))) == (2, 2)  # To ask, and with the answer.


WORKER = """
    import sys
    from agents_sync import Answer, RunSuspendedError, Runtime
    from agents_sync.mcp import McpServer
    from support.mcp.servers import agent_calling

    url, item, *command = sys.argv[1:]
    server = McpServer.stdio(command, needs_approval=True)
    agent = agent_calling(server, "book", runtime=Runtime(url))
    print(agent.resume("t", [Answer.reply(item, "3")]))
"""


def test_an_approved_calls_question_is_answered_from_another_process(stdio, log, tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    with Runtime(url) as runtime:
        agent = agent_calling(stdio(revision=NEW, needs_approval=True), "book", runtime=runtime)
        with pytest.raises(RunSuspendedError) as approval:
            agent.invoke("Go.", thread_id="t")
        with pytest.raises(RunSuspendedError) as question:
            agent.resume("t", [Answer.approve(approval.value.pending[0].id)])
    [item] = question.value.pending
    assert (
        run_python(WORKER, url, item.id, *fake_command("stdio", NEW, log)).stdout == "Booked 3.\n"
    )
    assert len(log("call")) == 2


def test_a_tools_error_is_told_to_the_model_and_a_servers_failure_fails_the_turn(stdio):
    server = stdio()
    assert agent_calling(server, "fail").invoke("Go.") == "No such order."
    with pytest.raises(McpError, match="exited"):
        agent_calling(server, "die").invoke("Go.")
    forgiving = agent_calling(server, "die", on_error=lambda error, call: "Unavailable.")
    assert forgiving.invoke("Go.") == "Unavailable."


def test_arguments_may_have_any_name(stdio):
    arguments = {"result": {"content": []}, "ctx": 1, "a-b": 2, "from": 3}
    assert use(stdio(), "give", arguments) == ""


@pytest.mark.parametrize("revision", [OLD, NEW])
def test_the_list_is_cached_until_the_server_says_that_it_changed(stdio, log, revision):
    server = stdio(revision=revision)
    assert in_run(server.tools) == in_run(server.tools)
    assert len(log("received", method="tools/list")) == 2  # It has two pages.
    use(server, "add_tool", {"name": "files.read"})
    assert use(server, "files_read") == use(server, "pid")


@pytest.mark.parametrize(
    ("revision", "quirk"),
    [(NEW, "empty-cursor-leads-on"), (NEW, "empty-cursor-ends"), (OLD, "empty-cursor-ends")],
)
def test_an_empty_cursor_loses_no_tool(stdio, revision, quirk):
    assert tool_names(stdio(quirk, revision=revision)) == tool_names(stdio())


def test_a_list_is_kept_for_a_minute_at_most(stdio, monkeypatch):
    clock = Clock(monkeypatch, session)
    server = stdio("long-cache", "silent-changes", revision=NEW)
    use(server, "add_tool", {"name": "new"})
    assert "new" not in tool_names(server)
    clock.advance(61)
    assert "new" in tool_names(server)


@pytest.mark.parametrize("quirks", [(), ("no-cache",)])
def test_runs_that_start_together_share_one_listing(stdio, log, monkeypatch, quirks):
    server, arrived, held = (
        stdio(*quirks, revision=NEW),
        threading.Barrier(8),
        session._RunLock.held,
    )

    def together(lock, deadline):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            arrived.wait(PATIENCE)
        return held(lock, deadline)

    seen = set()
    monkeypatch.setattr(session._RunLock, "held", together)
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(in_run, [server.tools] * 8))) == 1
    assert len(log("received", method="tools/list")) == 2  # It has two pages.


def test_a_result_of_an_unknown_type_is_no_success():
    with pytest.raises(Failure, match="unknown type"):
        result_of({"result": {"resultType": "deferred", "ticket": "7"}}, "tools/call")


def test_a_list_that_must_not_be_cached_is_fetched_again_but_keeps_its_tools(stdio, log):
    server = stdio("no-cache", revision=NEW)
    assert in_run(server.tools) == in_run(server.tools)
    assert len(log("received", method="tools/list")) == 4


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"inputRequests": {"a": {"method": "sampling/createMessage"}}}, "sampling or roots"),
        ({"requestState": "again"}, "still needed input after 20 rounds"),
    ],
)
def test_input_that_cannot_be_given_is_told_to_the_model(stdio, result, message, monkeypatch):
    monkeypatch.setattr("agents_sync.mcp.calls._POLL_SECONDS", 0)
    with pytest.raises(ToolError, match=message):
        use(stdio(revision=NEW), "give", {"result": {"resultType": "input_required", **result}})


def test_half_characters_and_infinite_numbers_do_not_reach_the_store(stdio, tmp_path):
    field = '{"type": "number", "maximum": 1e999, "minimum": NaN}'
    form = f'{{"message": "cut \\ud83d \\ud83d\\ude42", "requestedSchema": {field}}}'
    asks = f'{{"q": {{"method": "elicitation/create", "params": {form}}}}}'
    result = f'{{"resultType": "input_required", "inputRequests": {asks}}}'
    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        agent = agent_calling(stdio(revision=NEW), "give_raw", {"result": result}, runtime=runtime)
        with pytest.raises(RunSuspendedError) as suspension:
            agent.invoke("Go.", thread_id="t")
    assert suspension.value.pending[0].question == {
        "message": "cut \ufffd 🙂",
        "schema": {"type": "number", "maximum": None, "minimum": None},
    }


@pytest.mark.parametrize("schema", [None, {"type": "object"}, {"properties": None}])
def test_a_tool_without_arguments_has_a_schema_that_providers_take(schema):
    [definition] = read_definitions([{"name": "now", "inputSchema": schema}], "'test'").values()
    assert definition.schema == {"type": "object", "properties": {}}


def test_a_result_that_is_no_object_is_an_error(stdio):
    with pytest.raises(McpError, match="malformed reply to tools/call"):
        use(stdio(), "give", {"result": 5})


@pytest.mark.parametrize(
    "make",
    [
        lambda: McpServer.stdio("npx server"),
        lambda: McpServer.stdio([]),
        lambda: McpServer.stdio(["x"], env={"KEY": None}),
        lambda: McpServer.stdio(["x"], env=["KEY"]),
        lambda: McpServer.stdio(["x"], cwd=5),
        lambda: McpServer.stdio(["x"], only="echo"),
        lambda: McpServer.stdio(["x"], prefix="fs."),
        lambda: McpServer.stdio(["x"], timeout=0),
        lambda: McpServer.stdio(["x"], needs_approval=["echo"]),
        lambda: McpServer.stdio(["x"], on_question="yes"),
        lambda: McpServer.http("localhost:8000/mcp"),
        lambda: McpServer.http("http://localhost/mcp", timeout=None),
        lambda: McpServer.http("http://localhost/mcp", headers={"A": "é"}),
    ],
)
def test_bad_settings_are_refused_at_once(make):
    with pytest.raises(ConfigurationError):
        make()


def test_importing_costs_nothing_that_is_not_used():
    run_python("""
        import sys, agents_sync
        assert "agents_sync.mcp" not in sys.modules
        from agents_sync.mcp import McpServer
        McpServer.stdio(["unused"])
        assert not {"mcp", "requests", "asyncio"} & set(sys.modules)
    """)


def test_names_that_providers_refuse_become_distinct_names_that_they_take():
    names = names_for_model(["a.b", "a/b", "a_b", "c.d", "x" * 100, "x" * 101], "p_")
    assert (names["a_b"], names["c.d"]) == ("p_a_b", "p_c_d")
    assert len(set(names.values())) == 6
    assert max(map(len, names.values())) == 64


def test_a_faulty_definition_does_not_hide_the_others(caplog):
    listed = [5, {"name": ""}, {"name": "list", "inputSchema": {"type": "array"}}, {"name": "ok"}]
    assert list(read_definitions(listed, "'test'")) == ["ok"]
    assert "Tool 'list' of the MCP server 'test' is left out" in caplog.text


def test_annotated_arguments_become_headers():
    def header(name, kind="string"):
        return {"type": kind, "x-mcp-header": name}

    inner = {"properties": {"dry": header("Dry", "boolean")}, "default": header("Data")}
    mirrors = mirrors_in({"properties": {"a": header("A"), "b": header("B"), "inner": inner}})
    assert argument_headers(mirrors, {"a": "é\n", "b": None, "inner": {"dry": True}}) == {
        "Mcp-Param-A": "=?base64?w6kK?=",
        "Mcp-Param-Dry": "true",
    }
    for properties in (
        {"a": header("A b")},
        {"a": header("A", "number")},
        {"a": header("A"), "b": header("a")},
        {"a": {"anyOf": [header("A")]}},
    ):
        with pytest.raises(ValueError, match="x-mcp-header"):
            mirrors_in({"properties": properties})


PDF = base64.b64encode(b"%PDF-1.7").decode()


@pytest.mark.parametrize(
    ("block", "value"),
    [
        ({"type": "resource_link", "uri": "db://1", "name": "Order"}, "Link: db://1 - Order"),
        ({"type": "resource", "resource": {"uri": "db://1", "text": "Tea"}}, "db://1:\nTea"),
        (
            {
                "type": "resource",
                "resource": {"uri": "file:///a.pdf", "blob": PDF, "mimeType": "application/pdf"},
            },
            [File(b"%PDF-1.7", "application/pdf", "a.pdf")],
        ),
        ({"type": "later", "n": 1}, '{"type": "later", "n": 1}'),
    ],
)
def test_each_kind_of_content_has_a_form(block, value):
    assert value_of({"content": [block]}) == value


@pytest.mark.parametrize(
    ("data", "media_type", "reason"),
    [
        ("UklGRgAAAABXQVZF", "audio/wav", "is not an image"),
        ("", "image/png", "empty"),
        ("é", "image/png", "base64"),
    ],
)
def test_a_file_that_no_model_takes_becomes_a_note(data, media_type, reason):
    note = value_of({"content": [{"type": "image", "data": data, "mimeType": media_type}]})
    assert note.startswith("[A file was left out") and reason in note


ORDERS = {"orders": ["A-17", "é"], "page": 1}
AS_JSON = '{"orders": ["A-17", "é"], "page": 1}'


@pytest.mark.parametrize(
    ("texts", "data", "told"),
    [
        ([], ORDERS, AS_JSON),
        ([""], ORDERS, AS_JSON),
        (["2 orders"], ORDERS, f"2 orders\n{AS_JSON}"),
        (["15 in stock"], {"sold": 5}, '15 in stock\n{"sold": 5}'),
        ([], {"result": []}, '{"result": []}'),
        (["Here:", '{"page":1,"orders":["A-17","\\u00e9"]}'], ORDERS, None),
        (["One."], {"result": "One."}, None),
        (["1", '{"a": 2}'], {"result": ["1", {"a": 2}]}, None),
        (["One."], {"content": [{"type": "text", "text": "One."}]}, None),
    ],
)
def test_structured_content_is_added_unless_the_text_holds_it(texts, data, told):
    content = [{"type": "text", "text": text} for text in texts]
    assert value_of({"content": content, "structuredContent": data}) == (told or "\n".join(texts))
