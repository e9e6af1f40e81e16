"""Real processes on one database: crashes, races, pauses, watchers and answers."""

import signal
import threading
from collections import Counter
from functools import partial

import pytest

from agents_sync import (
    Agent,
    Answer,
    ClaimLostError,
    DisconnectReason,
    RunCancelledError,
    RunContext,
    RunSuspendedError,
    Runtime,
    ThreadBusyError,
    ThreadStateError,
    Usage,
    tool,
)
from agents_sync.store import open_store
from agents_sync.testing import ScriptedModel, call
from support.stored import (
    COMMITS,
    TASKS,
    Heard,
    die,
    echo,
    kinds,
    processes,
    tap,
    texts,
    worker,
)
from support.waiting import PATIENCE, wait_until

pytest_plugins = ["support.stored"]

LEASE = 3  # Long enough for a busy machine to renew in time. Each test waits it out only once.
POINTS = [(when, commit) for commit in range(1, COMMITS + 1) for when in ("before", "after")]


def crash_everywhere(url, fork, make_agent, points=POINTS):
    """Kill one process at each point, on a thread named after it, and wait out the leases."""

    def crash(when, commit):
        store, name = open_store(url), f"{when}-{commit}"
        tap(store, "commit", call=commit, **{when: die})
        make_agent(Runtime(store, lease=LEASE), name).invoke("go", thread_id=name, request_id="r")

    with Runtime(url) as runtime:
        worker(runtime).invoke("So that no child has anything to import.", thread_id="warm")
        for point in points:
            fork(partial(crash, *point)).assert_killed()
        wait_until(lambda: all(each.state != "running" for each in runtime.threads()))


def test_kill_before_and_after_every_commit_then_recover(url, fork, tmp_path):
    def make_agent(runtime, name):
        def note(task, key):
            with open(tmp_path / name, "a") as file:
                print(task, key, file=file)

        return worker(runtime, note)

    crash_everywhere(url, fork, make_agent)
    all_keys = set()
    with Runtime(url) as runtime:
        for when, commit in POINTS:
            name, made = f"{when}-{commit}", commit - (when == "before")
            agent, before = make_agent(runtime, name), runtime.events(name)
            state = {0: "new", COMMITS: "completed"}.get(made, "interrupted")
            assert runtime.status(name).state == state
            if state == "interrupted":
                session = agent.recover_session(name)
            else:
                with pytest.raises(ThreadStateError, match="Cannot recover"):
                    agent.recover(name)
                session = agent.session("go", thread_id=name, request_id="r")
            assert (session.result(), session.usage) == ("ABC", Usage(6, 8))

            # A task that ran twice left the same line twice, so it had the same key.
            lines = Counter((tmp_path / name).read_text().splitlines())
            unfinished = dict(enumerate(TASKS, 2)).get(commit) if when == "before" else None
            assert [(line.split()[0], times) for line, times in lines.items()] == [
                (task, 1 + (task == unfinished)) for task in TASKS
            ]
            all_keys |= {key for line in lines for key in line.split()[1:]}

            log = runtime.events(name)
            assert log[: len(before)] == before
            assert [event.seq for event in log] == list(range(1, len(log) + 1))
            expected = ["RunStarted", "ModelCallCompleted", *["ToolExecuted"] * 3]
            expected += ["ModelCallCompleted", "RunCompleted"]
            expected[made:made] = ["RunRecovered"] * (state == "interrupted")
            assert kinds(log) == expected
            assert texts(runtime.history(name)) == ["go", "", "A", "B", "C", "ABC"]
    assert len(all_keys) == 3 * len(POINTS)


