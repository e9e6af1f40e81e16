"""A small, strict MCP server that can also misbehave. It needs only the standard library.

    python fake_server.py stdio|http REVISION LOG [QUIRK...]

It speaks only REVISION, and appends what happens to LOG as JSON lines. Over HTTP it prints its
port. The well-behaved tools are those of sdk_server.py.
"""

import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRANSPORT, REVISION, LOG, *QUIRKS = sys.argv[1:]
STATELESS = REVISION == "2026-07-28"
META = "io.modelcontextprotocol/"
FORM = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
TOOLS = {}
sessions, cancelled, replies = {}, {}, queue.SimpleQueue()
stuck = threading.Event()


def log(event, **fields):
    with open(LOG, "a") as file:
        file.write(json.dumps({"event": event, **fields}) + "\n")


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


class Call:
    """`write` takes the bytes of one message. `gone` says whether the client has hung up."""

    def __init__(self, message, write, session, headers, gone=lambda: False):
        self.id, self.params = message["id"], message.get("params", {})
        self.write, self.session, self.headers, self.gone = write, session, headers, gone

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def progress(self, done, **more):
        params = {"progressToken": self.params["_meta"]["progressToken"], "progress": done, **more}
        self.send(method="notifications/progress", params=params)


def tool(function):
    TOOLS[function.__name__] = function
    return function


@tool
def echo(call, text):
    return {"content": [{"type": "text", "text": text}]}


@tool
def pid(call):
    return text(os.getpid())


@tool
def whoami(call):
    return text(json.dumps([call.headers.get("authorization"), call.session]))


@tool
def fail(call):
    return text("No such order.") | {"isError": True}


@tool
def picture(call):
    data = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeA"
    data += "AAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
    image = {"type": "image", "data": data, "mimeType": "image/png"}
    return {"content": [*text("Here.")["content"], image]}


@tool
def count(call, to):
    for done in range(1, to + 1):
        call.progress(done, total=to, message=f"step {done}")
    return text("counted")


@tool
def wait(call):
    stop = cancelled.setdefault((call.session, call.id), threading.Event())
    log("waiting")
    while not (stop.wait(0.005) or (STATELESS and call.gone())):
        pass
    log("cancelled")


@tool
def wait_for_file(call, path):
    log("waiting for a file")
    while not os.path.exists(path):
        time.sleep(0.005)
    return text("found")


@tool
def book(call):
    question = {"method": "elicitation/create"}
    question["params"] = {"message": "How many seats?", "requestedSchema": FORM}
    if not STATELESS:
        call.send(id="q", **question)
        reply = replies.get()["result"]
    elif "inputResponses" not in call.params:
        return {
            "resultType": "input_required",
            "inputRequests": {"q": question},
            "requestState": "s",
        }
    else:
        assert call.params["requestState"] == "s"
        reply = call.params["inputResponses"]["q"]
    accepted = reply["action"] == "accept"
    return text(f"Booked {reply['content']['seats']!r}." if accepted else reply["action"])


@tool
def give(call, **response):
    call.send(id=call.id, **response)


@tool
def give_raw(call, result):
    call.write(f'{{"jsonrpc": "2.0", "id": {call.id}, "result": {result}}}'.encode())


@tool
def request(call, method):
    call.send(id="r", method=method)
    return text(json.dumps(replies.get()))


@tool
def environment(call):
    return text(json.dumps(dict(os.environ)))


@tool
def add_tool(call, name):
    TOOLS[name] = pid
    if "silent-changes" not in QUIRKS:
        call.send(method="notifications/tools/list_changed")
    return text("added")


@tool
def die(call, last_words=""):
    print(last_words, file=sys.stderr, flush=True)
    os._exit(3)


@tool
def freeze(call):
    stuck.set()
    print("waiting for a lock", file=sys.stderr, flush=True)
    time.sleep(600)


@tool
def write(call, line, times=1, then=None):
    call.write(line.encode() * times)
    return text(then) if then else time.sleep(600)


