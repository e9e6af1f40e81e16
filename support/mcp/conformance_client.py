"""The client that the official conformance suite drives. The server's URL is the last argument."""

import json
import os
import sys

from agents_sync import Agent, ToolCallFinished
from agents_sync.mcp import McpServer
from agents_sync.testing import ScriptedModel, call

CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
SAMPLES = {"string": "text", "integer": 1, "number": 2, "boolean": True}


def calls_for(tools):
    if "toolCalls" in CONTEXT:
        return [call(each["name"], **each["arguments"]) for each in CONTEXT["toolCalls"]]
    if "preservation" in os.environ["MCP_CONFORMANCE_SCENARIO"]:
        original, echo = tools
        return [call(echo.name, schema=original.parameters)]
    return [call(each.name, **sample_arguments(each.parameters)) for each in tools]


def sample_arguments(schema):
    properties = schema.get("properties", {})
    return {name: SAMPLES.get(properties[name].get("type")) for name in schema.get("required", [])}


def reply(request):
    is_done = request.messages[-1].tool_results or not request.tools
    return "Done." if is_done else calls_for(request.tools)


with McpServer.http(sys.argv[-1], on_question=lambda question: {}, timeout=20) as server:
    session = Agent("client", model=ScriptedModel(reply), tools=[server]).session("Go.")
    for event in session.iter_events():
        if isinstance(event, ToolCallFinished):
            print(event.tool_name, event.result)
    session.result()
