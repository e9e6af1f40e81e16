import time
from dataclasses import dataclass

import pytest

from agents_sync import Agent, Runtime, ThreadQueue
from agents_sync.testing import ScriptedModel


@dataclass
class City:
    name: str


def registered(runtime, name="helper", **options):
    model = ScriptedModel(lambda request: f"Read {request.messages[-1].text}")
    agent = Agent(name, model=model, runtime=runtime, **options)
    runtime.register(agent)
    return agent


@pytest.fixture
def told():
    return []


@pytest.fixture
def helper(store, told):
    with Runtime(store, queue=lambda *ids: told.append(ids)) as runtime:
        yield registered(runtime)


@pytest.fixture
def submit(cli, helper):
    return lambda *args, **options: cli("submit", *args, "--thread", "t", agent=helper, **options)


def test_a_worker_is_told_and_answers_once_however_often_it_is_repeated(submit, helper, told):
    flags = "--tenant", "acme", "--user", "ann", "--about", "order:7", "--request-id", "r"
    assert [submit("this", *flags, input="and that").stdout for _ in range(2)] == ["r\n"] * 2
    assert set(told) == {("t", "acme")}
    status = helper.runtime.work("t", "acme")
    assert (status.user_id, status.about, list(status.inbox)) == ("ann", "order:7", [])
    history = helper.runtime.history("t", tenant_id="acme")
    assert [each.text for each in history] == ["this\n\nand that", "Read this\n\nand that"]


@pytest.mark.parametrize("if_busy", ["queue", "steer"])
def test_a_busy_thread_refuses_a_message_unless_it_may_wait(submit, helper, if_busy):
    submit("One")
    refused = submit("Two")
    assert (refused.exit_code, refused.stdout) == (1, "")
    request_id = submit("Two", "--if-busy", if_busy.upper()).stdout.strip()
    [item] = helper.runtime.status("t").inbox
    assert (item.request_id, item.kind, item.text) == (request_id, if_busy, "Two")


def test_a_timer_is_due_ahead_and_creates_no_thread(submit, helper):
    timer = "Check again.", "--hidden", "--after", "1d"
    assert submit(*timer).exit_code != 0 and helper.runtime.threads() == []
    helper.invoke("Hello", thread_id="t")
    before = time.time()
    assert submit(*timer).exit_code == 0
    [item] = helper.runtime.status("t").inbox
    assert item.hidden and before - 0.001 <= item.due - 86400 <= time.time() + 0.001
    assert "neither a delay" in submit("Soon", "--after", "5m").stderr


def test_a_thread_queue_does_not_start_in_the_commands_process(cli, store, monkeypatch):
    started = []
    monkeypatch.setattr(ThreadQueue, "start", lambda self: started.append(self))
    with Runtime(store, queue=ThreadQueue()) as runtime:
        assert cli("submit", "Hello", "--thread", "t", agent=registered(runtime)).exit_code == 0
    assert started == []
    with Runtime(store) as worker:
        registered(worker)
        assert worker.sweep() == 1
        assert worker.history("t")[-1].text == "Read Hello"


def test_a_typed_input_is_checked_before_it_is_stored(cli, helper):
    typed = registered(helper.runtime, "typed", input_type=City)
    assert cli("submit", "[]", "--thread", "t", agent=typed).exit_code == 2
    assert helper.runtime.threads() == []
    assert cli("submit", '{"name": "Oslo"}', "--thread", "t", agent=typed).exit_code == 0
    helper.runtime.work("t")
    assert "Oslo" in helper.runtime.history("t")[-1].text


def test_an_agent_that_is_not_registered_gets_a_warning(cli, submit, helper):
    assert submit("Hello").stderr == ""
    other = Agent("other", model=ScriptedModel(), runtime=helper.runtime)
    result = cli("submit", "Hello", "--thread", "t2", agent=other)
    assert result.exit_code == 0 and "runtime.register" in result.stderr


@pytest.mark.parametrize("url", [None, "memory://"])
def test_a_message_that_would_end_with_the_process_is_refused(cli, url):
    with Runtime(url) as runtime:
        result = cli("submit", "Hello", "--thread", "t", agent=registered(runtime))
    assert result.exit_code == 2 and "a runtime with a database" in result.stderr