def pairs(protocol, body):
    """A request as its speakers' roles, the calls that each makes and those that each answers."""
    for message in body["messages"]:
        role, content = message["role"], message.get("content")
        if protocol == "anthropic":
            assert content
            blocks = [] if isinstance(content, str) else content
            calls = [b["id"] for b in blocks if b["type"] == "tool_use"]
            yield role, calls, [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"]
        else:
            made = message.get("tool_calls") or []
            assert content or made
            if protocol == "openai":
                calls, answered = [each["id"] for each in made], message.get("tool_call_id")
            else:
                calls, answered = [c["function"]["name"] for c in made], message.get("tool_name")
            yield role, calls, [answered] * (role == "tool")


def assert_next_turn_is_valid(runtime, name, provider_server):
    """The providers' rules: sides take turns, and each call is answered once, straight away."""
    agent = echo(runtime)
    assert agent.invoke("next", thread_id=name) == "re: next"
    provider_server.respond = lambda request: ["fine"]
    for protocol in ("openai", "anthropic", "ollama"):
        provider_server.client(protocol).chat(agent.model.requests[0])
        waiting, last = [], "assistant"
        for role, calls, answers in pairs(protocol, provider_server.requests[-1].body):
            assert role != last or role == "tool"
            assert answers == waiting[: len(answers)]
            waiting, last = waiting[len(answers) :], role
            assert role == "tool" or not waiting
            waiting += calls
        assert (waiting, last) == ([], "user")
    return texts(agent.model.requests[0].messages)


def kept(finished):
    """What the next turn is told, if `finished` of the turn's tasks were committed."""
    lost = "The turn ended before this call had a result. It may or may not have run."
    results = [name if finished > index else lost for index, name in enumerate("ABC", 1)]
    return ["go", *(["", *results] if finished else []), *["ABC"] * (finished >= 5), "next"]


def test_the_turn_after_a_crash_is_valid_for_every_provider(url, fork, provider_server):
    points = [("after", commit) for commit in range(1, COMMITS + 1)]
    crash_everywhere(url, fork, lambda runtime, name: worker(runtime), points)
    with Runtime(url) as runtime:
        for _, commit in points:
            sent = assert_next_turn_is_valid(runtime, f"after-{commit}", provider_server)
            assert sent == kept(commit - 1)


@pytest.mark.parametrize("error", [RunCancelledError, OSError])
def test_the_turn_after_a_cancel_or_failure_is_valid_for_every_provider(
    url, provider_server, error
):
    def stop(at, task, key):
        if task == at and error is OSError:
            raise OSError
        if task == at:
            runtime.cancel(at)

    with Runtime(url) as runtime:
        for index, at in enumerate(TASKS):
            with pytest.raises(error):
                worker(runtime, partial(stop, at)).invoke("go", thread_id=at)
            returned = error is RunCancelledError and at in "abc"  # its result is committed
            assert assert_next_turn_is_valid(runtime, at, provider_server) == kept(index + returned)


def test_one_of_eight_processes_wins_a_thread(url, fork):
    start, refused = processes.Barrier(8), processes.Semaphore(0)

    def hold(task, key):
        for _ in range(7 if task == "plan" else 0):
            assert refused.acquire(timeout=PATIENCE)

    def race(number):
        with Runtime(url) as runtime:  # The database does not exist yet, nor the thread.
            agent = worker(runtime, hold)
            start.wait(PATIENCE)
            try:
                return agent.invoke(f"query {number}", thread_id="t")
            except ThreadBusyError:
                refused.release()

    results = [child.result() for child in [fork(partial(race, number)) for number in range(8)]]
    assert Counter(results) == {"ABC": 1, None: 7}
    with Runtime(url) as runtime:
        assert runtime.history("t")[0].text == f"query {results.index('ABC')}"
        assert len(runtime.events("t")) == COMMITS


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_paused_holder_whose_lease_ran_out_writes_nothing(url, fork, taken_over):
    def hold():
        store = open_store(url)
        store.standing = lambda claims, renew: ["held"] * len(claims)  # Only fencing can stop it.
        tap(store, "commit", call=4, before=lambda: signal.raise_signal(signal.SIGSTOP))
        with Runtime(store, lease=LEASE) as runtime, pytest.raises(ClaimLostError):
            worker(runtime).invoke("go", thread_id="t")

    child = fork(hold)
    with Runtime(url) as runtime:
        wait_until(lambda: [each.state for each in runtime.threads()] == ["interrupted"])
        assert len(runtime.events("t")) == 3
        if taken_over:
            assert worker(runtime).recover("t") == "ABC"
        before = runtime.status("t"), runtime.events("t"), runtime.history("t")
        child.signal(signal.SIGCONT)
        child.result()
        assert (runtime.status("t"), runtime.events("t"), runtime.history("t")) == before


def test_a_watcher_sees_each_event_of_other_processes_once_and_in_order(url, fork):
    subscribed = processes.Event()

    def write():
        assert subscribed.wait(PATIENCE)
        with Runtime(url) as runtime:
            done = 0
            while done < 10:
                try:
                    done += bool(worker(runtime).invoke("go", thread_id="t"))
                except ThreadBusyError:
                    threading.Event().wait(0.005)

    writers, heard = [fork(write), fork(write)], Heard()
    with Runtime(url, poll_interval=0.005) as runtime:
        with runtime.subscribe("t", heard, capacity=2):  # The watch reads no more than fits.
            subscribed.set()
            for writer in writers:
                writer.result()
            heard.until_seq(20 * COMMITS)
        assert heard == runtime.events("t")


def test_a_lagging_watcher_resumes_from_last_seq(url, fork):
    def write():
        with Runtime(url) as runtime:
            worker(runtime).invoke("go", thread_id="t")

    fork(write).result()
    gate = threading.Event()
    slow, rest = Heard(gate), Heard()
    with Runtime(url, poll_interval=0.005) as runtime:
        runtime.subscribe("t", slow, capacity=2)
        slow.until_seq(1)
        worker(runtime).invoke("go", thread_id="t")  # Only local commits can overflow a listener.
        gate.set()
        end = slow.until_disconnected()
        assert (end.reason, end.last_seq) == (DisconnectReason.LAGGING, slow.durable[-1].seq)
        assert end.last_seq < 2 * COMMITS
        fork(write).result()
        with runtime.subscribe("t", rest, after_seq=end.last_seq):
            assert slow.durable + rest.until_seq(3 * COMMITS) == runtime.events("t")


def clerk(runtime):
    @tool(needs_approval=lambda call: call.arguments["amount"] > 10)
    def pay(amount: int, ctx: RunContext) -> str:
        """Pay."""
        return f"paid {amount or ctx.ask('How much?')}"

    def reply(request):
        last = request.messages[-1]
        return call("pay", amount=int(last.text)) if last.role == "user" else texts([last])[0]

    return Agent("clerk", model=ScriptedModel(reply), tools=[pay], runtime=runtime)


@pytest.mark.parametrize(
    ("query", "answer", "result", "outcomes"),
    [
        ("50", Answer.approve, "paid 50", "needs_approval succeeded"),
        (
            "50",
            partial(Answer.edit, arguments={"amount": 20}),
            "paid 20",
            "needs_approval succeeded",
        ),
        (
            "50",
            partial(Answer.reject, reason="Too much."),
            "The user rejected this call. Too much.",
            "needs_approval rejected",
        ),
        ("0", partial(Answer.reply, value=7), "paid 7", "asked succeeded"),
    ],
    ids=["approve", "edit", "reject", "reply"],
)
def test_a_turn_suspended_in_one_process_is_answered_in_another(
    url, fork, query, answer, result, outcomes
):
    def begin():
        with Runtime(url) as runtime, pytest.raises(RunSuspendedError) as raised:
            clerk(runtime).invoke(query, thread_id="t")
        return raised.value.pending

    pending = fork(begin).result()
    with Runtime(url) as runtime:
        assert runtime.status("t").pending == pending
        assert (pending[0].tool_name, pending[0].arguments) == ("pay", {"amount": int(query)})
        agent = clerk(runtime)
        assert agent.resume("t", [answer(pending[0].id)]).splitlines()[-1] == result
        assert len(agent.model.requests) == 1
        executed = [event for event in runtime.events("t") if hasattr(event, "outcome")]
        assert [event.outcome for event in executed] == outcomes.split()
        assert len({event.run_id for event in executed}) == 2


def test_cancel_reaches_another_process_and_recover_can_follow_at_once(url, fork):
    began = processes.Event()

    def stuck():
        with Runtime(url, poll_interval=0.01) as runtime, pytest.raises(RunCancelledError):
            model = ScriptedModel([began.set, threading.Event()])
            Agent("echo", model=model, runtime=runtime).invoke("hello", thread_id="t")

    child = fork(stuck)
    assert began.wait(PATIENCE)
    with Runtime(url) as runtime:
        assert runtime.cancel("t")
        assert echo(runtime).recover("t") == "re: hello"
        assert kinds(runtime.events("t"))[:3] == ["RunStarted", "RunCancelled", "RunRecovered"]
    child.result()


def test_deleting_a_thread_stops_its_run_in_another_process(url, fork):
    began = processes.Event()

    def stuck():
        heard = Heard()
        with Runtime(url, poll_interval=0.01) as runtime, pytest.raises(ClaimLostError):
            runtime.subscribe("t", heard, tenant_id="old")
            model = ScriptedModel([began.set, threading.Event()])
            try:
                Agent("a", model=model, runtime=runtime).invoke("x", thread_id="t", tenant_id="old")
            finally:
                end = heard.until_disconnected()
        return end.reason, {event.agent_id for event in heard[:-1]}

    child = fork(stuck)
    assert began.wait(PATIENCE)
    with Runtime(url) as runtime:
        assert runtime.delete_thread("t", tenant_id="old")
        echo(runtime).invoke("mine", thread_id="t", tenant_id="new")
        reason, agents = child.result()
        assert reason in (DisconnectReason.THREAD_DELETED, DisconnectReason.TENANT_MISMATCH)
        assert agents == {"a"}
        assert {event.agent_id for event in runtime.events("t", tenant_id="new")} == {"echo"}


def test_a_forked_child_shares_the_runtime_but_none_of_its_runs(url, fork):
    go, heard = threading.Event(), Heard()
    with Runtime(url, poll_interval=0.01) as runtime:
        runtime.subscribe("child", heard)
        agent = Agent("a", model=ScriptedModel(["Parent's", go]), runtime=runtime)
        session = agent.stream("hello", thread_id="parent")
        wait_until(lambda: agent.model.requests)

        def work():
            session.cancel()
            with pytest.raises(ThreadBusyError):
                echo(runtime).invoke("hello", thread_id="parent")
            own = Heard()
            runtime.subscribe("child", own)
            answer = echo(runtime).invoke("hello", thread_id="child")
            own.until_seq(3)
            runtime.close(0)
            return answer

        assert fork(work).result() == "re: hello"
        assert heard.until_seq(3) == runtime.events("child")
        go.set()
        assert session.result(PATIENCE) == "Parent's"


def test_a_fork_leaves_no_sqlite_file_open_whichever_thread_used_it(tmp_path, fork):
    used, done = threading.Event(), threading.Event()

    def use():
        runtime.threads()
        used.set()
        done.wait(PATIENCE)

    with Runtime(f"sqlite:///{tmp_path}/runs.db") as runtime:
        user = threading.Thread(target=use)
        user.start()
        assert used.wait(PATIENCE)
        # The last connection to close removes the log.
        files = fork(lambda: [path.name for path in tmp_path.iterdir()]).result()
        done.set()
        user.join()
    assert files == ["runs.db"]


@pytest.mark.postgres
@pytest.mark.parametrize("crash", [False, True], ids=["restart", "crash"])
def test_nothing_committed_is_lost_when_postgresql_restarts_during_a_run(
    postgres_server, postgres_url, crash
):
    reached, stopped, ran, heard = threading.Event(), threading.Event(), [], Heard()

    def note(task, key):
        ran.append(task)
        if task == "b":
            reached.set()
            assert stopped.wait(PATIENCE)

    with Runtime(postgres_url) as runtime, Runtime(postgres_url) as watcher:
        watcher.subscribe("t", heard)
        session = worker(runtime, note).stream("go", thread_id="t")
        assert reached.wait(PATIENCE)
        before = heard.until_seq(3)
        postgres_server.stop(crash)
        stopped.set()  # The tool's commit finds no server.
        postgres_server.start()
        assert (session.result(PATIENCE), ran) == ("ABC", TASKS)
        log = runtime.events("t")
        assert (log[:3], heard.until_seq(COMMITS)) == (before, log)
        assert texts(runtime.history("t")) == ["go", "", "A", "B", "C", "ABC"]