@tool
def spawn(call):
    """Start a process that keeps our output open, and that only SIGKILL ends."""
    return text(subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"]).pid)


@tool
def forget(call):
    sessions.clear()
    return text("forgotten")


@tool
def hang_up(call):
    """End the reply in the middle of an event. A GET with the last id has the rest."""
    replies.put(json.dumps({"jsonrpc": "2.0", "id": call.id, "result": text("resumed")}))
    call.write(b"\r\nid: half-way\r\nretry: 1")
    call.write(b'{"jsonrpc": "2.0", "id', end=b"")


def listing(call):
    names = [*TOOLS, *["admin"] * (call.headers.get("authorization") == "Bearer admin-token")]
    leads_on, cursor = "empty-cursor-leads-on" in QUIRKS, call.params.get("cursor")
    start = 10 if leads_on and cursor == "" else int(cursor or 0)
    schema = {"type": "object"}
    page = {"tools": [{"name": name, "inputSchema": schema} for name in names[start : start + 10]]}
    if start + 10 < len(names):
        page["nextCursor"] = "" if leads_on and not start else str(start + 10)
    elif "empty-cursor-ends" in QUIRKS:
        page["nextCursor"] = ""
    ttl = 0 if "no-cache" in QUIRKS else 10**9 if "long-cache" in QUIRKS else 60_000
    return page | ({"ttlMs": ttl} if STATELESS else {})


def respond(call, method):
    meta = call.params.get("_meta", {})
    has_meta = (
        meta.get(META + "protocolVersion") == REVISION and META + "clientCapabilities" in meta
    )
    if STATELESS and not has_meta:
        error = {"code": -32022, "message": "Unsupported", "data": {"supported": [REVISION]}}
        call.send(id=call.id, error=error)
    elif STATELESS and method == "server/discover":
        call.send(id=call.id, result={"supportedVersions": [REVISION], "capabilities": {}})
    elif not STATELESS and method == "initialize":
        call.send(id=call.id, result={"protocolVersion": REVISION, "capabilities": {"tools": {}}})
    elif not STATELESS and not sessions.get(call.session):
        if "crash-on-unknown" in QUIRKS:
            os._exit(1)
        if "ignore-unknown" not in QUIRKS:
            call.send(id=call.id, error={"code": -32601, "message": "Not initialized"})
    elif method == "tools/list":
        call.send(id=call.id, result=listing(call))
    elif method == "ping" and "ignore-ping" in QUIRKS:
        time.sleep(600)
    elif method != "tools/call":
        call.send(id=call.id, result={})
    else:
        log("call", name=call.params["name"])
        if result := TOOLS[call.params["name"]](call, **call.params["arguments"]):
            call.send(id=call.id, result=result)


def is_request(message, session):
    """Deal with the message unless it is a request."""
    if stuck.is_set():
        time.sleep(600)
    method = message.get("method")
    log("received", method=method)
    if method is None:
        replies.put(message)
    elif method == "notifications/initialized":
        sessions[session] = True
        if "hang-on-initialized" in QUIRKS:
            time.sleep(600)
    elif method == "notifications/cancelled":
        cancelled.setdefault((session, message["params"]["requestId"]), threading.Event()).set()
    return method and "id" in message


def serve_stdio():
    lock = threading.Lock()

    def write_line(data):
        with lock:
            sys.stdout.buffer.write(data + (b"\r\n" if "crlf" in QUIRKS else b"\n"))
            sys.stdout.buffer.flush()

    for line in sys.stdin.buffer:
        if is_request(message := json.loads(line), None):
            arguments = Call(message, write_line, None, {}), message["method"]
            threading.Thread(target=respond, args=arguments, daemon=True).start()
    log("end of input")
    if "stubborn" in QUIRKS:
        time.sleep(600)
    os._exit(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def reply(self, status, body="", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        if self.headers["Last-Event-ID"] != "half-way":
            return self.reply(405)
        self.reply(200, f"data: {replies.get()}\n\n", **{"Content-Type": "text/event-stream"})

    def do_DELETE(self):
        log("deleted", session=self.headers["Mcp-Session-Id"])
        self.reply(200)

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        session, token = self.headers["Mcp-Session-Id"], self.headers["Authorization"]
        if self.path == "/mcp/":
            return self.reply(307, Location="/mcp")
        if self.path == "/moved":
            return self.reply(307, Location="/mcp?key=unseen")
        if self.path != "/mcp":
            return self.reply(200, "<html><title>Welcome</title></html>")
        if token == "Bearer expired-token":
            return self.reply(401, f"Bad token: {token[7:]}")
        if STATELESS:
            if self.headers["Mcp-Method"] != message["method"]:
                return self.reply(400, "Mcp-Method is wrong")
        elif message.get("method") == "initialize":
            sessions[session := uuid.uuid4().hex] = False
        elif session not in sessions and "not-initialized" in QUIRKS:  # as the TypeScript SDK does
            error = {"code": -32000, "message": "Bad Request: Server not initialized"}
            return self.reply(400, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}))
        elif session not in sessions and "not-initialized-200" in QUIRKS:
            error = {"code": -32002, "message": "Server not initialized"}
            answer = {"jsonrpc": "2.0", "id": message.get("id"), "error": error}
            return self.reply(200, json.dumps(answer))
        elif session not in sessions:
            return self.reply(404 if session else 400, "No such session")
        elif self.headers["MCP-Protocol-Version"] != REVISION:
            return self.reply(400, "MCP-Protocol-Version is wrong")
        if not is_request(message, session):
            return self.reply(202)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        with suppress(OSError):
            respond(Call(message, self.event, session, self.headers, self.gone), message["method"])
            self.wfile.write(b"0\r\n\r\n")

    def event(self, data, end=b"\r\n\r\n"):
        event = b"event: message\r\ndata: " + data + end
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def gone(self):
        return bool(select.select([self.connection], [], [], 0)[0])


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *args):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*args)


log("started", pid=os.getpid())
if "stubborn" in QUIRKS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "banner" in QUIRKS:
    print("Listening on stdio\n\n{'debug': True}", flush=True)
if TRANSPORT == "stdio":
    serve_stdio()
server = Server(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
