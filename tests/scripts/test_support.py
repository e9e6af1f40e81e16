"""The test harness itself: its guards can fail, and the provider server says what it is told."""

import shutil
import threading

import pytest

from agents_sync.errors import ProviderError
from agents_sync.model import LlmRequest, Message, TextChunk
from agents_sync.model.chunks import from_chunks
from support import PATIENCE, ROOT, assert_threads_end, run_python
from support.provider_server import Call, Cut, Endless, Finish, Hold, HttpError, Think

REQUEST = LlmRequest((Message.user("Hi"),))


def test_a_leaked_thread_is_named():
    before, release = threading.enumerate(), threading.Event()
    threading.Thread(target=release.wait, name="straggler").start()
    with pytest.raises(AssertionError, match="straggler"):
        assert_threads_end(before, timeout=0)
    release.set()


def test_conftest_hides_settings_and_fails_a_leak(tmp_path):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(
        "import os, threading, support.waiting\n"
        "support.waiting.assert_threads_end.__defaults__ = (0,)\n"
        "def test_settings():\n"
        "    assert not {'OPENAI_API_KEY', 'https_proxy'} & set(os.environ)\n"
        "def test_leak():\n"
        "    threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    )
    env = {"OPENAI_API_KEY": "test-key", "https_proxy": "unused"}
    report = run_python("import pytest; pytest.main()", cwd=tmp_path, env=env).stdout
    assert "2 passed, 1 error" in report
    assert "teardown of test_leak" in report


@pytest.mark.parametrize("streaming", [True, False])
def test_one_script_gives_one_reply_in_every_protocol(provider_server, protocol, streaming):
    provider_server.reply(Think("Hm."), "Hel", "lo", Call("find", '{"a"', ": 1}"), Finish(7, 3))
    client = provider_server.client(protocol)
    reply = from_chunks(client.chat_stream(REQUEST)) if streaming else client.chat(REQUEST)
    (call,) = reply.message.tool_calls
    assert (reply.message.thinking, reply.message.text) == ("Hm.", "Hello")
    assert (call.name, call.arguments.replace(" ", "")) == ("find", '{"a":1}')
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (7, 3)


@pytest.mark.parametrize("steps", [["Hel", Cut()], [HttpError(400)]])
def test_scripted_failures(provider_server, protocol, steps):
    provider_server.reply(*steps)
    with pytest.raises(ProviderError):
        from_chunks(provider_server.client(protocol).chat_stream(REQUEST))


@pytest.mark.parametrize("rest", [Hold(), Endless()])
def test_the_server_sees_the_client_leave(provider_server, protocol, rest):
    provider_server.reply("Hel", rest)
    chunks = provider_server.client(protocol).chat_stream(REQUEST)
    assert next(chunks) == TextChunk("Hel")
    (request,) = provider_server.requests
    assert not request.closed.is_set()
    chunks.close()
    assert request.closed.wait(PATIENCE)
