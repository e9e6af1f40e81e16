"""One client among many threads, across a fork and under gevent, each in its own process."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.waiting import PATIENCE
from tests.providers.frames import DONE
from tests.providers.sockets import (
    CHUNKED,
    LAST_CHUNK,
    TOKEN,
    Server,
    answer_all,
    chunk,
    read_request,
    wait_for_close,
)

SET_UP = """
import os, sys, threading
from agents_sync.model import LlmRequest, Message
from agents_sync.model.cancel import Interrupted
from agents_sync.providers import OpenAIClient
client = OpenAIClient("m", base_url=sys.argv[1], max_retries=0, connect_timeout=60)
hello = lambda: LlmRequest((Message.user("Hello"),))
"""


def run(code, *arguments):
    forking = "-Wignore:This process:DeprecationWarning"  # One test forks while threads run.
    command = [sys.executable, "-Werror::ResourceWarning", forking, "-c", code, *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE, cwd=root)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.fixture
def many_descriptors():
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_thousand_threads_at_once(many_descriptors):
    everyone = threading.Barrier(1000)

    def script(sock):
        read_request(sock)
        everyone.wait(2 * PATIENCE)
        sock.sendall(CHUNKED + chunk(TOKEN + DONE) + LAST_CHUNK)
        wait_for_close(sock)

    code = """
before, texts = len(os.listdir("/dev/fd")), []
ask = lambda: texts.append(client.chat(hello()).message.text)
threads = [threading.Thread(target=ask) for _ in range(1000)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
client.close()
print(texts.count("Hi"), len(os.listdir("/dev/fd")) - before, threading.active_count())
"""
    with Server(script) as server:
        assert run(SET_UP + code, server.url) == ["1000", "0", "1"]


def test_a_forked_child_leaves_its_parents_connections_alone():
    code = """
request = hello()
busy = client.chat_stream(request)
next(busy)
client.chat(hello())
if not os.fork():
    request.cancel.cancel()
    busy.close()
    print(client.chat(hello()).message.text, flush=True)
    client.close()
    os._exit(0)
os.wait()
list(busy)
first, second = client.chat_stream(hello()), client.chat_stream(hello())
print(next(first).text, next(second).text)
list(first), list(second)
"""
    with Server(answer_all) as server:
        assert run(SET_UP + code, server.url) == ["Hi"] * 3
        assert len(server.connections) == 3  # Two of the parent's, and one of the child's.


def test_replies_queue_to_end_but_not_in_the_main_thread_or_behind_a_parents():
    code = """
import time
from agents_sync.providers.http.connection import _endings
ended = []
def start():
    thread = threading.Thread(target=lambda: ended.append(list(client.chat_stream(hello()))))
    thread.start()
    return thread
for slot in range(4):
    _endings.enter(slot)
threads = [start() for _ in range(6)]
while len(_endings._queue) + len(ended) < 10:
    time.sleep(0.001)
print(len(ended), client.chat(hello()).message.text, flush=True)
if not os.fork():
    start().join()
    print(len(ended), flush=True)
    os._exit(0)
os.wait()
_endings.leave(0)
for thread in threads:
    thread.join()
print(len(ended))
"""
    with Server(answer_all) as server:
        assert run(SET_UP + code, server.url) == ["0", "Hi", "1", "6"]


@pytest.mark.parametrize("secure", [False, True])
def test_gevent(secure, tmp_path):
    code = """
from gevent import monkey; monkey.patch_all()
import gevent, ssl, sys, trustme
from agents_sync.model.cancel import Interrupted
from agents_sync.providers import OpenAIClient
from tests.providers.frames import hello
from tests.providers.sockets import *
ca, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
ca.issue_cert("127.0.0.1").configure_cert(context)
ca.cert_pem.write_to_path(sys.argv[2])
request, closed = hello(), threading.Event()

def stall(sock):
    read_request(sock)
    sock.sendall(CHUNKED + chunk(TOKEN))
    wait_for_close(sock)
    closed.set()

with Server(stall, answer_all, tls=context if sys.argv[1] == "True" else None) as server:
    with OpenAIClient("m", base_url=server.url, ca_bundle=sys.argv[2]) as client:
        try:
            for _ in client.chat_stream(request):
                gevent.spawn(request.cancel.cancel)  # Runs once this greenlet blocks in a read.
        except Interrupted:
            print(closed.wait(PATIENCE))
        calls = [gevent.spawn(client.chat, hello()) for _ in range(20)]
        print(*{call.get().message.text for call in calls})
"""
    assert run(code, str(secure), str(tmp_path / "ca.pem")) == ["True", "Hi"]


def test_requests_is_imported_only_with_the_first_client():
    assert run("import sys, agents_sync.providers; print('requests' in sys.modules)") == ["False"]
