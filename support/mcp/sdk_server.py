"""A server written with the official Python SDK, which speaks every revision.

    python sdk_server.py stdio|http|http-json LOG

It appends what happens to LOG as JSON lines. Over HTTP it prints its port.
"""

import base64
import json
import os
import socket
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

TRANSPORT, LOG = sys.argv[1:]
server = MCPServer("test", log_level="CRITICAL")
tool = server.tool(structured_output=False)


def log(event, **fields):
    with open(LOG, "a") as file:
        file.write(json.dumps({"event": event, **fields}) + "\n")


@tool
async def echo(text: str):
    return text


@tool
async def pid():
    return str(os.getpid())


@tool
async def whoami(ctx: Context):
    return json.dumps([ctx.headers.get("authorization"), ctx.headers.get("mcp-session-id")])


@tool
async def fail():
    raise ToolError("No such order.")


@tool
async def picture():
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeA"
    pixel += "AAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
    return ["Here.", Image(data=base64.b64decode(pixel), format="png")]


@tool
async def count(to: int, ctx: Context):
    for done in range(1, to + 1):
        await ctx.report_progress(done, to, f"step {done}")
    return "counted"


@tool
async def wait():
    log("waiting")
    try:
        await anyio.sleep_forever()
    finally:
        log("cancelled")


class Form(BaseModel):
    seats: int


def ask_seats() -> Elicit[Form]:
    return Elicit("How many seats?", Form)


@tool
async def book(reply: Annotated[ElicitationResult[Form], Resolve(ask_seats)]):
    return f"Booked {reply.data.seats!r}." if reply.action == "accept" else reply.action


@tool
async def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    """The SDK refuses this call unless a header mirrors the argument."""
    return region


@tool
async def add_tool(name: str, ctx: Context):
    """Over HTTP, the notification goes on the session's GET stream."""
    server.add_tool(pid, name=name)
    await ctx.session.send_tool_list_changed()
    return "added"


log("started", pid=os.getpid())
if TRANSPORT == "stdio":
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app = server.streamable_http_app(json_response=TRANSPORT == "http-json")
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
