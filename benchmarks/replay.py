"""A loopback server for the four protocols, whose reply is scripted by the user's message.

`Script(tokens=5000, rounds=2).prompt()` has it ask for `lookup` twice, then stream 5,000 tokens.
It runs in a process of its own (see `serving`), and ends when its standard input closes.
"""

import asyncio
import json
import re
import resource
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parent.parent / "support"))

from protocols import Anthropic, Call, Ollama, OpenAI, Responses

WORD = "word "
KEY = "found"  # `lookup` gives it back in upper case, which is how its results are counted.

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
_WHOLE = b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s"
_LAST_CHUNK = b"0\r\n\r\n"


class End(IntEnum):
    """What follows the tokens."""

    FINISH = 0
    STALL = 1  # nothing, until the client leaves
    RESET = 2
    CLOSE = 3  # the connection closes in the middle of the body
    CUT = 4  # the body ends properly, but the reply does not


class Script(NamedTuple):
    tokens: int = 1
    #: With a gap, each token is its own send time, so that a client can tell how late it came.
    gap_ms: int = 0
    rounds: int = 0
    #: How many bytes to add to each call's arguments, which are sent 16 at a time.
    padding: int = 0
    end: int = End.FINISH
    #: Before the end, wait until this many replies are waiting. They then end `apart_ms` apart.
    meet: int = 0
    apart_ms: int = 0
    #: Refuse the request unless it has this many prompts, so that nobody sends less history.
    turn: int = 0
    #: If the client leaves before the end, `status` has the time under this number.
    tag: int = 0

    def prompt(self):
        return f"<play {' '.join(str(int(value)) for value in self)}>"


class FullOpenAI(OpenAI):
    """With an id for each reply, which some peers rely on."""

    def frame(self, **fields):
        return super().frame(id=self.id, **fields)


WRITERS = {
    b"/v1/chat/completions": FullOpenAI,
    b"/v1/responses": Responses,
    b"/v1/messages": Anthropic,
    b"/api/chat": Ollama,
}


def chunked(frames):
    return b"".join(b"%x\r\n%s\r\n" % (len(frame), frame) for frame in frames)


class Server:
    def __init__(self):
        self.replies = set()
        self.left_at = {}
        self.meetings = {}

    def status(self):
        return {"replying": len(self.replies), "left_at": self.left_at}


class Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server = server
        self.received = bytearray()
        self.replying = None
        self.tag = 0

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self.replying and self.replying.cancel() and self.tag:
            self.server.left_at[self.tag] = time.monotonic()

    def data_received(self, data):
        self.received += data
        if (body_at := self.received.find(b"\r\n\r\n") + 4) < 4:
            return
        head = bytes(self.received[:body_at])
        length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
        if length and len(self.received) < body_at + int(length[1]):
            return
        path, body = head.split()[1], bytes(self.received[body_at:])
        self.received.clear()
        if path == b"/status":
            self.send_whole(b"200 OK", self.server.status())
        else:
            self.replying = asyncio.create_task(self.reply(WRITERS[path]("replay"), body))
            self.server.replies.add(self.replying)
            self.replying.add_done_callback(self.server.replies.discard)

    def send_whole(self, status, value):
        body = json.dumps(value).encode()
        self.transport.write(_WHOLE % (status, len(body), body))

    async def reply(self, writer, body):
        # The body is searched, not parsed: a long history should cost the client, not the server.
        asked = body[body.rindex(b"<play ") :]
        script = Script(*map(int, asked[: asked.index(b">")].split()[1:]))
        if script.turn not in (0, prompts := body.count(b"<play ")):
            message = f"Turn {script.turn} came with {prompts} prompts."
            self.send_whole(b"400 Bad Request", writer.error(message))
            return
        self.tag, results = script.tag, asked.count(KEY.upper().encode())
        # Unique within a conversation only. Random ids would slowly fill the JSON parser's cache
        # of strings, which the soak could not tell from a leak.
        writer.id = f"reply-{prompts}-{results}".ljust(32, "x")
        send = self.transport.write
        send(_HEAD % writer.content_type.encode() + chunked(writer.start()))
        if results < script.rounds:
            arguments = json.dumps({"key": KEY + "." * script.padding})
            pieces = [arguments[at : at + 16] for at in range(0, len(arguments), 16)]
            send(chunked(writer.write(Call("lookup", *pieces, id=f"call_{writer.id}"))))
            await self.end(writer, End.FINISH)
            return
        if script.gap_ms:
            for _ in range(script.tokens):
                await asyncio.sleep(script.gap_ms / 1000)
                send(chunked(writer.write(f"{time.monotonic():.6f} ")))
        elif script.tokens:
            first = chunked(writer.write(WORD))  # It may open a block, so it is not repeated.
            send(first + chunked(writer.write(WORD)) * (script.tokens - 1))
        if script.meet:
            meeting = self.server.meetings.setdefault(script.meet, asyncio.Barrier(script.meet))
            await asyncio.sleep(await meeting.wait() * script.apart_ms / 1000)
        await self.end(writer, script.end)

    async def end(self, writer, how):
        match how:
            case End.FINISH:
                self.transport.write(chunked(writer.end()) + _LAST_CHUNK)
            case End.STALL:
                await asyncio.Future()
            case End.RESET:
                sock = self.transport.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.transport.abort()
            case End.CLOSE:
                self.transport.close()
            case End.CUT:
                self.transport.write(_LAST_CHUNK)


@contextmanager
def serving():
    """Start the server, and give its URL. Both processes may then open many sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_000)), hard))
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


def status(url):
    """How many replies are under way, and when, by `time.monotonic`, each tagged client left."""
    from http.client import HTTPConnection

    connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
    try:
        connection.request("GET", "/status")
        return json.load(connection.getresponse())
    finally:
        connection.close()


async def main():
    loop, server = asyncio.get_running_loop(), Server()
    listener = await loop.create_server(lambda: Connection(server), "127.0.0.1", 0, backlog=2048)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
