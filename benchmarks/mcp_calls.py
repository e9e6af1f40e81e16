"""The client's CPU for an MCP tool call and for the import, beside the official SDK's client.

    python benchmarks/mcp_calls.py [--calls 500] [--rounds 3]

It needs the `mcp` package. All clients call `echo` on the same server, which is written with the
SDK and runs in another process, so its CPU is not counted. The SDK's client is async, so it is
measured twice: called from sync code through an anyio portal, and within its own event loop.
Each figure is the median of fresh processes that take turns. The exit status is 1 if one of our
calls costs more than a third of the SDK's from sync code.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

SERVER = [sys.executable, "-P", str(Path(__file__).parents[1] / "support/mcp/sdk_server.py")]
STDIO_SERVER = [*SERVER, "stdio", os.devnull]
REVISIONS = ("2026-07-28", "2025-11-25")
SDK_IMPORT = "from mcp import Client"
TEXT = "What is the weather in Oslo?"
WARM_UP = 30
TARGET = 1 / 3


def report(echo, calls):
    for count in (WARM_UP, calls):
        began = time.process_time()
        for _ in range(count):
            assert echo() == TEXT
    print((time.process_time() - began) / calls)


def ours(address, revision, calls):
    from agents_sync import Agent, RunContext
    from agents_sync.mcp import McpServer, handshake, session
    from agents_sync.testing import ScriptedModel, call

    if revision != REVISIONS[0]:  # This server would be offered the newer revision.
        session.negotiate = handshake.initialize
    server = McpServer.stdio(STDIO_SERVER) if address == "stdio" else McpServer.http(address)

    def measure(ctx: RunContext) -> None:
        [echo] = [each for each in server.tools(ctx) if each.__name__ == "echo"]
        report(lambda: echo(ctx, text=TEXT), calls)

    with server:
        Agent("bench", model=ScriptedModel(call("measure"), "Done."), tools=[measure]).invoke("Go.")


def sdk_client(address, revision):
    from mcp import Client, StdioServerParameters

    if address == "stdio":
        address = StdioServerParameters(command=STDIO_SERVER[0], args=STDIO_SERVER[1:])
    return Client(address, mode="auto" if revision == REVISIONS[0] else "legacy")


def sdk_sync(address, revision, calls):
    from anyio.from_thread import start_blocking_portal

    with start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(sdk_client(address, revision)) as client:
            assert client.protocol_version == revision
            portal.call(client.list_tools)
            call = partial(portal.call, client.call_tool, "echo", {"text": TEXT})
            report(lambda: call().content[0].text, calls)


def sdk_async(address, revision, calls):
    import anyio

    async def measure():
        async with sdk_client(address, revision) as client:
            assert client.protocol_version == revision
            await client.list_tools()
            for count in (WARM_UP, calls):
                began = time.process_time()
                for _ in range(count):
                    result = await client.call_tool("echo", {"text": TEXT})
                    assert result.content[0].text == TEXT
            print((time.process_time() - began) / calls)

    anyio.run(measure)


CLIENTS = {client.__name__: client for client in (ours, sdk_sync, sdk_async)}


def import_command(statement):
    """Times `statement` in a program that has already imported agents_sync."""
    code = f"""
import time, agents_sync
began = time.process_time()
{statement}
print(time.process_time() - began)"""
    return [sys.executable, "-c", code]


@contextmanager
def http_server():
    with subprocess.Popen([*SERVER, "http", os.devnull], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


def compare(label, commands, rounds):
    """Print a row of the table, and return our share of the CPU of the SDK in sync code."""
    samples = [[float(subprocess.check_output(each)) for each in commands] for _ in range(rounds)]
    mine, *others = map(median, zip(*samples, strict=True))
    cells = [f"{theirs * 1000:.2f} ({mine / theirs:.2f})" for theirs in others]
    print(f"| {label} | {mine * 1000:.2f} | {' | '.join(cells)} |", flush=True)
    return mine / others[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--client", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.client:
        name, address, revision = options.client
        return CLIENTS[name](address, revision, options.calls)

    print("| CPU in ms (our share) | agents_sync | SDK, from sync code | SDK, in its own loop |")
    print("|---|---|---|---|")
    ratios = []
    with http_server() as url:
        for transport, address in (("stdio", "stdio"), ("HTTP", url)):
            for revision in REVISIONS:
                script = [sys.executable, __file__, "--calls", str(options.calls), "--client"]
                commands = [[*script, name, address, revision] for name in CLIENTS]
                ratios.append(compare(f"a call, {transport}, {revision}", commands, options.rounds))
    imports = ["import agents_sync.mcp", f"{SDK_IMPORT}; import anyio.from_thread", SDK_IMPORT]
    compare("the import", [import_command(each) for each in imports], options.rounds)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
